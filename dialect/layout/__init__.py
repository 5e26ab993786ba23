"""One kind of layout for registers and shared memory, on any chip.

Each coordinate is written in a mixed radix. A digit has a size, a hardware axis and a stride: its
value is `(index on that axis // stride) % size`. Lanes and warps that no digit tells apart hold
copies. `8w1 2r2 8l4, 22r4 4l1 2r1` is a 128x176 tile: rows, then columns, major digit first.
"""

import enum
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Axis(enum.StrEnum):
    REGISTER = "r"
    LANE = "l"
    WARP = "w"
    OFFSET = "o"


class Space(enum.StrEnum):
    """The memory that holds a tile. Its value names the encoding: `#tile.shared<"...">`."""

    REGISTERS = "registers"
    SHARED = "shared"
    TENSOR = "tensor"  # Blackwell's. The digits are those of the registers that a move gives


_OF_THREADS = Axis.REGISTER, Axis.LANE, Axis.WARP
_AXES_OF = {Space.REGISTERS: _OF_THREADS, Space.SHARED: (Axis.OFFSET,), Space.TENSOR: _OF_THREADS}


class Digit(NamedTuple):
    size: int
    axis: Axis
    stride: int

    def __str__(self) -> str:
        return f"{self.size}{self.axis}{self.stride}"


class Swizzle(NamedTuple):
    """XORs `bits` bits of an element's offset, from bit `base`, with those `shift` bits higher."""

    bits: int
    base: int
    shift: int

    def apply(self, offset: Any) -> Any:
        return offset ^ ((offset >> self.shift) & (((1 << self.bits) - 1) << self.base))


_DIGIT = re.compile(r"([1-9][0-9]{0,8})([rlwo])([1-9][0-9]{0,8})")
_SWIZZLE = re.compile(r" *xor ([1-9]) ([0-9]) ([1-9]) *")


