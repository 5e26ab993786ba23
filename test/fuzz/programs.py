"""Draws tile programs from a seed.

Every value is a whole number, small enough for `f32` sums to be exact in any order, so targets must
agree with the interpreter exactly. Values are made on demand, from the stores backwards, so that
nearly all of a program is live.
"""

import contextlib
import itertools
import math
import random

import ml_dtypes
import numpy as np
from fuzz.syntax import Array, Block, Program, Statement, Value

KINDS = 3  # program `g` of the grid does what program `g % KINDS` does, to its own part of memory
SMALL, STEP, LARGE = 8, 2**14, 2**20  # bounds on operands, on a trip's addition, and on sums
# This scale is 256 in base 2, so each weight of a softmax is exactly 0 or 1.
_SHARP = 256 * math.log(2)
_NUMPY = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i32": np.int32}


def generate(seed, sizes=()):
    """Time goes with length, so only every tenth program may be long. `sizes` are the rows and
    the widths of its tiles, if they are not to be drawn."""
    draw, most = random.Random(seed), 40 if seed % 10 == 9 else 23
    drawn = (_Generator(seed, draw, sizes).program() for _ in itertools.count())
    return next(x for x in drawn if len(x.walk()) <= (16 if x.is_wide else most))


class _Generator:
    def __init__(self, seed, draw, sizes):
        self.seed, self.random = seed, draw
        self.numbers = np.random.default_rng(seed)
        self.half = self.pick({"f16": 3, "bf16": 1})
        self.rows = self.pick({64: 32, 128: 8, 32: 2, 16: 2, 192: 1, 40: 1})
        self.widths = [self.pick({16: 18, 32: 12, 64: 2, 48: 1, 24: 1}) for _ in range(2)]
        self.fuel = self.random.randint(1, 5)  # what is left for ops that take other tiles
        self.is_wide = self.chance(0.07)  # enough for eight warps to copy straight into a ring
        if self.is_wide:
            self.rows, self.widths, self.fuel = 128, [64], self.random.randint(0, 1)
        if sizes:
            self.is_wide, (self.rows, *self.widths) = False, sizes
        self.block, self.visible, self.depth = Block(), [], 0
        self.arrays, self.count = [], 0
        self.state = None

    def program(self):
        self.emit("scalar", "tw.grid(programs)", [], self.value((), "i32", name="g"))
        self.emit("scalar", f"g % {KINDS}", [], self.value((), "i32", name="p"))
        self.visible = self.visible[1:]
        if self.chance(0.3) and not self.is_wide:
            self.state = self.array(self.half, (self.rows + 16, 72), written=True)
        for _ in range(self.pick({0: 4, 1: 3, 2: 1})):
            self.operand((self.rows, self.width()), computed=0.1)
        self.loop((self.rows, self.width()))
        if self.chance(0.15):
            self.fuel = 2
            self.store(self.tile((self.rows, self.width())))
        self.store_unused()
        return Program(self.seed, self.block, self.arrays, self.is_wide)

    # Choices and bookkeeping

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability):
        return self.random.random() < probability

    def width(self):
        return self.random.choice(self.widths)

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
        columns = max(8, columns // 8 * 8) - self.pick({0: 20, 3: 1})
        whole = [KINDS] * written + outer + [columns + self.pick({0: 4, 8: 1})]
        memory = self.numbers.integers(-3, 4, whole).astype(_NUMPY[dtype])
        self.arrays.append(Array(f"a{len(self.arrays)}", memory, columns, turned, written))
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
        self.arrays.append(Array(f"a{len(self.arrays)}", memory, len(memory)))
        return self.arrays[-1]

    def window(self, shape, step=None):
        """Slices that move along one axis, what they read, and an array that they overhang."""
        index, moving = self.index(), self.random.randrange(len(shape))
        shift = self.pick({0: 16, 8: 1, -8: 1, 3: 1})
        slices, sizes = [], []
        for axis, size in enumerate(shape):
            stride = step or size
            start = f"{index} * {stride}" + f" + {shift}" * bool(shift)
            slices.append(f"{start} : {start} + {size}" if axis == moving else f":{size}")
            sizes.append(size + 5 * stride * (axis == moving) - self.pick({0: 3, 5: 1}))
        return slices, index, sizes, shift % 8 == 0

    def listed_rows(self, count):
        """Distinct rows, of which a few are out of range for an array of `count + 16`."""
        table, index = self.indices(range(-4, count + 20)), self.index()
        text = f"{table}[{index} * 2 : {index} * 2 + {count}]"
        return self.emit("tile", text, [index], self.value((count,), "i32", is_late=index.is_late))

    def load(self, shape, dtype):
        result = self.value(shape, dtype, SMALL)
        if self.state and dtype == self.half and len(shape) == 2 and self.chance(0.4):
            slices, index, *_ = self.window(shape, step=8)
            text = f"{self.state}[g, {', '.join(slices)}]"
            return self.emit("load", text, [index], result, array=self.state)
        if len(shape) == 2 and self.chance(0.15):
            rows = self.listed_rows(shape[0])
            array = self.array(dtype, (shape[0] + 16, shape[1]))
            columns = self.pick({f":{shape[1]}": 4, f"tw.arange({shape[1]}) ^ 5": 1})
            where = f"{rows}, {columns}" if ":" in columns else f"{rows}[:, None], {columns}"
            return self.emit("gather", f"{array}[{where}]", [rows], result, array=array)
        slices, index, sizes, aligned = self.window(shape)
        array = self.array(dtype, sizes)
        aligned &= array.columns % 8 == 0
        text = f"{array}[{', '.join(slices)}]"
        return self.emit("load", text, [index], result, array=array, is_aligned=aligned)

    def store(self, value):
        shape, how = value.shape, self.pick({"block": 12, "scatter": 2, "add": 2})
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
        slices, index, *_ = self.window(value.shape, step=8)
        text = f"{self.state}[g, {', '.join(slices)}] = {value}"
        self.emit("store", text, [index, value], array=self.state)

    # Tiles

    def at_most(self, bound, value):
        """Keeps the low bits of a large value, on which every term of it has an effect."""
        if value.bound <= bound:
            return value
        text = f"(({value}.astype(tw.i32) & 15) - 8).astype(tw.f32)"
        return self.compute(text, [value], value.shape, SMALL)

    def operand(self, shape, computed=0.25):
        if (found := self.existing(shape, self.half)) and self.chance(0.6):
            return found
        if self.fuel > 0 and self.chance(computed):
            return self.narrow(self.tile(shape))
        if self.chance(0.25):
            turned = self.existing(shape[::-1], self.half) if self.chance(0.3) else None
            turned = turned or self.load(shape[::-1], self.half)
            return self.compute(f"{turned}.T", [turned], shape, SMALL, self.half)
        return self.load(shape, self.half)

    def narrow(self, tile):
        tile = self.at_most(SMALL, tile)
        return self.compute(f"{tile}.astype(tw.{self.half})", [tile], tile.shape, SMALL, self.half)

    def product(self, shape, total=None, left=None):
        depth = left.shape[1] if left else self.width() if shape[0] == self.rows else self.rows
        left = left or self.operand((shape[0], depth), computed=0.4)
        right = self.operand((depth, shape[1]), computed=0.08)
        reads = [left, right, *filter(None, [total])]
        bound = depth * SMALL**2 + (total.bound if total else 0)
        text = f"tw.dot({', '.join(map(str, reads))})"
        return self.emit("dot", text, reads, self.value(shape, bound=bound))

    def tile(self, shape):
        """An `f32` matrix or line."""
        if (found := self.existing(shape, "f32")) and self.chance(0.2 if self.fuel > 0 else 0.7):
            return found
        if self.fuel <= 0:
            return self.load(shape, "f32")
        self.fuel -= 1
        makers = {self.combination: 3, self.branch: 1, self.loaded: 1}
        if len(shape) == 1:
            return self.pick(makers | {self.reduction: 8})(shape)
        makers |= {self.masked: 2, self.with_line: 4, self.rearranged: 1}
        makers[self.product] = 10 if shape[0] == self.rows else 1
        makers[self.loop] = 3 if self.depth < 2 and shape[0] == self.rows else 0
        return self.pick(makers)(shape)

    def loaded(self, shape):
        tile = self.existing(shape, self.half) or self.load(shape, self.half)
        return self.compute(f"{tile}.astype(tw.f32)", [tile], shape, SMALL)

    def combination(self, shape):
        a, b = (self.at_most(LARGE, self.tile(shape)) for _ in range(2))
        if a.bound * b.bound <= LARGE and self.chance(0.3):
            return self.compute(f"{a} * {b}", [a, b], shape, a.bound * b.bound)
        forms = f"{a} + {b}", f"{a} - {b} + 1", f"tw.maximum({a}, {b})"
        return self.compute(self.random.choice(forms), [a, b], shape, a.bound + b.bound + 1)

    def with_line(self, shape):
        axis = self.random.randrange(2)
        tile, line = (self.at_most(LARGE, self.tile(x)) for x in (shape, shape[axis:][:1]))
        text = f"{tile} - {line}[{'None, :' if axis else ':, None'}]"
        return self.compute(text, [tile, line], shape, tile.bound + line.bound)

    def reduction(self, shape):
        axis = 1 if shape[0] == self.rows and self.chance(0.8) else 0
        tile = self.tile((shape[0], self.width()) if axis else (self.rows, shape[0]))
        tile, kind = self.at_most(STEP, tile), self.pick({"sum": 2, "max": 1, "min": 1})
        bound = tile.bound * (tile.shape[axis] if kind == "sum" else 1)
        return self.compute(f"tw.{kind}({tile}, axis={axis})", [tile], shape, bound)

    def masked(self, shape, tile=None, fill="1.0"):
        tile, index = tile or self.tile(shape), self.index()
        rows, columns = f"tw.arange({shape[0]})[:, None]", f"tw.arange({shape[1]})[None, :]"
        columns = f"{columns} + {index} * {shape[1]}"
        causal, ragged = f"{rows} + p * 40 >= {columns}", f"{columns} < 50 + p * 30"
        tests = {causal: 3, ragged: 2, f"({causal}) & ({ragged})": 1, f"{rows} - 9 < {columns}": 1}
        text = f"tw.where({self.pick(tests)}, {tile}, {fill})"
        return self.compute(text, [tile, index], shape, tile.bound + 1)

    def rearranged(self, shape):
        forms = {(shape[::-1], ".T"): 2, (shape[::-1], f".reshape({shape})"): 1}
        forms[(shape[0], shape[1] + 16), self.random.choice(["[:, 16:]", "[:, :-16]"])] = 1
        source, suffix = self.pick(forms)
        tile = self.tile(source)
        return self.compute(f"{tile}{suffix}", [tile], shape, tile.bound)

    # Control flow

    def branch(self, shape, update=None):
        """With `update`, one side gives that and the other mostly leaves a sum as it was."""
        index, blocks = self.index(), []
        for side in range(2 if shape else 1):
            with self.nested() as block:
                if shape:
                    block.yields = [update[side]() if update else self.tile(shape)]
                else:
                    self.effect()
            blocks.append(block)
        results = [self.value(shape, bound=max(x.yields[0].bound for x in blocks))] if shape else []
        text = f"{index} {self.random.choice(['% 2 == 0', '% 3 != 1', '> 1', '< 2'])}"
        return self.emit("branch", text, [index], *results, blocks=blocks)

    def effect(self):
        tile = self.tile((self.rows, self.width()))
        self.store_state(tile) if self.state else self.store(tile)

    def loop(self, shape):
        """Its first variable is a sum of this shape. Trip counts differ between the programs."""
        limit, around = 4 if self.depth else 7, self.index()
        trips = f"({around} * {self.random.randint(1, 3)} + {self.random.randrange(7)}) % {limit}"
        start, step = self.pick({(0, 1): 6, (1, 1): 1, (0, 16): 2, (0, -1): 1})
        bounds = f"{trips}, 0, -1" if step < 0 else f"{start}, {trips} * {step} + {start}, {step}"
        kinds = [self.pick({self.summed: 2, self.softmax: 1})]
        more = {self.summed: 4, self.delayed: 1, self.swapped: 1, self.chased: 1}
        kinds += [self.pick(more) for _ in range(self.pick({0: 7, 1: 5, 2: 1}))]
        shapes = [shape, *(self.pick({shape: 1, shape[:1]: 1}) for _ in kinds[1:])]
        # Each kind yields its first values, is sent its variables, and yields their next values.
        variables = [kind(shape) for kind, shape in zip(kinds, shapes)]
        initial = [next(each) for each in variables]
        carried = [[self.variable_for(x) for x in each] for each in initial]
        raw = self.value((), "i32", name=f"{'k' if step > 1 else 'i'}{self.count}")
        raw.is_late = around.is_late
        self.depth, self.fuel = self.depth + 1, max(self.fuel, self.depth == 0)
        # A softmax's maximum may be infinite, so nothing else sees it.
        shown = [x for each in carried for x in each if x.bound < math.inf]
        with self.nested(*shown, *[raw] * (step <= 1)) as body:
            if step > 1:
                counter = self.value((), "i32", name=f"i{self.count}", is_late=raw.is_late)
                self.emit("scalar", f"{raw} // {step}", [raw], counter)
            if self.chance(0.5 if self.state else 0.05):
                self.effect()
            body.yields = [x for each, own in zip(variables, carried) for x in each.send(own)]
            if self.chance(0.4 if self.state else 0.15):
                self.effect() if self.chance(0.7) else self.branch(())
        self.depth -= 1
        carried, initial = ([x for each in lists for x in each] for lists in (carried, initial))
        results = [self.value(x.shape, x.dtype, x.bound, x.name, x.is_late) for x in carried]
        parts = {"blocks": [body], "carried": carried, "initial": initial, "counter": raw}
        self.emit("loop", bounds, [around], *results, **parts)
        self.visible = [x for x in self.visible if x.bound < math.inf]
        return results[0]

    def variable_for(self, first):
        bound = max(first.bound, LARGE if first.dtype == "f32" else SMALL)
        return self.value(first.shape, first.dtype, bound, is_late=not first.shape)

    def filled(self, shape, number="0.0", bound=0):
        self.compute(f"tw.full({shape}, {number}, tw.f32)", [], shape, bound)
        return self.visible.pop()  # as an operand, it would hide faults

    def summed(self, shape):
        first = self.at_most(STEP, self.tile(shape)) if self.chance(0.15) else self.filled(shape)
        (total,) = yield [first]

        def update():
            if len(shape) == 2 and self.chance(0.65):
                return self.product(shape, total)
            term = self.at_most(STEP, self.tile(shape))
            text = self.pick({f"{total} + {term}": 3, f"{term} - {total}": 1})
            return self.compute(text, [total, term], shape, LARGE)

        yield [self.branch(shape, (update, lambda: total)) if self.chance(0.12) else update()]

    def softmax(self, shape):
        line, keys = shape[:1], (shape[0], self.width())
        lowest = self.filled(line, 'float("-inf")', math.inf)
        total, top, weight = yield [self.filled(shape), lowest, self.filled(line)]
        scores = self.product(keys) if self.chance(0.8) else self.at_most(STEP, self.tile(keys))
        if self.chance(0.5):
            scores = self.masked(keys, scores, 'float("-inf")')
            self.visible.remove(scores)
        bounds = (keys, 1), (line, math.inf), (line, LARGE), (line, 1)
        results = [self.value(x, bound=bound) for x, bound in bounds]
        weights, new_top, new_weight, rescale = results
        text = f"tw.online_softmax({scores}, {top}, {weight}, {_SHARP})"
        self.emit("tile", text, [scores, top, weight], *results)
        self.visible.remove(new_top)
        total = self.compute(f"{total} * {rescale}[:, None]", [total, rescale], shape, LARGE)
        yield [self.product(shape, total, self.narrow(weights)), new_top, new_weight]

    def delayed(self, shape):
        """An operand from the trip before."""
        shape = shape[0], self.width()
        (operand,) = yield [self.load(shape, self.half)]
        self.product((shape[0], self.width()), left=operand)
        yield [self.operand(shape)]

    def swapped(self, shape):
        """Two sums that change places, so each depends on the trip before the last."""
        first, second = yield [self.filled(shape), self.filled(shape, "1.0", 1)]
        term = self.at_most(STEP, self.tile(shape))
        yield [second, self.compute(f"{first} + {term}", [first, term], shape, LARGE)]

    def chased(self, shape):
        """An index that a tile decides."""
        yield [self.emit("scalar", "p + 1", [], self.value((), "i32"))]
        tile, index = self.tile(shape), self.value((), "i32", is_late=True)
        yield [self.emit("scalar", f"tw.max({tile}).astype(tw.i32) & 3", [tile], index)]
