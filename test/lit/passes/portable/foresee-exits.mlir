// RUN: tile-opt %s --foresee-exits | FileCheck %s

!rows = memref<?x?xf32>
!row = tensor<256xf32>

// A loop of scalars counts the iterations, and the loop that works no longer stops.
// CHECK-LABEL: @by_scalars
// CHECK: %[[COUNT:.*]] = scf.for
// CHECK-NOT: tensor
// CHECK: "tile.stop"
// CHECK: scf.for {{.*}} to %[[COUNT]]
// CHECK-NOT: "tile.stop"
func.func @by_scalars(%x: !rows, %marks: memref<?xi1>, %out: !rows, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %i = %c0 to %n step %c1 : i32 {
    %t = "tile.load"(%x, %i, %c0) {dims = [1]} : (!rows, i32, i32) -> !row
    "tile.store"(%t, %out, %i, %c0) {dims = [1]} : (!row, !rows, i32, i32) -> ()
    %last = "tile.load"(%marks, %i) {dims = []} : (memref<?xi1>, i32) -> i1
    "tile.stop"(%last) : (i1) -> ()
  }
  return
}

// CHECK-LABEL: @by_a_tile
// CHECK: scf.for {{.*}} iter_args(%[[DONE:.*]] = %false)
// CHECK-NEXT: "tile.load"
// CHECK-NEXT: scf.if %[[DONE]]
// CHECK: else
// CHECK: "tile.store"
// CHECK: "tile.stop"({{.*}}) {idle}
func.func @by_a_tile(%x: !rows, %out: !rows, %n: i32, %limit: f32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %i = %c0 to %n step %c1 : i32 {
    %t = "tile.load"(%x, %i, %c0) {dims = [1]} : (!rows, i32, i32) -> !row
    "tile.store"(%t, %out, %i, %c0) {dims = [1]} : (!row, !rows, i32, i32) -> ()
    %sum = "tile.reduce"(%t) {axis = 0, kind = "sum"} : (!row) -> f32
    %last = arith.cmpf ogt, %sum, %limit : f32
    "tile.stop"(%last) : (i1) -> ()
  }
  return
}

// The last iteration loads another row than one that went on would, so nothing is fetched ahead.
// CHECK-LABEL: @after_a_guard
// CHECK: %[[EITHER:.*]]:2 = scf.if
// CHECK: "tile.load"(%{{.*}}, %[[EITHER]]#1,
func.func @after_a_guard(%x: !rows, %out: !rows, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %true = arith.constant true
  %false = arith.constant false
  scf.for %i = %c0 to %n step %c1 : i32 {
    %mark = "tile.load"(%out, %i, %c0) {dims = []} : (!rows, i32, i32) -> f32
    %is_nan = arith.cmpf uno, %mark, %mark : f32
    %last, %row = scf.if %is_nan -> (i1, i32) {
      scf.yield %true, %n : i1, i32
    } else {
      scf.yield %false, %i : i1, i32
    }
    %t = "tile.load"(%x, %row, %c0) {dims = [1]} : (!rows, i32, i32) -> !row
    "tile.store"(%t, %out, %i, %c0) {dims = [1]} : (!row, !rows, i32, i32) -> ()
    "tile.stop"(%last) : (i1) -> ()
  }
  return
}
