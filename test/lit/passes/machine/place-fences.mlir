// RUN: tile-opt %s --place-fences | FileCheck %s --implicit-check-not=tile.fenced

!held = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>

// The second release shares the first one's fence, and the third follows a fence.
// CHECK-LABEL: @threads_read_what_tma_overwrites
// CHECK: "tile.move"
// CHECK-NEXT: "tile.release"{{.*}} {tile.fenced = "proxy"}
func.func @threads_read_what_tma_overwrites(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 3, route = "tma"} : () -> !tile.slots
  %tile = "tile.await"(%ring, %i) : (!tile.slots, i32) -> !panel
  %read = "tile.move"(%tile) : (!panel) -> !held
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  "tile.fence"() : () -> ()
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  return
}

// A fence serves each read before it, however far the release is, and no read after it.
// CHECK-LABEL: @an_earlier_fence
// CHECK: "tile.release"
// CHECK: "tile.release"{{.*}} {tile.fenced = "proxy"}
func.func @an_earlier_fence(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %one = "tile.ring"() {tile = !panel, depth = 3, route = "tma"} : () -> !tile.slots
  %two = "tile.ring"() {tile = !panel, depth = 3, route = "tma"} : () -> !tile.slots
  %first = "tile.await"(%one, %i) : (!tile.slots, i32) -> !panel
  %second = "tile.await"(%two, %i) : (!tile.slots, i32) -> !panel
  %early = "tile.move"(%first) : (!panel) -> !held
  "tile.fence"() : () -> ()
  %late = "tile.move"(%second) : (!panel) -> !held
  "tile.release"(%one, %i) : (!tile.slots, i32) -> ()
  "tile.release"(%two, %i) : (!tile.slots, i32) -> ()
  return
}

// CHECK-LABEL: @a_dot_reads_async_copies
// CHECK: "tile.await"{{.*}} {tile.fenced = "proxy"}
func.func @a_dot_reads_async_copies(%i: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 1, route = "direct"} : () -> !tile.slots
  %a = arith.constant dense<0.0> : !held
  %c = arith.constant dense<0.0> : !acc
  %b = "tile.await"(%ring, %i) : (!tile.slots, i32) -> !panel
  %x = "tile.dot_issue"(%a, %b, %c) {instruction = "wgmma"} : (!held, !panel, !acc) -> !acc
  %done = "tile.dot_wait"(%x) {pending = 0} : (!acc) -> !acc
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  return
}

// A barrier waits for the reads itself.
// CHECK-LABEL: @before_a_phase
// CHECK: "tile.barrier"
// CHECK-NEXT: "tile.release"{{.*}} {tile.fenced = "shared"}
// CHECK: "tile.phase"{{.*}} {priority = 1 : i64, tile.fenced = "shared"}
func.func @before_a_phase(%i: i32)
    attributes {tile.level = "buffered", tile.target = "gfx950", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !panel, depth = 2, route = "direct"} : () -> !tile.slots
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  "tile.barrier"() {scope = "role"} : () -> ()
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  "tile.phase"() : () -> ()
  "tile.release"(%ring, %i) : (!tile.slots, i32) -> ()
  "tile.phase"() {priority = 1} : () -> ()
  return
}
