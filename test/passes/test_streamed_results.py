"""A loop's results leave by TMA, if no iteration can overwrite another's."""

import pytest
import torch

import tilewright as tw


@tw.kernel
def chunks(x, w, out, *, step):
    for i in range(tw.cdiv(x.shape[0], 64)):
        out[i * step : i * step + 64, :64] = x[i * 64 : i * 64 + 64, :64] @ w[:64, :64]


@pytest.mark.parametrize("step", [64, 32])
def test_later_chunks_overwrite_earlier_ones(device, step):
    draw = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-4, 4, (rows, 64), generator=draw).half() for rows in (320, 64))
    out, expected = torch.zeros(300, 64, device=device), torch.zeros(320, 64)
    chunks(x.to(device), w.to(device), out, step=step)
    for i, rows in enumerate((x.float() @ w.float()).split(64)):
        expected[i * step : i * step + 64] = rows
    assert torch.equal(out.cpu(), expected[:300])
    ir = chunks.compile(x, w, out.cpu(), step=step, target="sm_90a").ir
    assert ("tile.copy_out" in ir) == (step == 64)
