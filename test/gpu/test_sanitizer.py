"""Runs this file under compute-sanitizer, where it launches each route or a group of workloads."""

import shutil
import sys

import pytest
import torch
from gpu.processes import output_of
from gpu.workloads import GROUPS, Tensors

import tilewright as tw


def launch_each_route(tool):
    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(dtype).cuda()

    # 140 programs are more than there are blocks, so some rings go round again.
    for heads, size, dtype, causal in [
        (70, 128, torch.bfloat16, False),
        (2, 128, torch.bfloat16, True),
        (2, 64, torch.float16, True),
        (1, 33, torch.float16, False),
        (1, 32, torch.float32, True),
    ]:
        q, k = (normal(1, length, heads, size, dtype=dtype) for length in (200, 390))
        # Initcheck misses TMA's stores, a known limitation in its release notes. So it gets only
        # the splits whose partial results threads store.
        splits = None if tool != "initcheck" else 3 if size == 33 else 1
        tw.ops.attention(q, k, k, causal=causal, splits=splits)
    for m, n, k in [(2040, 2040, 328), (130, 136, 72), (65, 67, 69)]:
        tw.ops.matmul(normal(m, k), normal(k, n))

    def weights(*shape, format="mxfp4"):
        return tw.ops.quantize_mx(normal(*shape), format)

    # The first is split along K, and the second has scales that TMA cannot take.
    for m, n, k in [(5, 136, 2560), (260, 136, 352)]:
        tw.ops.scaled_matmul(normal(m, k), weights(n, k))
    tw.ops.scaled_matmul(weights(70, 160, format="mxfp8_e4m3"), weights(72, 160))
    a, b = (normal(rows, 400, dtype=torch.float8_e4m3fn) for rows in (130, 264))
    tw.ops.matmul(a, b.T, a_scale=normal(130, dtype=torch.float32))
    for tokens, w in [(14, weights(5, 136, 352)), (300, normal(5, 136, 352))]:
        ids = torch.randint(-2, 7, (tokens, 3), generator=torch.Generator().manual_seed(0)).cuda()
        tw.ops.moe_matmul(normal(tokens, 352), w, ids, normal(tokens, 3))


def launch_group(name):
    for make in GROUPS[name]:
        make(Tensors("cuda"))()


def check_clean(tool, *arguments):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    # cuda-bindings asks the driver for entry points newer than it has, and each refusal would be
    # reported. The launcher checks the status of every call of its own.
    flags = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *flags, sys.executable, __file__, tool, *arguments]
    # In PyTorch's pool, a stray access could land unseen in a neighbour.
    assert "0 errors" in output_of(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck", "initcheck"])
def test_the_sanitizer_finds_nothing(tool):
    check_clean(tool)


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS)
def test_the_sanitizer_finds_nothing_in_any_kernel(group):
    """One tool after the other, so that the second finds the kernels compiled."""
    for tool in ("memcheck", "synccheck"):
        check_clean(tool, group)


if __name__ == "__main__":
    launch_group(sys.argv[2]) if sys.argv[2:] else launch_each_route(sys.argv[1])
    torch.cuda.synchronize()
