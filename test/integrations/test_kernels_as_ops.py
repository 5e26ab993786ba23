"""`tilewright.torch_op`."""

import pytest
import torch
from integrations.test_custom_ops import Recorded, compiled, everywhere

import tilewright as tw


@tw.torch_op
@tw.kernel
def accumulate(terms, total, factor=2.0, *, SIZE=64, clear=False):
    at = tw.grid(tw.cdiv(total.shape[0], SIZE)) * SIZE
    x, y = terms
    total[at : at + SIZE] = total[at : at + SIZE] + factor * (x[at : at + SIZE] + y[at : at + SIZE])
    if clear:
        y[at : at + SIZE] = 0.0


def arrays(place, length=100):
    return [torch.arange(length, device=place) * scale for scale in (1.0, 2.0, 4.0)]


@everywhere
@pytest.mark.parametrize("clear", [False, True])
def test_the_written_arrays_are_declared(place, clear):
    x, y, total = arrays(place)
    with Recorded() as recorded:
        accumulate((x, y), total, clear=clear)
    ((op, arguments),) = recorded.calls
    assert [a.is_write for a in op._schema.arguments] == [False, clear, True, False]
    assert torch.equal(total, 10 * x)
    torch.library.opcheck(op, arguments)


@everywhere
def test_a_graph_sees_the_writes(place):
    def function(x, y, given):
        fresh = given + 1
        accumulate((x, y), fresh, factor=0.5)
        accumulate((x, fresh), given, clear=True)
        return fresh + x

    fast = compiled(function, place, dynamic=True)
    for length in 100, 37:
        x, y, given = arrays(place, length)
        assert torch.equal(fast(x, y, given), x)
        assert torch.equal(given, 17 * x + 2)


def test_a_numpy_array_beside_tensors_is_written_in_place():
    x, y, total = arrays("cpu")
    with torch.autocast("cpu"):
        accumulate((x, y), total.numpy())
    assert torch.equal(total, 10 * x)


def test_refusals():
    x, y, total = arrays("cpu")
    with pytest.raises(tw.Error, match=r"terms\[1\] requires grad, but accumulate has no"):
        accumulate((x, y.requires_grad_()), total)
    with pytest.raises(tw.Error, match="torch_op got a function"):
        tw.torch_op(lambda: None)
