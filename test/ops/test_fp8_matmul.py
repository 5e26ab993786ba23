import pytest
import torch
from accuracy import check_matmul, normal

import tilewright as tw
from tilewright.dialect.targets import SM_90A
from tilewright.ops.gemm import dense

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3_FNUZ, E5M2_FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def operands(device, m=70, n=136, k=144, left=E4M3, right=E4M3):
    """Both are contiguous along K."""
    a = normal(m, k, dtype=left, device=device)
    return a, normal(n, k, dtype=right, device=device, seed=1).T


def scales(device, *shape):
    return normal(*shape, dtype=torch.float32, device=device).exp()


def check(a, b, **given):
    result = tw.ops.matmul(a, b, **given)
    a_scale, b_scale = given.get("a_scale", 1), given.get("b_scale", 1)
    a_scale = a_scale[:, None] if getattr(a_scale, "ndim", 0) == 1 else a_scale
    check_matmul(result, a, b, lambda x: x * a_scale * b_scale)
    return result


@pytest.mark.parametrize("pair", [(E5M2, E4M3), (E4M3_FNUZ, E5M2_FNUZ)])
def test_the_cpu_takes_both_flavours(pair):
    assert check(*operands("cpu", 70, 136, 145, *pair)).dtype == torch.bfloat16


def test_two_accumulators_share_a_tile(device):
    for k in (16, 272):
        a, b = operands(device, 130, 392, k)
        out = torch.full((130, 392), torch.nan, dtype=torch.bfloat16, device=device)
        rows, columns = scales(device, 130), scales(device, 392)
        tiles = dense.choose_tiles(SM_90A, "f8E4M3FN", (4096, 4096), 4096, False)[0]
        dense.gemm(a, b, out, rows, columns, **tiles, epilogue=None, scaled=True)
        check_matmul(out, a, b, lambda x: x * rows[:, None] * columns)  # noqa: B023


def test_operands_that_are_not_contiguous_along_k(device):
    a, b = operands(device, 80, 144)
    check(a.T.contiguous().T, b.contiguous(), a_scale=0.5, b_scale=3)


@pytest.mark.parametrize(
    ("rows", "columns"), [((), ()), ((1,), (1, 1)), ((70,), (136,)), ((70, 1), (1, 136))]
)
def test_shapes_of_scales(hardware, rows, columns):
    given = {"a_scale": scales(hardware, *rows), "b_scale": scales(hardware, *columns)}
    check(*operands(hardware), **given)


def test_scales_of_a_batch_of_another_type(hardware):
    a, b = (normal(*x, dtype=torch.float16, device=hardware) for x in ((3, 20, 24), (24, 40)))
    check(a, b, a_scale=scales(hardware, 3, 20, 1), b_scale=scales(hardware, 40))


def test_the_epilogue_sees_scaled_sums_and_fp8_results_saturate(hardware):
    """Small whole numbers make every sum exact."""
    a, b = (x.float().round().to(E4M3) for x in operands(hardware))
    result = tw.ops.matmul(a, b, a_scale=16, out_dtype=tw.f8e4m3, epilogue=lambda x: x + 3)
    sums = a.float() @ b.float() * 16 + 3
    assert sums.max() > 500
    assert torch.equal(result.float(), sums.clamp(-448, 448).to(E4M3).float())


@pytest.mark.parametrize(
    ("target", "dtype", "message"),
    [
        ("sm_90a", E4M3_FNUZ, "a is float8_e4m3fnuz, an FNUZ type, but fp8 on sm_90a is OCP"),
        ("gfx950", E5M2_FNUZ, "fp8 on gfx950 is OCP"),
        ("gfx942", E4M3, "an OCP type, but fp8 on gfx942 is FNUZ; use float8_e4m3fnuz"),
    ],
)
def test_the_wrong_flavour_is_named(target, dtype, message):
    with tw.simulate(target):
        with pytest.raises(tw.Error, match=message):
            tw.ops.matmul(*operands("cpu", left=dtype, right=dtype))
        with pytest.raises(tw.Error, match="out_dtype is float8"):
            tw.ops.matmul(torch.ones(2, 2), torch.ones(2, 2), out_dtype=dtype)


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        (E4M3_FNUZ, {}, "one flavour, OCP or FNUZ, but a is f8E4M3FN, b is f8E4M3FNUZ"),
        (torch.bfloat16, {}, "b is bf16"),
        (E4M3, {"a_scale": torch.ones(136)}, r"a_scale has shape \(136,\).*\(70,\)"),
        (E4M3, {"b_scale": torch.ones(136, 1)}, r"b_scale has shape \(136, 1\).*\(1, 136\)"),
        (E4M3, {"a_scale": torch.ones(2, 70, 1)}, "a_scale has shape"),
        (E4M3, {"a_scale": torch.ones(1).half()}, "a_scale is f16"),
        (E4M3, {"b_scale": "1"}, "'b_scale' is a str"),
    ],
)
def test_bad_arguments_are_named(right, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.matmul(*operands("cpu", right=right), **options)
