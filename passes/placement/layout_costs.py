"""What a choice of register layouts costs, in one thread's accesses to memory and shuffles."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, takes
from tilewright.dialect.layout import Axis, Layout
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.layout.standard_layouts import blocked

NOTICEABLE = 16
_ITERATIONS = 8  # that a loop is taken to have
_WORK = 2  # instructions
_LANES = 64, 32, 16, 8  # side by side; eight at 16 bytes each still fill a cache line
_FEW_LANES = 4, 2, 1
_RUNS = 4, 2, 1, 8  # ties go to the first, whose words are one access to shared memory

Layouts = Mapping[ir.Value, Layout]


class Cost(NamedTuple):
    accesses: int = 0  # to global or shared memory
    shuffles: int = 0
    rounds: int = 0  # instructions of scans and sorts


def alternatives(
    usual: Layout, threads: Threads, coalesces: bool, has_rounds: bool
) -> Iterator[Layout]:
    """With the same fastest axis, and other shares of it for a thread, a warp and a block."""
    ends = [digits[-1] if digits else None for digits in usual.dims]
    fastest = [
        axis
        for kind in (Axis.REGISTER, Axis.LANE)
        for axis, x in enumerate(ends)
        if x and x[1:] == (kind, 1)
    ]
    minor = fastest[0] if fastest else len(ends) - 1
    order = sorted(range(len(ends)), key=lambda axis: (axis != minor, -axis))
    run = _run(usual, minor)
    lanes = [x for x in _LANES + _FEW_LANES * (not coalesces) if x <= threads.lanes]
    runs = [run, 2 * run][: 1 + has_rounds] if run > 1 and coalesces else _RUNS
    yield usual
    for width, most, slabs in itertools.product(runs, lanes, (True, False)):
        layout = blocked(usual.shape, threads, order, width, most, slabs)
        if layout.registers <= usual.registers:
            yield layout


def cost(new: Layouts, threads: Threads) -> Cost:
    """Of the ops that make or use the tiles that have just got a layout."""
    total = Cost()
    for op in {x for tile in new for x in (inspect.producer(tile), *inspect.users(tile)) if x}:
        if any(each := _take(op, new, threads) if ops.take.matches(op) else _cost(op, new)):
            times = _ITERATIONS ** len(inspect.loops_around(op))
            total = Cost(*(so_far + times * x for so_far, x in zip(total, each)))
    return total


def _take(op: ir.Operation, new: Layouts, threads: Threads) -> Cost:
    """Work follows on each register of the result, on copies too."""
    source, result = new.get(op.operands[0]), new.get(op.result)
    if source is None or result is None:
        return Cost(rounds=NOTICEABLE + _WORK * sum(x.registers for x in (source, result) if x))
    moves = takes.route(op, source, result, threads).instructions
    return Cost(rounds=moves + _WORK * result.registers)


def _cost(op: ir.Operation, new: Layouts) -> Cost:
    if op.name in (ops.load.name, ops.store.name):
        tile, minor = op.result if op.results else op.operands[0], memory.contiguous_axis(op)
        if tile not in new or minor is None:
            return Cost()
        width = min(_run(new[tile], minor), WIDEST // types.bits_of(tile.type))
        return Cost(new[tile].registers // width)
    if ops.reinterpret.matches(op):  # a layout that parts a wide element stops here
        sides = [new[x] for x in (op.operands[0], op.result) if x in new]
        return Cost(NOTICEABLE + sides[0].registers if len(sides) == 1 else 0)
    if not op.operands or (source := new.get(op.operands[0])) is None:
        return Cost()
    if ops.reduce.matches(op):
        return _reduction(source, attributes.get(op, "axis"))
    result: Layout | None = source
    if ops.slice_.matches(op):
        result = source.slice(attributes.get(op, "offsets"), op.result.type.shape)
    elif ops.reshape.matches(op):
        result = source.reshape(op.result.type.shape)
    return Cost(0 if result else NOTICEABLE + source.registers)


def _reduction(source: Layout, axis: int) -> Cost:
    """Lanes shuffle each partial result; then each warp writes its own, and reads them all."""
    along = source.select([axis])
    lanes, warps = along.count(Axis.LANE), along.count(Axis.WARP)
    results = source.registers // along.registers
    return Cost(results * (1 + warps) * (warps > 1), results * (lanes.bit_length() - 1))


def _run(layout: Layout, axis: int) -> int:
    """How many neighbours along an axis lie in neighbouring registers."""
    return next((x.size for x in layout.dims[axis][-1:] if x[1:] == (Axis.REGISTER, 1)), 1)
