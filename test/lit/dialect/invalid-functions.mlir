// RUN: tile-opt %s --split-input-file --verify-diagnostics

// Modules, functions, arguments and their attributes.

// expected-error @below {{tile.version is 2, but this Tilewright reads tile IR up to version 1}}
module attributes {tile.version = 2} {
  func.func @newer() {
    "tile.not_invented_yet"() : () -> ()
    return
  }
}

// -----

// expected-error @below {{tile.version is 16}}
module attributes {tile.version = 0x10} {
}

// -----

// expected-error @below {{tile.version must be an integer from 1}}
module attributes {tile.version = "one"} {
}

// -----

// expected-error @below {{the module is empty}}
module {
}

// -----

// expected-error @below {{a module holds only functions, not arith.constant}}
%0 = arith.constant 0 : i32

// -----

// expected-error @below {{a kernel's body is one block, not 0}}
func.func private @declaration()

// -----

// expected-error @below {{a kernel's body is one block, not 2}}
func.func @two_blocks() {
  return
^unreachable:
  return
}

// -----

// expected-error @below {{a kernel returns nothing}}
func.func @result(%i: i32) -> i32 {
  return %i : i32
}

// -----

func.func @nested_module() {
  // expected-error @below {{may not be nested in a kernel}}
  builtin.module {}
  return
}

// -----

!t = tensor<4x8xf32>
// expected-error @below {{a kernel takes views and scalars, not tensor<4x8xf32>}}
func.func @tile_argument(%t: !t) {
  return
}

// -----

// expected-error @below {{a kernel takes views and scalars, not !tile.slots}}
func.func @ring_argument(%r: !tile.slots) {
  return
}

// -----

// expected-error @below {{two arguments are named 'n'}}
func.func @same_name(%a: i32 {tile.name = "n"}, %b: i32 {tile.name = "n"}) {
  return
}

// -----

// expected-error @below {{argument 0: tile.name must be a string}}
func.func @name_kind(%a: i32 {tile.name = 3}) {
  return
}

// -----

!view = memref<?x?xf32>
// expected-error @below {{the attribute tile.alinged has no meaning here}}
func.func @misspelt(%a: !view {tile.alinged}) {
  return
}

// -----

// expected-error @below {{the attribute tile.aligned has no meaning here}}
func.func @aligned_scalar(%a: i32 {tile.aligned}) {
  return
}

// -----

!view = memref<?x?xf32>
// expected-error @below {{tile.aligned must be a unit attribute, not false}}
func.func @aligned_false(%a: !view {tile.aligned = false}) {
  return
}

// -----

// expected-error @below {{tile.aligned needs a static stride of 1}}
func.func @aligned_without_unit_stride(%a: memref<?xf32, strided<[?]>> {tile.aligned}) {
  return
}

// -----

// expected-error @below {{multiples of 16 bytes}}
func.func @aligned_short_rows(%a: memref<?x6xf32, strided<[?, 1]>> {tile.aligned}) {
  return
}

// -----

// expected-error @below {{multiples of 16 bytes}}
func.func @aligned_odd_stride(%a: memref<?x8xf32, strided<[9, 1]>> {tile.aligned}) {
  return
}

// -----

// expected-error @below {{promises no empty axis}}
func.func @aligned_empty(%a: memref<0x8xf32> {tile.aligned}) {
  return
}

// -----

!view = memref<?x?xf32>
// expected-error @below {{tile.alias must be an integer from 0}}
func.func @alias(%a: !view {tile.alias = -1}) {
  return
}

// -----

!view = memref<?x?xf32>
// expected-error @below {{tile.example [3] does not fit memref<?x?xf32>}}
func.func @example_rank(%a: !view {tile.example = [3]}) {
  return
}

// -----

// expected-error @below {{tile.example [3] does not fit memref<4xf32>}}
func.func @example_size(%a: memref<4xf32> {tile.example = [3]}) {
  return
}

// -----

!view = memref<?x?xf32>
// expected-error @below {{tile.example must be an array of sizes}}
func.func @example_negative(%a: !view {tile.example = [3, -1]}) {
  return
}

// -----

// expected-error @below {{tile.example must be a number}}
func.func @example_kind(%a: i32 {tile.example = "many"}) {
  return
}

// -----

// expected-error @below {{tile.example 1.5 does not fit i32}}
func.func @example_fraction(%a: i32 {tile.example = 1.5}) {
  return
}

// -----

// expected-error @below {{tile.example 128 does not fit i8}}
func.func @example_range(%a: i8 {tile.example = 128}) {
  return
}

// -----

// expected-error @below {{tile.level must be "portable" or "placed" or "buffered", not "final"}}
func.func @level() attributes {tile.level = "final"} {
  return
}

// -----

// expected-error @below {{tile.target must be "sm_90a"}}
func.func @target() attributes {tile.level = "placed", tile.target = "sm_1", tile.warps = 4} {
  return
}

// -----

// expected-error @below {{a placed function needs the attribute tile.target}}
func.func @no_target() attributes {tile.level = "placed", tile.warps = 4} {
  return
}

// -----

// expected-error @below {{a placed function needs the attribute tile.warps}}
func.func @no_warps() attributes {tile.level = "placed", tile.target = "sm_90a"} {
  return
}

// -----

// expected-error @below {{tile.warps must be an integer from 1}}
func.func @zero_warps() attributes {tile.level = "placed", tile.target = "sm_90a", tile.warps = 0} {
  return
}

// -----

// expected-error @below {{sm_90a runs up to 32 warps a block, not 36}}
func.func @many_warps() attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 32, tile.load_warps = 4} {
  return
}

// -----

// expected-error @below {{tile.load_warps belongs to buffered IR, but this function is placed}}
func.func @early_roles() attributes {tile.level = "placed", tile.target = "sm_90a", tile.warps = 4, tile.load_warps = 4} {
  return
}

// -----

// expected-error @below {{sm_90a has 232448 bytes of shared memory, not 300000}}
func.func @shared_bytes() attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4, tile.shared_bytes = 300000} {
  return
}

// -----

// expected-error @below {{tile.remarks must be an array of strings}}
func.func @remarks() attributes {tile.remarks = [1]} {
  return
}
