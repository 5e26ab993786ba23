// RUN: tile-opt %s --simplify --assign-layouts --route-operands --schedule | FileCheck %s

// Tiles are waited for, and scales read, between the last iteration's dot and its wait.
// CHECK: "tile.load"(%arg1, {{.*}} tile.wait = [0, 2]
// CHECK: "tile.move"{{.*}}tile.order = 2 : i64, tile.stage = 0
// CHECK: "tile.load"(%arg0, {{.*}} tile.wait = [0, 2]
// CHECK: "tile.dot"{{.*}}tile.order = 1 : i64, tile.stage = 1 : i64, tile.wait = [1, 3]
// CHECK: tile.recipes = {{..}}"await_ahead"
// CHECK-NOT: turns
!halves = memref<?x?xf16>
!floats = memref<?x?xf32>
!sums = tensor<128x64xf32>
func.func @scaled(%v: !halves {tile.aligned}, %s: !floats, %out: !floats {tile.aligned}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zeros = arith.constant dense<0.0> : !sums
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%sums = %zeros) -> !sums : i32 {
    %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<128x64xf16>
    %b = "tile.load"(%v, %n, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x64xf16>
    %piece = "tile.dot"(%a, %b, %zeros) : (tensor<128x64xf16>, tensor<64x64xf16>, !sums) -> !sums
    %line = "tile.load"(%s, %c0, %i) {dims = [0]} : (!floats, i32, i32) -> tensor<128xf32>
    %by_row = "tile.broadcast"(%line) {dims = [0]} : (tensor<128xf32>) -> !sums
    %next = math.fma %piece, %by_row, %sums : !sums
    scf.yield %next : !sums
  }
  "tile.store"(%total, %out, %c0, %c0) {dims = [0, 1]} : (!sums, !floats, i32, i32) -> ()
  return
}
