// RUN: tile-opt %s --split-input-file --verify-diagnostics

// The grid, and reading and writing views.

func.func @operand_count() {
  // expected-error @below {{expects exactly 1 operands}}
  %0 = "tile.dim"() {axis = 0} : () -> i32
  return
}

// -----

func.func @two_grids(%i: i32) {
  %0 = "tile.program_id"(%i) : (i32) -> i32
  // expected-error @below {{the kernel already has a tile.program_id}}
  %1 = "tile.program_id"(%i) : (i32) -> i32
  return
}

// -----

func.func @worker_after_grid(%i: i32) {
  %0 = "tile.program_id"(%i) : (i32) -> i32
  // expected-error @below {{the kernel already has a tile.program_id}}
  %1:2 = "tile.worker"() : () -> (i32, i32)
  return
}

// -----

func.func @grid_after_worker(%i: i32) {
  %0:2 = "tile.worker"() : () -> (i32, i32)
  // expected-error @below {{the kernel already has a tile.worker}}
  %1 = "tile.program_id"(%i) : (i32) -> i32
  return
}

// -----

func.func @worker_type() {
  // expected-error @below {{each result must be a scalar of type i32, not i64}}
  %0:2 = "tile.worker"() : () -> (i32, i64)
  return
}

// -----

func.func @grid_in_branch(%i: i32, %c: i1) {
  scf.if %c {
    // expected-error @below {{must be outside any loop or branch}}
    %0 = "tile.program_id"(%i) : (i32) -> i32
  }
  return
}

// -----

func.func @grid_without_axes() {
  // expected-error @below {{takes one or more extents}}
  "tile.program_id"() : () -> ()
  return
}

// -----

func.func @grid_count(%i: i32) {
  // expected-error @below {{a coordinate for each, not 1 for 2}}
  %0 = "tile.program_id"(%i, %i) : (i32, i32) -> i32
  return
}

// -----

func.func @grid_extent_type(%l: i64) {
  // expected-error @below {{each extent must be a scalar of type i32, not i64}}
  %0 = "tile.program_id"(%l) : (i64) -> i32
  return
}

// -----

func.func @grid_from_tile(%i: i32) {
  %iota = "tile.iota"() {axis = 0} : () -> tensor<4xi32>
  %sum = "tile.reduce"(%iota) {axis = 0, kind = "sum"} : (tensor<4xi32>) -> i32
  %extent = arith.addi %sum, %i : i32
  // expected-error @below {{extents come from scalars alone, but tile.iota uses a tile}}
  %0 = "tile.program_id"(%extent) : (i32) -> i32
  return
}

// -----

func.func @extent_beside_a_store(%v: memref<4xi32>, %c: i1, %i: i32) {
  %extent = scf.if %c -> i32 {
    "tile.store"(%i, %v, %i) {dims = []} : (i32, memref<4xi32>, i32) -> ()
    scf.yield %i : i32
  } else {
    scf.yield %i : i32
  }
  // expected-error @below {{extents come from a loop or branch that has a tile.store}}
  %0 = "tile.program_id"(%extent) : (i32) -> i32
  return
}

// -----

func.func @extent_after_a_store(%v: memref<4xi32>, %i: i32) {
  "tile.store"(%i, %v, %i) {dims = []} : (i32, memref<4xi32>, i32) -> ()
  %extent = "tile.load"(%v, %i) {dims = []} : (memref<4xi32>, i32) -> i32
  // expected-error @below {{extents are read from 'arg0' before any program runs}}
  %0 = "tile.program_id"(%extent) : (i32) -> i32
  return
}

// -----

func.func @too_many_programs() {
  %rows = arith.constant 65536 : i32
  %columns = arith.constant 32768 : i32
  // expected-error @below {{under 2^31 programs, but its constant extents make 2147483648}}
  %0:2 = "tile.program_id"(%rows, %columns) : (i32, i32) -> (i32, i32)
  return
}

// -----

!t = tensor<4x8xf32>
func.func @dim_of_tile() {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{the operand must be a view}}
  %0 = "tile.dim"(%t) {axis = 0} : (!t) -> i32
  return
}

// -----

!view = memref<?x?xf32>
func.func @dim_axis(%v: !view) {
  // expected-error @below {{axis must be from 0 to 1, not 2}}
  %0 = "tile.dim"(%v) {axis = 2} : (!view) -> i32
  return
}

// -----

!view = memref<?x?xf32>
func.func @dim_result(%v: !view) {
  // expected-error @below {{the result must be a scalar of i32, not i64}}
  %0 = "tile.dim"(%v) {axis = 0} : (!view) -> i64
  return
}

