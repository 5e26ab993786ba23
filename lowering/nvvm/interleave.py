"""Orders the instructions that make a dot's operand, which ptxas then largely keeps."""

import itertools

from mlir import ir

from tilewright.dialect import inspect

_PURE = "arith.", "vector.", "llvm.bitcast"


def _is_pure(op: ir.Operation) -> bool:
    if op.name == "llvm.inline_asm":
        return "has_side_effects" not in op.attributes
    if op.name == "llvm.call_intrinsic":
        return op.attributes["intrin"].value == "llvm.nvvm.prmt"
    return op.name.startswith(_PURE)


def sink_into(starts: list[ir.Operation]) -> None:
    """These ops cut the end of a block into runs. Earlier arithmetic that only they need moves to
    the head of the first that does."""
    block, heads, last = inspect.children(starts[0].block), list(starts), len(starts) - 1
    places = [*map(block.index, starts), len(block)]
    runs = {
        op: n for n, span in enumerate(itertools.pairwise(places)) for op in block[slice(*span)]
    }
    for op in filter(_is_pure, reversed(block[: places[0]])):
        users = [user for x in op.results for user in inspect.users(x)]
        if all(x in runs for x in users):
            number = runs[op] = min((runs[x] for x in users), default=last)
            op.move_before(heads[number])
            heads[number] = op
