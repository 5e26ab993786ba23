"""A loop's results leave by TMA, if no iteration can overwrite another's."""

import pytest
import torch
from support.final_ir import final_ir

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
    assert ("tile.copy_out" in final_ir(chunks, x, w, out, step=step)) == (step == 64)


def test_an_offset_that_overflows_comes_back():
    @tw.kernel
    def kernel(x, out):
        for i in range(x.shape[0]):
            row = i * 2**16 * 2**15
            out[row : row + 64, :64] = x[i, :64, :64] @ x[0, :64, :64]

    x = torch.randint(-4, 4, (3, 64, 64), generator=torch.Generator().manual_seed(0)).half()
    with tw.simulate("sm_90a"):
        kernel(x, out := torch.zeros(64, 64))
    assert torch.equal(out, x[2].float() @ x[0].float())
