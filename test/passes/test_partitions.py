"""Dots that the warps divide by columns, copy or transpose. Whole numbers keep each sum exact."""

import math
import re

import pytest
import torch
from support.final_ir import final_ir

import tilewright as tw


def whole_numbers(*shape, dtype=torch.float16):
    random = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-3, 4, shape, generator=random).to(dtype)


def compiled(kernel, *arguments, target="sm_90a", **constants):
    return kernel.compile(*(x.cpu() for x in arguments), target=target, **constants)


@tw.kernel
def matmul(a, b, out, *, BM, BN, adds=False):
    i, j = tw.grid(tw.cdiv(a.shape[0], BM), tw.cdiv(b.shape[1], BN))
    rows, columns = slice(i * BM, (i + 1) * BM), slice(j * BN, (j + 1) * BN)
    acc = tw.zeros((BM, BN))
    for k in range(0, a.shape[1], 32):
        acc += a[rows, k : k + 32] @ b[k : k + 32, columns]
    if adds:
        tw.atomic_add(out, (rows, columns), acc)
    else:
        out[rows, columns] = acc


# Rows, columns and warps: transposed, split two and three ways, split both ways, and copied.
SHAPES = [(8, 64, None), (24, 192, None), (64, 512, None), (64, 128, 8), (64, 192, 12)]
SHAPES += [(128, 256, 16), (64, 24, 8), (192, 256, None)]


# A CPU has no partitions.
@pytest.mark.costly("cpu-24", "cpu-64", "cpu-128", "cpu-192", "simulator-192-256")
@pytest.mark.parametrize("k_is_contiguous", [False, True])
@pytest.mark.parametrize(("rows", "columns", "warps"), SHAPES)
def test_a_matmul_of_any_partition(device, rows, columns, warps, k_is_contiguous):
    a, b = whole_numbers(rows + 5, 72), whole_numbers(72, columns + 40)
    b = b.T.contiguous().T if k_is_contiguous else b
    dtype = torch.float16 if k_is_contiguous else torch.float32
    out = torch.zeros(rows + 5, columns + 40, dtype=dtype, device=device)
    matmul.with_options(warps=warps)(a.to(device), b.to(device), out, BM=rows, BN=columns)
    assert torch.equal(out.cpu().float(), a.float() @ b.float())


@pytest.mark.parametrize(("rows", "columns", "warps"), SHAPES)
def test_each_takes_the_matrix_unit_and_spills_nothing(rows, columns, warps):
    x = whole_numbers(64, 64)
    artifact = compiled(matmul.with_options(warps=warps), x, x, x.clone(), BM=rows, BN=columns)
    assert set(re.findall(r'instruction = "(\w+)"', artifact.ir)) == {"wgmma"}
    assert not artifact.spill_bytes


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (8, 64), (16, 32)])
def test_few_fragments_on_other_targets(target, rows, columns):
    a, b, out = whole_numbers(21, 72), whole_numbers(72, 40), torch.zeros(21, 40)
    with tw.simulate(target):
        matmul(a, b, out, BM=rows, BN=columns)
    assert torch.equal(out, a.float() @ b.float())
    if (target, rows) != ("gfx950", 8):
        assert '"fma"' not in final_ir(matmul, a, b, out, target=target, BM=rows, BN=columns)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_split_result_is_added_by_tma(device, dtype):
    a, b = whole_numbers(70, 96, dtype=dtype), whole_numbers(136, 96, dtype=dtype).T
    out, kernel = torch.ones(70, 136, device=device), matmul.with_options(warps=8)
    kernel(a.to(device), b.to(device), out, BM=64, BN=128, adds=True)
    assert torch.equal(out.cpu(), a.float() @ b.float() + 1)
    assert "tile.atomic_add" not in final_ir(kernel, a, b, out, BM=64, BN=128, adds=True)


@tw.kernel
def stored_in_a_loop(a, b, out, *, step):
    for m in range(0, a.shape[0], 128):
        out[(m + tw.arange(128)) * step, :96] = a[m : m + 128, :32] @ b[:32, :96]


