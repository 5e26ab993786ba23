"""Copies by the tensor memory accelerator."""

import math
from collections.abc import Iterator

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis.bulk_copies import panels_for
from tilewright.dialect.expr import Expr
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Rule, assembly
from tilewright.lowering.simt.global_memory import Element
from tilewright.lowering.simt.shared_memory import SharedTile
from tilewright.runtime.signature import DIGIT_SIZE, DIGIT_STRIDES, TensorMap

_LINE_BYTES = 128


def uses_tma(op: ir.Operation) -> bool:
    if ops.copy_in.matches(op):
        return attributes.get(op.operands[0].owner, "route") == "tma"
    return ops.copy_out.matches(op)


def _cache_policy(op: ir.Operation, tile: TensorMap) -> list[ir.Value]:
    """Lines that are read once then replace each other in L2, and not lines that are needed.

    A narrower tile leaves the rest of each line to later iterations.
    """
    if not attributes.get(op, attributes.ONCE) or tile.swizzle < _LINE_BYTES:
        return []
    return assembly(
        "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", ["=l"], [], [types.integer(64)]
    )


class Transfer:
    """One thread's part of a copy, cut into the boxes that a tensor map describes."""

    def __init__(self, function: ir.Operation, op: ir.Operation) -> None:
        outward = ops.copy_out.matches(op)
        tile = op.operands[0].type if outward else attributes.get(op.operands[0].owner, "tile")
        view, dims = ops.operand(op, "view"), attributes.get(op, "dims")
        layout, engine = types.layout_of(tile), inspect.target_of(function).bulk_copy
        panels = engine and panels_for(engine, layout, types.bits_of(tile))
        is_contiguous = panels and types.strides_of(view.type)[dims[panels[0]]] == 1
        if not (engine and panels and is_contiguous) or (outward and not layout.swizzle):
            raise inspect.error_at(
                op, "TMA needs a swizzled tile whose rows are contiguous in the view"
            )
        self.op, (self.minor, self.width) = op, panels
        self.columns = tile.shape[self.minor]
        senders = inspect.threads_of(function).warps if outward else 1
        self.rows = math.prod(tile.shape) // self.columns // senders
        self.halves = None if outward else attributes.get(op.operands[0].owner, "halves")
        heights = range(engine.max_box, 0, -8) if layout.swizzle else ()
        self.height = next((n for n in heights if self.rows % n == 0), self.rows)
        if self.halves and self.halves[0] != self.minor:
            self.height = self.halves[1] // 2
        axes = list(dims[::-1] if self.minor else dims)
        sides, self.count, fold = [self.width, self.height], ops.line_count(op), ops.fold_of(op)
        if fold and fold.lines % self.rows:  # one box takes all the runs
            if self.rows % fold.lines or fold.step > 1 or fold.axis in dims or not self.minor:
                raise inspect.error_at(op, "TMA cannot copy these runs of rows as one box")
            axes.append(fold.axis)
            sides[1:], self.height = [fold.lines, self.rows // fold.lines], self.rows
        if not self.count:
            axes += [axis for axis in reversed(range(view.type.rank)) if axis not in axes]
        rank = len(axes) + (len(DIGIT_STRIDES) if self.count else 0)
        box = (*sides, *[1] * rank)[:rank]
        swizzle = self.width * types.bits_of(tile) // 8 if layout.swizzle else 0
        self.map = TensorMap(view.arg_number, tuple(axes), box, swizzle, bool(self.count))

    def boxes(
        self, emitter: NvvmEmitter, tile: SharedTile, first_row: Expr | int = 0
    ) -> Iterator[tuple]:
        """Each box's shared address, and its coordinates in the tensor map."""
        for column in range(0, self.columns, self.width):
            for row in range(0, self.rows, self.height):
                corner = (first_row + row, column)[:: 1 if self.minor else -1]
                corner = corner[: len(tile.layout.dims)]
                indices = [emitter.scalar(x) for x in ops.offsets_of(self.op)]
                dims, fold = attributes.get(self.op, "dims"), ops.fold_of(self.op)
                if self.halves:  # each block puts its own where the first half belongs
                    axis, lines = self.halves
                    if (column if axis == self.minor else row) % lines >= lines // 2:
                        continue
                    rank = Expr(nvvm.read_ptx_sreg_cluster_ctarank(types.i32()))
                    indices[dims[axis]] += rank * (lines // 2)
                for dim, step in ops.steps_to(corner, dims, fold).items():
                    indices[dim] += step
                offset = tile.layout.offset(corner, swizzled=False) * tile.element_bytes
                coordinates = [indices[x] for x in self.map.axes]
                if self.count:
                    coordinates[1:] = self._bounded(emitter, indices, first_row + row)
                yield emitter.shared(tile.start + offset), [x.value for x in coordinates]

    def _bounded(self, emitter: NvvmEmitter, corner: list[Expr], before: Expr | int) -> list[Expr]:
        """The box's first row in the map, past whose end it hangs, and the digits that move it."""
        view, (minor, axis) = ops.operand(self.op, "view"), self.map.axes
        lowered = emitter.values[view]
        first = Element(emitter, view, [*corner[:minor], Expr(0), *corner[minor + 1 :]])
        rows = (emitter.scalar(self.count) - before).minimum(lowered.sizes[axis] - corner[axis])
        skipped = self.height - first.inside.select(rows.maximum(0).minimum(self.height), 0)
        back = skipped.apply("arith.extui", to=types.integer(64)) * lowered.strides[axis]
        offset = (first.offset - back) * (types.bits_of(view.type) // 8)
        digits = (offset // stride % DIGIT_SIZE for stride in DIGIT_STRIDES)
        return [skipped, *(x.apply("arith.trunci", to=types.i32()) for x in digits)]


def copy_in(
    emitter: NvvmEmitter,
    op: ir.Operation,
    slot: SharedTile,
    full: ir.Value,
    multicast: bool = False,
) -> None:
    transfer, sends = Transfer(emitter.function, op), emitter.elected()
    rank, policy = len(transfer.map.box), _cache_policy(op, transfer.map)
    scope, to_all, ranks = (
        ("cluster", ".multicast::cluster", ", 3") if multicast else ("cta", "", "")
    )
    text = (
        f"cp.async.bulk.tensor.{rank}d.shared::{scope}.global.mbarrier::complete_tx::bytes{to_all}"
        f"{'.L2::cache_hint' if policy else ''} [$2], {_box(rank)}, [${3 + rank}]{ranks}"
        f"{f', ${4 + rank}' if policy else ''};"
    )
    for pointer, coordinates in transfer.boxes(emitter, slot):
        operands = [emitter.tensor_maps[transfer.map], pointer, *coordinates, full, *policy]
        predicated(sends, text, ["l", *"r" * (2 + rank), *"l" * len(policy)], operands)


def _box(rank: int) -> str:
    """A box's place in global memory, for the operands: map, shared address, coordinates."""
    return "[$1, {" + ", ".join(f"${3 + axis}" for axis in range(rank)) + "}]"


def _copy_out(emitter: NvvmEmitter, op: ir.Operation) -> None:
    """TMA clips a store at the far edges, but faults on one that starts before the view."""
    transfer, tile = Transfer(emitter.function, op), SharedTile.of(emitter, op.operands[0])
    first_row = emitter.warp * transfer.rows
    dims = ops.steps_to((0, 0), attributes.get(op, "dims"), ops.fold_of(op))
    along, across = Expr(0), Expr(0)  # the signs of the offsets
    for axis, offset in enumerate(ops.offsets_of(op)):
        if axis in dims:
            along |= emitter.scalar(offset)
        else:
            across |= emitter.scalar(offset)
    branch = scf.IfOp((along < 0).value, has_else=True)
    with ir.InsertionPoint(branch.then_block):
        shared_memory.copy_slab_out(emitter, op, first_row, transfer.rows)
        scf.yield_([])
    with ir.InsertionPoint(branch.else_block):
        sends, rank = emitter.elected() & (across >= 0), len(transfer.map.box)
        kind, action = (".reduce", ".add") if attributes.get(op, "adds") else ("", "")
        text = (
            f"cp{kind}.async.bulk.tensor.{rank}d.global.shared::cta{action}.bulk_group "
            f"{_box(rank)}, [$2];"
        )
        for pointer, coordinates in transfer.boxes(emitter, tile, first_row):
            operands = [emitter.tensor_maps[transfer.map], pointer, *coordinates]
            predicated(sends, text, ["l", *"r" * (1 + rank)], operands)
        scf.yield_([])
    nvvm.cp_async_bulk_commit_group()


def _copy_wait(emitter: NvvmEmitter, op: ir.Operation) -> None:
    nvvm.cp_async_bulk_wait_group(attributes.get(op, "pending"), read=True)


def fence(emitter: NvvmEmitter, op: ir.Operation) -> None:
    nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


RULES: dict[str, Rule] = {
    ops.copy_out.name: _copy_out,
    ops.copy_wait.name: _copy_wait,
    ops.fence.name: fence,
}
