// Passes given IR or options that they cannot take.
// RUN: split-file %s %t
// RUN: tile-opt %t/level.mlir --verify-diagnostics --expand
// RUN: tile-opt %t/warps.mlir --verify-diagnostics --assign-layouts="warps=6"
// RUN: tile-opt %t/compound.mlir --verify-diagnostics --assign-layouts
// RUN: tile-opt %t/too-large.mlir --verify-diagnostics --allocate
// RUN: tile-opt %t/no-address.mlir --verify-diagnostics --synchronize

//--- level.mlir
// expected-error @below {{expand takes buffered IR, not portable IR}}
func.func @portable() {
  return
}

//--- warps.mlir
// expected-error @below {{warps is 6; on sm_90a it is a multiple of 4 up to 16}}
func.func @part_of_a_group() {
  return
}

//--- compound.mlir
func.func @constant_tile() {
  // expected-error @below {{run simplify and decompose before assign-layouts}}
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  return
}

//--- too-large.mlir
// The ring takes 7 * (32768 + 16) bytes, and the tile 8192.
!held = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
!slot = tensor<256x64xf16, #tile.shared<"256o64, 64o1; xor 3 3 3">>
func.func @no_room_beside_the_ring()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %ring = "tile.ring"() {tile = !slot, depth = 7, route = "tma"} : () -> !tile.slots
  %t = arith.constant dense<0.0> : !held
  // expected-error @below {{the kernel needs 237680 bytes of shared memory and sm_90a has 232448}}
  %shared = "tile.move"(%t) : (!held) -> !panel
  return
}

//--- no-address.mlir
!held = tensor<64x64xf16, #tile.registers<"4w1 2r2 8l4, 8r4 4l1 2r1">>
!panel = tensor<64x64xf16, #tile.shared<"64o64, 64o1; xor 3 3 3">>
func.func @not_allocated()
    attributes {tile.level = "buffered", tile.target = "sm_90a", tile.warps = 4} {
  %t = arith.constant dense<0.0> : !held
  // expected-error @below {{this tile has no address yet; run allocate first}}
  %shared = "tile.move"(%t) : (!held) -> !panel
  return
}
