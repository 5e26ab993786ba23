"""Draws tile programs from a seed.

Every value is a whole number, small enough for `f32` sums to be exact in any order, so targets must
agree with the interpreter exactly. Values are made on demand, from the stores backwards, so that
nearly all of a program is live.
"""

import itertools
import math
import random

from ops.mx_codes import ELEMENTS
from stress.fuzz.drafts import KINDS, LARGE, SMALL, STEP
from stress.fuzz.indexing import Indexing
from stress.fuzz.syntax import Program

# What most of a program's products take. Half of the `aliased` ones take 16-bit floats.
VARIETIES = "half", "fp8", "mx", "f32", "aliased", "fnuz", "odd", "few", "stream", "views"
VARIETIES += ("rings", "language", "phases", "dots", "light", "handover", "indices", "spellings")
_ELEMENTS = {"fp8": ["f8e4m3", "f8e5m2"], "fnuz": ["f8e4m3fnuz", "f8e5m2fnuz"], "f32": ["f32"]}
_WIDTHS = {
    "half": {16: 18, 32: 12, 64: 2, 48: 1, 24: 1},
    "f32": {16: 12, 32: 12, 8: 2, 64: 1, 24: 1},
    "mx": {32: 6, 64: 6, 16: 1},
    "fp8": {32: 12, 64: 6, 16: 3, 128: 1, 48: 1},
    "odd": dict.fromkeys([6, 13, 15, 21, 30, 32, 39, 45], 1),
    "few": {64: 4, 32: 2, 4: 1, 8: 1, 24: 1, 40: 1},
    "stream": {64: 1},
    "light": {16: 2, 32: 1},
    "views": {64: 3, 128: 3, 32: 1},
    "fnuz": {32: 12, 64: 4, 16: 6, 48: 1, 24: 1},
}
_SOFTMAXES = {"rings": 0, "phases": 20}  # for each two plain sums
_MOST_REGROUPED = 4096  # elements, so that a few such tiles fit in shared memory
_FP8_SUM = 2**13  # Hopper's matrix unit keeps no more of one fp8 dot exactly
# This scale is 256 in base 2, so each weight of a softmax is exactly 0 or 1.
_SHARP = 256 * math.log(2)


def generate(seed, variety="half", sizes=()):
    """Time goes with length, so only every tenth program may be long. `sizes` are the rows and
    the widths of its tiles, if they are not to be drawn."""
    draw = random.Random(seed if variety == "half" else f"{variety} {seed}")
    most = 40 if seed % 10 == 9 else 23
    generators = (_Generator(seed, draw, variety, sizes) for _ in itertools.count())
    drawn = ((x.program(), x) for x in generators)
    return next(
        program
        for program, generator in drawn
        if len(program.walk()) <= (16 if program.is_wide and variety != "phases" else most)
        and generator.is_typical()
    )