@pytest.mark.costly("cpu")
@pytest.mark.parametrize("step", [1, 2])
def test_fragments_are_stored_in_whole_sectors(device, step):
    a, b = whole_numbers(150, 32), whole_numbers(32, 88)
    out, expected = (torch.zeros(150 * step, 88, dtype=a.dtype, device=x) for x in (device, "cpu"))
    expected[::step] = a.float() @ b.float()
    stored_in_a_loop(a.to(device), b.to(device), out, step=step)
    assert torch.equal(out.cpu(), expected)
    assert '"quads"' in compiled(stored_in_a_loop, a, b, out, step=step).ir


@tw.kernel
def latent_attention(q, kv, out, *, H, by_slices=False):
    """The values are the first 512 columns of the keys."""
    queries = q[:H, :576]
    top, total, acc = tw.full((H,), -math.inf), tw.zeros((H,)), tw.zeros((H, 512))
    for n in range(0, kv.shape[0], 64):
        keys = kv[n : n + 64, :576]
        scores = tw.where(n + tw.arange(64) < kv.shape[0], queries @ keys.T, -math.inf)
        p, top, total, rescale = tw.online_softmax(scores, top, total, 0.02)
        values = keys[:, :512] if by_slices else kv[n : n + 64, :512]
        acc = tw.dot(p.astype(kv.dtype), values, acc * rescale[:, None])
    out[:H, :512] = acc / total[:, None]


@pytest.mark.costly("cpu", "simulator-16")
@pytest.mark.parametrize(("heads", "by_slices"), [(64, True), (16, False)])
def test_attention_with_wide_values(device, heads, by_slices):
    q, kv = whole_numbers(heads, 576), whole_numbers(150, 576)
    out = torch.zeros(heads, 512, device=device)
    latent_attention(q.to(device), kv.to(device), out, H=heads, by_slices=by_slices)
    weights = torch.softmax(q.double() @ kv.double().T * 0.02, 1)
    # The weights are rounded to 11 bits, and the values are at most 3.
    assert (out.cpu() - weights @ kv[:, :512].double()).abs().max() < 3 * 2**-11

    artifact = compiled(latent_attention, q, kv, out, H=heads, by_slices=by_slices)
    assert (artifact.ir.count('"tile.ring"'), artifact.remarks) == (2, ())
    assert ("tile.is_leader" in artifact.ir) == (heads == 64)


@tw.kernel
def computed_weights(x, w, out):
    acc = tw.zeros((128, 128))
    for k in range(0, x.shape[1], 64):
        acc += x[:128, k : k + 64] @ (w[:128, k : k + 64].astype(x.dtype) - 1).T
    out[:128, :128] = acc


def test_a_computed_second_operand_stays_in_registers(device):
    x, w = whole_numbers(100, 192), whole_numbers(120, 192, dtype=torch.int8)
    out = torch.zeros(100, 120, device=device)
    computed_weights(x.to(device), w.to(device), out)
    assert torch.equal(out.cpu(), x.float() @ (w.float() - 1).T)
    issue = next(x for x in final_ir(computed_weights, x, w, out).split("\n") if "_issue" in x)
    assert issue.index("tile.registers") < issue.index("tile.shared")


@tw.kernel
def nested(a, b, out):
    """Both loops carry the accumulator, and the outer one also reads it."""
    acc, seen = a[:16, :64].astype(tw.f32), tw.zeros((16, 64))
    for i in range(3):
        seen += acc
        for k in range(0, i * 32, 32):
            acc += a[:16, k : k + 32] @ b[k : k + 32, :64]
    out[:16, :64] = acc + seen


def test_loops_carry_a_transposed_accumulator(device):
    a, b, out = whole_numbers(16, 64), whole_numbers(64, 64), torch.zeros(16, 64, device=device)
    nested(a.to(device), b.to(device), out)
    a, b = a.float(), b.float()
    assert torch.equal(out.cpu(), 4 * a + 2 * a[:, :32] @ b[:32] + a @ b)
