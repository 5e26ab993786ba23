"""A call on each of the library's main routes, with several programs to each of an H100's blocks.

Between them they launch every kernel. Sizes end inside a tile. Each array is passed just as
`Tensors` made it, so a test can change it in place, or move it with `set_`.
"""

from functools import partial

import torch
from op_calls import Arrays

from tilewright import ops
from tilewright.ops.flash.merge import merge_attention_backward
from tilewright.ops.gemm.moe import moe_weight_gradient

F32, E4M3 = torch.float32, torch.float8_e4m3fn
LENGTHS = [(300 + 37 * n, 100 + 91 * n) for n in range(13)]  # queries and keys
QUERIES, KEYS = map(sum, zip(*LENGTHS))
GARBAGE = [-1, -(2**31), 2**31 - 1, 10**6]  # for an index array


class Tensors(Arrays):
    def __init__(self, device):
        super().__init__(device, seed=0)
        self.made = []

    def _kept(self, *tensors):
        self.made += tensors
        return tensors[0]

    def floats(self, *shape, dtype=torch.bfloat16):
        return self._kept(super().floats(*shape, dtype=dtype))

    def integers(self, values, dtype=torch.int32):
        return self._kept(super().integers(values, dtype))

    def mx(self, *shape):
        x = super().mx(*shape)
        self._kept(x.data, x.scales)
        return x

    def bytes(self, *shape, limit=256):
        return self._kept(super().bytes(*shape, limit=limit))

    def offsets(self, counts):
        return self.integers(torch.tensor([0, *counts]).cumsum(0).tolist())

    def results(self, *shape):
        """Random stand-ins for attention's output and LSE. No probability can overflow."""
        lse = self.floats(*shape[:-3], shape[-2], shape[-3], dtype=F32)
        return self.floats(*shape), lse.add_(8)

    def documents(self, length):
        ids = self.integers([i // 300 for i in range(length)])
        return lambda b, h, i, j: ids[i] == ids[j]


def _dense(new, dtype=torch.bfloat16):
    return [new.floats(4, 900, heads, 128, dtype=dtype) for heads in (16, 2, 2)]


def _ragged(new):
    return [new.floats(*x, 128) for x in ((QUERIES, 8), (KEYS, 2), (KEYS, 2))]


def _paged(new, lengths, size=16, **options):
    queries, keys = zip(*lengths)
    counts = [-(-length // size) for length in keys]
    pages = [new.floats(sum(counts), size, 2, 128) for _ in "kv"]
    order = torch.randperm(sum(counts), generator=new.random).tolist()
    last = [(length - 1) % size + 1 for length in keys]
    table = new.offsets(queries), new.offsets(counts), new.integers(order), new.integers(last)
    q = new.floats(sum(queries), 8, 128)
    return partial(ops.paged_attention, q, *pages, *table, causal=True, return_lse=True, **options)


def _experts(new, w, dtype=torch.bfloat16, **options):
    ids = torch.randint(-1, 8, (3000, 4), generator=new.random).tolist()
    a = new.floats(3000, 512, dtype=dtype)
    return partial(ops.moe_matmul, a, w, new.integers(ids), new.floats(3000, 4), **options)


def attention(new):
    return partial(ops.attention, *_dense(new), causal=True, return_lse=True)


def masked_attention(new):
    options = {"mask_mod": new.documents(900), "dropout_p": 0.1, "seed": 7}
    return partial(ops.attention, *_dense(new), **options)


def fp8_attention(new):
    return partial(ops.attention, *_dense(new, E4M3))


def varlen_attention(new):
    offsets = map(new.offsets, zip(*LENGTHS))
    return partial(ops.varlen_attention, *_ragged(new), *offsets, causal=True, return_lse=True)


def paged_prefill(new):
    return _paged(new, LENGTHS)


def paged_decode(new):
    return _paged(new, [(1, 5 + 13 * n) for n in range(70)], splits=3)


def uneven_decode(new):
    """Its keys are cut into shares."""
    return _paged(new, [(1, 60_000), (90, 3000), *((1, 5 + 13 * n) for n in range(70))])


def no_sequence(new):
    q, k, v = _ragged(new)
    return partial(ops.varlen_attention, q, k, v, new.offsets([]), new.offsets([]))


def large_pages(new):
    """These go by TMA."""
    return _paged(new, [(1, 5 + 13 * n) for n in range(70)], size=128)


def dense_cache(new):
    lengths = new.integers([900, 0, 333, 129])
    return partial(ops.attention, *_dense(new), kv_lens=lengths, causal=True)


def _mla(new, size):
    """The last five rows are padding."""

    def paged_attention(q, pages, *offsets, **table):
        return ops.paged_attention(q, pages, pages[..., :512], *offsets, **table)

    pool, least = 4096 // size, -1 if size == 1 else 0
    table = torch.randint(least, pool, (140, 320 // size), generator=new.random).tolist()
    lists = {"block_table": new.integers(table), "kv_lens": new.integers([*range(40, 320, 2)])}
    arrays = new.floats(145, 128, 576), new.floats(pool, size, 1, 576), new.offsets([1] * 140)
    return partial(paged_attention, *arrays, **lists)


def dense_mla(new):
    return _mla(new, 64)


def sparse_mla(new):
    return _mla(new, 1)


def wide_backward(new):
    q, k, v, dout = (new.floats(4, 900, 5, 512) for _ in range(4))
    return partial(ops.attention_backward, dout, q, k, v, *new.results(*q.shape), causal=True)


def append(new):
    def append_to_pages(k, v, slots):
        pages = [k.new_zeros(400, 16, 8, 128, dtype=torch.uint8).view(E4M3) for _ in "kv"]
        ops.append_to_pages(k, v, *pages, slots, k_scale=0.5)
        return pages

    slots = new.integers((torch.randperm(6401, generator=new.random)[:5001] - 1).tolist())
    return partial(append_to_pages, new.floats(5001, 8, 128), new.floats(5001, 8, 128), slots)


def attention_backward(new):
    q, k, v, dout = (new.floats(4, 900, 12, 128) for _ in range(4))
    return partial(ops.attention_backward, dout, q, k, v, *new.results(*q.shape), causal=True)


def varlen_attention_backward(new):
    q, dout, k, v = (new.floats(total, 8, 64) for total in (QUERIES, QUERIES, KEYS, KEYS))
    arrays = dout, q, k, v, *new.results(*q.shape), *map(new.offsets, zip(*LENGTHS))
    options = {"bias": new.floats(8, 744, 1200), "sinks": new.floats(8, dtype=F32)}
    options["deterministic"] = True
    return partial(ops.varlen_attention_backward, *arrays, mask_mod=new.documents(1200), **options)


def learned_bias(new):
    q, k, v, dout = (new.floats(4, 900, 12, 128) for _ in range(4))
    table, buckets = new.floats(12, 32), new.integers([n // 60 for n in range(1800)])
    options = {
        "score_mod": lambda score, b, h, i, j: score + table[h, buckets[i - j]],
        "alibi_slopes": new.floats(12, dtype=F32).abs_(),
        "learned": ("score_mod.table", "alibi_slopes"),
    }
    return partial(ops.attention_backward, dout, q, k, v, *new.results(*q.shape), **options)


def relative_bias(new):
    q, dout, k, v = (new.floats(total, 8, 64) for total in (QUERIES, QUERIES, KEYS, KEYS))
    arrays = dout, q, k, v, *new.results(*q.shape), *map(new.offsets, zip(*LENGTHS))
    table = new.floats(8, 2000)
    options = {"score_mod": lambda score, b, h, i, j: score + table[h, i - j]}
    return partial(ops.varlen_attention_backward, *arrays, learned=("score_mod.table",), **options)


def tf32x3_attention(new):
    return partial(ops.attention, *_dense(new, F32), causal=True, precision="tf32x3")


def tf32_backward(new):
    q, k, v, dout, out = (new.floats(4, 900, 6, 64, dtype=F32) for _ in range(5))
    lse = new.floats(4, 6, 900, dtype=F32).add_(8)
    return partial(ops.attention_backward, dout, q, k, v, out, lse, precision="tf32")


def merge(new):
    return partial(ops.merge_attention, *new.results(2, 3, 900, 20, 32))


def merge_backward(new):
    part, merged, (dout, dlse) = (new.results(3, 900, 20, 32) for _ in range(3))
    return partial(merge_attention_backward, *part, *merged, dout, dlse)


def dropout_mask(new):
    seed = new.integers([2**40 + 1], torch.int64)
    return partial(ops.dropout_mask, seed, (3, 8, 1000, 1008), dropout_p=0.5, seed=seed)


def matmul(new):
    return partial(ops.matmul, new.floats(5000, 520), new.floats(520, 3000))


def split_matmul(new):
    """K is split only where programs are few."""
    return partial(ops.matmul, new.floats(250, 8200), new.floats(8200, 248))


def twice_launched_matmul(new):
    """Its parts are too many for clusters."""
    return partial(ops.matmul, new.floats(128, 8200), new.floats(8200, 1016))


def unaligned_matmul(new):
    return partial(ops.matmul, new.floats(5000, 517), new.floats(517, 3000))


def fp8_matmul(new):
    a, b = new.floats(5000, 528, dtype=E4M3), new.floats(528, 3008, dtype=E4M3)
    return partial(ops.matmul, a, b, a_scale=new.floats(5000, dtype=F32))


def f32_matmul(new):
    return partial(ops.matmul, new.floats(3000, 200, dtype=F32), new.floats(200, 3000, dtype=F32))


def scaled_matmul(new):
    return partial(ops.scaled_matmul, new.floats(5000, 512), new.mx(3000, 512))


def scaled_decode(new):
    return partial(ops.scaled_matmul, new.floats(9, 512), new.mx(50008, 512))


def mx_experts(new):
    return _experts(new, new.mx(8, 1032, 512))


def bf16_experts(new):
    return _experts(new, new.floats(8, 1032, 512))


def quantize(new):
    return partial(ops.quantize_mx, new.floats(30001, 512), "mxfp4")


def dequantize(new):
    return partial(ops.MXTensor.dequantize, new.mx(30001, 512))


def block_scaled_matmul(new):
    a, b = new.floats(5000, 528, dtype=E4M3), new.floats(528, 3008, dtype=E4M3)
    a_scale, b_scale = new.floats(5000, 5, dtype=F32), new.floats(5, 24, dtype=F32)
    return partial(ops.matmul, a, b, a_scale=a_scale, b_scale=b_scale)


def block_scaled_experts(new):
    scales = {"a_scale": new.floats(3000, 4, dtype=F32), "b_scale": new.floats(8, 4, 9, dtype=F32)}
    w, bias = new.floats(8, 1032, 512, dtype=E4M3), new.floats(8, 1032)
    return _experts(new, w, E4M3, bias=bias, **scales)


def int4_matmul(new):
    return partial(ops.scaled_matmul, new.floats(5000, 512), new.int4(3000, 512))


def nvfp4_split_matmul(new):
    a, b = new.floats(9, 8208), new.nvfp4(1000, 8208)
    return partial(ops.scaled_matmul, a, b, bias=new.floats(1000))


def expert_gradient(new):
    ids = new.integers(torch.randint(-1, 8, (3000, 4), generator=new.random).tolist())
    arrays = new.floats(3000, 4, 1032), new.floats(3000, 1032), ids
    return partial(moe_weight_gradient, *arrays, 8, F32)


def quantize_int4(new):
    return partial(ops.quantize_int4, new.floats(30001, 512))


def quantize_nvfp4(new):
    return partial(ops.quantize_mx, new.floats(30001, 528), "nvfp4")


def repack_gptq(new):
    words, zeros = (new.integers([[7] * width] * rows) for rows, width in ((64, 3000), (4, 375)))
    return partial(ops.Int4Tensor.from_checkpoint, words, new.floats(4, 3000), zeros, "gptq")


# Each group is as much as one process can compile and run under compute-sanitizer in good time.
GROUPS = {
    "dense": [attention, masked_attention, fp8_attention, merge, merge_backward, dropout_mask],
    "ragged": [varlen_attention, paged_prefill, paged_decode, large_pages, attention_backward],
    "caches": [dense_cache, dense_mla, sparse_mla, wide_backward, append],
    "uneven": [uneven_decode, no_sequence, relative_bias],
    "backward": [varlen_attention_backward, learned_bias, tf32x3_attention, tf32_backward],
    "products": [matmul, unaligned_matmul, fp8_matmul, f32_matmul],
    "splits": [split_matmul, twice_launched_matmul],
    "mx": [scaled_matmul, scaled_decode, mx_experts, bf16_experts, quantize, dequantize],
    "blocks": [block_scaled_matmul, block_scaled_experts, expert_gradient],
    "four_bit": [int4_matmul, nvfp4_split_matmul, quantize_int4, quantize_nvfp4, repack_gptq],
}
WORKLOADS = [make for group in GROUPS.values() for make in group]
