// DEFINE: %{place} = tile-opt %s --simplify --assign-layouts --route-operands
// RUN: %{place} --schedule | FileCheck %s
// RUN: %{place} --schedule="roles=false stages=3 turns=false" | FileCheck %s --check-prefix=MULTISTAGE
// RUN: %{place} --schedule="overlap=false" | FileCheck %s --check-prefix=IN-ORDER

!halves = memref<?x?xf16>
!floats = memref<?x?xf32>
!a = tensor<128x64xf16>
!b = tensor<64x64xf16>
!acc = tensor<128x64xf32>
!wide = tensor<128x256xf32>
!keys = tensor<64x256xf16>
!weights = tensor<128x256xf16>
!values = tensor<256x256xf16>

// The dot stays in flight until the next trip has issued its own. With room to spare, a ring
// has four slots in a loop and two outside.
// CHECK-LABEL: @chain
// CHECK: "tile.load"{{.*}}tile.depth = 2 : i64, tile.role = "load"}
// CHECK: "tile.load"{{.*}}tile.depth = 12 {{.*}}tile.role = "load", tile.stage = 0
// CHECK: "tile.dot"{{.*}}tile.order = 0 : i64, tile.stage = 0 : i64, tile.wait = [1, 1]
// CHECK: } {tile.recipes = {{\[\[}}"chain", "the dots only accumulate loaded tiles"]]}
// CHECK-NOT: tile.stagger

// Of three slots, the dots in flight hold two, so the copy runs one iteration ahead.
// MULTISTAGE-LABEL: @chain
// MULTISTAGE: scf.for
// MULTISTAGE: "tile.load"{{.*}}tile.depth = 3 : i64, tile.order = 0 : i64, tile.stage = 0
// MULTISTAGE: "tile.dot"{{.*}}tile.stage = 1 : i64, tile.wait = [2, 1]
// MULTISTAGE: "chain", {{.*}}["multistage", "each ring has 1 or more slots to spare"]]

// IN-ORDER-LABEL: @chain
// IN-ORDER: "tile.dot"{{.*}}tile.stage = 0 : i64}
// IN-ORDER: ["program_order", "the option overlap is off"]]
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

// first[0] second[1] wait-first[0] between[0] wait-second[1] narrow[0]
// CHECK-LABEL: @overlap
// CHECK: "tile.dot"{{.*}}tile.order = 1 : i64, tile.stage = 0 : i64, tile.wait = [0, 4]
// CHECK: math.exp2 {{.*}}tile.order = 4 : i64, tile.stage = 0
// CHECK: arith.truncf {{.*}}tile.order = 6 : i64, tile.stage = 0
// CHECK: "tile.dot"{{.*}}tile.order = 3 : i64, tile.stage = 1 : i64, tile.wait = [1, 5]
// CHECK: } {tile.recipes = {{\[\[}}"overlap", "dots feed{{.*}}"], ["turns", "{{.*}}"]], tile.stagger = "turns"}

// MULTISTAGE-LABEL: @overlap
// MULTISTAGE: "tile.dot"{{.*}}tile.stage = 1 : i64, tile.wait = [1, 4]
// MULTISTAGE: "tile.dot"{{.*}}tile.stage = 2 : i64, tile.wait = [2, 5]
// MULTISTAGE-NOT: tile.stagger

