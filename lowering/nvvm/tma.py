"""Copies by the tensor memory accelerator."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.standard_layouts import panels_of
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Rule, assembly, when
from tilewright.lowering.simt.shared_memory import SharedTile
from tilewright.runtime.signature import TensorMap


def uses_tma(op: ir.Operation) -> bool:
    if ops.copy_in.matches(op):
        return attributes.get(op.operands[0].owner, "route") == "tma"
    return ops.copy_out.matches(op)


def cache_policy(op: ir.Operation) -> ir.Value | None:
    """Lines that are read once then replace each other in L2, and not lines that are needed."""
    if not attributes.get(op, attributes.ONCE):
        return None
    return assembly(
        "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", ["=l"], [], [types.integer(64)]
    )[0]


class Transfer:
    """One thread's part of a copy, cut into the boxes that a tensor map describes."""

    def __init__(self, function: ir.Operation, op: ir.Operation) -> None:
        outward = ops.copy_out.matches(op)
        tile = op.operands[0].type if outward else attributes.get(op.operands[0].owner, "tile")
        view, dims = ops.operand(op, "view"), attributes.get(op, "dims")
        panels = panels_of(types.layout_of(tile), types.bits_of(tile))
        engine = inspect.target_of(function).bulk_copy
        if not panels or not engine or types.strides_of(view.type)[dims[panels[0]]] != 1:
            raise inspect.error_at(
                op, "TMA needs a swizzled tile whose rows are contiguous in the view"
            )
        self.op, (self.minor, self.width) = op, panels
        self.columns = tile.shape[self.minor]
        self.rows = tile.shape[1 - self.minor] // (
            inspect.threads_of(function).warps if outward else 1
        )
        self.height = next(n for n in range(engine.max_box, 0, -8) if self.rows % n == 0)
        axes = [dims[self.minor], dims[1 - self.minor]]
        axes += [axis for axis in reversed(range(view.type.rank)) if axis not in axes]
        self.count = ops.line_count(op)
        axes[1:1] = axes[1:2] if self.count else []
        box = (self.width, self.height, *[1] * (len(axes) - 2))
        self.map = TensorMap(
            view.arg_number,
            tuple(axes),
            box,
            self.width * types.bits_of(tile) // 8,
            bool(self.count),
        )

    def boxes(
        self, emitter: NvvmEmitter, tile: SharedTile, first_row: Expr | int = 0
    ) -> Iterator[tuple]:
        """Each box's shared address, and its coordinates in the tensor map."""
        for column in range(0, self.columns, self.width):
            for row in range(0, self.rows, self.height):
                corner = (first_row + row, column)[:: 1 if self.minor else -1]
                indices = [emitter.scalar(x) for x in ops.offsets_of(self.op)]
                for dim, step in zip(attributes.get(self.op, "dims"), corner):
                    indices[dim] += step
                offset = tile.layout.offset(corner, swizzled=False) * tile.element_bytes
                coordinates = [indices[x] for x in self.map.axes]
                if self.count:
                    coordinates[1:3] = self._clipped(emitter, coordinates[1], first_row + row)
                yield emitter.shared(tile.start + offset), [x.value for x in coordinates]

    def _clipped(self, emitter: NvvmEmitter, start: Expr, before: Expr | int) -> list[Expr]:
        """Two coordinates that add up to the row `start`, and let the box overhang the first."""
        size = emitter.values[ops.operand(self.op, "view")].sizes[self.map.axes[1]]
        rows = (emitter.scalar(self.count) - before).minimum(size - start)
        rows = start.below(size).select(rows.maximum(0).minimum(self.height), 0)
        return [self.height - rows, start + rows]


def copy_in(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile, full: ir.Value) -> None:
    transfer = Transfer(emitter.function, op)
    for pointer, coordinates in transfer.boxes(emitter, slot):
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            pointer,
            emitter.tensor_maps[transfer.map],
            coordinates,
            full,
            [],
            is_cta_only=True,
            l2_cache_hint=cache_policy(op),
        )


def _copy_out(emitter: NvvmEmitter, op: ir.Operation) -> None:
    transfer, tile = Transfer(emitter.function, op), SharedTile.of(emitter, op.operands[0])
    first_row = emitter.warp * transfer.rows
    signs = Expr(0)
    for offset in ops.offsets_of(op):
        signs |= emitter.scalar(offset)
    # TMA clips a store at the far edges, but faults on one that starts before the view.
    branch = scf.IfOp((signs < 0).value, has_else=True)
    with ir.InsertionPoint(branch.then_block):
        shared_memory.copy_slab_out(emitter, op, first_row, transfer.rows)
        scf.yield_([])
    with ir.InsertionPoint(branch.else_block):
        with when(emitter.elected()):
            descriptor = emitter.tensor_maps[transfer.map]
            for pointer, coordinates in transfer.boxes(emitter, tile, first_row):
                nvvm.cp_async_bulk_tensor_global_shared_cta(descriptor, pointer, coordinates)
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
