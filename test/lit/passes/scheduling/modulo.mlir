// RUN: tile-opt %s --decompose --simplify --assign-layouts --route-operands \
// RUN:   --schedule="candidate=1" --bufferize --split-roles --expand --allocate --count-waits | FileCheck %s

!halves = memref<?x?xf16, strided<[?, 1]>>
!floats = memref<?x?xf32>
!a = tensor<64x128xf16>
!b = tensor<128x128xf16>
!acc = tensor<64x128xf32>
!rows = tensor<64xf32>

// With one warpgroup, the softmax can only run under the last iteration's second dot.
// CHECK-LABEL: @softmax_under_a_dot
// CHECK: "tile.dot_wait"
// CHECK: scf.for
// CHECK: "tile.dot_issue"
// CHECK: %[[VALUES:.*]] = "tile.dot_issue"
// CHECK-NOT: {pending = 0
// CHECK: "tile.shifted_exp2"
// CHECK: "tile.dot_wait"(%[[VALUES]]) {pending = 0
// CHECK: tile.steady
func.func @softmax_under_a_dot(%v: !halves {tile.aligned}, %out: !floats, %n: i32, %scale: f32) {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %none = arith.constant dense<0.0> : !rows
  %q = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %r:3 = scf.for %k = %c0 to %n step %c128 iter_args(%acc = %zeros, %top = %none, %sum = %none) -> (!acc, !rows, !rows) : i32 {
    %keys = "tile.load"(%v, %k, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %values = "tile.load"(%v, %k, %c128) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %s = "tile.dot"(%q, %keys, %zeros) : (!a, !b, !acc) -> !acc
    %p:4 = "tile.online_softmax"(%s, %top, %sum, %scale) : (!acc, !rows, !rows, f32) -> (!acc, !rows, !rows, !rows)
    %narrow = arith.truncf %p#0 : !acc to !a
    %factor = "tile.broadcast"(%p#3) {dims = [0]} : (!rows) -> !acc
    %scaled = arith.mulf %acc, %factor : !acc
    %next = "tile.dot"(%narrow, %values, %scaled) : (!a, !b, !acc) -> !acc
    scf.yield %next, %p#1, %p#2 : !acc, !rows, !rows
  }
  "tile.store"(%r#0, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

!tall = tensor<128x64xf16>
!square = tensor<64x64xf16>
!scores = tensor<128x64xf32>

// A dot that needs both warpgroups' parts of a tile takes it from a ring, an iteration later.
// CHECK-LABEL: @a_tile_for_both_warpgroups
// CHECK: %[[RING:.*]] = "tile.ring"() {{.*}}depth = 2{{.*}}route = "registers"
// CHECK: "tile.fill"(%[[RING]]
// CHECK: scf.for
// CHECK: "tile.await"(%[[RING]]
// CHECK: "tile.fill"(%[[RING]]
// CHECK: tile.steady
// CHECK: "tile.await"(%[[RING]]
func.func @a_tile_for_both_warpgroups(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %zeros = arith.constant dense<0.0> : !scores
  %k = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !tall
  %r:2 = scf.for %m = %c0 to %n step %c128 iter_args(%a = %zeros, %b = %zeros) -> (!scores, !scores) : i32 {
    %q = "tile.load"(%v, %m, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !square
    %w = "tile.load"(%v, %m, %c128) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<128x128xf16>
    %s = "tile.dot"(%k, %q, %zeros) : (!tall, !square, !scores) -> !scores
    %narrow = arith.truncf %s : !scores to !tall
    %own = "tile.dot"(%narrow, %q, %a) : (!tall, !square, !scores) -> !scores
    %whole = "tile.dot"(%w, %narrow, %b) : (tensor<128x128xf16>, !tall, !scores) -> !scores
    scf.yield %own, %whole : !scores, !scores
  }
  %sum = arith.addf %r#0, %r#1 : !scores
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!scores, !floats, i32, i32) -> ()
  return
}
