"""Compiles the body of a kernel, written in MLIR, and launches it on NumPy arrays."""

import ctypes
import itertools
import mmap

import ml_dtypes
import numpy as np

from tilewright.dialect.context import new_context
from tilewright.dialect.parse import parse
from tilewright.lowering import cpu
from tilewright.passes.pipeline import portable_passes
from tilewright.runtime.devices.cpu import CpuKernel

DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def tensor(shape, element="f32"):
    return f"tensor<{'x'.join(map(str, shape))}x{element}>" if shape else element


class Kernel:
    """Collects ops as text. Arguments are named by keyword, and `run` launches on them."""

    def __init__(self, **arguments):
        self.arguments = arguments
        self.types = {f"%{name}": _type(x) for name, x in arguments.items()}
        self.lines = []
        self.numbers = itertools.count()

    def value(self, type_):
        name = f"%v{next(self.numbers)}"
        self.types[name] = type_
        return name

    def constant(self, number, type_="i32"):
        name = self.value(type_)
        literal = f"dense<{number}>" if type_.startswith("tensor") else number
        self.lines.append(f"{name} = arith.constant {literal} : {type_}")
        return name

    def op(self, name, *operands, to=None, **attributes):
        """Any op in generic form. Integers among the operands become i32 constants."""
        operands = [x if isinstance(x, str) else self.constant(x) for x in operands]
        results = [self.value(x) for x in ([to] if isinstance(to, str) else to or [])]
        entries = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(
            f'{", ".join(results)} {"=" if results else ""} "{name}"({", ".join(operands)})'
            f" {{{entries}}} : ({self.types_of(operands)}) -> ({self.types_of(results)})"
        )
        return results[0] if isinstance(to, str) else results

    def arith(self, name, *operands):
        return self.op(f"arith.{name}", *operands, to=self.types[operands[-1]])

    def types_of(self, values):
        return ", ".join(self.types[x] for x in values)

    def load(self, name, shape=None, offsets=None, dims=None):
        array = self.arguments[name]
        type_ = tensor(array.shape if shape is None else shape, NAMES[array.dtype])
        dims = list(range(array.ndim) if dims is None else dims)
        return self.op("tile.load", f"%{name}", *offsets or [0] * array.ndim, to=type_, dims=dims)

    def store(self, tile, name, offsets=None, dims=None):
        rank = self.arguments[name].ndim
        dims = list(range(rank) if dims is None else dims)
        self.op("tile.store", tile, f"%{name}", *offsets or [0] * rank, dims=dims)

    def loop(self, bounds, first, body):
        start, stop, step = (x if isinstance(x, str) else self.constant(x) for x in bounds)
        counter = self.value("i32")
        carried, results = ([self.value(self.types[x]) for x in first] for _ in range(2))
        pairs = ", ".join(f"{inner} = {outer}" for inner, outer in zip(carried, first))
        self.lines.append(
            f"{', '.join(results)} = scf.for {counter} = {start} to {stop} step {step}"
            f" iter_args({pairs}) -> ({self.types_of(first)}) : i32 {{"
        )
        self._end(body(counter, *carried))
        return results

    def branch(self, condition, types, then, otherwise):
        results = [self.value(x) for x in types]
        self.lines.append(f"{', '.join(results)} = scf.if {condition} -> ({', '.join(types)}) {{")
        self._end(then())
        self.lines.append("else {")
        self._end(otherwise())
        return results

    def _end(self, yielded):
        self.lines.append(f"scf.yield {', '.join(yielded)} : {self.types_of(yielded)} }}")

    def compile(self, passes=False):
        parameters = ", ".join(f"%{name}: {self.types[f'%{name}']}" for name in self.arguments)
        text = "\n".join([f"func.func @kernel({parameters}) {{", *self.lines, "return }"])
        return compile_text(text, passes)

    def run(self, passes=False):
        CpuKernel(self.compile(passes)).launch(words(*self.arguments.values()))


def compile_text(text, passes=True):
    module = parse(text, "kernel.mlir", new_context())
    for step in portable_passes() if passes else ():
        step(module)
    return cpu.generate(module, "binary")


def words(*arguments):
    result = []
    for x in arguments:
        if isinstance(x, np.ndarray):
            result += [x.ctypes.data, *x.shape, *(stride // x.itemsize for stride in x.strides)]
        else:
            result.append(int.from_bytes(x.tobytes(), "little"))
    return b"".join((x % 2**64).to_bytes(8, "little") for x in result)


def _type(x):
    if not isinstance(x, np.ndarray):
        return NAMES[x.dtype]
    strides = ", ".join("1" if stride == x.itemsize else "?" for stride in x.strides)
    return f"memref<{'?x' * x.ndim}{NAMES[x.dtype]}, strided<[{strides}]>>"


def random(shape, element="f32", seed=0):
    """Small whole numbers, which every type holds and sums exactly."""
    low, high = (0, 2) if element == "i1" else (-9, 10)
    return np.random.default_rng(seed).integers(low, high, shape).astype(DTYPES[element])


def fenced_page(dtype):
    """An array that fills a page whose neighbours fault when touched."""
    size = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
    for start in (0, 2 * size):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
    return pages[size : 2 * size].view(dtype)