// IN-ORDER-LABEL: @overlap
// IN-ORDER-NOT: {{tile.stage = 1|tile.wait}}
// IN-ORDER: tile.stagger = "turns"
func.func @overlap(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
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

// What was asked for stays. The rest goes as early as it can: just after the wait.
// CHECK-LABEL: @by_hand
// CHECK: scf.for
// CHECK: "tile.load"{{.*}}tile.depth = 5 {{.*}}tile.role = "math", tile.stage = 0
// CHECK: "tile.dot"{{.*}}tile.order = 1 : i64, tile.stage = 2 : i64, tile.wait = [2, 7]
// CHECK: arith.maxnumf {{.*}}tile.order = 7 : i64, tile.stage = 2
// CHECK-NOT: tile.stagger
// MULTISTAGE-LABEL: @by_hand
// MULTISTAGE: "tile.load"{{.*}}tile.depth = 5
// IN-ORDER-LABEL: @by_hand
// IN-ORDER: tile.wait = [2, 7]
func.func @by_hand(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %b = "tile.load"(%v, %k, %c0) {dims = [0, 1], tile.stage = 0, tile.role = "math", tile.depth = 5}
        : (!halves, i32, i32) -> !b
    %s = "tile.dot"(%a, %b, %zeros) {tile.stage = 2, tile.order = 1, tile.wait = [2, 7]}
        : (!a, !b, !acc) -> !acc
    %next = arith.maxnumf %acc, %s : !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// A chain keeps each tile for two stages, so with one slot the loop runs in program order.
// CHECK-LABEL: @too_few_slots
// CHECK-SAME: chain declined: this tile is live for 2 stages, but its ring has 1
// CHECK: "tile.dot"{{.*}}tile.stage = 0 : i64}
func.func @too_few_slots(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %b = "tile.load"(%v, %k, %c0) {dims = [0, 1], tile.depth = 1}
        : (!halves, i32, i32) -> !b
    %next = "tile.dot"(%a, %b, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// The maximum crosses warps, so the load role cannot compute it.
// CHECK-LABEL: @computed_address
// CHECK: scf.for
// CHECK-NOT: tile.role
// CHECK: return
func.func @computed_address(%v: !halves {tile.aligned}, %out: !floats, %n: i32,
    %table: memref<?xi32>) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %rows = "tile.load"(%table, %k) {dims = [0]} : (memref<?xi32>, i32) -> tensor<512xi32>
    %row = "tile.reduce"(%rows) {axis = 0, kind = "max"} : (tensor<512xi32>) -> i32
    %b = "tile.load"(%v, %row, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %next = "tile.dot"(%a, %b, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// Each warp reduces a short list by itself, and so can the load role.
// CHECK-LABEL: @listed_address
// CHECK: scf.for
// CHECK: "tile.reduce"
// CHECK: tile.role = "load"
func.func @listed_address(%v: !halves {tile.aligned}, %out: !floats, %n: i32,
    %table: memref<?xi32>) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %a = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %rows = "tile.load"(%table, %k) {dims = [0]} : (memref<?xi32>, i32) -> tensor<256xi32>
    %row = "tile.reduce"(%rows) {axis = 0, kind = "max"} : (tensor<256xi32>) -> i32
    %b = "tile.load"(%v, %row, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !b
    %next = "tile.dot"(%a, %b, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!acc, !floats, i32, i32) -> ()
  return
}

// Two accumulators of 128 registers leave a thread none for an operand.
// CHECK-LABEL: @too_few_registers
// CHECK-SAME: overlap declined: with both dots in flight a thread needs {{[0-9]+}} registers, and has 240
// CHECK-NOT: {{tile.stage = 1|tile.wait}}
// CHECK: return
func.func @too_few_registers(%v: !halves {tile.aligned}, %out: !floats, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !wide
  %q = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !a
  %keys = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !keys
  %values = "tile.load"(%v, %c0, %c0) {dims = [0, 1]} : (!halves, i32, i32) -> !values
  %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zeros) -> !wide : i32 {
    %s = "tile.dot"(%q, %keys, %zeros) : (!a, !keys, !wide) -> !wide
    %p = arith.truncf %s : !wide to !weights
    %next = "tile.dot"(%p, %values, %acc) : (!weights, !values, !wide) -> !wide
    scf.yield %next : !wide
  }
  "tile.store"(%sum, %out, %c0, %c0) {dims = [0, 1]} : (!wide, !floats, i32, i32) -> ()
  return
}
