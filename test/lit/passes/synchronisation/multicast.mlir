// RUN: tile-opt %s --multicast | FileCheck %s

!view = memref<?x?xf16, strided<[?, 1]>>
!slot = tensor<128x64xf16, #tile.shared<"128o64, 64o1; xor 3 3 3">>

// The partner's row is computed too, and the copy is shared where the two are equal. A row that
// comes from written memory may change between the two blocks' loads, so that copy is left.
// CHECK-LABEL: @rows
// CHECK-SAME: tile.cluster_size = 2
// CHECK-SAME: tile.shared_bytes = 65616
// CHECK: %[[SHARED:.*]] = "tile.ring"{{.*}}invitations = 65600
// CHECK-NOT: invitations
// CHECK: %[[PARTNER:.*]] = arith.xori
// CHECK: %[[THEIRS:.*]] = arith.divui %[[PARTNER]]
// CHECK-NEXT: %[[OURS:.*]] = arith.divui
// CHECK: scf.for
// CHECK: %[[SAFE:.*]] = arith.select %[[LOCKSTEP:.*]], %[[THEIRS]], %[[OURS]]
// CHECK-NEXT: %[[EQUAL:.*]] = arith.cmpi eq, %[[OURS]], %[[SAFE]]
// CHECK-NEXT: %[[SAME:.*]] = arith.andi %[[LOCKSTEP]], %[[EQUAL]]
// CHECK-NEXT: "tile.multicast"(%[[SHARED]], %{{.*}}, %[[SAME]])
// CHECK-NEXT: "tile.copy_in"(%[[SHARED]]
// CHECK-NOT: tile.multicast
func.func @rows(%x: !view {tile.aligned}, %table: memref<?xi32>, %n: i32) attributes {
    tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.load_warps = 4,
    tile.shared_bytes = 65600} {
  %a = "tile.ring"() {tile = !slot, depth = 2, route = "tma", offset = 0, pitch = 16384, barriers = 65536} : () -> !tile.slots
  %b = "tile.ring"() {tile = !slot, depth = 2, route = "tma", offset = 32768, pitch = 16384, barriers = 65568} : () -> !tile.slots
  %loads = "tile.in_role"() {role = "load"} : () -> i1
  scf.if %loads {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %c6 = arith.constant 6 : i32
    %worker, %count = "tile.worker"() : () -> (i32, i32)
    %row = arith.divui %worker, %c6 : i32
    %other = "tile.load"(%table, %c0) {dims = []} : (memref<?xi32>, i32) -> i32
    scf.for %i = %c0 to %n step %c1 : i32 {
      "tile.copy_in"(%a, %i, %x, %row, %c0) {dims = [0, 1]} : (!tile.slots, i32, !view, i32, i32) -> ()
      "tile.copy_in"(%b, %i, %x, %other, %c0) {dims = [0, 1]} : (!tile.slots, i32, !view, i32, i32) -> ()
    }
  } else {
    "tile.store"(%n, %table, %n) {dims = []} : (i32, memref<?xi32>, i32) -> ()
  }
  return
}
