// One loop of MXFP4 products, through each target's routes.
// RUN: tile-opt %s --simplify --fit-products=target=sm_90a --decode=target=sm_90a --assign-layouts \
// RUN:   --route-operands | FileCheck %s --check-prefix=HOPPER
// RUN: tile-opt %s --simplify --fit-products=target=gfx942 --decode=target=gfx942 \
// RUN:   --assign-layouts=target=gfx942 --route-operands | FileCheck %s --check-prefix=GFX942
// RUN: tile-opt %s --simplify --assign-layouts=target=gfx950 --route-operands --slice-dots \
// RUN:   --schedule | FileCheck %s --check-prefix=GFX950

// Scales and then bytes go through rings, and are decoded where the dot wants them.
// HOPPER-NOT: threads copy
// HOPPER: "tile.load"{{.*}} route = "direct"{{.*}} -> tensor<64x4xi8, #tile.shared
// HOPPER: "tile.load"{{.*}} route = "tma"{{.*}} -> tensor<64x64xi8, #tile.shared
// HOPPER: %[[A:.*]] = "tile.apply_scales"
// HOPPER: "tile.dot"(%[[A]],

// Bytes pass through shared memory still packed, and scales do not.
// GFX942: "tile.move"{{.*}} -> tensor<64x64xi8, #tile.shared
// GFX942-NOT: x4xi8, #tile.shared
// GFX942: "tile.dot"{{.*}} "mfma_16x16x16"

// The product is halved along M. Scales are loaded a step before it, straight into registers.
// GFX950: "tile.load"(%arg0, {{.*}} tile.stage = 0
// GFX950: "tile.load"(%arg1, {{.*}} tile.stage = 1
// GFX950-NOT: x4xi8, #tile.shared
// GFX950: %[[UPPER:.*]] = "tile.scaled_dot"{{.*}} "mfma_16x16x128_scaled", tile.order = 2 : i64, tile.stage = 2
// GFX950: "tile.slice"{{.*}} {offsets = [32, 0], tile.order = 5 : i64, tile.stage = 1
// GFX950: %[[LOWER:.*]] = "tile.scaled_dot"{{.*}} tile.order = 4 : i64, tile.stage = 2
// GFX950: "tile.join"(%[[UPPER]], %[[LOWER]]) {axis = 0
!view = memref<?x?xi8, strided<[?, 1]>>
!data = tensor<64x64xi8>
!scales = tensor<64x4xi8>
!sums = tensor<64x64xf32>
func.func @product(%v: !view {tile.aligned}, %s: !view {tile.aligned}, %out: memref<?x?xf32>, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !sums
  %total = scf.for %step = %c0 to %steps step %c1 iter_args(%sums = %zeros) -> !sums : i32 {
    %byte = arith.muli %step, %c64 : i32
    %block = arith.muli %step, %c4 : i32
    %a = "tile.load"(%v, %c0, %byte) {dims = [0, 1]} : (!view, i32, i32) -> !data
    %b = "tile.load"(%v, %c64, %byte) {dims = [0, 1]} : (!view, i32, i32) -> !data
    %of_a = "tile.load"(%s, %c0, %block) {dims = [0, 1]} : (!view, i32, i32) -> !scales
    %of_b = "tile.load"(%s, %c64, %block) {dims = [0, 1]} : (!view, i32, i32) -> !scales
    %next = "tile.scaled_dot"(%a, %b, %sums, %of_a, %of_b) {a_format = "mxfp4", b_format = "mxfp4"}
        : (!data, !data, !sums, !scales, !scales) -> !sums
    scf.yield %next : !sums
  }
  "tile.store"(%total, %out, %c0, %c0) {dims = [0, 1]} : (!sums, memref<?x?xf32>, i32, i32) -> ()
  return
}
