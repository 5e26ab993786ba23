"""Results of the code for sm_70 to sm_86, in the simulator and on a GPU."""

import runpy
from pathlib import Path

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
from accuracy import assert_accurate, check_attention, check_matmul, normal, product  # noqa: E402
from support.wide_integers import check_rounded_once  # noqa: E402

MLP = runpy.run_path(str(Path(__file__).parents[3] / "examples/back_to_back.py"))["mlp"]
F16, BF16 = torch.float16, torch.bfloat16


def on(*simulated):
    """Every target on a GPU, and these in the simulator too."""
    cases = [
        pytest.param((x, "cuda"), marks=pytest.mark.gpu, id=f"{x}-gpu")
        for x in ("sm_80", "sm_86", "sm_75", "sm_70")
    ]
    cases += [pytest.param((x, "cpu"), id=f"{x}-simulator") for x in simulated]
    return pytest.mark.parametrize("place", cases, indirect=True)


@pytest.fixture
def place(request):
    target, device = request.param
    with tw.target(target) if device == "cuda" else tw.simulate(target):
        yield device


@on("sm_80", "sm_75")
def test_matmul_with_any_number_of_iterations(place):
    for k in (8, 72, 136, 328):
        a, b = normal(56, k, dtype=F16, device=place), normal(k, 136, dtype=F16, device=place)
        check_matmul(tw.ops.matmul(a, b), a, b)


@on()
@pytest.mark.parametrize("form", ["nn", "nt", "tn", "unaligned", "bf16"])
def test_large_matmul(place, form):
    (m, n, k), dtype = (4040, 4072, 1000), BF16 if form == "bf16" else F16
    m, n, k = (333, 271, 199) if form == "unaligned" else (m, n, k)
    a, b = normal(m, k, dtype=dtype, device=place), normal(k, n, dtype=dtype, device=place)
    a, b = a.T.contiguous().T if form == "tn" else a, b.T.contiguous().T if form == "nt" else b
    check_matmul(tw.ops.matmul(a, b), a, b)


@on("sm_80", "sm_75")
@pytest.mark.costly("sm_75")
def test_attention(place):
    for queries, keys in ((136, 200), (130, 40)):
        q = normal(1, queries, 1, 128, dtype=F16, device=place)
        k, v = (normal(1, keys, 1, 128, dtype=F16, device=place, seed=x) for x in (1, 2))
        results = tw.ops.attention(q, k, v, causal=True, return_lse=True)
        check_attention(results, q, k, v, causal=True)


@on()
@pytest.mark.parametrize(("size", "dtype"), [(64, F16), (128, BF16), (256, F16)])
def test_long_attention(place, size, dtype):
    q, k, v = (normal(3, 1500, 16, size, dtype=dtype, device=place, seed=x) for x in range(3))
    check_attention(tw.ops.attention(q, k, v, return_lse=True), q, k, v)


def check_mlp(rows, device):
    x, w1, w2 = (
        normal(*s, dtype=F16, device=device) / 4 for s in ((rows, 120), (120, 200), (200, 104))
    )
    out = torch.zeros(rows, 104, dtype=F16, device=device)
    MLP(x, w1, w2, out)
    exact = (x.double() @ w1.double()).relu() @ w2.double()
    assert_accurate(out, exact, product(product(x, w1).relu(), w2))


@on("sm_80")
def test_an_accumulator_feeds_the_next_product(place):
    check_mlp(136 if place == "cpu" else 70_000, place)


def test_the_fused_layers_suit_the_default_targets(device):
    check_mlp(70_000 if device == "cuda" else 136, device)


@tw.kernel
def from_the_right(a, b, c, out):
    """Every warp needs all of a second operand, so this accumulator crosses shared memory."""
    acc = tw.zeros((64, 64), tw.f32)
    for k in range(0, b.shape[0], 32):
        inner = tw.dot(b[k : k + 64, :32], c[:32, :64])
        acc = tw.dot(a[:64, k : k + 64], inner.astype(a.dtype), acc)
    out[:64, :64] = acc


@on("sm_80")
def test_an_accumulator_as_the_second_operand(place):
    shapes = (64, 96), (96, 32), (32, 64)
    a, b, c = (normal(*s, dtype=F16, device=place).round().clamp(-1, 1) for s in shapes)
    out = torch.zeros(64, 64, device=place)
    from_the_right(a, b, c, out)
    a, inner = a.float(), b.float() @ c.float()
    assert torch.equal(out, sum(a[:, k : k + 64] @ inner[k : k + 64] for k in (0, 32, 64)))


@tw.kernel
def gathered(a, rows, b, out):
    acc = tw.zeros((64, 64), tw.f32)
    for k in range(0, b.shape[0], 64):
        acc = tw.dot(a[rows[:64], k : k + 64], b[k : k + 64, :64], acc)
    out[:64, :64] = acc


def gather_and_multiply(place, stages, prepare):
    a, b = (prepare(normal(*shape, dtype=F16, device=place)) for shape in ((50, 392), (392, 64)))
    rows = (torch.arange(64, dtype=torch.int32, device=place) * 7) % 64 - 5
    out = torch.zeros(64, 64, device=place)
    gathered.with_options(stages=stages)(a, rows, b, out)
    picked = a[rows.clamp(0, 49)] * ((rows >= 0) & (rows < 50))[:, None]
    return out, picked, b


@on("sm_80")
@pytest.mark.parametrize("stages", [1, 5])
def test_listed_rows_are_filled_with_zeros_at_any_depth(place, stages):
    out, picked, b = gather_and_multiply(place, stages, torch.round)
    assert torch.equal(out.double(), picked.double() @ b.double())


@on("sm_80")
def test_an_f32_result_meets_the_rule(place, request):
    if place == "cuda":
        reason = "the matrix unit rounds its sums towards zero"
        strict = "sm_70" not in request.node.name  # later chips may not use that unit for it
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=strict))
    check_matmul(*gather_and_multiply(place, 1, torch.clone))


@on("sm_80")
def test_an_integer_is_rounded_to_bf16_once(place):
    check_rounded_once(place)
