// RUN: tile-opt %s --simplify --assign-layouts --route-operands --elect-leader | FileCheck %s

!halves = memref<?x?xf16, strided<[?, 1]>>
!scores = tensor<64x64xf32>
!acc = tensor<64x512xf32>

// Both warpgroups need the long dot's result. The row sums reach the second one after the loop.
// CHECK-LABEL: @a_long_dot
// CHECK: scf.for
// CHECK: %[[LEADS:.*]] = "tile.is_leader"
// CHECK: %[[LED:.*]]:2 = scf.if %[[LEADS]]
// CHECK: "tile.dot"
// CHECK: arith.truncf
// CHECK: } else {
// CHECK: %[[P:.*]] = "tile.move"(%[[LED]]#0) {by_leader}{{.*}} -> tensor<64x64xf16, #tile.shared
// CHECK: "tile.dot"(%[[P]],
// CHECK: scf.yield
// CHECK: "tile.move"{{.*}} {by_leader}{{.*}} -> tensor<64xf32, #tile.shared
func.func @a_long_dot(%v: !halves {tile.aligned}, %out: memref<?x?xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !scores
  %empty = arith.constant dense<0.0> : !acc
  %none = arith.constant dense<0.0> : tensor<64xf32>
  %q = "tile.load"(%v, %n, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x512xf16>
  %r:2 = scf.for %i = %c0 to %n step %c64 iter_args(%acc = %empty, %sums = %none) -> (!acc, tensor<64xf32>) : i32 {
    %k = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x512xf16>
    %t = "tile.transpose"(%k) {dims = [1, 0]} : (tensor<64x512xf16>) -> tensor<512x64xf16>
    %s = "tile.dot"(%q, %t, %zeros) : (tensor<64x512xf16>, tensor<512x64xf16>, !scores) -> !scores
    %p = arith.truncf %s : !scores to tensor<64x64xf16>
    %rows = "tile.reduce"(%s) {axis = 1, kind = "sum"} : (!scores) -> tensor<64xf32>
    %more = arith.addf %sums, %rows : tensor<64xf32>
    %next = "tile.dot"(%p, %k, %acc) : (tensor<64x64xf16>, tensor<64x512xf16>, !acc) -> !acc
    scf.yield %next, %more : !acc, tensor<64xf32>
  }
  %spread = "tile.broadcast"(%r#1) {dims = [0]} : (tensor<64xf32>) -> !acc
  %mean = arith.divf %r#0, %spread : !acc
  "tile.store"(%mean, %out, %c0, %c0) {dims = [0, 1]} : (!acc, memref<?x?xf32>, i32, i32) -> ()
  return
}

// A copy of this one costs less than passing it on.
// CHECK-LABEL: @a_short_dot
// CHECK-NOT: leader
func.func @a_short_dot(%v: !halves {tile.aligned}, %out: memref<?x?xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !scores
  %empty = arith.constant dense<0.0> : !acc
  %r = scf.for %i = %c0 to %n step %c64 iter_args(%acc = %empty) -> !acc : i32 {
    %q = "tile.load"(%v, %n, %i) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x64xf16>
    %k = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x512xf16>
    %s = "tile.dot"(%q, %q, %zeros) : (tensor<64x64xf16>, tensor<64x64xf16>, !scores) -> !scores
    %p = arith.truncf %s : !scores to tensor<64x64xf16>
    %next = "tile.dot"(%p, %k, %acc) : (tensor<64x64xf16>, tensor<64x512xf16>, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%r, %out, %c0, %c0) {dims = [0, 1]} : (!acc, memref<?x?xf32>, i32, i32) -> ()
  return
}
