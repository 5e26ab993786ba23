// RUN: tile-opt %s --simplify --assign-layouts --route-operands --route-results \
// RUN:   --schedule --bufferize \
// RUN:   | FileCheck %s --implicit-check-not='"tile.dot"' --implicit-check-not=tile.stagger

!halves = memref<?x?xf16>
!floats = memref<?x?xf32>
!a = tensor<128x64xf16>
!b = tensor<64x64xf16>
!acc = tensor<128x64xf32>
!square = tensor<64x64xf32>

// The accumulator goes round the loop in flight, beside the ring's sequence number. A slot is
// released where its dot is waited for, a stage later.
// CHECK-LABEL: @chain
// CHECK-SAME: tile.level = "buffered"
// CHECK-DAG: %[[A:.*]] = "tile.ring"() {depth = 2 : i64, route = "tma", tile = tensor<128x64xf16
// CHECK-DAG: %[[B:.*]] = "tile.ring"() {depth = 12 : i64, route = "tma", tile = tensor<64x64xf16
// CHECK: "tile.await"(%[[A]],
// CHECK: %[[LOOP:.*]]:2 = scf.for {{.*}} iter_args(%[[ACC:[^ ]*]] = %{{[^ ]*}}, %[[N:[^ ]*]] = %c0
// CHECK: %[[NEXT:.*]] = arith.addi %[[N]], %c1
// CHECK: "tile.acquire"(%[[B]], %[[N]]) {{.*}}tile.role = "load", tile.stage = 0
// CHECK-NEXT: "tile.copy_in"(%[[B]], %[[N]], {{.*}}tile.role = "load", tile.stage = 0
// CHECK-NEXT: "tile.publish"(%[[B]], %[[N]]) {{.*}}tile.role = "load", tile.stage = 0
// CHECK-NEXT: %[[TILE:.*]] = "tile.await"(%[[B]], %[[N]]) {tile.order = 0 : i64, tile.stage = 0
// CHECK-NEXT: %[[FLYING:.*]] = "tile.dot_issue"(%{{.*}}, %[[TILE]], %[[ACC]])
// CHECK-NEXT: "tile.dot_wait"(%[[FLYING]]) {tile.order = 1 : i64, tile.stage = 1
// CHECK-NEXT: "tile.release"(%[[B]], %[[N]]) {tile.order = 1 : i64, tile.stage = 1
// CHECK-NEXT: scf.yield %[[FLYING]], %[[NEXT]]
// CHECK: %[[SUM:.*]] = "tile.dot_wait"(%[[LOOP]]#0)
// CHECK: "tile.store"(%[[SUM]],
func.func @chain(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %b = "tile.load"(%v, %k, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %next = "tile.dot"(%a, %b, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// The turn spans both issues, in the first one's stage. The operand in registers is held until
// its dot is waited for.
// CHECK-LABEL: @turns
// CHECK: "tile.take_turn"() {tile.order = 1 : i64, tile.stage = 0
// CHECK-NEXT: "tile.dot_issue"
// CHECK: %[[P:.*]] = arith.truncf
// CHECK: "tile.dot_issue"(%[[P]],
// CHECK-NEXT: "tile.pass_turn"() {tile.order = 3 : i64, tile.stage = 0
// CHECK-NEXT: "tile.dot_wait"{{.*}} {tile.order = 5 : i64, tile.stage = 1
// CHECK-NEXT: "tile.hold"(%[[P]]) {tile.order = 5 : i64, tile.stage = 1
func.func @turns(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %b = "tile.load"(%v, %k, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %s = "tile.dot"(%a, %b, %zeros) : (!a, !b, !acc) -> !acc
    %e = math.exp2 %s : !acc
    %p = arith.truncf %e : !acc to !a
    %next = "tile.dot"(%p, %b, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// The sequence number passes through the branch, and advances only where the load runs.
// CHECK-LABEL: @load_in_a_branch
// CHECK: scf.for {{.*}} iter_args(%[[N:[^ ]*]] = %c0
// CHECK: %[[COUNT:.*]] = scf.if
// CHECK: %[[NEXT:.*]] = arith.addi %[[N]], %c1
// CHECK: "tile.acquire"(%{{.*}}, %[[N]])
// CHECK: scf.yield %[[NEXT]]
// CHECK-NEXT: else
// CHECK-NEXT: scf.yield %[[N]]
// CHECK: scf.yield %[[COUNT]]
func.func @load_in_a_branch(%v: !halves {tile.aligned}, %out: !floats, %n: i32, %wanted: i1) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !square
  scf.for %k = %c0 to %n step %c64 : i32 {
    scf.if %wanted {
      %b = "tile.load"(%v, %k, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
      %c = "tile.dot"(%b, %b, %zeros) : (!b, !b, !square) -> !square
      "tile.store"(%c, %out, %k, %c0) {dims = [0, 1]} : (!square, !floats, i32, i32) -> ()
    }
  }
  return
}

// CHECK-LABEL: @staged_store
// CHECK: %[[PANEL:.*]] = "tile.move"
// CHECK: "tile.copy_out"(%[[PANEL]], %arg1,
// CHECK-NOT: tile.store
func.func @staged_store(%v: !halves {tile.aligned}, %out: !floats {tile.aligned}) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : !square
  %b = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
  %c = "tile.dot"(%b, %b, %zeros) : (!b, !b, !square) -> !square
  "tile.store"(%c, %out, %c0, %c0) {dims = [0, 1]} : (!square, !floats, i32, i32) -> ()
  return
}

// A turn that holds exponentials is passed as soon as they are done.
// CHECK-LABEL: @turn_for_exponentials
// CHECK: "tile.take_turn"
// CHECK: math.exp2
// CHECK: "tile.pass_turn"() {tile.order = 3 : i64, tile.stage = 0
// CHECK-NEXT: "tile.dot_issue"
func.func @turn_for_exponentials(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %b = "tile.load"(%v, %k, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %s = "tile.dot"(%a, %b, %zeros) {tile.stage = 0, tile.order = 1} : (!a, !b, !acc) -> !acc
    %e = math.exp2 %s {tile.stage = 0, tile.order = 2} : !acc
    %p = arith.truncf %e : !acc to !a
    %next = "tile.dot"(%p, %b, %acc) {tile.stage = 0, tile.order = 3} : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  } {tile.stagger = "turns"}
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}
