// Every op, at each level, prints as text that parses back to the same text.
// RUN: tile-opt %s --split-input-file -o %t
// RUN: FileCheck %s < %t
// RUN: tile-opt %t --split-input-file | diff %t -

!view = memref<?x8xf32, strided<[?, 1]>>
!t = tensor<4x8xf32>
!row = tensor<4xf32>
!index = tensor<4x8xi32>

// CHECK-LABEL: func.func @portable
// CHECK-SAME: {tile.alias = 0 : i64, tile.aligned, tile.example = [5, 8], tile.name = "v"}
func.func @portable(
    %v: !view {tile.name = "v", tile.aligned, tile.alias = 0, tile.example = [5, 8]},
    %repeated: memref<4xi8, strided<[0]>>,
    %c: i1 {tile.example = true},
    %x: f32 {tile.example = 0.5, other.dialect = "is let be"}) {
  %one = arith.constant 1 : i32
  %n = "tile.dim"(%v) {axis = 0} : (!view) -> i32
  %blocks = arith.ceildivsi %n, %one : i32
  // CHECK: %{{.*}}:2 = "tile.program_id"
  %i, %j = "tile.program_id"(%blocks, %one) : (i32, i32) -> (i32, i32)
  "tile.assume"(%c) : (i1) -> ()
  // CHECK: "tile.load"{{.*}} {dims = []} {{.*}} -> f32
  %scalar = "tile.load"(%v, %i, %j) {dims = []} : (!view, i32, i32) -> f32
  %t = "tile.load"(%v, %i, %j) {dims = [0, 1]} : (!view, i32, i32) -> !t
  %iota = "tile.iota"() {axis = 1} : () -> !index
  %g = "tile.gather"(%v, %iota, %iota) : (!view, !index, !index) -> !t
  // CHECK: arith.select %arg2, {{.*}} : tensor<4x8xf32>
  %either = arith.select %c, %t, %g : !t
  %flipped = "tile.transpose"(%either) {dims = [1, 0]} : (!t) -> tensor<8x4xf32>
  %corner = "tile.slice"(%flipped) {offsets = [4, 0]} : (tensor<8x4xf32>) -> tensor<4x4xf32>
  %cube = "tile.reshape"(%t) : (!t) -> tensor<2x2x1x8xf32>
  %top = "tile.reduce"(%t) {axis = 1, kind = "max"} : (!t) -> !row
  %all = "tile.reduce"(%top) {axis = 0, kind = "sum"} : (!row) -> f32
  %sum = scf.for %k = %i to %n step %j iter_args(%acc = %t) -> !t : i32 {
    // CHECK: "tile.dot"{{.*}} {tile.order = 1 : i64, tile.stage = 0 : i64, tile.wait = [1, 2]}
    %next = "tile.dot"(%corner, %t, %acc) {tile.stage = 0, tile.order = 1, tile.wait = [1, 2]}
        : (tensor<4x4xf32>, !t, !t) -> !t
    scf.yield %next : !t
  // CHECK: } {tile.stagger = "turns"}
  } {tile.stagger = "turns"}
  // CHECK: %{{.*}}:4 = "tile.online_softmax"
  %p:4 = "tile.online_softmax"(%sum, %top, %top, %x) : (!t, !row, !row, f32) -> (!t, !row, !row, !row)
  %shift = "tile.broadcast"(%p#1) {dims = [0]} : (!row) -> !t
  %e = "tile.shifted_exp2"(%p#0, %shift, %scalar) : (!t, !t, f32) -> !t
  "tile.scatter"(%e, %v, %iota, %iota) : (!t, !view, !index, !index) -> ()
  "tile.atomic_add"(%e, %v, %iota, %iota) : (!t, !view, !index, !index) -> ()
  "tile.store"(%all, %v, %i, %j) {dims = []} : (f32, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xbf16>
!q = tensor<128x64xbf16, #tile.shared<"128o64, 64o1; xor 3 3 3">>
!k = tensor<176x64xbf16, #tile.shared<"176o64, 64o1; xor 3 3 3">>
!kt = tensor<64x176xbf16, #tile.shared<"64o1, 176o64; xor 3 3 3">>
!scores = tensor<128x176xf32, #tile.registers<"8w1 2r2 8l4, 22r4 4l1 2r1">>
!p = tensor<128x176xbf16, #tile.registers<"8w1 2r2 8l4, 22r4 4l1 2r1">>
!out = tensor<128x64xf32, #tile.registers<"8w1 2r2 8l4, 8r4 4l1 2r1">>
!renamed = tensor<128x64xf32, #tile.registers<"8w1 2r1 8l4, 8r4 4l1 2r2">>
!row = tensor<128xf32, #tile.registers<"8w1 2r1 8l4">>

// CHECK-LABEL: func.func @placed
func.func @placed(%v: !view {tile.aligned}, %i: i32)
    attributes {tile.level = "placed", tile.target = "sm_90a", tile.warps = 8} {
  %zero = arith.constant 0.0 : f32
  %zeros = "tile.broadcast"(%zero) {dims = []} : (f32) -> !scores
  %q = "tile.load"(%v, %i, %i) {dims = [0, 1], route = "tma", tile.depth = 2, tile.role = "load"}
      : (!view, i32, i32) -> !q
  %k = "tile.load"(%v, %i, %i) {dims = [0, 1], route = "threads"} : (!view, i32, i32) -> !k
  // CHECK: "tile.transpose"{{.*}} -> tensor<64x176xbf16, #tile.shared<"64o1, 176o64; xor 3 3 3">>
  %kt = "tile.transpose"(%k) {dims = [1, 0]} : (!k) -> !kt
  // CHECK: "tile.dot"{{.*}} -> tensor<128x176xf32, #tile.registers<"8w1 2r2 8l4, 22r4 4l1 2r1">>
  %s = "tile.dot"(%q, %kt, %zeros) {instruction = "wgmma"} : (!q, !kt, !scores) -> !scores
  %slow = "tile.dot"(%q, %kt, %s) {instruction = "fma"} : (!q, !kt, !scores) -> !scores
  %top = "tile.reduce"(%s) {axis = 1, kind = "max"} : (!scores) -> !row
  %wide = "tile.broadcast"(%top) {dims = [0]} : (!row) -> !out
  %part = "tile.slice"(%s) {offsets = [0, 112]} : (!scores) -> !out
  %flat = "tile.reshape"(%top) : (!row) -> tensor<1x8x16xf32, #tile.registers<"1, 8w1, 2r1 8l4">>
  %p = arith.truncf %s : !scores to !p
  %o = "tile.dot"(%p, %k, %wide) {instruction = "wgmma"} : (!p, !k, !out) -> !out
  %renamed = "tile.move"(%o) : (!out) -> !renamed
  %read = "tile.slice"(%k) {offsets = [3, 5]} : (!k) -> tensor<8x3xbf16, #tile.registers<"8l1, 3r1">>
  "tile.store"(%q, %v, %i, %i) {dims = [0, 1]} : (!q, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf16>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!half = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>

// CHECK-LABEL: func.func @buffered
func.func @buffered(%v: !view {tile.aligned}) attributes {
    tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.load_warps = 4,
    tile.shared_bytes = 24608, tile.remarks = ["line 1: none"]} {
  %i, %count = "tile.worker"() : () -> (i32, i32)
  // CHECK: "tile.ring"() {barriers = 24576 : i64, depth = 2 : i64, {{.*}} -> !tile.slots
  %ring = "tile.ring"()
      {tile = !panel, depth = 2, route = "tma", offset = 0, pitch = 8192, barriers = 24576}
      : () -> !tile.slots
  %loads = "tile.in_role"() {role = "load"} : () -> i1
  scf.if %loads {
    "tile.set_registers"() {count = 24} : () -> ()
    "tile.acquire"(%ring, %i) : (!tile.slots, i32) -> ()
    "tile.copy_in"(%ring, %i, %v, %i, %i) {dims = [0, 1]} : (!tile.slots, i32, !view, i32, i32) -> ()
    "tile.publish"(%ring, %i) : (!tile.slots, i32) -> ()
  } else {
    %zeros = arith.constant dense<0.0> : !acc
    %a = "tile.await"(%ring, %i) : (!tile.slots, i32) -> !panel
    // CHECK: scf.for {{.*}} -> (tensor<64x64xf16, #tile.shared
    %last, %sum = scf.for %n = %i to %count step %count
        iter_args(%b = %a, %acc = %zeros) -> (!panel, !acc) : i32 {
      "tile.take_turn"() : () -> ()
      %once = "tile.dot_issue"(%a, %b, %acc) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
      %twice = "tile.dot_issue"(%a, %b, %once) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
      "tile.pass_turn"() : () -> ()
      scf.yield %b, %twice : !panel, !acc
    } {tile.programs}
    // CHECK: "tile.dot_wait"{{.*}} {pending = 0 : i64}
    %done = "tile.dot_wait"(%sum) {pending = 0} : (!acc) -> !acc
    "tile.hold"(%last) : (!panel) -> ()
    "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
    %half = arith.truncf %done : !acc to !half
    %staged = "tile.move"(%half) {offset = 16384} : (!half) -> !panel
    "tile.fence"() : () -> ()
    "tile.barrier"() {scope = "warp"} : () -> ()
    "tile.copy_out"(%staged, %v, %i, %i) {dims = [0, 1]} : (!panel, !view, i32, i32) -> ()
    "tile.copy_wait"() {pending = 0} : () -> ()
  }
  return
}
