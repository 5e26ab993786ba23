"""What ptxas makes of the library's kernels. None of this needs a GPU."""

from functools import partial

import pytest
import torch
from launches import last_launch, launches

import tilewright as tw
from tilewright.dialect.targets import SM_90A
from tilewright.lowering.nvvm import ptxas
from tilewright.ops import mx
from tilewright.ops.flash.backward import query_gradient
from tilewright.ops.gemm import dense, scaled


def assert_clean(artifact):
    """A remark would name a spill, a serialised dot, a slow route or a declined recipe."""
    assert (artifact.spill_bytes, artifact.remarks) == (0, ())


def assert_attention_clean(op, *arguments, **options):
    kernel, given = last_launch("sm_90a", op, *arguments, **options, splits=1)
    assert_clean(kernel.compile(**given, target="sm_90a"))


@pytest.mark.parametrize(("size", "causal"), [(64, True), (128, False), (128, True), (256, True)])
@pytest.mark.costly("128-False", "64-True")
def test_attention(size, causal):
    q = torch.zeros(1, 512, 1, size, dtype=torch.bfloat16)
    assert_attention_clean(tw.ops.attention, q, q, q, causal=causal)


def test_fp8_attention():
    q = torch.zeros(1, 512, 1, 128, dtype=torch.float8_e4m3fn)
    assert_attention_clean(tw.ops.attention, q, q, q, k_scale=torch.ones(1), return_lse=True)


def test_the_gradient_of_queries():
    q, k = (torch.zeros(1, 3000, heads, 128, dtype=torch.bfloat16) for heads in (4, 1))
    backward = partial(
        tw.ops.attention_backward,
        q,
        q,
        k,
        k,
        q,
        torch.zeros(1, 4, 3000),
        causal=True,
        deterministic=True,
    )
    [(kernel, given)] = [x for x in launches("sm_90a", backward) if x[0] is query_gradient]
    assert_clean(kernel.compile(**given, target="sm_90a"))


@pytest.mark.costly
def test_five_dots_with_no_barrier_between_warpgroups():
    q = torch.zeros(1, 3000, 1, 128, dtype=torch.bfloat16)
    backward = partial(tw.ops.attention_backward, *[q] * 5, torch.zeros(1, 1, 3000), causal=True)
    [(kernel, given)] = [x for x in launches("sm_90a", backward) if "GROUP" in x[1]]
    assert_clean(artifact := kernel.compile(**given, target="sm_90a"))
    assert "tile.fill" in artifact.ir


def test_paged_prefill():
    q, pages = (torch.zeros(*x, 128, dtype=torch.bfloat16) for x in ((512, 4), (1, 16, 1)))
    table = (torch.tensor(x, dtype=torch.int32) for x in ([0, 512], [0, 1], [0], [16]))
    assert_attention_clean(tw.ops.paged_attention, q, pages, pages, *table, causal=True)


def test_matmul():
    a, b, out = torch.zeros(3, 8, 8, dtype=torch.bfloat16)
    tiles = dense.choose_tiles(SM_90A, "bf16", (4096, 4096), 4096, False)[0]
    assert_clean(dense.gemm.compile(a, b, out, target="sm_90a", epilogue=None, **tiles))


def test_fp8_matmul():
    a, b = torch.zeros(2, 16, 16, dtype=torch.float8_e4m3fn)
    out, scales = torch.zeros(16, 16, dtype=torch.bfloat16), torch.ones(16)
    options = dense.choose_tiles(SM_90A, "f8E4M3FN", (4096, 4096), 4096, False)[0] | {
        "epilogue": None,
        "scaled": True,
    }
    assert_clean(dense.gemm.compile(a, b.T, out, scales, scales, target="sm_90a", **options))


def test_few_rows_by_mxfp4_weights():
    a, out = torch.zeros(16, 512, dtype=torch.bfloat16), torch.zeros(1, 16, 8, dtype=torch.bfloat16)
    data, scales = (torch.zeros(8, n, dtype=torch.uint8) for n in (256, 16))
    weights = mx.Operand(data, scales, "mxfp4")
    options = scaled.tiles_for(SM_90A, mx.operand(a, "a"), weights, 16, 28672)
    options |= {"target": "sm_90a", "a_format": None, "b_format": "mxfp4", "one_row": True}
    assert_clean(scaled.scaled_gemm.compile(a, 0, data, scales, out, **options))


def test_a_serialised_dot_is_reported():
    """No dot can stay in flight across a call."""
    ptx = """
    .version 8.6
    .target sm_90a
    .address_size 64
    .extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
    .visible .entry early(.param .u64 at) {
      .reg .f32 d<4>; .reg .b64 p;
      ld.param.u64 p, [at];
      ld.global.v4.f32 {d0, d1, d2, d3}, [p];
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, p, p, 1, 1, 1, 0, 0;
      { .param .b32 r; call (r), vprintf, (p, p); }
      wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, p, p, 1, 1, 1, 0, 0;
      wgmma.commit_group.sync.aligned;
      wgmma.wait_group.sync.aligned 0;
      st.global.v4.f32 [p], {d0, d1, d2, d3};
      ret;
    }"""
    assert any("serialized" in remark for remark in ptxas.assemble(ptx, "sm_90a").remarks)


def test_a_product_of_few_rows_keeps_more_bytes_in_flight():
    def linear(rows):
        tw.ops.matmul(*(tw.placeholder(x, tw.bf16) for x in ((rows, 4096), (4096, 6144))))

    (artifact,) = tw.precompile(linear, {"rows": [1]}, "sm_90a", multiprocessors=132)
    assert artifact.shared_bytes > 192 << 10
