"""Chooses how a matrix lies in shared memory on its way to other registers, such as a dot's.

Candidates are evaluated, not derived: the one with the fewest passes through the banks wins.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.layout import (
    Axis,
    Digit,
    Layout,
    Space,
    Swizzle,
    shared_access,
    standard_layouts,
)
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.targets import Target

UNALIGNED = "this tile is loaded in pieces: its rows are not 16-byte aligned"
_FARTHEST_SHIFT = 7  # reaches lanes that are 16 rows of 128 bytes apart
# Orders of 16 lines, as sizes and strides.
_HALVES = (2, 4), (2, 8), (4, 1)  # 8 to 11 follow 0 to 3, for lanes that read those sets together
_CROSSED = (4, 1), (4, 4)  # for a tile that is read both by 16 rows and, transposed, by 4


Read = tuple[Layout, tuple[int, ...]]  # of a shared tile's part: into what, and from where


class Staging(NamedTuple):
    loaded: Layout  # as global memory gives it
    written: Layout  # the same elements, in the order in which they are written
    shared: Layout


@functools.lru_cache(maxsize=256)
def choose(
    reader: Layout, minor: int, bits: int, threads: Threads, target: Target, is_async: bool = False
) -> Staging:
    """For a tile that is contiguous along `minor` in global memory, and is read as `reader`.
    An async copy cannot transpose it, however narrow that leaves the reads."""
    shape, widest = reader.shape, shared_access.WIDEST // bits
    share = max(1, math.prod(shape) // (threads.warps * threads.lanes))
    if is_async or has_wide_reads(reader, minor, bits, target):
        loaded = standard_layouts.blocked(
            shape, threads, (minor, 1 - minor), math.gcd(widest, share)
        )
        plain = _lines(shape, minor)
        candidates = [Staging(loaded, loaded, x) for x in (plain, *_regrouped(plain, 1 - minor))]
    else:
        candidates = list(_transposed_in_registers(reader, k_axis(reader), share, widest, threads))

    swizzled = (x._replace(shared=y) for x in candidates for y in _swizzles(x.shared, widest))
    return min(swizzled, key=lambda x: _cost(x.written, x.shared, reader, bits, threads, target))


@functools.lru_cache(maxsize=256)
def for_reads(
    shape: tuple[int, ...],
    minor: int,
    reads: tuple[Read, ...],
    bits: int,
    threads: Threads,
    target: Target,
) -> Layout:
    """For a tile that an async copy fills, and that threads read in several ways."""
    plain = _lines(shape, minor)
    unswizzled = plain, *_regrouped(plain, 1 - minor), *_regrouped(plain, 1 - minor, _CROSSED)
    options = (y for x in unswizzled for y in _swizzles(x, shared_access.WIDEST // bits))
    return min(options, key=lambda x: read_cycles(x, reads, bits, threads, target))


def read_cycles(
    shared: Layout, reads: Iterable[Read], bits: int, threads: Threads, target: Target
) -> int:
    """The first warp's passes through the banks, and its instructions."""
    return sum(_cycles(held, shared, bits, threads, target, True, at) for held, at in reads)


