// RUN: tile-opt %s --split-input-file --verify-diagnostics --split-loops | FileCheck %s

!view = memref<?xf32>
!tile = tensor<128xf32>

// Only the first block starts from the initial value, and only it goes on after the sum.
// CHECK-LABEL: @sum
// CHECK-SAME: tile.cluster_size = 3
// CHECK: %[[PLACE:.*]]:4 = "tile.cluster"
// CHECK: %[[FIRST:.*]] = arith.cmpi eq, %[[PLACE]]#0
// CHECK: %[[FLAGS:.*]] = "tile.broadcast"(%[[FIRST]])
// CHECK: %[[START:.*]] = arith.select %[[FLAGS]]
// CHECK: %[[PART:.*]] = scf.for {{.*}} = %[[START]])
// CHECK: %[[TOTAL:.*]] = "tile.cluster_sum"(%[[PART]])
// CHECK-NEXT: scf.if %[[FIRST]]
// CHECK-NEXT: "tile.store"(%[[TOTAL]]
func.func @sum(%x: !view, %y: !view, %from: i32, %to: i32, %step: i32) {
  %one = arith.constant dense<1.0> : !tile
  %total = scf.for %i = %from to %to step %step iter_args(%s = %one) -> !tile : i32 {
    %t = "tile.load"(%x, %i) {dims = [0]} : (!view, i32) -> !tile
    %next = arith.addf %t, %s : !tile
    scf.yield %next : !tile
  } {tile.split = 3}
  "tile.store"(%total, %y, %from) {dims = [0]} : (!tile, !view, i32) -> ()
  return
}

// -----

!tile = tensor<128xf32>

func.func @doubles(%from: i32, %to: i32, %step: i32) {
  %one = arith.constant dense<1.0> : !tile
  // expected-error @+1 {{does more with a value that it carries than add to it}}
  %total = scf.for %i = %from to %to step %step iter_args(%s = %one) -> !tile : i32 {
    %next = arith.addf %s, %s : !tile
    scf.yield %next : !tile
  } {tile.split = 2}
  return
}

// -----

func.func @writes_first(%y: memref<?xi32>, %from: i32, %to: i32, %step: i32) {
  "tile.store"(%to, %y, %from) {dims = []} : (i32, memref<?xi32>, i32) -> ()
  // expected-error @+1 {{the kernel may write only after it}}
  scf.for %i = %from to %to step %step : i32 {
  } {tile.split = 2}
  return
}
