"""A program while it is drawn: its values and arrays, and the loads and stores between them."""

import contextlib
import dataclasses

import ml_dtypes
import numpy as np
from ops.mx_codes import ELEMENTS, packed
from stress.fuzz.syntax import Array, Block, Statement, Value

KINDS = 3  # program `g` of the grid does what program `g % KINDS` does, to its own part of memory
SMALL, STEP, LARGE = 8, 2**14, 2**20  # bounds on operands, on a trip's addition, and on sums
_NUMPY = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "i8": np.int8,
    "i32": np.int32,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


class Draft:
    def __init__(self, seed, draw):
        self.random, self.numbers = draw, np.random.default_rng(seed)
        self.block, self.visible = Block(), []
        self.arrays, self.count = [], 0
        self.state = None  # an array that is both loaded and stored
        self.sums = None  # and one that is both loaded and added to
        self.has_aliases = False

    # Choices and bookkeeping

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability):
        return self.random.random() < probability

    def value(self, shape, dtype="f32", bound=0, name=None, is_late=False):
        self.count += 1
        return Value(name or f"{'t' if shape else 's'}{self.count}", shape, dtype, bound, is_late)

    def emit(self, kind, text, reads, *results, **more):
        self.block.statements.append(Statement(kind, text, reads, list(results), **more))
        self.visible += results
        return results[0] if results else None

    def compute(self, text, reads, shape, bound, dtype="f32"):
        return self.emit("tile", text, reads, self.value(shape, dtype, bound))

    def existing(self, shape, dtype):
        found = [x for x in self.visible if (x.shape, x.dtype) == (shape, dtype)]
        return self.random.choice(found) if found else None

    def at_most(self, bound, value):
        """Keeps the low bits of a large value, on which every term of it has an effect."""
        if value.bound <= bound:
            return value
        text = f"(({value}.astype(tw.i32) & 15) - 8).astype(tw.f32)"
        return self.compute(text, [value], value.shape, SMALL)

    @contextlib.contextmanager
    def nested(self, *names):
        outer = self.block, self.visible
        self.block, self.visible = Block(), [*self.visible, *names]
        yield self.block
        self.store_unused()
        self.block, self.visible = outer

    def store_unused(self):
        statements = list(self.block.statements)
        used = {x for each in statements for x in each.inputs()} | set(self.block.yields)
        for value in (x for each in statements for x in each.results):
            if value not in used and value.name not in ("g", "p"):
                self.store(value)

    # Memory

    def array(self, dtype, shape, written=False):
        """Mostly aligned and in rows, but also ragged, padded or in columns."""
        turned = len(shape) == 2 and self.chance(0.08)
        *outer, columns = shape[::-1] if turned else shape
        unit = 16 if dtype.startswith(("f8", "i8")) else 8
        columns = max(unit, columns // unit * unit) - self.pick({0: 20, 3: 1})
        whole = [KINDS] * written + outer + [columns + self.pick({0: 4, unit: 1})]
        memory = self.numbers.integers(-3, 4, whole).astype(_NUMPY[dtype])
        return self.argument(memory, columns, turned, written)

    def argument(self, memory, *view):
        self.arrays.append(Array(f"a{len(self.arrays)}", memory, *view))
        return self.arrays[-1]

    def any_name(self, array):
        """The array, or another argument with its memory: the same, further on, or turned."""
        if not self.has_aliases or self.chance(0.3):
            return array
        if (others := [x for x in self.arrays if x.original is array]) and self.chance(0.4):
            return self.random.choice(others)
        view = self.random.choice([{}, {}, {"skipped": 8}, {"turned": not array.turned}])
        name = f"a{len(self.arrays)}"
        self.arrays.append(dataclasses.replace(array, name=name, original=array, **view))
        return self.arrays[-1]

    def index(self):
        """A scalar from 0 to 7, mostly the nearest loop's counter."""
        scalars = [x for x in self.visible if x.dtype == "i32" and not x.shape]
        counters = [x for x in scalars if x.name.startswith("i")]
        index = counters[-1] if counters and self.chance(0.7) else self.random.choice(scalars)
        if self.chance(0.08):
            table = self.indices(range(8))
            looked_up = self.value((), "i32", is_late=index.is_late)
            return self.emit("scalar", f"{table}[{index}]", [index], looked_up)
        return index

    def indices(self, numbers):
        memory = self.numbers.permutation(numbers).astype(np.int32)
        return self.argument(memory, len(memory))

    def window(self, shape, step=None):
        """Slices that move along one axis, what they read, and an array that they overhang."""
        index, moving = self.index(), self.random.randrange(len(shape))
        shift = self.pick({0: 16, 8: 1, -8: 1, 3: 1})
        slices, sizes = [], []
        for axis, size in enumerate(shape):
            stride = step or size
            start = f"{index} * {stride}" + f" + {shift}" * bool(shift)
            slices.append(f"{start} : {start} + {size}" if axis == moving else f":{size}")
            sizes.append(max(1, size + 5 * stride * (axis == moving) - self.pick({0: 3, 5: 1})))
        return slices, index, sizes, shift % 8 == 0

    def listed_rows(self, count):
        """Distinct rows, of which a few are out of range for an array of `count + 16`."""
        table, index = self.indices(range(-4, count + 20)), self.index()
        text = f"{table}[{index} * 2 : {index} * 2 + {count}]"
        return self.emit("tile", text, [index], self.value((count,), "i32", is_late=index.is_late))

    def load(self, shape, dtype):
        result = self.value(shape, dtype, SMALL)
        for array, bound in ((self.state, SMALL), (self.sums, STEP)):
            suits = array and array.memory.dtype == _NUMPY[dtype] and len(shape) == 2
            if suits and self.chance(0.4):
                where, index = self.part_of_state(shape)
                name, result.bound = self.any_name(array), bound
                kind = "gather" if index.shape else "load"
                return self.emit(kind, f"{name}[{where}]", [index], result, array=name)
        if len(shape) == 2 and self.chance(0.15):
            rows = self.listed_rows(shape[0])
            array = self.array(dtype, (shape[0] + 16, shape[1]))
            line = f"tw.arange({shape[1]})"
            masked = f"tw.where({line} >= 8, {line}, -1)"
            columns = self.pick({f":{shape[1]}": 4, f"{line} ^ 5": 0.5, masked: 0.5})
            where = f"{rows}, {columns}" if ":" in columns else f"{rows}[:, None], {columns}"
            return self.emit("gather", f"{array}[{where}]", [rows], result, array=array)
        slices, index, sizes, aligned = self.window(shape)
        array = self.array(dtype, sizes)
        if len(shape) == 2 and self.variety == "phases" and self.chance(0.15):
            rows, columns = (
                f"{x.split(':')[0] or 0} + tw.arange({n})" for x, n in zip(slices, shape)
            )
            text = f"{array}[({rows})[:, None], {columns}]"  # the same elements, by their indices
            return self.emit("gather", text, [index], result, array=array)
        if self.has_aliases and len(shape) == 2 and self.chance(0.2):
            array = self.any_name(array)
        aligned &= array.columns % 8 == 0
        text = f"{array}[{', '.join(slices)}]"
        return self.emit("load", text, [index], result, array=array, is_aligned=aligned)

    def load_long(self, shape):
        """Numbers of 12 bits, one more than tf32 keeps."""
        slices, index, sizes, _ = self.window(shape)
        array = self.array("f32", sizes)
        array.memory += self.numbers.choice([-2052, 2052], array.memory.shape)
        result = self.value(shape, bound=2052 + SMALL)
        return self.emit("load", f"{array}[{', '.join(slices)}]", [index], result, array=array)

    def load_mx(self, shape, format_):
        """Codes and scales that leave their arrays together, since a scale of 0 is not whole."""
        (rows, depth), how = shape, self.pick({"across": 5, "down": 3, "listed": 1})
        blocks, shift = depth // 32, self.pick({0: 8, 1: 1, -1: 1})
        index = self.listed_rows(rows) if how == "listed" else self.index()
        height = {"across": rows, "down": 6 * rows, "listed": rows + 16}[how]
        height -= self.pick({0: 3, 5: 1})
        length = self.pick({16: 1, blocks * (5 if how == "across" else 1): 1})
        values = 2 * self.numbers.integers(-2, 3, (height, 32 * length))
        codes = packed(values.astype(np.float32).astype(ELEMENTS[format_]).view(np.uint8), format_)
        if format_.startswith("mxfp8") and self.chance(0.3):
            codes = codes.view(ELEMENTS[format_])
        # Factors of 2 and more have a branch of their own.
        scales = self.numbers.integers(126, self.pick({128: 1, 129: 1}), (height, length), np.uint8)

        def load(memory):
            array, unit = self.argument(memory, memory.shape[1]), memory.shape[1] // length
            size = blocks * unit
            along_k, along_m = f"{index} * {size} + {shift * unit}", f"{index} * {rows} + {shift}"
            where = {
                "across": f":{rows}, {along_k} : {along_k} + {size}",
                "down": f"{along_m} : {along_m} + {rows}, :{size}",
                "listed": f"{index}, :{size}",
            }[how]
            kind, result = "gather" if how == "listed" else "load", self.value((rows, size), "mx")
            result.bound = SMALL
            return self.emit(kind, f"{array}[{where}]", [index], result, array=array)

        return load(codes), load(scales)

    def store(self, value, scatters=2):
        shape, how = value.shape, self.pick({"block": 12, "scatter": scatters, "add": 2})
        if self.state and len(shape) == 2 and self.chance(0.4):
            return self.store_state(value)
        if not shape:
            where, reads, sizes = [str(index := self.index())], [index], [8]
        elif how == "scatter":
            rows = self.listed_rows(shape[0])
            where, reads = [str(rows), *(f":{x}" for x in shape[1:])], [rows]
            sizes = [shape[0] + 16, *shape[1:]]
        else:
            where, index, sizes, _ = self.window(shape, step=self.pick({8: 2, None: 1}))
            reads = [index]
        if how == "add" and value.dtype == "f32" and value.bound <= LARGE:
            array = self.array("f32", sizes, written=True)
            text = f"tw.atomic_add({array}, np.s_[g, {', '.join(where)}], {value})"
        else:
            array = self.array(value.dtype, sizes, written=True)
            text = f"{array}[g, {', '.join(where)}] = {value}"
        self.emit("store", text, [*reads, value], array=array)

    def store_state(self, value):
        value = self.at_most(SMALL, value)
        where, index = self.part_of_state(value.shape)
        if self.sums and value.dtype == "f32" and self.chance(0.5):
            array = self.any_name(self.sums)
            text = f"tw.atomic_add({array}, np.s_[{where}], {value})"
        else:
            array = self.any_name(self.state)
            text = f"{array}[{where}] = {value}"
        self.emit("store", text, [index, value], array=array)

    def part_of_state(self, shape):
        if self.has_aliases and self.chance(0.15):
            rows = self.listed_rows(shape[0])
            return f"g, {rows}, :{shape[1]}", rows
        slices, index, *_ = self.window(shape, step=8)
        return f"g, {', '.join(slices)}", index
