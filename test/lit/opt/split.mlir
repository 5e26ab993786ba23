// A bad part does not stop the others, and lines count from the top of the file.
// RUN: not tile-opt %s --split-input-file --mlir-print-debuginfo > %t.out 2> %t.err
// RUN: FileCheck %s < %t.out
// RUN: FileCheck %s --check-prefix=ERROR < %t.err

// -----

// CHECK: func.func @first
// CHECK: loc("{{.*}}split.mlir":[[@LINE+1]]:1)
func.func @first() {
  return
}

// -----

// ERROR: split.mlir:[[@LINE+2]]:1: error: f64 is not a supported type
// ERROR-NEXT: func.func @second(%x: f64) {
func.func @second(%x: f64) {
  return
}

// -----

// CHECK: {{^}}// -----
// CHECK-NOT: @second
// CHECK: func.func @third
// CHECK: loc("{{.*}}split.mlir":[[@LINE+1]]:1)
func.func @third() {
  return
}
