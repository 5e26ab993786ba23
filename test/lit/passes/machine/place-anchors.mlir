// RUN: tile-opt %s --place-anchors | FileCheck %s --implicit-check-not=tile.anchor \
// RUN:   --implicit-check-not=tile.keep_order

!held = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!acc = tensor<64x64xf32, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!stored = tensor<64x64xi16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!codes = tensor<64x64xi16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>

// Only the first wait's result is needed right after the exponentials.
// CHECK-LABEL: @exponentials_under_a_dot
// CHECK: "tile.dot_issue"{{.*}}tile.anchor = "work"
// CHECK: "tile.dot_wait"{{.*}}tile.anchor = "work", tile.keep_order
// CHECK: "tile.dot_issue"{{.*}}tile.anchor = "work"
// CHECK: } {tile.anchor = "carried"}
func.func @exponentials_under_a_dot(%n: i32)
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %a = arith.constant dense<0.0> : !held
  %c = arith.constant dense<0.0> : !acc
  %b = "tile.move"(%a) : (!held) -> !panel
  %last = scf.for %i = %n to %n step %n iter_args(%scores = %c) -> !acc : i32 {
    %x = "tile.dot_issue"(%a, %b, %c) {instruction = "wgmma"} : (!held, !panel, !acc) -> !acc
    %p = math.exp2 %scores : !acc
    %needed = "tile.dot_wait"(%x) {pending = 0} : (!acc) -> !acc
    %scaled = arith.mulf %needed, %p : !acc
    %y = "tile.dot_issue"(%a, %b, %scaled) {instruction = "wgmma"} : (!held, !panel, !acc) -> !acc
    %q = math.exp2 %scores : !acc
    %carried = "tile.dot_wait"(%y) {pending = 0} : (!acc) -> !acc
    scf.yield %carried : !acc
  }
  return
}

// Codes are unpacked between a dot's instructions. The second dot takes the first one's registers.
// CHECK-LABEL: @unpacked
// CHECK: "tile.dot_issue"{{.*}}tile.interleaved
// CHECK: "tile.dot_issue"{{.*}}tile.anchor = "work", tile.keep_order
func.func @unpacked(%i: i32) attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !stored, depth = 2, route = "tma"} : () -> !tile.slots
  %zeros = arith.constant dense<0.0> : !held
  %c = arith.constant dense<0.0> : !acc
  %b = "tile.move"(%zeros) : (!held) -> !panel
  %slot = "tile.await"(%ring, %i) : (!tile.slots, i32) -> !stored
  %codes = "tile.move"(%slot) : (!stored) -> !codes
  %a = arith.sitofp %codes : !codes to !held
  %x = "tile.dot_issue"(%a, %b, %c) {instruction = "wgmma"} : (!held, !panel, !acc) -> !acc
  %first = "tile.dot_wait"(%x) {pending = 0} : (!acc) -> !acc
  %sum = arith.addf %first, %first : !acc
  %y = "tile.dot_issue"(%b, %b, %c) {instruction = "wgmma"} : (!panel, !panel, !acc) -> !acc
  %second = "tile.dot_wait"(%y) {pending = 0} : (!acc) -> !acc
  return
}
