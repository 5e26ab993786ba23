// RUN: tile-opt %s --fold-masks | FileCheck %s

// Both operands are cut off at the width of %a, which says nothing new of %a itself.
// CHECK-LABEL: func.func @ragged
// CHECK: %[[A:.*]] = "tile.load"(%arg0, {{.*}}) {dims = [0, 1]}
// CHECK: %[[B:.*]] = "tile.load"(%arg1, {{.*}}) {clipped = 0 : i64, dims = [0, 1]}
// CHECK: "tile.dot"(%[[A]], %[[B]],
!view = memref<?x?xf16, strided<[?, 1]>>
func.func @ragged(%a: !view, %b: !view, %out: memref<?x?xf32, strided<[?, 1]>>) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : tensor<64x64xf16>
  %acc = arith.constant dense<0.0> : tensor<64x64xf32>
  %width = "tile.dim"(%a) {axis = 1} : (!view) -> i32
  %stop = "tile.broadcast"(%width) {dims = []} : (i32) -> tensor<64xi32>
  %k = "tile.iota"() {axis = 0} : () -> tensor<64xi32>
  %inside = arith.cmpi slt, %k, %stop : tensor<64xi32>
  %columns = "tile.broadcast"(%inside) {dims = [1]} : (tensor<64xi1>) -> tensor<64x64xi1>
  %rows = "tile.broadcast"(%inside) {dims = [0]} : (tensor<64xi1>) -> tensor<64x64xi1>
  %x = "tile.load"(%a, %c0, %c0) {dims = [0, 1]} : (!view, i32, i32) -> tensor<64x64xf16>
  %y = "tile.load"(%b, %c0, %c0) {dims = [0, 1]} : (!view, i32, i32) -> tensor<64x64xf16>
  %left = arith.select %columns, %x, %zeros : tensor<64x64xi1>, tensor<64x64xf16>
  %right = arith.select %rows, %y, %zeros : tensor<64x64xi1>, tensor<64x64xf16>
  %sum = "tile.dot"(%left, %right, %acc) : (tensor<64x64xf16>, tensor<64x64xf16>, tensor<64x64xf32>) -> tensor<64x64xf32>
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (tensor<64x64xf32>, memref<?x?xf32, strided<[?, 1]>>, i32, i32) -> ()
  return
}