class _Generator(Indexing):
    def __init__(self, seed, draw, variety, sizes):
        super().__init__(seed, draw)
        self.seed, self.variety, self.operands = seed, variety, variety
        if variety == "aliased":
            self.has_aliases = True
            self.operands = self.pick({"half": 3, "fp8": 1, "mx": 1, "f32": 1})
        if variety == "rings":  # eight warps that only accumulate loaded tiles, and so ping-pong
            self.operands = self.pick({"half": 1, "mx": 2})
        if variety == "phases":  # a softmax between large dots, for AMD's orders of instructions
            self.operands = "half"
        if variety == "handover":  # two warpgroups compute a second operand, which both then read
            self.operands = "half"
        if variety in ("language", "dots", "indices", "spellings"):
            self.operands = self.pick({"half": 3, "odd": 1})
        self.half = self.pick({"f16": 3, "bf16": 1})
        self.rows = self.pick({64: 32, 128: 8, 32: 2, 16: 2, 192: 1, 40: 1})
        self.widths = [self.pick(_WIDTHS[self.operands]) for _ in range(2)]
        self.fuel = self.random.randint(1, 5)  # what is left for ops that take other tiles
        self.is_wide = self.chance(0.07)  # enough for eight warps to copy straight into a ring
        if self.is_wide:
            self.rows, self.widths, self.fuel = 128, [64], self.random.randint(0, 1)
        if variety == "rings":
            self.is_wide, self.rows, self.widths, self.fuel, self.half = True, 256, [256], 0, "bf16"
        if variety == "phases":
            self.is_wide, self.fuel = True, self.random.randint(0, 1)
            self.rows, *self.widths = ((256, 64), (128, 256, 32), (256, 64), (128, 64, 128))[
                seed % 4
            ]
        if variety == "odd":
            sizes = sizes or (self.random.choice([3, 7, 12, 33, 50, 64]), *self.widths)
        if variety == "few":  # dots that are padded to whole fragments
            sizes = sizes or (self.random.choice([1, 1, 3, 8, 20, 100]), *self.widths)
        if variety == "stream":  # no dots, and matrices or lines that are worth a ring
            sizes = sizes or self.random.choice([(2, 2048), (16, 256), (64, 64, 32), (2048, 4)])
        if variety == "views":  # with dots that are split along N, or transposed
            sizes = sizes or (self.pick({64: 3, 16: 1}), *self.widths)
        if variety == "handover":
            sizes = sizes or (128, self.pick({64: 3, 128: 1}))
        if sizes:
            self.is_wide, (self.rows, *self.widths) = False, sizes
        self.depth = 0
        self.has_rare_product = self.is_regrouped = False

    def program(self):
        self.emit("scalar", "tw.grid(programs)", [], self.value((), "i32", name="g"))
        self.emit("scalar", f"g % {KINDS}", [], self.value((), "i32", name="p"))
        self.visible = self.visible[1:]
        if (self.chance(0.3) and not self.is_wide) or self.has_aliases:
            self.state = self.array(self.element(), (self.rows + 16, 72), written=True)
        if self.has_aliases and self.chance(0.3):
            self.sums = self.array("f32", (self.rows + 16, 72), written=True)
        for _ in range(self.pick({0: 4, 1: 3, 2: 1})):
            self.operand((self.rows, self.width()), self.element(), computed=0.1)
        total = self.loop((self.rows, self.width()))
        if self.variety == "phases" and self.chance(0.5):
            self.store(self.narrow(total, self.half), scatters=12)
        if self.chance(0.15):
            self.fuel = 2
            self.store(self.tile((self.rows, self.width())))
        self.store_unused()
        return Program(self.seed, self.block, self.arrays, self.is_wide, self.variety)

    def is_typical(self):
        """Whether the program came to use what its variety is for."""
        if self.variety == "odd":
            return self.is_regrouped
        if self.variety == "phases" and self.seed % 4 < 3:  # skewed, alone, or skewed with a bias
            inside = next(x for x in self.block.statements if x.kind == "loop").walk()
            kinds = [x.kind for x in inside if x.kind != "load" or x.is_aligned]
            counts = [kinds.count(x) for x in ("load", "dot", "loop", "branch", "gather", "store")]
            return counts == [2 + (self.seed % 4 == 2), 2, 1, 0, 0, 0]
        if self.variety == "handover":
            loop = next(x for x in self.block.statements if x.kind == "loop")
            body = loop.blocks[0].statements
            made = {y for x in body if x.kind == "tile" and ".astype" in x.text for y in x.results}
            return any(x.kind == "dot" and x.reads[1] in made for x in body)
        if self.variety == "rings":
            loop = next(x for x in self.block.statements if x.kind == "loop")
            kinds = [x.kind for x in loop.walk()][1:]
            return "dot" in kinds and {"dot", "load", "gather", "scalar"}.issuperset(kinds)
        if self.variety == "indices":
            return True
        if not self.has_aliases:
            return (
                self.variety in ("half", "few", "stream", "phases", "light")
                or self.has_rare_product
            )
        accesses = [x for each in self.block.statements for x in each.walk() if x.array]
        return any(
            store.array is not load.array and store.array.owner is load.array.owner
            for store, load in itertools.permutations(accesses, 2)
            if store.kind == "store" and load.kind != "store"
        )

    def width(self):
        return self.random.choice(self.widths)

    # Products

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

    # Tiles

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
