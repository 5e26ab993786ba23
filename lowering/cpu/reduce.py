"""`tile.reduce`. Its source is evaluated in its loops."""

import math
import operator

from mlir import ir
from mlir.dialects import vector

from tilewright.dialect import types
from tilewright.lowering.cpu import builder
from tilewright.lowering.cpu.builder import Num
from tilewright.lowering.cpu.scratch import Scratch
from tilewright.lowering.cpu.tiles import Index, Tile

_COMBINE = {"sum": operator.add, "max": Num.max, "min": Num.min}


def reduce(scratch: Scratch, source: Tile, axis: int, kind: str) -> Tile | Num:
    lanes, combine = scratch.lanes, _COMBINE[kind]
    identity = builder.constant(_identity(kind, source.element), source.element).splat(lanes)
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    along_lanes = axis == len(shape)

    def fold(rest: Index) -> Num:
        def trip(position: Num, carried: list[Num]) -> list[Num]:
            index = [*rest[:axis], position, *rest[axis:]]
            part = source.read(index, lanes)
            if along_lanes:
                part = part.where(source.real_lanes(index, lanes), identity)
            return [combine(carried[0], part)]

        (total,) = builder.loop(
            0, source.shape[axis], lanes if along_lanes else 1, [identity], trip
        )
        return fold_lanes(total) if along_lanes else total

    def fold_lanes(total: Num) -> Num:
        for distance in (lanes >> bit for bit in range(1, lanes.bit_length())):
            partners = [lane ^ distance for lane in range(lanes)]
            total = combine(total, Num(vector.shuffle(total.value, total.value, partners)))
        return total.lane(builder.i64(0))

    if not shape:
        return fold([])
    result = scratch.new(shape, source.element)
    with result.vectors(1 if along_lanes else lanes) as index:
        result.write(index, fold(index))
    return result


def _identity(kind: str, element: ir.Type) -> float:
    if kind == "sum":
        return 0
    if types.is_float(element):
        return math.nan  # which `max` and `min` skip
    limit = 1 << element.width - 1
    return -limit if kind == "max" else limit - 1
