// RUN: tile-opt "%s" --load-pass-plugin="%S/my_passes.py" --use-rsqrt=quiet --cse --simplify \
// RUN:   | FileCheck "%s" --implicit-check-not=math.sqrt

// CHECK: %[[X:.*]] = "tile.load"
// CHECK: %[[R:.*]] = math.rsqrt %[[X]]
// CHECK: arith.mulf %[[X]], %[[R]]
func.func @normalise(%view: memref<?xf32>) {
  %zero = arith.constant 0 : i32
  %x = "tile.load"(%view, %zero) {dims = [0]} : (memref<?xf32>, i32) -> tensor<128xf32>
  %root = math.sqrt %x : tensor<128xf32>
  %y = arith.divf %x, %root : tensor<128xf32>
  "tile.store"(%y, %view, %zero) {dims = [0]} : (tensor<128xf32>, memref<?xf32>, i32) -> ()
  return
}
