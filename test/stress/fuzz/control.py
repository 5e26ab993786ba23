"""Draws a program's branches, its loops and the variables that they carry."""

import math

from stress.fuzz.drafts import LARGE, SMALL, STEP
from stress.fuzz.tiles import Tiles

_SOFTMAXES = {"rings": 0, "phases": 20}  # for each two plain sums
# This scale is 256 in base 2, so each weight of a softmax is exactly 0 or 1.
_SHARP = 256 * math.log(2)


class Control(Tiles):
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
        longest = 19 if self.variety == "light" else 7  # past two unrolled groups
        limit, around = 4 if self.depth else longest, self.index()
        trips = f"({around} * {self.random.randint(1, 3)} + {self.random.randrange(7)}) % {limit}"
        start, step = self.pick({(0, 1): 6, (1, 1): 1, (0, 16): 2, (0, -1): 1})
        bounds = f"{trips}, 0, -1" if step < 0 else f"{start}, {trips} * {step} + {start}, {step}"
        kinds = [self.pick({self.summed: 2, self.softmax: _SOFTMAXES.get(self.variety, 1)})]
        more = {self.summed: 4, self.delayed: 1, self.swapped: 1, self.chased: 1}
        kinds += [self.pick(more) for _ in range(self.pick({0: 7, 1: 5, 2: 1}))]
        shapes = [shape, *(self.pick({shape: 1, shape[:1]: 1}) for _ in kinds[1:])]
        # Each kind yields its first values, is sent its variables, and yields their next values.
        variables = [kind(shape) for kind, shape in zip(kinds, shapes)]
        initial = [next(each) for each in variables]
        carried = [[self.variable_for(x) for x in each] for each in initial]
        raw = self.value((), "i32", name=f"{'k' if step > 1 else 'i'}{self.count}")
        raw.is_late = around.is_late
        leave = self.maybe_leave if self.variety == "language" else lambda: None
        self.depth, self.fuel = self.depth + 1, max(self.fuel, self.depth == 0)
        # A softmax's maximum may be infinite, so nothing else sees it.
        shown = [x for each in carried for x in each if x.bound < math.inf]
        with self.nested(*shown, *[raw] * (step <= 1)) as body:
            if step > 1:
                counter = self.value((), "i32", name=f"i{self.count}", is_late=raw.is_late)
                self.emit("scalar", f"{raw} // {step}", [raw], counter)
            if self.chance(0.5 if self.state else 0.05):
                self.effect()
            for each, own in zip(variables, carried):
                leave()
                body.yields += each.send(own)
            leave()
            if self.chance(0.4 if self.state else 0.15):
                self.effect() if self.chance(0.7) else self.branch(())
        self.depth -= 1
        carried, initial = ([x for each in lists for x in each] for lists in (carried, initial))
        results = [self.value(x.shape, x.dtype, x.bound, x.name, x.is_late) for x in carried]
        parts = {"blocks": [body], "carried": carried, "initial": initial, "counter": raw}
        parts["is_while"] = self.variety == "language" and step > 0 and self.chance(0.4)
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
            if len(shape) == 2 and self.variety == "fp8" and self.count % 3 == 0:
                return self.block_scaled(shape, total)
            if len(shape) == 2 and self.variety == "spellings":
                terms = [self.product(shape) for _ in range(self.random.randint(1, 2))]
                first, second = self.random.choices("+-", k=2)
                text = f"{total} {first} ({f' {second} '.join(map(str, terms))})"
                self.has_rare_product = True
                return self.compute(text, [total, *terms], shape, LARGE)
            if len(shape) == 2 and self.chance(0.65):
                return self.product(shape, total)
            term = self.at_most(STEP, self.tile(shape))
            text = self.pick({f"{total} + {term}": 3, f"{term} - {total}": 1})
            return self.compute(text, [total, term], shape, LARGE)

        yield [self.branch(shape, (update, lambda: total)) if self.chance(0.12) else update()]

    def block_scaled(self, shape, total):
        """A product times a scalar, and a line that is gathered or strided."""
        piece, array = self.product(shape), self.array("f32", (shape[0] + 16, 8))
        step, rows = self.index(), self.chance(0.5) and self.listed_rows(shape[0])
        line, scalar = self.value(shape[:1], "f32", SMALL), self.value((), "f32", SMALL)
        kind, reads = ("gather", [rows, step]) if rows else ("load", [step])
        self.emit(kind, f"{array}[{rows or f':{shape[0]}'}, {step}]", reads, line, array=array)
        self.emit("load", f"{array}[1, {step}]", [step], scalar, array=array)
        piece = self.at_most(LARGE // SMALL**2, piece)
        text = f"{piece} * ({line} * {scalar})[:, None]"
        term = self.at_most(STEP, self.compute(text, [piece, line, scalar], shape, LARGE))
        return self.compute(f"{total} + {term}", [total, term], shape, LARGE)

    def softmax(self, shape):
        line, keys = shape[:1], (shape[0], self.width())
        lowest = self.filled(line, 'float("-inf")', math.inf)
        total, top, weight = yield [self.filled(shape), lowest, self.filled(line)]
        scores = self.product(keys) if self.chance(0.8) else self.at_most(STEP, self.tile(keys))
        if self.variety == "phases" and self.seed % 4 == 2:
            bias = self.at_most(SMALL, self.load(keys, self.half))
            scores = self.compute(f"{scores} + {bias}", [scores, bias], keys, scores.bound + SMALL)
        if self.chance(0.5):
            scores = self.masked(keys, scores, 'float("-inf")')
            self.visible.remove(scores)
        bounds = (keys, 1), (line, math.inf), (line, LARGE), (line, 1)
        results = [self.value(x, bound=bound) for x, bound in bounds]
        weights, new_top, new_weight, rescale = results
        text = f"tw.online_softmax({scores}, {top}, {weight}, {_SHARP})"
        if self.count % 4 == 0:
            step = f"tw.online_softmax({scores}.T, {top}, {weight}, {_SHARP}, axis=0)"
            text = f"(lambda p, *rest: (p.T, *rest))(*{step})"
        self.emit("tile", text, [scores, top, weight], *results)
        self.visible.remove(new_top)
        total = self.compute(f"{total} * {rescale}[:, None]", [total, rescale], shape, LARGE)
        yield [
            self.product(shape, total, self.narrow(weights, self.element())),
            new_top,
            new_weight,
        ]

    def delayed(self, shape):
        """An operand from the trip before."""
        shape = shape[0], self.width()
        (operand,) = yield [self.at_most(SMALL, self.load(shape, self.element()))]
        operand.bound = SMALL
        self.product((shape[0], self.width()), left=operand)
        yield [self.operand(shape, operand.dtype)]

    def swapped(self, shape):
        """Two sums that change places, so each depends on the trip before the last."""
        first, second = yield [self.filled(shape), self.filled(shape, "1.0", 1)]
        term = self.at_most(STEP, self.tile(shape))
        yield [second, self.compute(f"{first} + {term}", [first, term], shape, LARGE)]

    def chased(self, shape):
        """An index that a tile decides."""
        yield [self.emit("scalar", "p + 1", [], self.value((), "i32"))]
        tile, index = self.tile(shape), self.value((), "i32", is_late=True)
        largest = f"tw.max({tile}).astype(tw.i32)", f"tw.max({tile}.astype(tw.i32))"
        yield [self.emit("scalar", f"{largest[self.count % 2]} & 3", [tile], index)]