@functools.lru_cache(maxsize=256)
def between(
    writer: Layout, usual: Layout, reader: Layout, bits: int, threads: Threads, target: Target
) -> Layout:
    """For a tile that only changes threads: `usual`, unless another swizzle is far better."""

    def cost(shared: Layout) -> int:
        return _cost(writer, shared, reader, bits, threads, target)

    others = _swizzles(replace(usual, swizzle=None), shared_access.WIDEST // bits, _FARTHEST_SHIFT)
    best = min(others, key=cost)
    return best if 2 * cost(best) <= cost(usual) else usual


def _cost(
    writer: Layout, shared: Layout, reader: Layout, bits: int, threads: Threads, target: Target
) -> int:
    write = _cycles(writer, shared, bits, threads, target, reads=False)
    return write + _cycles(reader, shared, bits, threads, target, reads=True)


def _cycles(
    held: Layout,
    shared: Layout,
    bits: int,
    threads: Threads,
    target: Target,
    reads: bool,
    corner: tuple[int, ...] = (),
) -> int:
    # These swizzles move whole runs, so the instructions are those of the plain layout.
    plain, transposes = replace(shared, swizzle=None), reads and target.transposing_reads
    access = shared_access.plan(held, plain, threads, bits, transposes, corner)
    if shared.swizzle:
        access = replace(access, offsets=shared.swizzle.apply(access.offsets))
    return shared_access.cycles(access, bits, target, reads) + access.offsets.shape[2]


def has_wide_reads(reader: Layout, minor: int | None, bits: int, target: Target) -> bool:
    """Whether the tile reads well from shared memory as global memory holds it."""
    return minor == k_axis(reader) or (target.transposing_reads and bits == 16)


def k_axis(reader: Layout) -> int:
    """The axis along which an operand's neighbouring registers lie."""
    return 0 if reader.dims[0] and reader.dims[0][-1][1:] == (Axis.REGISTER, 1) else 1


def load_behind(write: ir.Operation) -> ir.Operation | None:
    """The load whose tile a move puts in shared memory, perhaps widened and transposed."""
    tile = write.operands[0]
    if ops.move.matches(inspect.producer(tile)):
        tile = tile.owner.operands[0]
    is_in_order = inspect.target_of(inspect.function_of(write)).issue_costs
    if is_in_order and (op := inspect.producer(tile)) and op.name == "arith.extf":
        tile = op.operands[0]
    return memory.loaded_by(tile)


def is_only_for_dots(tile: ir.Value) -> bool:
    users = inspect.users(tile)
    return bool(users) and all(map(is_for_dots, users))


def is_for_dots(user: ir.Operation) -> bool:
    """Whether an op only takes a tile, perhaps transposed, through shared memory to dots."""
    if memory.is_scratch(user):
        return all(ops.is_dot(x) or feeds_dots(x) for x in inspect.users(user.result))
    return ops.transpose.matches(user) and is_only_for_dots(user.result)


def share(tile: ir.Value, layout: Layout, users: Sequence[ir.Operation] | None = None) -> None:
    """Put a tile in shared memory, with its transposes, and drop the moves that took it there.
    By default, all its users are of those two kinds."""
    tile.set_type(types.with_layout(tile.type, layout))
    for user in inspect.users(tile) if users is None else users:
        if ops.transpose.matches(user):
            share(user.result, layout.select(attributes.get(user, "dims")))
        else:
            user.result.replace_all_uses_with(tile)


def _lines(shape: Sequence[int], axis: int, within: Sequence[Digit] = ()) -> Layout:
    """Whole lines along `axis`, one after another; by default, each in order."""
    within = within or [Digit(shape[axis], Axis.OFFSET, 1)]
    between = [Digit(shape[1 - axis], Axis.OFFSET, shape[axis])]
    return Layout.of([between, within] if axis else [within, between], Space.SHARED)


def _regrouped(plain: Layout, axis: int, order: tuple = _HALVES) -> Iterator[Layout]:
    """Each 16 lines in another order. A swizzle can only take its bits from neighbouring ones."""
    count, pitch = plain.shape[axis], plain.shape[1 - axis]
    if count % 16 == 0:
        strides = (count // 16, 16), *order
        lines = [Digit(size, Axis.OFFSET, stride * pitch) for size, stride in strides]
        yield Layout.of(
            [lines, plain.dims[1]] if axis == 0 else [plain.dims[0], lines], Space.SHARED
        )


def _swizzles(plain: Layout, widest: int, farthest: int = 5) -> Iterator[Layout]:
    yield plain
    chunk, size = widest.bit_length() - 1, math.prod(plain.shape)
    shifts = range(1, farthest + 1)
    for bits, base, shift in itertools.product(range(1, 5), range(chunk, chunk + 3), shifts):
        if shift >= bits and size % (1 << base + bits) == 0:
            yield replace(plain, swizzle=Swizzle(bits, base, shift))


def _transposed_in_registers(
    reader: Layout, along_k: int, share: int, widest: int, threads: Threads
) -> Iterator[Staging]:
    """Each thread loads a small block and writes it transposed, in the reader's order of K."""
    shape, other = reader.shape, 1 - along_k
    digits = reader.dims[along_k]
    deep = math.gcd(digits[-1].size, share)
    wide = math.gcd(share // deep, widest, shape[other])
    shared = _lines(shape, along_k, _in_reading_order(digits, widest))
    blocks = [0, 0]
    blocks[along_k], blocks[other] = shape[along_k] // deep, shape[other] // wide
    for order in ((other, along_k), (along_k, other)):
        spread = standard_layouts.blocked(blocks, threads, order)

        def holding(k_stride: int, other_stride: int, spread: Layout = spread) -> Layout:
            dims = [
                [
                    x._replace(stride=x.stride * deep * wide) if x.axis == Axis.REGISTER else x
                    for x in dim
                ]
                for dim in spread.dims
            ]
            dims[along_k].append(Digit(deep, Axis.REGISTER, k_stride))
            dims[other].append(Digit(wide, Axis.REGISTER, other_stride))
            return Layout.of(dims)

        yield Staging(holding(wide, 1), holding(1, deep), shared)


def _in_reading_order(digits: Sequence[Digit], widest: int) -> list[Digit]:
    """Offsets along K that put two of a lane's short runs side by side, to be read at once."""
    size, run = math.prod(digit.size for digit in digits), digits[-1].size
    if len(digits) < 3 or 2 * run > widest or digits[0].size % 2:
        return [Digit(size, Axis.OFFSET, 1)]
    lanes = digits[-2].size
    strides = ((size // (2 * run * lanes), 2 * run * lanes), (2, run), (lanes, 2 * run), (run, 1))
    return [Digit(count, Axis.OFFSET, stride) for count, stride in strides]


def feeds_dots(read: ir.Operation) -> bool:
    return ops.move.matches(read) and all(map(ops.is_dot, inspect.users(read.result)))
