"""Reading and restoring the arrays that a kernel writes, on the host or on a GPU."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.runtime import arrays
from tilewright.runtime.arrays import HOST, Array, to_numpy
from tilewright.runtime.devices import gpus, staging
from tilewright.runtime.elements import FLOATS, FP8
from tilewright.runtime.signature import Parameter

Contents = dict[str, np.ndarray]


def among(parameters: Sequence[Parameter], accepted: Sequence[Any]) -> dict[str, Array]:
    return {parameter.name: x for parameter, x in zip(parameters, accepted) if parameter.written}


def read(outputs: Mapping[str, Array]) -> Contents:
    contents = {}
    for name, array in outputs.items():
        with _on_host(array, write_back=False) as view:
            contents[name] = view.copy()
    return contents


def write(outputs: Mapping[str, Array], contents: Contents) -> None:
    for name, array in outputs.items():
        with _on_host(array, write_back=True) as view:
            view[...] = contents[name]


def blank(outputs: Mapping[str, Array], names: Collection[str]) -> None:
    """Fill with NaN or all ones, so that an earlier right answer hides no missing store."""
    for name in names:
        is_float = outputs[name].element in FLOATS + FP8
        with _on_host(outputs[name], write_back=True) as view:
            view[...] = np.array(np.nan if is_float else -1).astype(view.dtype)


@contextlib.contextmanager
def preserved(outputs: Mapping[str, Array]) -> Iterator[Contents]:
    """Afterwards, put back what a kernel has overwritten, since its next run may read that."""
    contents = read(outputs)
    try:
        yield contents
    finally:
        write(outputs, contents)


@contextlib.contextmanager
def _on_host(array: Array, *, write_back: bool) -> Iterator[np.ndarray]:
    start, stop = array.byte_range()
    if array.device == HOST or start == stop:
        yield to_numpy(dataclasses.replace(array, device=HOST))
        return
    gpu = gpus.at(array.device)
    with gpu.current():
        gpu.wait(arrays.launch_stream(array.device, [array]))
        copy = staging.downloaded(gpu, array)
        yield to_numpy(copy)
        if write_back:
            gpu.upload(start, copy.byte_range()[0], stop - start)
            gpu.wait(staging.STREAM)
