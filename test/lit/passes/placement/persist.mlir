// The second --persist must find nothing to do.
// RUN: tile-opt %s --persist --persist | FileCheck %s --implicit-check-not=tile.program_id \
// RUN:   --implicit-check-not=tile.worker --implicit-check-not=scf.for

!view = memref<?x?xf32>

// The extents stay outside the loop, and a negative one counts as 0. The first axis varies
// fastest, and alternates between its two ends.
// CHECK-LABEL: @grid
// CHECK: %[[DIM:.*]] = "tile.dim"
// CHECK: %[[ROWS:.*]] = arith.maxsi %[[DIM]], %c0
// CHECK: %[[COLUMNS:.*]] = arith.maxsi %arg1, %c0
// CHECK: "tile.assume"({{.*}}) {enforced}
// CHECK: arith.muli %[[ROWS]], %[[COLUMNS]]
// CHECK: "tile.worker"
// CHECK: scf.for
// CHECK: %[[FIRST:.*]] = arith.remui %[[NUMBER:.*]], %[[ROWS]]
// CHECK: %[[J:.*]] = arith.divui %[[NUMBER]], %[[ROWS]]
// CHECK: %[[INWARDS:.*]] = arith.shrui %[[FIRST]], %c1
// CHECK: %[[LAST:.*]] = arith.subi %[[ROWS]], %c1
// CHECK: %[[FROM_END:.*]] = arith.subi %[[LAST]], %[[INWARDS]]
// CHECK: %[[I:.*]] = arith.select %{{.*}}, %[[FROM_END]], %[[INWARDS]]
// CHECK: "tile.store"(%arg2, %arg0, %[[I]], %[[J]])
// CHECK-NEXT: } {tile.programs}
func.func @grid(%v: !view, %columns: i32, %x: f32) {
  %rows = "tile.dim"(%v) {axis = 0} : (!view) -> i32
  %i, %j = "tile.program_id"(%rows, %columns) : (i32, i32) -> (i32, i32)
  "tile.store"(%x, %v, %i, %j) {dims = []} : (f32, !view, i32, i32) -> ()
  return
}

// One program is dealt like any other number, so that only one worker runs it.
// CHECK-LABEL: @no_grid
// CHECK: "tile.worker"
// CHECK: scf.for
// CHECK: "tile.store"
// CHECK-NEXT: } {tile.programs}
func.func @no_grid(%v: !view, %i: i32, %x: f32) {
  "tile.store"(%x, %v, %i, %i) {dims = []} : (f32, !view, i32, i32) -> ()
  return
}

// These dots cost the same along the first axis, so neighbouring workers take neighbours.
// CHECK-LABEL: @in_order
// CHECK: %[[WORKER:.*]]:2 = "tile.worker"
// CHECK: scf.for %[[I:.*]] = %[[WORKER]]#0 to %{{.*}} step %[[WORKER]]#1
// CHECK-NEXT: "tile.load"(%arg0, %[[I]], %[[I]])
func.func @in_order(%v: !view, %n: i32) {
  %i = "tile.program_id"(%n) : (i32) -> i32
  %a = "tile.load"(%v, %i, %i) {dims = [0, 1]} : (!view, i32, i32) -> tensor<8x8xf32>
  %r = "tile.dot"(%a, %a, %a) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  "tile.store"(%r, %v, %i, %i) {dims = [0, 1]} : (tensor<8x8xf32>, !view, i32, i32) -> ()
  return
}
