// RUN: tile-opt %s --split-input-file --verify-diagnostics

// Rings, dots in flight and roles.

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!fragment = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
func.func @asynchronous_dot()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %fragment = arith.constant dense<0.0> : !fragment
  %acc = arith.constant dense<0.0> : !acc
  %panel = "tile.move"(%fragment) : (!fragment) -> !panel
  // expected-error @below {{wgmma is asynchronous; use tile.dot_issue}}
  %0 = "tile.dot"(%panel, %panel, %acc) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!fragment = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
func.func @synchronous_issue()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %fragment = arith.constant dense<0.0> : !fragment
  %acc = arith.constant dense<0.0> : !acc
  %panel = "tile.move"(%fragment) : (!fragment) -> !panel
  // expected-error @below {{fma is synchronous; use tile.dot}}
  %0 = "tile.dot_issue"(%panel, %panel, %acc) {instruction = "fma"} : (!panel, !panel, !acc) -> !acc
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!plain = tensor<64x64xf16, #tile.shared<"64o64, 64o1">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!fragment = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
func.func @issue_layout()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %fragment = arith.constant dense<0.0> : !fragment
  %acc = arith.constant dense<0.0> : !acc
  %panel = "tile.move"(%fragment) : (!fragment) -> !panel
  %plain = "tile.move"(%fragment) : (!fragment) -> !plain
  // expected-error @below {{wgmma reads b in swizzled panels}}
  %0 = "tile.dot_issue"(%panel, %plain, %acc) {instruction = "wgmma"} : (!panel, !plain, !acc) -> !acc
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!fragment = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
func.func @use_in_flight()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %fragment = arith.constant dense<0.0> : !fragment
  %acc = arith.constant dense<0.0> : !acc
  %panel = "tile.move"(%fragment) : (!fragment) -> !panel
  // expected-error @below {{arith.negf uses the result while it is in flight}}
  %0 = "tile.dot_issue"(%panel, %panel, %acc) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
  %1 = arith.negf %0 : !acc
  return
}

// -----

!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!blocked = tensor<64x64xf32, #tile.registers<"4w1 16r2, 32l1 2r1">>
func.func @wait_layout()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %acc = arith.constant dense<0.0> : !acc
  // expected-error @below {{each tile must have the layout}}
  %0 = "tile.dot_wait"(%acc) : (!acc) -> !blocked
  return
}

// -----

!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
func.func @wait_pending()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %acc = arith.constant dense<0.0> : !acc
  // expected-error @below {{pending must be an integer from 0}}
  %0 = "tile.dot_wait"(%acc) {pending = -1} : (!acc) -> !acc
  return
}

// -----

func.func @copy_wait_pending()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{needs the attribute pending}}
  "tile.copy_wait"() : () -> ()
  return
}

// -----

func.func @hold_scalar(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{the operand must be a tile}}
  "tile.hold"(%i) : (i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
!shared = tensor<4x32xf32, #tile.shared<"4o32, 32o1">>
func.func @load_into_shared(%v: !view, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{buffered IR fills shared memory with tile.copy_in}}
  %0 = "tile.load"(%v, %i, %i) {dims = [0, 1], route = "tma"} : (!view, i32, i32) -> !shared
  return
}

// -----

