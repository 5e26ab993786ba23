"""Draws a program's dots and their operands."""

import math

from ops.mx_codes import ELEMENTS
from stress.fuzz.drafts import LARGE, SMALL
from stress.fuzz.indexing import Indexing

_ELEMENTS = {"fp8": ["f8e4m3", "f8e5m2"], "fnuz": ["f8e4m3fnuz", "f8e5m2fnuz"], "f32": ["f32"]}
_FP8_SUM = 2**13  # Hopper's matrix unit keeps no more of one fp8 dot exactly


class Products(Indexing):
    def element(self, beside=None):
        """The type of an operand, which may have to go with another's."""
        rare = _ELEMENTS.get(self.operands, [])
        is_rare = beside in rare if beside else rare and self.chance(0.8)
        return self.random.choice(rare) if is_rare else self.half

    def operand(self, shape, dtype, computed=0.25):
        if (found := self.existing(shape, dtype)) and self.chance(0.6):
            return self.at_most(SMALL, found)
        if self.fuel > 0 and self.chance(computed):
            return self.narrow(self.tile(shape), dtype)
        if self.variety == "spellings" and self.chance(0.5):
            return self.cut_off(shape, dtype)
        if self.variety == "views" and self.chance(0.6):
            return self.pick({self.part: 1, self.box: 1})(shape, dtype)
        if self.operands == "mx" and shape[1] % 32 == 0 and self.chance(0.15):
            return self.dequantized(shape, dtype)
        if dtype == self.half and shape[1] % 8 == 0 and self.count % 11 == 0:
            return self.unpacked(shape, dtype)
        if self.chance(0.25 if dtype == self.half else 0.4):
            turned = self.existing(shape[::-1], dtype) if self.chance(0.3) else None
            turned = self.at_most(SMALL, turned or self.load(shape[::-1], dtype))
            return self.compute(f"{turned}.T", [turned], shape, SMALL, dtype)
        return self.at_most(SMALL, self.load(shape, dtype))

    def cut_off(self, shape, dtype):
        """Zero from some row or column on."""
        tile, index, axis = self.load(shape, dtype), self.index(), self.random.randrange(2)
        lines = f"({index} * 8 + tw.arange({shape[axis]}))" + "[:, None]" * (axis == 0)
        text = f"tw.where({lines} < {self.random.randrange(-4, 64)}, {tile}, 0)"
        self.has_rare_product = True
        return self.at_most(SMALL, self.compute(text, [tile, index], shape, tile.bound, dtype))

    def part(self, shape, dtype):
        """Of a wider tile, which may be an operand too."""
        wider = shape[0], max(128, shape[1] + 64)
        tile = self.at_most(SMALL, self.existing(wider, dtype) or self.load(wider, dtype))
        start, self.has_rare_product = self.random.choice([0, 16, 64]), True
        return self.compute(f"{tile}[:, {start} : {start + shape[1]}]", [tile], shape, SMALL, dtype)

    def box(self, shape, dtype):
        runs = self.random.choice([(2,), (8,), (2, 2)])
        tile = self.load((*runs, shape[0] // math.prod(runs), shape[1]), dtype)
        self.has_rare_product = True
        return self.compute(f"{tile}.reshape({shape})", [tile], shape, SMALL, dtype)

    def narrow(self, tile, dtype):
        tile = self.at_most(SMALL, tile)
        if dtype == tile.dtype:
            return tile
        return self.compute(f"{tile}.astype(tw.{dtype})", [tile], tile.shape, SMALL, dtype)

    def unpacked(self, shape, dtype):
        """Codes of two or four bits, from words that are scrambled to fill all their bits."""
        bits, words = self.pick({2: 1, 4: 2}), self.load((shape[0], shape[1] // 8), "i32")
        spread, shifts = f"({words} * 625341585)[:, :, None]", f"{bits} * tw.arange(8)"
        unsigned = f"({spread} >> {shifts} & {2**bits - 1}) - {2 ** (bits - 1)}"
        signed = f"{spread} << {shifts} >> {32 - bits}"
        text = f"({self.random.choice([unsigned, signed])}).reshape({shape}).astype(tw.{dtype})"
        return self.compute(text, [words], shape, SMALL, dtype)

    def dequantized(self, shape, dtype):
        format_ = self.random.choice(list(ELEMENTS))
        codes, scales = self.load_mx(shape, format_)
        text = f"tw.dequantize({codes}, {scales}, {format_!r}, tw.{dtype})"
        return self.compute(text, [codes, scales], shape, SMALL, dtype)

    def product(self, shape, total=None, left=None):
        if self.variety in ("stream", "light"):
            terms = [self.loaded(shape), self.at_most(LARGE, total or self.load(shape, "f32"))]
            return self.compute("{} + {}".format(*terms), terms, shape, terms[1].bound + SMALL)
        depth = left.shape[1] if left else self.width() if shape[0] == self.rows else self.rows
        depth = 64 if self.variety == "rings" and not left else depth
        if self.variety == "dots" and not left and self.chance(0.8):
            return self.other_product(shape, depth, total)
        if self.operands == "mx" and depth % 32 == 0 and self.chance(0.8):
            depth = depth if left else self.pick({depth: 3, 64: 1, 128: 2})
            return self.scaled_product(shape, depth, total, left)
        dtype = left.dtype if left else self.element()
        if dtype.startswith("f8") and depth * SMALL**2 > _FP8_SUM:
            dtype = self.half
        precision = dtype == "f32" and self.pick({"exact": 1, "tf32": 2, "tf32x3": 2})
        # One long operand gives the low parts work. Its sums are too large to accumulate.
        long = precision in ("exact", "tf32x3") and not total and self.pick({"a": 1, "b": 1, "": 1})
        if not left:
            size = shape[0], depth
            left = self.load_long(size) if long == "a" else self.operand(size, dtype, 0.4)
        size = depth, shape[1]
        made = 0.9 if self.variety == "handover" else 0.08
        right = (
            self.load_long(size) if long == "b" else self.operand(size, self.element(dtype), made)
        )
        self.has_rare_product |= dtype != self.half
        return self.dot("dot", shape, depth, [left, right], total, precision=precision)

    def other_product(self, shape, depth, total):
        """Of integers, of a batch, or with a vector."""
        dtype, self.has_rare_product = self.pick({"i8": 2, self.half: 1}), True
        a, b = (self.operand(x, dtype) for x in ((shape[0], depth), (depth, shape[1])))
        forms = {f"{a} @ {b}": 4 * (dtype == "i8"), f"({a} @ {b}[:, 1])[:, None] + {a}[0] @ {b}": 1}
        if self.chance(0.3):
            b = self.load((2, depth, shape[1]), dtype)
            forms = {f"tw.max(abs({a} @ {b}), axis=0)": 1}
        elif dtype != "i8" and self.count % 2:  # weights of one byte, stored K by N
            b = self.load((depth, shape[1]), "i8")
            forms = {f"{a} @ {b}.astype(tw.{dtype})": 1}
        text = f"({self.pick(forms)}).astype(tw.f32)" + (f" + {total}" if total else "")
        bound = 2 * depth * SMALL**2 + (total.bound if total else 0)
        return self.compute(text, [a, b, *filter(None, [total])], shape, bound)

    def scaled_product(self, shape, depth, total, left):
        plain = 0 if left else self.pick({0: 3, 1: 1, None: 4})
        operands, keywords = [], {}
        for side, (name, rows) in enumerate(zip("ab", shape)):
            if side == plain:
                operands.append(left or self.operand((rows, depth), self.half))
                continue
            format_ = self.random.choice(list(ELEMENTS))
            is_computed = format_.startswith("mxfp8") and self.fuel > 0 and self.chance(0.3)
            codes, scales = (self.compute_mx if is_computed else self.load_mx)(
                (rows, depth), format_
            )
            operands.append(codes)
            keywords |= {f"{name}_scales": scales, f"{name}_format": format_}
        self.has_rare_product = True
        return self.dot("scaled_dot", shape, depth, operands, total, **keywords)

    def compute_mx(self, shape, format_):
        codes = self.narrow(self.tile(shape), format_.replace("mxfp8_", "f8"))
        index, blocks = self.index(), shape[1] // 32
        text = f"127 + (tw.arange({shape[0]})[:, None] + tw.arange({blocks}) + {index} & 1)"
        codes.bound *= 2
        return codes, self.compute(text, [index], (shape[0], blocks), 0, "mx")

    def dot(self, function, shape, depth, operands, total, **keywords):
        reads = [*operands, *filter(None, [total])]
        named = [
            f"{key}={x!r}" if isinstance(x, str) else f"{key}={x}"
            for key, x in keywords.items()
            if x
        ]
        text = f"tw.{function}({', '.join(map(str, reads + named))})"
        reads[2:2] = [x for key, x in keywords.items() if key.endswith("scales")]
        left, right = (max(SMALL, x.bound) for x in operands)
        bound = depth * left * right + (total.bound if total else 0)
        return self.emit("dot", text, reads, self.value(shape, bound=bound))
