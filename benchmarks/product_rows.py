"""Matrix products beside cuBLAS and PyTorch's grouped product. Unnamed types are bf16."""

from functools import partial
from typing import Any

import torch
import triton_peers
from rows import Call, Row, Rows, normal, relative_error

import tilewright as tw

EXPERTS, CHOICES, EXPERT_SHAPE = 32, 4, (5760, 2880)
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def mxfp4(*shape: int) -> tuple[tw.ops.MXTensor, torch.Tensor]:
    """Normal weights in MXFP4, and the same values in bf16 as PyTorch decodes them."""
    packed = tw.ops.quantize_mx(normal(*shape), "mxfp4")
    values = torch.tensor([*_FP4, *(-x for x in _FP4)], device="cuda", dtype=torch.bfloat16)
    codes = torch.stack([packed.data & 15, packed.data >> 4], -1).int()
    scales = torch.exp2(packed.scales - 127.0).bfloat16()
    return packed, (values[codes].reshape(*scales.shape, 32) * scales[..., None]).reshape(shape)


def bandwidth(weights: tw.ops.MXTensor, seconds: float) -> str:
    return f"{(weights.data.nbytes + weights.scales.nbytes) / seconds / 1e9:,.0f} GB/s of weights"


def _triton(kernel: Any, inputs: tuple, sizes: tuple, strides: tuple, **settings: Any) -> Call:
    m, n, k = sizes
    out, grid = normal(m, n), (tw.cdiv(m, settings["BM"]) * tw.cdiv(n, settings["BN"]),)
    is_even = k % settings["BK"] == 0
    return partial(kernel[grid], *inputs, out, *sizes, *strides, EVEN=is_even, **settings)


def matmul_row(m: int, n: int, k: int) -> Row:
    a, b = normal(m, k), normal(k, n)
    tile = {"BM": 128, "BN": 256, "BK": 64, "TRANSPOSED": False, "num_warps": 8, "num_stages": 4}
    triton = _triton(triton_peers.matmul, (a, b), (m, n, k), (k, n, n), **tile)
    peers = {"cuBLAS": lambda: a @ b, "Triton": triton}
    return Row(2 * m * n * k, partial(tw.ops.matmul, a, b), peers)


def f32_row(precision: str, size: int) -> Row:
    a, b = (torch.randn(size, size, device="cuda") for _ in range(2))
    ours, exact = (partial(tw.ops.matmul, a, b.T, precision=x) for x in (precision, "exact"))

    def note(_: float) -> str:
        errors = ((x() - a.double() @ b.T.double()).norm() for x in (ours, exact))
        return f"{next(errors) / next(errors):.2g} times its error"

    return Row(2 * size**3, ours, {"Tilewright, exact": exact}, note=note)


def mxfp4_row(m: int, n: int, k: int) -> Row:
    a, (packed, b) = normal(m, k), mxfp4(n, k)
    ours = partial(tw.ops.scaled_matmul, a, packed)
    note = partial(bandwidth, packed) if m <= 64 else None
    tile = (16, 128, 256, 4) if m <= 64 else (128, 256, 128, 8)
    settings = dict(zip(("BM", "BN", "BK", "num_warps"), tile), A_FORMAT="bf16", B_FORMAT="e2m1")
    inputs, strides = (a, packed.scales, packed.data, packed.scales), (k, k // 2, k // 32, n)
    triton = _triton(triton_peers.scaled_matmul, inputs, (m, n, k), strides, **settings)
    return Row(2 * m * n * k, ours, {"cuBLAS bf16": lambda: a @ b.T, "Triton": triton}, note=note)


def fp8_row(size: int) -> Row:
    a, b = (normal(size, size).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.5, device="cuda")

    def ours(dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return tw.ops.matmul(a, b.T, a_scale=scale, b_scale=scale, out_dtype=dtype)

    def cublas(dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=dtype)

    def note(_: float) -> str:
        """Of f32 results, because rounding to bf16 would hide how the sums were kept."""
        exact = a[:256].double() @ b.double().T * scale**2
        errors = [relative_error(run(torch.float32)[:256], exact) for run in (ours, cublas)]
        return "relative error against float64 {:.2e}; the peer's {:.2e}".format(*errors)

    return Row(2 * size**3, ours, {"cuBLAS fp8": cublas}, note=note)


def int8_row(size: int) -> Row:
    a, b = torch.randint(-128, 128, (2, size, size), device="cuda", dtype=torch.int8)
    peers = {"cuBLAS int8": partial(torch._int_mm, a, b.T)}
    return Row(2 * size**3, partial(tw.ops.matmul, a, b.T), peers)


def moe_row(format: str, rows_each: int) -> Row:
    """Our time includes routing, the gather and the scatter. The peer's rows come sorted."""
    n, k = EXPERT_SHAPE
    packed, w = mxfp4(EXPERTS, n, k) if format == "MXFP4" else (None, normal(EXPERTS, n, k))
    tokens = EXPERTS * rows_each // CHOICES
    # Each run of tokens chooses every expert once, so all experts get the same number of rows.
    ids = torch.rand(rows_each, EXPERTS, device="cuda").argsort().reshape(tokens, CHOICES)
    a, order = normal(tokens, k), ids.flatten().argsort(stable=True)
    sorted_rows = a[order // CHOICES]
    ends = torch.arange(1, EXPERTS + 1, device="cuda", dtype=torch.int32) * rows_each
    ours = partial(tw.ops.moe_matmul, a, packed or w, ids)

    def grouped() -> torch.Tensor:
        return torch._grouped_mm(sorted_rows, w.mT, offs=ends)

    def check(result: torch.Tensor) -> float:
        return relative_error(result.reshape(-1, n)[order], grouped())

    note = partial(bandwidth, packed) if packed and rows_each <= 64 else None
    return Row(2 * tokens * CHOICES * n * k, ours, {"grouped bf16": grouped}, check, note)


def rows() -> Rows:
    table: Rows = {}
    for m, n, k in ((16, 28672, 8192), (4096, 14336, 4096)):
        table[f"bf16 x MXFP4 {m} x {n} x {k}"] = partial(mxfp4_row, m, n, k)
    for size in (4096, 8192):
        table[f"fp8 matmul {size} x {size} x {size}"] = partial(fp8_row, size)
    table["int8 matmul 8192 x 8192 x 8192"] = partial(int8_row, 8192)
    for precision in ("tf32x3", "tf32"):
        table[f"{precision} matmul 4096 x 4096 x 4096"] = partial(f32_row, precision, 4096)
    for format, rows_each in (("MXFP4", 16), ("MXFP4", 2048), ("bf16", 16), ("bf16", 2048)):
        name = f"{EXPERTS} {format} experts, {rows_each} rows each"
        table[name] = partial(moe_row, format, rows_each)
    return table
