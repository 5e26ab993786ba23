// RUN: tile-opt %s --split-input-file --halve-programs | FileCheck %s

!view = memref<?x?xf32>

// CHECK-LABEL: @product
// CHECK: %[[GRID:.*]]:2 = "tile.program_id"(%c2_i32, %arg3)
// CHECK: %[[FIRST:.*]] = arith.muli %[[GRID]]#0, %c64_i32
// CHECK: %[[ROW:.*]] = arith.addi %[[FIRST]], %[[GRID]]#1
// CHECK: "tile.load"(%arg0, %[[ROW]], %arg3) {dims = [0, 1]} {{.*}} -> tensor<64x16xf32>
// CHECK: "tile.load"(%arg1, %arg3, %arg3) {dims = [0, 1], tile.common} {{.*}} -> tensor<16x8xf32>
// CHECK: %[[COLUMN:.*]] = arith.addi %[[FIRST]], %[[GRID]]#1
// CHECK: "tile.store"(%{{.*}}, %arg2, %arg3, %[[COLUMN]]) {dims = [1, 0]} : (tensor<64x8xf32>
func.func @product(%a: !view, %b: !view, %out: !view, %n: i32) {
  %i = "tile.program_id"(%n) : (i32) -> i32
  %x = "tile.load"(%a, %i, %n) {dims = [0, 1]} : (!view, i32, i32) -> tensor<128x16xf32>
  %y = "tile.load"(%b, %n, %n) {dims = [0, 1]} : (!view, i32, i32) -> tensor<16x8xf32>
  %zero = arith.constant dense<0.0> : tensor<128x8xf32>
  %z = "tile.dot"(%x, %y, %zero) : (tensor<128x16xf32>, tensor<16x8xf32>, tensor<128x8xf32>) -> tensor<128x8xf32>
  "tile.store"(%z, %out, %n, %i) {dims = [1, 0]} : (tensor<128x8xf32>, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>

// One half could overwrite what the other has yet to read.
// CHECK-LABEL: @in_place
// CHECK-SAME: pairs declined: a write must
// CHECK-NOT: tile.program_id
func.func @in_place(%a: !view, %b: !view, %m: i32, %n: i32) {
  %x = "tile.load"(%a, %m, %n) {dims = [0, 1]} : (!view, i32, i32) -> tensor<128x16xf32>
  %y = "tile.load"(%b, %n, %n) {dims = [0, 1]} : (!view, i32, i32) -> tensor<16x8xf32>
  %zero = arith.constant dense<0.0> : tensor<128x8xf32>
  %z = "tile.dot"(%x, %y, %zero) : (tensor<128x16xf32>, tensor<16x8xf32>, tensor<128x8xf32>) -> tensor<128x8xf32>
  "tile.store"(%z, %a, %n, %n) {dims = [0, 1]} : (tensor<128x8xf32>, !view, i32, i32) -> ()
  return
}
