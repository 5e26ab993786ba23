"""Draws tile programs from a seed.

Every value is a whole number, small enough for `f32` sums to be exact in any order, so targets must
agree with the interpreter exactly. Values are made on demand, from the stores backwards, so that
nearly all of a program is live.
"""

import itertools
import random

from stress.fuzz.control import Control
from stress.fuzz.drafts import KINDS
from stress.fuzz.syntax import Program

# What most of a program's products take. Half of the `aliased` ones take 16-bit floats.
VARIETIES = "half", "fp8", "mx", "f32", "aliased", "fnuz", "odd", "few", "stream", "views"
VARIETIES += ("rings", "language", "phases", "dots", "light", "handover", "indices", "spellings")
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


class _Generator(Control):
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
