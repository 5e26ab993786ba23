// RUN: tile-opt %s --contract | FileCheck %s

!t = tensor<64xf32>
!view = memref<64xf32>

// CHECK-LABEL: @sums
func.func @sums(%x: !view, %y: !view, %z: !view, %n: i32) {
  %0 = arith.constant 0 : i32
  %1 = arith.constant 1 : i32
  %a = "tile.load"(%x, %0) {dims = [0]} : (!view, i32) -> !t
  %b = "tile.load"(%y, %0) {dims = [0]} : (!view, i32) -> !t
  %c = "tile.load"(%z, %0) {dims = [0]} : (!view, i32) -> !t

  // CHECK: %[[MINUS:.*]] = arith.negf
  // CHECK-NEXT: math.fma %{{.*}}, %[[MINUS]],
  %ab = arith.mulf %a, %b : !t
  %d = arith.subf %c, %ab : !t

  // A difference of two products stays antisymmetric.
  // CHECK-COUNT-2: arith.mulf
  // CHECK-NEXT: arith.subf
  %ad = arith.mulf %a, %d : !t
  %bc = arith.mulf %b, %c : !t
  %e = arith.subf %ad, %bc : !t
  "tile.store"(%e, %z, %0) {dims = [0]} : (!t, !view, i32) -> ()

  // A running sum is fused wherever it goes. An exponent is not.
  // CHECK: scf.for
  // CHECK-NEXT: math.fma
  // CHECK: arith.mulf
  // CHECK-NEXT: arith.subf
  // CHECK-NEXT: math.exp
  %sum = scf.for %i = %0 to %n step %1 iter_args(%s = %c) -> !t : i32 {
    %aa = arith.mulf %a, %a : !t
    %next = arith.addf %s, %aa : !t
    scf.yield %next : !t
  }
  %scaled = arith.mulf %sum, %b : !t
  %shifted = arith.subf %scaled, %c : !t
  %p = math.exp %shifted : !t
  "tile.store"(%p, %y, %0) {dims = [0]} : (!t, !view, i32) -> ()
  return
}
