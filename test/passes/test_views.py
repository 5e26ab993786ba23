"""Parts of loaded tiles, and boxes, reach dots with no stop in registers."""

import math
import re

import pytest
import torch
from support.final_ir import final_ir

import tilewright as tw
from tilewright.dialect.layout import Axis, Layout

TARGETS = ["sm_90a", "sm_80", "gfx950"]


def whole_numbers(*shape):
    random = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-3, 4, shape, generator=random).half()


@tw.kernel
def convolve(x, w, out, *, box):
    """A 3-wide filter along the axis before the channels, on boxes of the two or three before."""
    i, j = tw.grid(tw.cdiv(x.shape[1], box[1]), tw.cdiv(x.shape[2], box[2]))
    rows, down = math.prod(box), slice(i * box[1], (i + 1) * box[1])
    acc = tw.zeros((rows, 64))
    for tap in range(3):
        start = j * box[2] + tap - 1
        patch = x[: box[0], down, start : start + box[2], :64]
        acc += patch.reshape((rows, 64)) @ w[tap, :64, :64]
    out[: box[0], down, j * box[2] : (j + 1) * box[2], :64] = acc.reshape((*box, 64))


def convolved(x, w):
    padded = torch.nn.functional.pad(x.float(), (0, 0, 1, 1))
    return sum(padded[:, :, tap : tap + x.shape[2]] @ w[tap].float() for tap in range(3))


BOXES = [(1, 8, 16), (1, 8, 8), (1, 2, 64), (1, 16, 12), (1, 1, 64), (2, 4, 16)]


@pytest.mark.parametrize("box", BOXES)
def test_a_box_comes_as_a_matrix_by_a_copy_engine(device, box):
    x, w = whole_numbers(box[0], 11, 21, 64), whole_numbers(3, 64, 64)
    out = torch.zeros_like(x, device=device)
    convolve(x.to(device), w.to(device), out, box=box)
    assert torch.equal(out.cpu().float(), convolved(x, w))
    text = final_ir(convolve, x, w, out, box=box)
    assert text.count('route = "tma"') == (1 if box[0] > 1 else 2)
    assert '"tile.load"' not in text


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.costly("gfx950")
def test_a_box_in_final_code(target):
    x, w = whole_numbers(1, 11, 21, 64), whole_numbers(3, 64, 64)
    with tw.simulate(target, emulate=target != "sm_80"):
        convolve(x, w, out := torch.zeros_like(x), box=(1, 4, 16))
    assert torch.equal(out.float(), convolved(x, w))


@tw.kernel
def parts(x, rows, out, *, cut, gathers):
    """A tile meets a part of itself."""
    first, last, left, right = cut
    acc = tw.zeros((128, right - left))
    for n in range(x.shape[0]):
        tile = x[n, rows[:128], :192] if gathers else x[n, :128, :192]
        acc += (tile @ tile.T)[:, first:last].astype(x.dtype) @ tile[first:last, left:right]
    out[:128, : right - left] = acc


CUTS = {(0, 128, 64, 192): 1, (64, 128, 128, 192): 1, (0, 64, 0, 128): 2, (0, 128, 32, 96): 2}


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_a_part_of_a_tile(device, cut, gathers):
    first, last, left, right = cut
    x, rows = whole_numbers(3, 128, 192), torch.arange(128, dtype=torch.int32).flip(0)
    out = torch.zeros(128, right - left, device=device)
    parts(x.to(device), rows.to(device), out, cut=cut, gathers=gathers)
    tiles = (x.flip(1) if gathers else x).float()
    expected = (tiles @ tiles.mT)[..., first:last] @ tiles[:, first:last, left:right]
    assert torch.equal(out.cpu(), expected.sum(0))


@pytest.mark.costly("cut1-1-sm_80", "cut3-2-sm_80")
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(("cut", "rings"), CUTS.items())
def test_whole_panels_need_no_ring_of_their_own(target, cut, rings):
    x, rows = whole_numbers(3, 128, 192), torch.zeros(128, dtype=torch.int32)
    out = torch.zeros(128, cut[3] - cut[2])
    text = final_ir(parts, x, rows, out, cut=cut, gathers=False, target=target)
    assert (text.count('"tile.ring"'), text.count('"tile.load"')) == (rings, 0)


def test_a_part_that_every_warp_copies_does_not_spread_to_its_whole():
    arguments = whole_numbers(3, 128, 192), torch.zeros(128, dtype=torch.int32), torch.zeros(8, 8)
    named = dict(zip(("x", "rows", "out"), arguments), cut=(64, 128, 128, 192), gathers=True)
    text = tw.backend.Pipeline("sm_80").emit(parts, "scheduled", arguments=named)
    for layout in re.findall(r'128x192xf16, #tile.registers<"(.*?)">', text):
        assert Layout.parse(layout).count(Axis.WARP) > 1


@tw.kernel
def keys_as_values(q, kv, out):
    acc = tw.zeros((16, 128))
    for n in range(0, kv.shape[0], 64):
        keys = kv[n : n + 64, :192]
        acc += (q[:16, :192] @ keys.T).astype(kv.dtype) @ keys[:, 64:]
    out[:16, :128] = acc


def test_one_layout_in_lds_serves_both_dots():
    q, kv, out = whole_numbers(16, 192), whole_numbers(150, 192), torch.zeros(16, 128)
    with tw.simulate("gfx950"):
        keys_as_values(q, kv, out)
    assert torch.equal(out, q.float() @ kv.float().T @ kv[:, 64:].float())
    text = tw.backend.Pipeline("gfx950").emit(
        keys_as_values, "scheduled", arguments={"q": q, "kv": kv, "out": out}
    )
    assert text.count('"tile.load"(%arg1') == 1
