// RUN: tile-opt %s --narrow-fmas=target=sm_90a | FileCheck %s
// RUN: tile-opt %s --narrow-fmas=target=gfx942 | FileCheck %s --check-prefix=WIDE

// The second has an addend that bf16 does not hold.
// CHECK: math.fma {{.*}} : tensor<64xbf16>
// CHECK: math.fma {{.*}} : tensor<64xf32>
// WIDE-COUNT-2: math.fma {{.*}} : tensor<64xf32>
func.func @fmas(%v: memref<?xbf16>, %i: i32, %half: bf16, %single: f32) {
  %x = "tile.load"(%v, %i) {dims = [0]} : (memref<?xbf16>, i32) -> tensor<64xbf16>
  %a = arith.extf %x : tensor<64xbf16> to tensor<64xf32>
  %wide = arith.extf %half : bf16 to f32
  %b = "tile.broadcast"(%wide) {dims = []} : (f32) -> tensor<64xf32>
  %c = "tile.broadcast"(%single) {dims = []} : (f32) -> tensor<64xf32>
  %first = math.fma %a, %a, %b : tensor<64xf32>
  %y = arith.truncf %first : tensor<64xf32> to tensor<64xbf16>
  "tile.store"(%y, %v, %i) {dims = [0]} : (tensor<64xbf16>, memref<?xbf16>, i32) -> ()
  %second = math.fma %a, %a, %c : tensor<64xf32>
  %z = arith.truncf %second : tensor<64xf32> to tensor<64xbf16>
  "tile.store"(%z, %v, %i) {dims = [0]} : (tensor<64xbf16>, memref<?xbf16>, i32) -> ()
  return
}
