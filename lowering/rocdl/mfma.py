"""Products by MFMA instructions."""

import itertools

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import value_of
from tilewright.dialect.matrix import MatrixInstruction
from tilewright.lowering.rocdl.emitter import RocdlEmitter
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Registers, Rule, join, split


def _spelling(instruction: MatrixInstruction, element: ir.Type) -> tuple[str, ir.Type]:
    """The op and the type of its operands. The older forms take bf16 as integers."""
    side, held = instruction.fragment.shape[0], instruction.k // instruction.k_lanes
    name = f"rocdl.mfma.f32.{side}x{side}x{instruction.k}"
    if held == 8:
        return f"{name}.{element}", ir.VectorType.get([held], element)
    if str(element) == "f16":
        return f"{name}f16", ir.VectorType.get([held], element)
    return f"{name}bf16.1k", ir.VectorType.get([held], types.integer(16))


def _dot(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    instruction = emitter.target.instruction(attributes.get(op, "instruction"))
    if instruction is None:
        return shared_memory.dot(emitter, op)
    a, b, accumulator = op.operands
    name, operand = _spelling(instruction, a.type.element_type)
    steps = a.type.shape[1] // instruction.k

    def fragments(values: Registers, size: int) -> list[Registers]:
        return [values[i : i + size] for i in range(0, len(values), size)]

    left, right = (
        [
            llvm.bitcast(operand, emitter.fuse(x))
            for x in fragments(emitter.values[tile], operand.shape[0])
        ]
        for tile in (a, b)
    )
    sums = list(map(join, fragments(emitter.values[accumulator], instruction.fragment.registers)))
    rows, columns, plain = len(left) // steps, len(right) // steps, [value_of(0)] * 3
    for step, row, column in itertools.product(range(steps), range(rows), range(columns)):
        at = row * columns + column
        # With b first, the instruction's columns are the tile's rows.
        operands = [right[column * steps + step], left[row * steps + step], sums[at], *plain]
        sums[at] = ir.Operation.create(name, [sums[at].type], operands).result
    return [value for fragment in sums for value in split(fragment)]


RULES: dict[str, Rule] = {ops.dot.name: _dot}
