// RUN: tile-opt %s --simplify --assign-layouts --route-operands --unroll-loops | FileCheck %s

!rows = memref<?x?xf32>
!line = tensor<128xf32>

// CHECK-LABEL: @recurrence
// CHECK: %[[GROUPS:.*]] = scf.for
// CHECK-COUNT-8: "tile.load"
// CHECK-NOT: "tile.load"
// CHECK: scf.for {{.*}} = %[[GROUPS]])
// CHECK: "tile.load"
// CHECK-NOT: "tile.load"
func.func @recurrence(%v: !rows {tile.aligned}, %out: !rows, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zeros = arith.constant dense<0.0> : !line
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%acc = %zeros) -> !line : i32 {
    %row = "tile.load"(%v, %i, %c0) {dims = [1]} : (!rows, i32, i32) -> !line
    %next = arith.addf %acc, %row : !line
    scf.yield %next : !line
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [1]} : (!line, !rows, i32, i32) -> ()
  return
}

// Loads of what the loop writes could not go early.
// CHECK-LABEL: @in_place
// CHECK: "tile.load"
// CHECK-NOT: "tile.load"
func.func @in_place(%v: !rows {tile.aligned}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %i = %c0 to %n step %c1 : i32 {
    %row = "tile.load"(%v, %i, %c0) {dims = [1]} : (!rows, i32, i32) -> !line
    "tile.store"(%row, %v, %n, %c0) {dims = [1]} : (!line, !rows, i32, i32) -> ()
  }
  return
}
