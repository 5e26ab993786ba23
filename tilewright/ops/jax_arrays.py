"""Library ops on JAX's arrays, which never change, and whose streams are JAX's secret."""

import contextlib
from collections.abc import Iterator

from tilewright.runtime import dlpack
from tilewright.runtime.arrays import HOST, current_stream, describe
from tilewright.runtime.devices import gpus


@contextlib.contextmanager
def lent() -> Iterator[None]:
    """Within this block, kernels may fill the JAX arrays that `empty` makes.

    JAX would neither wait for the kernels nor keep their memory, so the block's end does both.
    """
    token = dlpack.JAX_LOANS.set(loans := dlpack.Loans())
    try:
        yield
    finally:
        dlpack.JAX_LOANS.reset(token)
        for device in {describe(x, lift_scalar=True).device for x in loans.fresh.values()} - {HOST}:
            gpu = gpus.at(device)
            with gpu.current():
                gpu.wait(current_stream(device))
