// RUN: tile-opt %s --split-input-file --verify-diagnostics

// Attributes of ops, and schedules.

!view = memref<?x?xf32>
func.func @missing(%v: !view) {
  // expected-error @below {{tile.dim: needs the attribute axis, an integer}}
  %0 = "tile.dim"(%v) : (!view) -> i32
  return
}

// -----

!view = memref<?x?xf32>
func.func @unknown(%v: !view) {
  // expected-error @below {{the attribute axes has no meaning here}}
  %0 = "tile.dim"(%v) {axis = 0, axes = 1} : (!view) -> i32
  return
}

// -----

!view = memref<?x?xf32>
func.func @not_an_integer(%v: !view) {
  // expected-error @below {{axis must be an integer, not true}}
  %0 = "tile.dim"(%v) {axis = true} : (!view) -> i32
  return
}

// -----

!view = memref<?x?xf32>
func.func @wide_integer(%v: !view) {
  // expected-error @below {{axis must be an integer}}
  %0 = "tile.dim"(%v) {axis = 99999999999999999999999 : i128} : (!view) -> i32
  return
}

// -----

!t = tensor<4x8xf32>
func.func @dense_array() {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{dims must be an array of integers}}
  %0 = "tile.transpose"(%t) {dims = array<i64: 0, 1>} : (!t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @mixed_array() {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{dims must be an array of integers}}
  %0 = "tile.transpose"(%t) {dims = [0, "1"]} : (!t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
!row = tensor<4xf32>
func.func @kind() {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{kind must be "sum" or "max" or "min", not "mean"}}
  %0 = "tile.reduce"(%t) {axis = 1, kind = "mean"} : (!t) -> !row
  return
}

// -----

func.func @stage(%i: i32) {
  // expected-error @below {{tile.stage must be an integer from 0 to 63}}
  %0 = arith.addi %i, %i {tile.stage = -1} : i32
  return
}

// -----

func.func @order(%i: i32) {
  // expected-error @below {{tile.order must be an integer}}
  %0 = arith.addi %i, %i {tile.order = "last"} : i32
  return
}

// -----

func.func @role(%i: i32) {
  // expected-error @below {{tile.role must be "load" or "math"}}
  %0 = arith.addi %i, %i {tile.role = "store"} : i32
  return
}

// -----

func.func @wait_off_a_dot(%i: i32) {
  // expected-error @below {{the attribute tile.wait has no meaning here}}
  %0 = arith.addi %i, %i {tile.wait = [0, 1]} : i32
  return
}

// -----

!t = tensor<4x8xf32>
func.func @wait() {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{tile.wait must be a pair [stage, order]}}
  %0 = "tile.dot"(%t, %t, %t) {tile.wait = [1]} : (!t, !t, !t) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @depth(%v: !view, %i: i32) {
  // expected-error @below {{tile.depth must be an integer from 1 to 64}}
  %0 = "tile.load"(%v, %i, %i) {dims = [0, 1], tile.depth = 0} : (!view, i32, i32) -> !t
  return
}

// -----

func.func @stagger(%i: i32) {
  // expected-error @below {{tile.stagger must be "none" or "turns"}}
  scf.for %n = %i to %i step %i : i32 {} {tile.stagger = "often"}
  return
}

// -----

func.func @programs(%i: i32) {
  // expected-error @below {{tile.programs must be a unit attribute}}
  scf.for %n = %i to %i step %i : i32 {} {tile.programs = 2}
  return
}
