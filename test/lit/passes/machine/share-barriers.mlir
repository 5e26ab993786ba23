// RUN: tile-opt %s --share-barriers --place-fences | FileCheck %s \
// RUN:   --implicit-check-not=tile.implied --implicit-check-not=tile.shared_barriers

!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!line = tensor<64xf32, #tile.shared<"64o1">>
!scales = tensor<64xf32, #tile.registers<"4w1 2r1 8l4">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>

// The last release takes the fence that the line needs.
// CHECK-LABEL: @in_step
// CHECK-COUNT-2: "tile.ring"{{.*}} tile.shared_barriers = 32768
// CHECK: "tile.await"(%1, %arg1) {tile.implied}
// CHECK: "tile.release"(%1, %arg1) {tile.implied}
// CHECK: "tile.release"(%0, %arg1) {tile.fenced = "proxy"}
func.func @in_step(%n: i32) attributes {
    tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.load_warps = 4} {
  %tiles = "tile.ring"() {tile = !panel, depth = 2, route = "tma", barriers = 32768} : () -> !tile.slots
  %lines = "tile.ring"() {tile = !line, depth = 2, route = "tma", barriers = 32800} : () -> !tile.slots
  %c = arith.constant dense<0.0> : !acc
  scf.for %i = %n to %n step %n : i32 {
    %a = "tile.await"(%tiles, %i) : (!tile.slots, i32) -> !panel
    %x = "tile.dot_issue"(%a, %a, %c) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
    %s = "tile.await"(%lines, %i) : (!tile.slots, i32) -> !line
    %read = "tile.move"(%s) : (!line) -> !scales
    "tile.release"(%lines, %i) : (!tile.slots, i32) -> ()
    %done = "tile.dot_wait"(%x) {pending = 0} : (!acc) -> !acc
    "tile.release"(%tiles, %i) : (!tile.slots, i32) -> ()
    %sum = arith.addf %done, %done : !acc
  }
  return
}

// CHECK-LABEL: @a_stage_apart
func.func @a_stage_apart(%n: i32, %next: i32) attributes {
    tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.load_warps = 4} {
  %tiles = "tile.ring"() {tile = !panel, depth = 2, route = "tma", barriers = 32768} : () -> !tile.slots
  %lines = "tile.ring"() {tile = !line, depth = 2, route = "tma", barriers = 32800} : () -> !tile.slots
  %c = arith.constant dense<0.0> : !acc
  scf.for %i = %n to %n step %n : i32 {
    %a = "tile.await"(%tiles, %i) : (!tile.slots, i32) -> !panel
    %x = "tile.dot_issue"(%a, %a, %c) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
    %s = "tile.await"(%lines, %next) : (!tile.slots, i32) -> !line
    %read = "tile.move"(%s) : (!line) -> !scales
    "tile.release"(%lines, %next) : (!tile.slots, i32) -> ()
    %done = "tile.dot_wait"(%x) {pending = 0} : (!acc) -> !acc
    "tile.release"(%tiles, %i) : (!tile.slots, i32) -> ()
    %sum = arith.addf %done, %done : !acc
  }
  return
}
