"""Builds kernels and runs them in the interpreter, with no passes or launchers between."""

import numpy as np
from numpy.testing import assert_allclose

from tilewright.dialect import inspect, interpreter
from tilewright.dialect.context import new_context
from tilewright.dialect.verifier import verify
from tilewright.language.definition import KernelDefinition
from tilewright.runtime.elements import DTYPES
from tilewright.runtime.signature import Parameter

CONTEXT = new_context()
_ELEMENTS = {dtype: name for name, dtype in DTYPES.items()}


def parameter(name, argument):
    if isinstance(argument, np.ndarray):
        unknown = (None,) * argument.ndim
        return Parameter(name, _ELEMENTS[argument.dtype], unknown, unknown)
    return Parameter(name, {bool: "i1", int: "i32", float: "f32"}[type(argument)])


def build(kernel, *arguments, **constants):
    definition = kernel if isinstance(kernel, KernelDefinition) else KernelDefinition(kernel)
    parameters = list(map(parameter, definition.runtime_names, arguments))
    module = definition.build(parameters, constants, CONTEXT)
    verify(module)
    return module


def run(kernel, *arguments, **constants):
    """Run a kernel and return its last array."""
    interpreter.run(build(kernel, *arguments, **constants), list(arguments))
    return [x for x in arguments if isinstance(x, np.ndarray)][-1]


def check(function, expected, *arrays, rtol=0.0):
    """`function` of whole arrays as tiles has the shape, type and values of `expected`."""
    expected = np.asarray(expected)
    keys = [tuple(map(slice, x.shape)) for x in arrays]

    def kernel(a, b, out):
        result = function(*[view[key] for view, key in zip((a, b), keys)])
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        out[: expected.size] = result.reshape(-1)

    out = run(kernel, arrays[0], arrays[-1], empty(expected.size, dtype=expected.dtype))
    assert_allclose(out.astype(np.float64), expected.ravel().astype(np.float64), rtol=rtol)


def ops_named(module, name):
    return [op for op in inspect.walk(module.operation) if op.name == name]


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def empty(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)
