"""The examples' programs with one part of the compiler switched off at a time."""

import runpy
from functools import partial
from typing import Any
from unittest import mock

import torch
from attention_rows import Shape, pytorch
from rows import EXAMPLES, Call, Row, Rows, normal, relative_error

from tilewright.runtime.devices import gpus
from tilewright.runtime.devices.cuda import CudaKernel

_SWITCHES = {
    "no turns": {"turns": False},
    "no overlap": {"overlap": False},
    "no roles": {"roles": False},
    "no pipelining": {"roles": False, "overlap": False, "stages": 1},
}


def _row(
    name: str, inputs: tuple, rest: dict[str, Any], operations: float, programs: int, expected: Call
) -> Row:
    out = torch.zeros_like(inputs[0])

    def bound(**options: Any) -> Call:
        kernel = runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]
        launch = kernel.with_options(**options).bind(*inputs, out, **rest)
        out.zero_()
        launch()
        assert relative_error(out, expected()) < Row.tolerance, f"{name} is wrong with {options}"
        return launch

    peers = {switch: bound(**options) for switch, options in _SWITCHES.items()}
    # With a block for each program, none outlives its program.
    blocks = -(-programs // torch.cuda.get_device_properties().multi_processor_count)
    with (
        mock.patch.object(CudaKernel, "_occupancy", return_value=blocks),
        mock.patch.object(gpus, "load", CudaKernel),  # or the default would share its grid
    ):
        peers["no persistence"] = bound()
    return Row(operations, bound(), peers, lambda _: relative_error(out, expected()))


def attention_row(shape: Shape) -> Row:
    q, k, v = shape.inputs()
    expected = partial(pytorch, "cuDNN", shape, q, k, v)
    rest = {"scale": shape.size**-0.5, "causal": shape.causal}
    return _row("attention", (q, k, v), rest, shape.operations(q), q.numel() // 128**2, expected)


def matmul_row(side: int) -> Row:
    a, b = normal(side, side), normal(side, side)
    programs = side**2 // (128 * 256)
    return _row("matmul", (a, b), {}, 2 * side**3, programs, lambda: a @ b)


def rows() -> Rows:
    shapes = Shape(128, 1024, causal=True), Shape(128, 4096)
    table = {f"`attention.py` {shape}": partial(attention_row, shape) for shape in shapes}
    return {**table, "`matmul.py` 4096 x 4096 x 4096": partial(matmul_row, 4096)}
