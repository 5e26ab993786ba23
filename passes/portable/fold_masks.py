"""Turns a mask that only cuts off a loaded operand's last lines into the load's own bound."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops, rewrite
from tilewright.dialect.analysis import indices, memory, scalars
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.portable.shape_accesses import is_for_dots
from tilewright.passes.scheduling.timetable import position_of


@dataclass(frozen=True)
class FoldMasks(Pass):
    """Spare a dot's operand the trip through registers that `where(i < stop, tile, 0)` would take.

    Requires `list-rows`. A test against the array's own size is dropped, since a load gives zeros
    there. One other test, across the contiguous axis, makes the load a bounded one. A row
    gather takes any mask of its rows, as indices that are out of range.

        select (%k + iota < %n), (load %x, %k, %j), 0   ->   load %x, %k, %j, %n - %k {clipped = 0}
    """

    name = "fold-masks"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        selects = [x for x in inspect.walk(function) if x.name == "arith.select" and _is_mask(x)]
        for select in selects:
            load = inspect.Op(select.operands[1].owner)
            with rewrite.before(select):
                (_bound if ops.gathered_axis(load) is None else _skip_rows)(select, load)
        if selects:
            rewrite.remove_dead_code(function)


class _Test(NamedTuple):
    """`first + i < stop`, for line `i` along an axis of the tile."""

    axis: int
    first: Expr
    stop: ir.Value


def _is_mask(select: ir.Operation) -> bool:
    load, fill = inspect.producer(select.operands[1]), inspect.constant_of(select.operands[2])
    if load is None or not ops.load.matches(load) or fill != 0 or math.copysign(1, fill) < 0:
        return False
    is_plain = (
        len(attributes.get(load, "dims")) == 2
        and not ops.line_count(load)
        and not ops.fold_of(load)
    )
    is_beside = load.block == select.block and position_of(load) == position_of(select)
    if not (is_plain and is_beside and inspect.users(load.result) == [select]):
        return False
    is_written = memory.region_of(load) in memory.written_regions(inspect.function_of(load))
    return not is_written and is_for_dots(select.result)


def _skip_rows(select: ir.Operation, gather: ir.Operation) -> None:
    spread, axis = inspect.producer(select.operands[0]), ops.gathered_axis(gather)
    if (
        spread is None
        or not ops.broadcast.matches(spread)
        or attributes.get(spread, "dims") != (axis,)
    ):
        return
    written = memory.written_regions(inspect.function_of(gather))
    if indices.sources([mask := spread.operands[0]], written) is not None:
        dims, offsets = attributes.get(gather, "dims"), ops.offsets_of(gather)
        dim = next(x for x in range(len(offsets)) if x not in dims)
        skipping = Expr(mask).select(offsets[dim], -1).value
        copy = inspect.Op(gather.clone())
        copy.operands[1 + dim] = skipping
        select.result.replace_all_uses_with(copy.result)


def _bound(select: ir.Operation, load: ir.Operation) -> None:
    if (tests := _tests(select.operands[0])) is None:
        return
    match [x for x in tests if not _repeats_the_range_check(x, load)]:
        case []:
            select.result.replace_all_uses_with(load.result)
        case [(axis, first, stop)] if memory.contiguous_axis(load) == 1 - axis:
            offsets, dims = ops.offsets_of(load), attributes.get(load, "dims")
            if scalars.counts_up(start := offsets[dims[axis]]):
                most = load.result.type.shape[axis]
                offsets[dims[axis]], count = indices.bounded(Expr(start), first, stop, most)
                view, to = ops.view_of(load), load.result.type
                bounded = ops.load(view, *offsets, count, to=to, dims=dims, clipped=axis)
                for name in load.attributes:
                    bounded.owner.attributes[name] = load.attributes[name]
                select.result.replace_all_uses_with(bounded)


def _tests(mask: ir.Value, may_be_two: bool = True) -> list[_Test] | None:
    if (op := inspect.producer(mask)) is None:
        return None
    if op.name == "arith.andi" and may_be_two:
        first, second = (_tests(x, may_be_two=False) for x in op.operands)
        return first + second if first and second else None
    if not ops.broadcast.matches(op) or len(dims := attributes.get(op, "dims")) != 1:
        return None
    test = inspect.producer(op.operands[0])
    if test is None or test.name != "arith.cmpi":
        return None
    start, stop = indices.start_of(test.operands[0]), indices.scalar_in(test.operands[1])
    is_less = test.attributes["predicate"].value == arith.CmpIPredicate.slt
    return [_Test(dims[0], start, stop)] if is_less and start and stop else None


def _repeats_the_range_check(test: _Test, load: ir.Operation) -> bool:
    size, dim = inspect.producer(test.stop), attributes.get(load, "dims")[test.axis]
    if size is None or not ops.dim.matches(size):
        return False
    is_own_size = size.operands[0] == ops.view_of(load) and attributes.get(size, "axis") == dim
    return is_own_size and indices.distance(test.first.value, ops.offsets_of(load)[dim]) == 0