@dataclass(frozen=True)
class Layout:
    """Where each element of a tile lives. `Layout.of` gives the canonical form."""

    dims: tuple[tuple[Digit, ...], ...]
    space: Space = Space.REGISTERS
    swizzle: Swizzle | None = None

    @staticmethod
    def of(
        dims: Iterable[Iterable[Digit]],
        space: Space = Space.REGISTERS,
        swizzle: Swizzle | None = None,
    ) -> "Layout":
        return Layout(tuple(_merged(digits) for digits in dims), space, swizzle)

    @staticmethod
    def parse(text: str, space: Space = Space.REGISTERS) -> "Layout":
        """Read the printed form. Raises ValueError unless each element has a place of its own."""
        body, _, tail = text.partition(";")
        swizzle = None
        if tail:
            if space is not Space.SHARED or not (found := _SWIZZLE.fullmatch(tail)):
                raise ValueError(f"'{tail.strip()}' is not a shared layout's 'xor BITS BASE SHIFT'")
            swizzle = Swizzle(*map(int, found.groups()))
        dims = [[_parse_digit(x) for x in dim.split() if x != "1"] for dim in body.split(",")]
        layout = Layout.of(dims, space, swizzle)
        layout._check()
        return layout

    def __str__(self) -> str:
        body = ", ".join(" ".join(map(str, digits)) or "1" for digits in self.dims)
        return body + ("; xor {} {} {}".format(*self.swizzle) if self.swizzle else "")

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.size for digit in digits) for digits in self.dims)

    @functools.cached_property
    def registers(self) -> int:
        """How many elements a thread holds."""
        return self.count(Axis.REGISTER)

    def digits(self, axis: Axis) -> list[Digit]:
        return [digit for digits in self.dims for digit in digits if digit.axis == axis]

    def count(self, axis: Axis) -> int:
        """How many indices on a hardware axis hold different elements."""
        return math.prod(digit.size for digit in self.digits(axis))

    def span(self, axis: Axis) -> int:
        """How many indices a hardware axis needs."""
        return max((digit.size * digit.stride for digit in self.digits(axis)), default=1)

    def copies(self, axis: Axis, count: int) -> list[Digit]:
        """The digits, major first, that would tell apart those of `count` that hold the same."""
        found, span = [], 1
        for digit in [*sorted(self.digits(axis), key=lambda x: x.stride), Digit(1, axis, count)]:
            found.append(Digit(digit.stride // span, axis, span))
            span = digit.size * digit.stride
        return [digit for digit in reversed(found) if digit.size > 1]

    def weighted(self, dim: int) -> Iterator[tuple[Digit, int]]:
        """Each digit of a coordinate, with what one step of it adds to that coordinate."""
        weight = self.shape[dim]
        for digit in self.dims[dim]:
            weight //= digit.size
            yield digit, weight

    def coordinates(self, warp: Any, lane: Any, register: Any) -> list[Any]:
        """The element in a thread's register. Takes numbers, arrays or symbolic integers."""
        index = {Axis.WARP: warp, Axis.LANE: lane, Axis.REGISTER: register}
        return [
            sum(index[d.axis] // d.stride % d.size * weight for d, weight in self.weighted(dim))
            for dim in range(len(self.dims))
        ]

    def holder(self, coordinates: Sequence[Any], axis: Axis, near: Any) -> Any:
        """The index on a hardware axis that has an element; of copies, the one beside `near`."""
        index = near
        for dim, coordinate in enumerate(coordinates):
            for d, weight in self.weighted(dim):
                if d.axis == axis:
                    index = (
                        index
                        + (coordinate // weight % d.size - near // d.stride % d.size) * d.stride
                    )
        return index

    def offset(self, coordinates: Sequence[Any], swizzled: bool = True) -> Any:
        """Where an element of a shared tile lives, in elements from its start."""
        offset = sum(
            coordinate // weight % digit.size * digit.stride
            for dim, coordinate in enumerate(coordinates)
            for digit, weight in self.weighted(dim)
        )
        return self.swizzle.apply(offset) if self.swizzle and swizzled else offset

    def select(self, dims: Sequence[int]) -> "Layout":
        """Keep these axes, in this order: a transpose, a reduction or a broadcast's source."""
        return self._with_dims([self.dims[dim] for dim in dims])

    def reshape(self, shape: Sequence[int]) -> "Layout | None":
        """The same storage under another shape, or None if that would cut a digit unevenly."""
        rest = list(_merged(itertools.chain(*self.dims)))
        dims = []
        for size in shape:
            digits = []
            while size > 1:
                digit = rest.pop(0)
                if size % digit.size:
                    if digit.size % size:
                        return None
                    minor = digit.size // size
                    rest.insert(0, digit._replace(size=minor))
                    digit = Digit(size, digit.axis, digit.stride * minor)
                digits.append(digit)
                size //= digit.size
            dims.append(digits)
        return self._with_dims(dims)

    def slice(self, offsets: Sequence[int], shape: Sequence[int]) -> "Layout | None":
        """The layout of a part that is a choice of registers, or None if threads would trade."""
        dims = []
        for digits, whole, offset, size in zip(self.dims, self.shape, offsets, shape):
            kept = list(digits)
            while size < whole:
                major, whole = kept[0], whole // kept[0].size
                if major.axis != Axis.REGISTER:
                    return None
                if size % whole == 0 and offset % whole == 0:
                    kept[0] = major._replace(size=size // whole)
                    break
                offset %= whole
                if offset + size > whole:
                    return None
                kept.pop(0)
            dims.append(kept)
        return self._with_dims(dims)

    def renumbered(self, minor: int) -> "Layout":
        """The same elements in each thread, with neighbours along `minor` in adjacent registers."""
        dims, held = [list(digits) for digits in self.dims], 1
        for dim in sorted(range(len(dims)), key=lambda dim: (dim != minor, -dim)):
            for place, digit in reversed(list(enumerate(dims[dim]))):
                if digit.axis == Axis.REGISTER:
                    dims[dim][place], held = digit._replace(stride=held), held * digit.size
        return Layout.of(dims)

    def repeated(self, shape: Sequence[int]) -> "Layout | None":
        """The layout of a whole number of these side by side, in further registers."""
        dims, held = [], self.registers
        for digits, part, whole in reversed(list(zip(self.dims, self.shape, shape))):
            if whole % part:
                return None
            dims.append([Digit(whole // part, Axis.REGISTER, held), *digits])
            held *= whole // part
        return Layout.of(reversed(dims))

    def without(self, dim: int) -> "Layout":
        """Of one index along an axis. The threads that held the others get copies."""
        return self._with_dims([*self.dims[:dim], (), *self.dims[dim + 1 :]])

    def thinned(self, dim: int, step: int) -> "Layout | None":
        """Of every `step`-th element of an axis. The threads that held the others get copies."""
        if self.shape[dim] % step:
            return None
        shape = *self.shape[:dim], self.shape[dim] // step, step, *self.shape[dim + 1 :]
        parts = self.reshape(shape)
        return parts and parts.select([k for k in range(len(shape)) if k != dim + 1])

    def resized(self, dim: int, length: int) -> "Layout | None":
        """With the same minor digits on an axis of another length, and registers for the rest."""
        kept: list[Digit] = []
        for digit in reversed(self.dims[dim]):
            size = math.gcd(digit.size, length)
            kept.insert(0, digit._replace(size=size))
            length //= size
            if size < digit.size:
                if length > 1 and digit.axis != Axis.REGISTER:
                    return None
                break
        digits = Digit(length, Axis.REGISTER, self.registers), *kept
        return self._with_dims([*self.dims[:dim], digits, *self.dims[dim + 1 :]])

    def narrowed(self, ratio: int) -> "Layout":
        """The same registers, with each element cut into `ratio` along the last axis."""
        dims = [
            [x._replace(stride=x.stride * ratio) if x.axis == Axis.REGISTER else x for x in digits]
            for digits in self.dims
        ]
        return Layout.of([*dims[:-1], [*dims[-1], Digit(ratio, Axis.REGISTER, 1)]])

    def reinterpreted(self, shape: Sequence[int]) -> "Layout | None":
        """The same bytes with another last axis; None unless an element's parts are neighbours."""
        if shape[-1] >= self.shape[-1]:
            return self.narrowed(shape[-1] // self.shape[-1])
        ratio = self.shape[-1] // shape[-1]
        parts = self.reshape((*shape, ratio))
        if parts is None or parts.dims[-1] != (Digit(ratio, Axis.REGISTER, 1),):
            return None
        return parts.select(range(len(shape)))

    def _with_dims(self, dims: Sequence[Sequence[Digit]]) -> "Layout":
        return Layout(_densely_numbered(tuple(map(tuple, dims))), self.space, self.swizzle)

    def _check(self) -> None:
        for axis in Axis:
            digits = sorted(self.digits(axis), key=lambda digit: digit.stride)
            name = axis.name.lower()
            if digits and axis not in _AXES_OF[self.space]:
                raise ValueError(f"{name} digits do not belong in this kind of layout")
            span = 1
            for digit in digits:
                if digit.stride % span:
                    raise ValueError(f"digit {digit} overlaps another {name} digit")
                if digit.stride > span and axis in (Axis.REGISTER, Axis.OFFSET):
                    raise ValueError(f"digit {digit} leaves a gap below it")
                span = digit.size * digit.stride
        if self.swizzle and self.span(Axis.OFFSET) % (1 << self.swizzle.base + self.swizzle.bits):
            raise ValueError("the swizzle reaches past the end of the tile")


def _parse_digit(text: str) -> Digit:
    if not (found := _DIGIT.fullmatch(text)):
        raise ValueError(f"'{text}' is not a digit such as 8l4 (size, one of r l w o, stride)")
    return Digit(int(found[1]), Axis(found[2]), int(found[3]))


@functools.lru_cache(maxsize=4096)
def _densely_numbered(dims: tuple[tuple[Digit, ...], ...]) -> tuple[tuple[Digit, ...], ...]:
    """With no gaps between the registers, which keep their order."""
    held = [digit for digits in dims for digit in digits if digit.axis == Axis.REGISTER]

    def dense(digit: Digit) -> Digit:
        if digit.axis != Axis.REGISTER:
            return digit
        return digit._replace(stride=math.prod(d.size for d in held if d.stride < digit.stride))

    return tuple(_merged(map(dense, digits)) for digits in dims)


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1][1:] == (digit.axis, digit.size * digit.stride):
            digit = digit._replace(size=digit.size * merged.pop().size)
        merged.append(digit)
    return tuple(merged)
