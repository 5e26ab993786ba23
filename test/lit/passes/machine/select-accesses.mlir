// RUN: tile-opt %s --select-accesses | FileCheck %s --implicit-check-not=tile.access

!view = memref<?x?xf16, strided<[?, 1]>>
!fragments = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>

// An index that is loaded in a loop is not shuffled.
// CHECK-LABEL: @hopper
// CHECK: "tile.move"{{.*}}tile.access = "stmatrix"
// CHECK: "tile.load"{{.*}}tile.access = "uniform"
// CHECK-NEXT: scf.for
func.func @hopper(%indices: memref<?xi32>, %n: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %t = arith.constant dense<0.0> : !fragments
  %shared = "tile.move"(%t) : (!fragments) -> !panel
  %once = "tile.load"(%indices, %n) {dims = []} : (memref<?xi32>, i32) -> i32
  scf.for %i = %n to %n step %n : i32 {
    %often = "tile.load"(%indices, %i) {dims = []} : (memref<?xi32>, i32) -> i32
  }
  return
}

// Only an aligned view takes fragments 16 bytes at a time.
// CHECK-LABEL: @stores
// CHECK: "tile.store"(%{{.*}}, %arg0{{.*}}tile.access = "quads"
func.func @stores(%aligned: !view {tile.aligned}, %other: !view, %row: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %c0 = arith.constant 0 : i32
  %t = arith.constant dense<0.0> : !fragments
  "tile.store"(%t, %aligned, %row, %c0) {dims = [0, 1]} : (!fragments, !view, i32, i32) -> ()
  "tile.store"(%t, %other, %row, %c0) {dims = [0, 1]} : (!fragments, !view, i32, i32) -> ()
  return
}

// Pairs of neighbouring rows would share banks in the swizzle that TMA reads.
// CHECK-LABEL: @for_tma
// CHECK: "tile.move"{{.*}}tile.access = "swapping"
!sums = tensor<64x32xf32, #tile.registers<"4w1 2r2 8l4, 4r4 4l1 2r1">>
!staged = tensor<64x32xf32, #tile.shared<"64o32, 32o1; xor 3 2 3">>
!floats = memref<?x?xf32, strided<[?, 1]>>
func.func @for_tma(%out: !floats {tile.aligned}, %n: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %t = arith.constant dense<0.0> : !sums
  %shared = "tile.move"(%t) : (!sums) -> !staged
  "tile.copy_out"(%shared, %out, %n, %n) {dims = [0, 1]} : (!staged, !floats, i32, i32) -> ()
  return
}

// What an earlier run or an editor left is replaced.
// CHECK-LABEL: @ampere
// CHECK: "tile.move"
// CHECK-NEXT: "tile.move"{{.*}}tile.access = "ldmatrix"
func.func @ampere()
    attributes {tile.level = "buffered", tile.target = "sm_80", tile.warps = 4} {
  %t = arith.constant dense<0.0> : !fragments
  %shared = "tile.move"(%t) {tile.access = "stmatrix"} : (!fragments) -> !panel
  %read = "tile.move"(%shared) : (!panel) -> !fragments
  return
}

// The scalar cache serves only what the kernel never writes, and buffers only aligned views.
// CHECK-LABEL: @amd
// CHECK: "tile.load"(%arg0{{.*}}tile.access = "buffer"
// CHECK: "tile.load"(%arg2{{.*}}tile.access = "scalar"
// CHECK: } {tile.hoists_addresses}
!wave = tensor<64x64xf16, #tile.registers<"4w1 2r8 8l8, 8l1 8r1">>
func.func @amd(%x: !view {tile.aligned}, %y: !view, %a: memref<?xi32>, %b: memref<?xi32>, %n: i32)
    attributes {tile.level = "buffered", tile.target = "gfx950", tile.warps = 4} {
  scf.for %i = %n to %n step %n : i32 {
    %aligned = "tile.load"(%x, %i, %i) {dims = [0, 1]} : (!view, i32, i32) -> !wave
    %unaligned = "tile.load"(%y, %i, %i) {dims = [0, 1]} : (!view, i32, i32) -> !wave
    %constant = "tile.load"(%a, %i) {dims = []} : (memref<?xi32>, i32) -> i32
    %changing = "tile.load"(%b, %i) {dims = []} : (memref<?xi32>, i32) -> i32
    "tile.store"(%constant, %b, %i) {dims = []} : (i32, memref<?xi32>, i32) -> ()
  }
  return
}

// Only a gather whose rows change gains by 32-bit offsets. The other's addresses are hoisted.
// CHECK-LABEL: @gathers
// CHECK: scf.for
// CHECK: "tile.load"(%arg0, %{{[0-9]+}}, {{.*}}tile.access = "offsets"
!lines = tensor<64xi32, #tile.registers<"64l1">>
!rows = tensor<64x64xf16, #tile.registers<"4w1 2r8 8l8, 8l1 8r1">>
func.func @gathers(%x: !view {tile.aligned}, %n: i32)
    attributes {tile.level = "buffered", tile.target = "gfx950", tile.warps = 4} {
  %fixed = "tile.broadcast"(%n) {dims = []} : (i32) -> !lines
  %column = "tile.broadcast"(%n) {dims = []} : (i32) -> !lines
  scf.for %i = %n to %n step %n : i32 {
    %moving = "tile.broadcast"(%i) {dims = []} : (i32) -> !lines
    %a = "tile.load"(%x, %moving, %column) {dims = [-1, 1]} : (!view, !lines, !lines) -> !rows
    %b = "tile.load"(%x, %fixed, %column) {dims = [-1, 1]} : (!view, !lines, !lines) -> !rows
  } {tile.steady}
  return
}
