// Flash attention in portable tile IR, for (batch, sequence, head, 128) arrays.
// Try `tilewright run examples/attention.mlir --check`.
!view = memref<?x?x?x128xbf16, strided<[?, ?, ?, 1]>>
!half = tensor<128x128xbf16>
!wide = tensor<128x128xf32>
!index = tensor<128x128xi32>
!row = tensor<128xf32>

module attributes {tile.version = 1} {
  func.func @attention(
      %q: !view {tile.name = "q", tile.aligned, tile.example = [1, 300, 2, 128]},
      %k: !view {tile.name = "k", tile.aligned, tile.example = [1, 300, 2, 128]},
      %v: !view {tile.name = "v", tile.aligned, tile.example = [1, 300, 2, 128]},
      %out: !view {tile.name = "out", tile.aligned, tile.example = [1, 300, 2, 128]},
      %scale: f32 {tile.name = "scale", tile.example = 0.08838835 : f32}) {
    %c0 = arith.constant 0 : i32
    %c128 = arith.constant 128 : i32
    %zeros = arith.constant dense<0.0> : !wide
    %hidden = arith.constant dense<0xFF800000> : !wide
    %top0 = arith.constant dense<0xFF800000> : !row
    %total0 = arith.constant dense<0.0> : !row
    %ones = arith.constant dense<1.0> : !row

    %batch = "tile.dim"(%q) {axis = 0} : (!view) -> i32
    %queries = "tile.dim"(%q) {axis = 1} : (!view) -> i32
    %heads = "tile.dim"(%q) {axis = 2} : (!view) -> i32
    %keys = "tile.dim"(%k) {axis = 1} : (!view) -> i32
    %blocks = arith.ceildivsi %queries, %c128 : i32
    %block, %h, %b = "tile.program_id"(%blocks, %heads, %batch) : (i32, i32, i32) -> (i32, i32, i32)
    %m = arith.muli %block, %c128 : i32
    %q_tile = "tile.load"(%q, %b, %m, %h, %c0) {dims = [1, 3]} : (!view, i32, i32, i32, i32) -> !half

    %top, %total, %acc = scf.for %n = %c0 to %keys step %c128
        iter_args(%top1 = %top0, %total1 = %total0, %acc1 = %zeros) -> (!row, !row, !wide) : i32 {
      %k_tile = "tile.load"(%k, %b, %n, %h, %c0) {dims = [3, 1]} : (!view, i32, i32, i32, i32) -> !half
      %scores = "tile.dot"(%q_tile, %k_tile, %zeros) : (!half, !half, !wide) -> !wide

      %left = arith.subi %keys, %n : i32
      %limit = "tile.broadcast"(%left) {dims = []} : (i32) -> !index
      %column = "tile.iota"() {axis = 1} : () -> !index
      %visible = arith.cmpi slt, %column, %limit : !index
      %masked = arith.select %visible, %scores, %hidden : tensor<128x128xi1>, !wide

      %p, %top2, %total2, %rescale = "tile.online_softmax"(%masked, %top1, %total1, %scale)
          : (!wide, !row, !row, f32) -> (!wide, !row, !row, !row)
      %factor = "tile.broadcast"(%rescale) {dims = [0]} : (!row) -> !wide
      %rescaled = arith.mulf %acc1, %factor : !wide
      %p_half = arith.truncf %p : !wide to !half
      %v_tile = "tile.load"(%v, %b, %n, %h, %c0) {dims = [1, 3]} : (!view, i32, i32, i32, i32) -> !half
      %acc2 = "tile.dot"(%p_half, %v_tile, %rescaled) : (!half, !half, !wide) -> !wide
      scf.yield %top2, %total2, %acc2 : !row, !row, !wide
    }

    %empty = arith.cmpf oeq, %total, %total0 : !row
    %reciprocal = arith.divf %ones, %total : !row
    %inverse = arith.select %empty, %total0, %reciprocal : tensor<128xi1>, !row
    %by = "tile.broadcast"(%inverse) {dims = [0]} : (!row) -> !wide
    %result = arith.mulf %acc, %by : !wide
    %result_half = arith.truncf %result : !wide to !half
    "tile.store"(%result_half, %out, %b, %m, %h, %c0) {dims = [1, 3]} : (!half, !view, i32, i32, i32, i32) -> ()
    return
  }
}
