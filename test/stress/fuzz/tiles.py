"""Draws a program's `f32` tiles: arithmetic, reductions, masks and rearrangements."""

import math

from stress.fuzz.drafts import LARGE, SMALL, STEP
from stress.fuzz.products import Products

_MOST_REGROUPED = 4096  # elements, so that a few such tiles fit in shared memory


class Tiles(Products):
    def tile(self, shape):
        """An `f32` matrix or line."""
        if (found := self.existing(shape, "f32")) and self.chance(0.2 if self.fuel > 0 else 0.7):
            return found
        if self.fuel <= 0:
            return self.load(shape, "f32")
        self.fuel -= 1
        makers = {self.combination: 3, self.branch: 1, self.loaded: 1}
        if self.variety == "language":
            makers |= {self.reordered: 12, self.exchanged: 2, self.chosen: 1}
        if len(shape) == 1:
            return self.pick(makers | {self.reduction: 8})(shape)
        makers |= {self.masked: 2, self.with_line: 4, self.rearranged: 1}
        makers[self.product] = 10 if shape[0] == self.rows else 1
        if self.variety == "indices":
            makers |= {self.banded: 14, self.coded: 8}
        if self.variety == "odd":
            makers[self.regrouped] = 10 * (math.prod(shape) <= _MOST_REGROUPED)
        makers[self.loop] = 3 if self.depth < 2 and shape[0] == self.rows else 0
        return self.pick(makers)(shape)

    def loaded(self, shape):
        if self.operands == "mx" and shape[1:] and shape[1] % 32 == 0 and self.chance(0.5):
            return self.dequantized(shape, "f32")
        dtype = self.element()
        tile = self.existing(shape, dtype) or self.load(shape, dtype)
        return self.compute(f"{tile}.astype(tw.f32)", [tile], shape, max(SMALL, tile.bound))

    def combination(self, shape):
        a, b = (self.at_most(LARGE, self.tile(shape)) for _ in range(2))
        if a.bound * b.bound <= LARGE and self.chance(0.3):
            text = (f"{a} * {b}", f"{a} - {a} * {b}", f"{a} * {b} + 1")[self.count % 3]
            return self.compute(text, [a, b], shape, a.bound * b.bound + a.bound + 1)
        # A sine's error is relative, so its sign is the same on every target.
        by_sine = f"tw.where(tw.sin({a} * 2.0**{self.count * 7 % 100}) < 0, {a}, {b})"
        word = f"{a}.astype(tw.i32).astype(tw.u32)"
        tests = (
            f"tw.cos({a}) < 0",
            f"tw.random({self.seed}, {word}) < 0.5",
            f"tw.mulhi({word}, 0xD2511F53) // 7 % 4 > {word} >> 30",
            f"tw.round({a} * 0.5) * 2 > {a}",
            f"({a} * 0.25).astype(tw.f4e2m1) == 1",
            f"tw.expm1({a} * 2.0**-40) > tw.log1p(abs({b}) * 2.0**-70)",
            f"tw.full((), -1.0) ** {a} < 0",
        )
        by_number = f"tw.where({tests[(self.seed + self.count) % len(tests)]}, {a}, {b})"
        choice = (f"tw.maximum({a}, {b})", by_sine, by_number, by_number)[self.count % 4]
        forms = f"{a} + {b}", f"{a} - {b} + 1", choice
        return self.compute(self.random.choice(forms), [a, b], shape, a.bound + b.bound + 1)

    def with_line(self, shape):
        axis = self.random.randrange(2)
        tile, line = (self.at_most(LARGE, self.tile(x)) for x in (shape, shape[axis:][:1]))
        text = f"{tile} - {line}[{'None, :' if axis else ':, None'}]"
        return self.compute(text, [tile, line], shape, tile.bound + line.bound)

    def reduction(self, shape):
        is_tall = self.rows > 256  # so that a square would be too large
        axis = 1 if shape[0] == self.rows and (self.chance(0.8) or is_tall) else 0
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

    def regrouped(self, shape):
        """Cut into heads or blocks, which are turned or reduced, and put together again."""
        (rows, columns), block = shape, self.pick({2: 1, 3: 2, 5: 1})
        heads = self.random.choice([x for x in range(1, columns + 1) if columns % x == 0])
        cut, kind = (rows, heads, columns // heads), self.pick({"sum": 2, "max": 1, "min": 1})
        order = self.random.choice([(1, 0, 2), (0, 2, 1), (2, 1, 0)])
        wide, tall = (rows, columns * block), (rows * block, columns)
        forms = [
            (shape, f"tw.transpose({{}}.reshape({cut}), {order}).reshape({shape})"),
            (wide, f"tw.{kind}({{}}.reshape({rows * columns, block}), axis=-1).reshape({shape})"),
            (wide, f"tw.{kind}({{}}.reshape({rows, block, columns}), axis=1)"),
            (tall, f"tw.{kind}({{}}.reshape({block, rows, columns}), axis=0)"),
        ]
        source, text = self.random.choice([x for x in forms if math.prod(x[0]) <= _MOST_REGROUPED])
        tile, self.is_regrouped = self.at_most(STEP, self.tile(source)), True
        return self.compute(text.format(tile), [tile], shape, tile.bound * block)