// -----

func.func @assume(%i: i32) {
  // expected-error @below {{the condition must be a scalar of i1, not i32}}
  "tile.assume"(%i) : (i32) -> ()
  return
}

// -----

!t = tensor<4x8xf32>
func.func @load_from_tile(%i: i32) {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{the memory operand must be a view}}
  %0 = "tile.load"(%t, %i, %i) {dims = [0, 1]} : (!t, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_offset_count(%v: !view, %i: i32) {
  // expected-error @below {{needs 2 offsets, one for each axis, not 1}}
  %0 = "tile.load"(%v, %i) {dims = [0, 1]} : (!view, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_offset_type(%v: !view, %l: i64) {
  // expected-error @below {{each offset must be a scalar of type i32}}
  %0 = "tile.load"(%v, %l, %l) {dims = [0, 1]} : (!view, i64, i64) -> !t
  return
}

// -----

!halves = memref<?x?xf16>
!t = tensor<4x8xf32>
func.func @load_element(%h: !halves, %i: i32) {
  // expected-error @below {{the value must be a tile or a scalar of type f16}}
  %0 = "tile.load"(%h, %i, %i) {dims = [0, 1]} : (!halves, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_dims_count(%v: !view, %i: i32) {
  // expected-error @below {{dims must name 2 different axes from 0 to 1, not [0]}}
  %0 = "tile.load"(%v, %i, %i) {dims = [0]} : (!view, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_dims_repeated(%v: !view, %i: i32) {
  // expected-error @below {{not [1, 1]}}
  %0 = "tile.load"(%v, %i, %i) {dims = [1, 1]} : (!view, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_dims_range(%v: !view, %i: i32) {
  // expected-error @below {{not [0, 2]}}
  %0 = "tile.load"(%v, %i, %i) {dims = [0, 2]} : (!view, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @load_route(%v: !view, %i: i32) {
  // expected-error @below {{portable IR names no route}}
  %0 = "tile.load"(%v, %i, %i) {dims = [0, 1], route = "tma"} : (!view, i32, i32) -> !t
  return
}

// -----

!view = memref<?x?xf32>
func.func @store_view(%v: !view, %i: i32) {
  // expected-error @below {{the value must be a tile or a scalar}}
  "tile.store"(%v, %v, %i, %i) {dims = []} : (!view, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
func.func @store_scalar_dims(%v: !view, %i: i32, %x: f32) {
  // expected-error @below {{dims must name 0 different axes}}
  "tile.store"(%x, %v, %i, %i) {dims = [0]} : (f32, !view, i32, i32) -> ()
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
!index = tensor<4x8xi32>
func.func @gather_count(%v: !view) {
  %index = arith.constant dense<0> : !index
  // expected-error @below {{needs 2 indices, one for each axis, not 1}}
  %0 = "tile.gather"(%v, %index) : (!view, !index) -> !t
  return
}

// -----

!view = memref<?x?xf32>
!row = tensor<4xf32>
!index = tensor<4x8xi32>
func.func @gather_shape(%v: !view) {
  %index = arith.constant dense<0> : !index
  // expected-error @below {{each index must be a tile of 4xi32}}
  %0 = "tile.gather"(%v, %index, %index) : (!view, !index, !index) -> !row
  return
}

// -----

!view = memref<?x?xf32>
func.func @gather_scalar(%v: !view, %i: i32) {
  // expected-error @below {{the value must be a tile of type f32}}
  %0 = "tile.gather"(%v, %i, %i) : (!view, i32, i32) -> f32
  return
}

// -----

!view = memref<?x?xf32>
!t = tensor<4x8xf32>
func.func @scatter_index_type(%v: !view) {
  %t = arith.constant dense<0.0> : !t
  // expected-error @below {{each index must be a tile of 4x8xi32}}
  "tile.scatter"(%t, %v, %t, %t) : (!t, !view, !t, !t) -> ()
  return
}

// -----

!halves = memref<?x?xf16>
!index = tensor<4x8xi32>
func.func @atomic_element(%h: !halves) {
  %index = arith.constant dense<0> : !index
  %half = arith.constant dense<0.0> : tensor<4x8xf16>
  // expected-error @below {{the tile must be a tile of type i32 or i64 or f32}}
  %old = "tile.atomic"(%half, %half, %h, %index, %index) {kind = "max"}
    : (tensor<4x8xf16>, tensor<4x8xf16>, !halves, !index, !index) -> tensor<4x8xf16>
  return
}