!view = memref<?x?xf32>
!rows = tensor<4x32xf32, #tile.registers<"4w1, 32l1">>
!shared = tensor<4x32xf32, #tile.shared<"4o32, 32o1">>
func.func @store_from_shared(%v: !view, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %rows = arith.constant dense<0.0> : !rows
  %shared = "tile.move"(%rows) : (!rows) -> !shared
  // expected-error @below {{buffered IR stores from shared memory with tile.copy_out}}
  "tile.store"(%shared, %v, %i, %i) {dims = [0, 1]} : (!shared, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
!rows = tensor<4x32xf32, #tile.registers<"4w1, 32l1">>
func.func @copy_out_of_registers(%v: !view, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %rows = arith.constant dense<0.0> : !rows
  // expected-error @below {{the tile must be in shared memory}}
  "tile.copy_out"(%rows, %v, %i, %i) {dims = [0, 1]} : (!rows, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
func.func @copy_out_slabs(%v: !view, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %six = arith.constant dense<0.0> : tensor<6xf32, #tile.registers<"6r1">>
  %s = "tile.move"(%six) : (tensor<6xf32, #tile.registers<"6r1">>) -> tensor<6xf32, #tile.shared<"6o1">>
  // expected-error @below {{6 rows do not divide into a slab for each of 4 warps}}
  "tile.copy_out"(%s, %v, %i, %i) {dims = [1]} : (tensor<6xf32, #tile.shared<"6o1">>, !view, i32, i32) -> ()
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_in_branch(%c: i1)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  scf.if %c {
    // expected-error @below {{must be outside any loop or branch}}
    %0 = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  }
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_type()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{the result must be !tile.slots}}
  %0 = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> i32
  return
}

// -----

func.func @ring_tile_kind()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{tile must be a type}}
  %0 = "tile.ring"() {tile = 4, depth = 2, route = "tma"} : () -> !tile.slots
  return
}

// -----

!rows = tensor<4x32xf32, #tile.registers<"4w1, 32l1">>
func.func @ring_of_registers()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{a slot holds a tile with a shared layout}}
  %0 = "tile.ring"() {tile = !rows, depth = 2, route = "tma"} : () -> !tile.slots
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_depth()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{depth must be an integer from 1 to 64}}
  %0 = "tile.ring"() {tile = !panel, depth = 0, route = "tma"} : () -> !tile.slots
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_pitch()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{slots of 8192 bytes overlap at a pitch of 1024}}
  %0 = "tile.ring"() {tile = !panel, depth = 2, route = "tma", pitch = 1024} : () -> !tile.slots
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_past_the_end()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{reaches byte 245760 of shared memory}}
  %0 = "tile.ring"() {tile = !panel, depth = 30, route = "tma", offset = 0} : () -> !tile.slots
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_selected(%c: i1)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  // expected-error @below {{a ring comes from tile.ring, and is never selected or carried}}
  %0 = arith.select %c, %ring, %ring : !tile.slots
  return
}

// -----

func.func @not_a_ring(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{the first operand must be a ring}}
  "tile.acquire"(%i, %i) : (i32, i32) -> ()
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @sequence(%l: i64)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  // expected-error @below {{the sequence number must be a scalar of type i32}}
  "tile.release"(%ring, %l) : (!tile.slots, i64) -> ()
  return
}

// -----

!halves = memref<?x?xf16>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @copy_in_dims(%h: !halves, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  // expected-error @below {{dims must name 2 different axes}}
  "tile.copy_in"(%ring, %i, %h, %i, %i) {dims = [1]} : (!tile.slots, i32, !halves, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @copy_in_element(%v: !view, %i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  // expected-error @below {{of type f32}}
  "tile.copy_in"(%ring, %i, %v, %i, %i) {dims = [0, 1]} : (!tile.slots, i32, !view, i32, i32) -> ()
  return
}

// -----

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!plain = tensor<64x64xf16, #tile.shared<"64o64, 64o1">>
func.func @await_type(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "tma"} : () -> !tile.slots
  // expected-error @below {{the ring holds tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>}}
  %0 = "tile.await"(%ring, %i) : (!tile.slots, i32) -> !plain
  return
}

// -----

func.func @barrier_scope()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{scope must be "warp" or "group" or "role"}}
  "tile.barrier"() {scope = "block"} : () -> ()
  return
}

// -----

func.func @unknown_role()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{role must be "load" or "math"}}
  %0 = "tile.in_role"() {role = "store"} : () -> i1
  return
}

// -----

func.func @role_type()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{the result must be a scalar of i1}}
  %0 = "tile.in_role"() {role = "load"} : () -> i32
  return
}

// -----

func.func @role_in_arithmetic(%c: i1)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{may only be the condition of an scf.if}}
  %0 = "tile.in_role"() {role = "load"} : () -> i1
  %1 = arith.andi %0, %c : i1
  return
}

// -----

func.func @role_in_nested_branch(%c: i1)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{outside any loop or branch}}
  %0 = "tile.in_role"() {role = "load"} : () -> i1
  scf.if %c {
    scf.if %0 {}
  }
  return
}

// -----

func.func @registers()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  // expected-error @below {{a thread has up to 255 registers, not 300}}
  "tile.set_registers"() {count = 300} : () -> ()
  return
}

// -----

!slot = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @ring_without_barriers() attributes {
    tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.shared_bytes = 8208} {
  // expected-error @below {{needs barriers, since its function has tile.shared_bytes}}
  %0 = "tile.ring"() {tile = !slot, depth = 1, route = "tma", offset = 0, pitch = 8192} : () -> !tile.slots
  return
}

// -----

!held = tensor<32xf32, #tile.registers<"32l1">>
func.func @move_without_an_offset() attributes {
    tile.level = "buffered", tile.target = "sm_80", tile.warps = 4, tile.shared_bytes = 128} {
  %0 = arith.constant dense<0.0> : !held
  // expected-error @below {{needs offset, since its function has tile.shared_bytes}}
  %1 = "tile.move"(%0) : (!held) -> tensor<32xf32, #tile.shared<"32o1">>
  return
}
