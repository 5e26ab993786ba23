// RUN: tile-opt %s --pipeline="target=gfx942" --lower \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GFX942 --implicit-check-not=permlane
// RUN: tile-opt %s --pipeline="target=gfx950" --lower | FileCheck %s --check-prefixes=CHECK,GFX950

// CHECK: llvm.func @tilewright_matmul({{.*}}rocdl.flat_work_group_size = "256,256", rocdl.kernel
//
// The steady loop has no range checks. On gfx942 one wait, for vmcnt(0) and lgkmcnt(0), precedes
// its writes. gfx950's dots end too soon for that, so its barrier waits only for lgkmcnt(0).
// CHECK:      scf.while
// GFX942:       rocdl.s.waitcnt 112
// GFX950:       rocdl.s.waitcnt 49279
// CHECK-NEXT:   rocdl.sched.barrier 0
// CHECK-NEXT:   rocdl.s.barrier
// CHECK:        llvm.store {{.*}} !llvm.ptr<3>
// CHECK:        rocdl.make.buffer.rsrc
// CHECK:        rocdl.raw.ptr.buffer.load {{.*}} : vector<4xi32>
// GFX942-COUNT-32: rocdl.mfma.f32.16x16x16f16
// GFX950-COUNT-16: rocdl.mfma.f32.16x16x32.f16
//
// A numbered mark ends each stretch. B's K is not contiguous, and only gfx950's reads can turn it.
// CHECK:        rocdl.sched.group.barrier 0, 0, 0
// CHECK:        rocdl.s.barrier
// GFX942-NOT:   rocdl.ds.read.tr16
// GFX950:       rocdl.ds.read.tr16.b64
// CHECK:        rocdl.sched.group.barrier 0, 0, 1
//
// A thread has 16 runs of 8 bytes. On gfx950 it swaps every other one with a neighbour.
// GFX942-COUNT-16: rocdl.raw.ptr.buffer.store {{.*}} : vector<2xi32>
// GFX950-COUNT-16: rocdl.permlane16.swap
// GFX950-COUNT-8:  rocdl.raw.ptr.buffer.store {{.*}} : vector<4xi32>
// CHECK-NOT:       rocdl.raw.ptr.buffer.store

!view = memref<?x?xf16>
!a = tensor<128x64xf16>
!b = tensor<64x128xf16>
!acc = tensor<128x128xf32>
!c = tensor<128x128xf16>

func.func @matmul(%a: !view {tile.aligned}, %b: !view {tile.aligned}, %c: !view {tile.aligned}) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zeros = arith.constant dense<0.0> : !acc
  %depth = "tile.dim"(%a) {axis = 1} : (!view) -> i32
  %sum = scf.for %k = %c0 to %depth step %c64 iter_args(%acc = %zeros) -> !acc : i32 {
    %left = "tile.load"(%a, %c0, %k) {dims = [0, 1]} : (!view, i32, i32) -> !a
    %right = "tile.load"(%b, %k, %c0) {dims = [0, 1]} : (!view, i32, i32) -> !b
    %next = "tile.dot"(%left, %right, %acc) : (!a, !b, !acc) -> !acc
    scf.yield %next : !acc
  }
  %narrow = arith.truncf %sum : !acc to !c
  "tile.store"(%narrow, %c, %c0, %c0) {dims = [0, 1]} : (!c, !view, i32, i32) -> ()
  return
}
