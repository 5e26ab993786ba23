"""What the variety `indices` adds: integers about which the compiler proves things. They are
bounded or strided rows, offsets that overflow, masks of many forms, and codes of few bits."""

from stress.fuzz.drafts import SMALL
from stress.fuzz.orders import Orders

# I is a scalar below 8. The second and third overflow, and then land on either side of zero.
_STARTS = """
I * 16
(I + p) * 1640531527 >> 27
min((I + 3) * 715827883 // 2**26, 40)
max(I - 2, 0) * 24
I * 8 - 12
(I * 1640531527 + 3) % 7 * 8
"""
# Distinct rows, where S is such a start, A counts to N, and I is as above.
_ROWS = """
S : S + N
tw.where(S + A < 20 + I * 9, S + A, -1)
tw.where(A < I * 11 - 5, S + A, -1)
tw.where(A < N - 3, A + S, -2)
tw.where(S + A >= I, S + A, -1)
S + 2 * A
S + N - 1 - A
"""
# R and C count along the rows and the columns.
_TESTS = """
R + S >= C + I * 32
C * 3 - R * 2 < S * 8 + 99
S - C * 5 <= R - I * 40
C + (2**31 - 9 - I * 8) > R
C * 2**26 + S * 2**25 >= R
C.astype(tw.i64) + S * 9 > 4
(R - C + S).astype(tw.i8) * 3 < 90
(C + I * 16).astype(tw.u32) - 20 < 200
"""
# W is a matrix of words that fill all their bits, and L is a line of them.
_CODES = """
(W >> 5 & 127) - (L & 63)[:, None]
(W.astype(tw.i8) >> 2) + 3
W.astype(tw.i16) >> 9
(W << 3 >> 26) ^ 21
(W & 255 ^ 128) - 128
(W >> C % 5 * 6 & 7 | 16) - (L >> 29)[:, None]
tw.where(W < 0, W >> 25, W % 11)
(W.astype(tw.u32) >> 24).astype(tw.i32) - 200
(W.astype(tw.i8) + 100) // 3
"""


class Indexing(Orders):
    def drawn(self, forms, **fillings):
        form = self.random.choice(forms.strip().splitlines())
        return form.translate({ord(mark): str(x) for mark, x in fillings.items()})

    def start(self):
        index = self.index()
        start = self.value((), "i32", is_late=index.is_late)
        self.emit("scalar", self.drawn(_STARTS, I=index), [index], start)
        return self.visible.pop(), index  # any other use expects a scalar below 8

    def rows_from(self, count):
        start, index = self.start()
        return self.drawn(_ROWS, S=start, I=index, A=f"tw.arange({count})", N=count), [start, index]

    def load(self, shape, dtype):
        if self.variety != "indices" or self.chance(0.4):
            return super().load(shape, dtype)
        rows, reads = self.rows_from(shape[0])
        array = self.array(dtype, (shape[0] + 24, *shape[1:]))
        text = f"{array}[{', '.join([rows, *(f':{x}' for x in shape[1:])])}]"
        return self.emit("gather", text, reads, self.value(shape, dtype, SMALL), array=array)

    def store(self, value, scatters=2):
        if self.variety != "indices" or not value.shape or self.chance(0.3):
            return super().store(value, scatters)
        shape, text = self.pick({(value.shape, value): 3, (value.shape[::-1], f"{value}.T"): 1})
        rows, reads = self.rows_from(shape[0])
        array = self.array(value.dtype, (shape[0] + 24, *shape[1:]), written=True)
        where = ", ".join([rows, *(f":{x}" for x in shape[1:])])
        self.emit("store", f"{array}[g, {where}] = {text}", [*reads, value], array=array)

    def banded(self, shape):
        tile, (start, index) = self.tile(shape), self.start()
        lines = {"R": f"tw.arange({shape[0]})[:, None]", "C": f"tw.arange({shape[1]})"}
        a, b = (f"({self.drawn(_TESTS, S=start, I=index, **lines)})" for _ in range(2))
        test = self.random.choice([a, f"~{a}", f"{a} & {b}", f"{a} | ~{b}", f"~({a} & {b})"])
        sides = self.random.choice([f"{tile}, 1.0", f"1.0, {tile}", f"{tile}, -{tile}"])
        text = f"tw.where({test}, {sides})"
        return self.compute(text, [tile, start, index], shape, tile.bound + 1)

    def coded(self, shape):
        reads = self.load(shape, "i32"), self.load(shape[:1], "i32")
        words, line = (f"({x} * 625341585)" for x in reads)
        codes = self.drawn(_CODES, W=words, L=line, C=f"tw.arange({shape[1]})")
        text = f"({codes}).astype(tw.{self.random.choice(['f16', 'bf16', 'f32'])}).astype(tw.f32)"
        return self.compute(text, list(reads), shape, 256)
