// RUN: tile-opt %s --simplify --assign-layouts --route-operands --route-results | FileCheck %s

!halves = memref<?x?xf16>
!floats = memref<?x?xf32>
!strided = memref<?x?xf16, strided<[?, ?]>>
!six_axes = memref<?x?x?x?x?x?xf16>
!half = tensor<64x64xf16>
!acc = tensor<64x64xf32>
!tall = tensor<128x64xf32>

// The transpose only renames shared bytes. The result leaves in two panels of 128-byte rows.
// CHECK-LABEL: @tma
// CHECK-NOT: tile.remarks
// CHECK: %[[A:.*]] = "tile.load"{{.*}}route = "tma"{{.*}}#tile.shared
// CHECK-NEXT: %[[B:.*]] = "tile.transpose"(%[[A]]){{.*}} -> tensor<64x64xf16, #tile.shared
// CHECK: %[[C:.*]] = "tile.dot"(%[[A]], %[[B]],
// CHECK-NEXT: "tile.slice"(%[[C]]) {offsets = [0, 0]}
// CHECK-NEXT: %[[LEFT:.*]] = "tile.move"{{.*}} -> tensor<64x32xf32, #tile.shared
// CHECK: "tile.store"(%[[LEFT]],
// CHECK-NEXT: "tile.slice"(%[[C]]) {offsets = [0, 32]}
// CHECK-NEXT: %[[RIGHT:.*]] = "tile.move"
// CHECK: %[[COLUMN:.*]] = arith.addi %{{.*}}, %c32
// CHECK: "tile.store"(%[[RIGHT]], %arg1, %arg2, %[[COLUMN]])
func.func @tma(%v: !halves {tile.aligned}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %b = "tile.transpose"(%a) {dims = [1, 0]} : (!half) -> !half
  %c = "tile.dot"(%a, %b, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %i, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @no_contiguous_axis
// CHECK-SAME: threads copy this tile, not TMA: neither of its axes is contiguous in 'v'
// CHECK: "tile.load"{{.*}}route = "threads"{{.*}}#tile.shared
func.func @no_contiguous_axis(%v: !strided {tile.name = "v"}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!strided, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @unaligned_view
// CHECK-SAME: threads copy this tile, not TMA: the base, strides or rows of 'v' are not multiples of 16 bytes
// CHECK: "tile.load"{{.*}}route = "threads"{{.*}}#tile.shared
func.func @unaligned_view(%v: !halves {tile.name = "v"}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @six_axes
// CHECK-SAME: threads copy this tile, not TMA: 'v' has more than 5 axes
// CHECK: "tile.load"{{.*}}route = "threads"{{.*}}#tile.shared
func.func @six_axes(%v: !six_axes {tile.name = "v", tile.aligned}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %i, %i, %i, %i, %i, %c0) {dims = [4, 5]}
      : (!six_axes, i32, i32, i32, i32, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @unknown_offset
// CHECK-SAME: threads copy this tile, not TMA: its offset along the contiguous axis may not be a multiple of 16 bytes
// CHECK: "tile.load"{{.*}}route = "threads"{{.*}}#tile.shared
func.func @unknown_offset(%v: !halves {tile.aligned}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %i) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @promised_offset
// CHECK: "tile.load"{{.*}}route = "tma"
func.func @promised_offset(%v: !halves {tile.aligned}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %c8 = arith.constant 8 : i32
  %rest = arith.remsi %i, %c8 : i32
  %divides = arith.cmpi eq, %rest, %c0 : i32
  "tile.assume"(%divides) : (i1) -> ()
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %i) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @short_rows
// CHECK-SAME: threads copy this tile, not TMA: its rows are not a multiple of 32 bytes
// CHECK: "tile.load"{{.*}}route = "tma"{{.*}} -> tensor<64x64xf16
// CHECK: "tile.load"{{.*}}route = "threads"{{.*}} -> tensor<64x8xf16
func.func @short_rows(%v: !halves {tile.aligned}, %out: !floats) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : tensor<64x8xf32>
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %b = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<64x8xf16>
  %c = "tile.dot"(%a, %b, %zeros) : (!half, tensor<64x8xf16>, tensor<64x8xf32>) -> tensor<64x8xf32>
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (tensor<64x8xf32>, !floats, i32, i32) -> ()
  return
}

// CHECK-LABEL: @unaligned_output
// CHECK-SAME: threads store this tile, not TMA: the base, strides or rows of 'out' are not
// CHECK: %[[C:.*]] = "tile.dot"
// CHECK-NEXT: "tile.store"(%[[C]],
func.func @unaligned_output(%v: !halves {tile.aligned}, %out: !floats {tile.name = "out"}) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// Memory that may be both read and written stays with the math threads.
// CHECK-LABEL: @in_place
// CHECK: "tile.load"{{.*}} {dims = [0, 1]} : {{.*}}#tile.registers
// CHECK: %[[C:.*]] = arith.truncf
// CHECK-NEXT: "tile.store"(%[[C]],
func.func @in_place(%v: !halves {tile.aligned, tile.alias = 0},
                    %out: !halves {tile.aligned, tile.alias = 0}) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %c = "tile.dot"(%a, %a, %zeros) : (!half, !half, !acc) -> !acc
  %narrow = arith.truncf %c : !acc to !half
  "tile.store"(%narrow, %out, %c0, %c0) {dims = [0, 1]} : (!half, !halves, i32, i32) -> ()
  return
}

// A line that a loop of dots reads comes through a ring, and a block of additions leaves by TMA.
// CHECK-LABEL: @lines_and_additions
// CHECK: scf.for
// CHECK: %[[LINE:.*]] = "tile.load"{{.*}}route = "tma"{{.*}} -> tensor<64xf32, #tile.shared
// CHECK-NEXT: "tile.move"(%[[LINE]])
// CHECK: %[[SUM:.*]] = "tile.move"{{.*}} -> tensor<64x64xf32, #tile.shared
// CHECK-NEXT: "tile.store"(%[[SUM]], %arg2, {{.*}}) {adds, dims = [0, 1]}
// CHECK-NOT: tile.atomic_add
func.func @lines_and_additions(%v: !halves {tile.aligned}, %x: !floats {tile.aligned},
                               %out: !floats {tile.aligned}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %count = "tile.iota"() {axis = 0} : () -> tensor<64xi32>
  %rows = "tile.broadcast"(%count) {dims = [0]} : (tensor<64xi32>) -> tensor<64x64xi32>
  %columns = "tile.broadcast"(%count) {dims = [1]} : (tensor<64xi32>) -> tensor<64x64xi32>
  scf.for %i = %c0 to %n step %c1 : i32 {
    %line = "tile.load"(%x, %i, %c0) {dims = [1]} : (!floats, i32, i32) -> tensor<64xf32>
    %start = "tile.broadcast"(%line) {dims = [1]} : (tensor<64xf32>) -> !acc
    %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
    %c = "tile.dot"(%a, %a, %start) : (!half, !half, !acc) -> !acc
    "tile.atomic_add"(%c, %out, %rows, %columns)
        : (!acc, !floats, tensor<64x64xi32>, tensor<64x64xi32>) -> ()
  }
  return
}

// Threads scale the first operand. It still arrives by TMA, and the dot reads the second from there.
// CHECK-LABEL: @prepared
// CHECK-NOT: tile.remarks
// CHECK: %[[A:.*]] = "tile.load"{{.*}}route = "tma"{{.*}}#tile.shared
// CHECK-NEXT: "tile.move"(%[[A]]){{.*}} -> tensor<64x64xf16, #tile.registers
// CHECK: %[[SQUARES:.*]] = arith.mulf
// CHECK: "tile.dot"(%[[SQUARES]], %[[A]],
func.func @prepared(%v: !halves {tile.aligned}, %out: !floats {tile.aligned}, %i: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
  %squares = arith.mulf %a, %a : !half
  %c = "tile.dot"(%squares, %a, %zeros) : (!half, !half, !acc) -> !acc
  "tile.store"(%c, %out, %i, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// With a load role, async copies bring a strided line and a scalar, which the loop reads first.
// CHECK-LABEL: @scales_beside_a_dot
// CHECK: scf.for
// CHECK-NEXT: "tile.load"(%arg1, {{.*}}route = "direct"{{.*}} -> tensor<128xf32, #tile.shared
// CHECK: "tile.load"(%arg1, {{.*}}route = "direct"{{.*}} -> tensor<1xf32, #tile.shared
// CHECK: "tile.load"(%arg0, {{.*}}route = "tma"
func.func @scales_beside_a_dot(%v: !halves {tile.aligned}, %s: !floats, %out: !floats {tile.aligned}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zeros = arith.constant dense<0.0> : !tall
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%sums = %zeros) -> !tall : i32 {
    %a = "tile.load"(%v, %i, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> tensor<128x64xf16>
    %b = "tile.load"(%v, %n, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !half
    %piece = "tile.dot"(%a, %b, %zeros) : (tensor<128x64xf16>, !half, !tall) -> !tall
    %line = "tile.load"(%s, %c0, %i) {dims = [0]} : (!floats, i32, i32) -> tensor<128xf32>
    %scalar = "tile.load"(%s, %n, %i) {dims = []} : (!floats, i32, i32) -> f32
    %by_row = "tile.broadcast"(%line) {dims = [0]} : (tensor<128xf32>) -> !tall
    %by_step = "tile.broadcast"(%scalar) {dims = []} : (f32) -> !tall
    %scaled = arith.mulf %piece, %by_row : !tall
    %next = math.fma %scaled, %by_step, %sums : !tall
    scf.yield %next : !tall
  }
  "tile.store"(%total, %out, %c0, %c0) {dims = [0, 1]} : (!tall, !floats, i32, i32) -> ()
  return
}
