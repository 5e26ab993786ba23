"""Matrix descriptors, which tell `wgmma` and `tcgen05` where an operand lies in shared memory."""

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, types
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt.emitter import assembly, join
from tilewright.lowering.simt.shared_memory import SharedTile

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by the bytes in a panel's row


class Descriptors:
    """For the parts of one shared operand."""

    def __init__(
        self, emitter: NvvmEmitter, operand: ir.Value, k_axis: int, corner: tuple[Expr | int, ...]
    ) -> None:
        self.tile = tile = SharedTile.of(emitter, operand)
        panels = panels_of(tile.layout, 8 * tile.element_bytes)
        assert panels is not None
        minor, width = panels
        self.transposed = int(minor != k_axis)
        row_bytes = width * tile.element_bytes
        between_panels = tile.layout.shape[1 - minor] * row_bytes if self.transposed else 16
        start = _within_block(emitter, tile.start + self._bytes(*corner))
        low = start >> 4 | between_panels >> 4 << 16
        # Made anew for each dot: kept across a loop, descriptors would crowd out other scalars.
        self.low = Expr(assembly("mov.b32 $0, $1;", ["=r", "r"], [low.value], [low.type])[0])
        version = int(emitter.target.tensor_columns > 0)
        high = 8 * row_bytes >> 4 | version << 14 | _SWIZZLE_MODES[row_bytes] << 30
        self.high = value_of(high - (high >> 31 << 32))

    def at(self, row: int, column: int) -> ir.Value:
        low = self.low + (self._bytes(row, column) >> 4)
        return llvm.bitcast(types.integer(64), join([low.value, self.high]))

    def _bytes(self, row: Expr | int, column: Expr | int) -> Expr | int:
        # The unit applies the swizzle to the final address.
        return self.tile.layout.offset((row, column), swizzled=False) * self.tile.element_bytes


def _within_block(emitter: NvvmEmitter, offset: Expr) -> Expr:
    """A shared address without its top byte, which in a cluster is the block's rank."""
    if attributes.CLUSTER not in emitter.function.attributes:
        return Expr(llvm.ptrtoint(types.i32(), emitter.shared(offset)))
    return (Expr(llvm.ptrtoint(types.i32(), emitter.shared(0))) & 0xFFFFFF) + offset
