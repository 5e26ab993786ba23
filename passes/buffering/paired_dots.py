"""Whether the two blocks of a cluster issue their dots as one, each with half of every `b`.

A kernel has one way to allocate tensor memory, so either all its dots span two blocks or none does.
"""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import bulk_copies, memory
from tilewright.dialect.targets import MOST_PAIRED_GROUPS
from tilewright.dialect.targets.matrix import partition_of

_ROWS, _COLUMN_STEP = 128, 32  # of an instruction: in each block, and in both


def pair(function: ir.Operation) -> None:
    target = inspect.target_of(function)
    groups = inspect.threads_of(function).warps // target.group_warps
    if not target.paired_dots or groups > MOST_PAIRED_GROUPS:
        return
    halves: dict[ir.Value, tuple[int, int]] = {}
    for dot in filter(ops.is_issue, inspect.walk(function)):
        if not (found := _halves_of(dot)) or halves.setdefault(*found) != found[1]:
            return
    if all(map(_is_only_second_operand, halves)):
        attributes.put(function, attributes.CLUSTER, 2)
        for ring, each in halves.items():
            attributes.put(ring.owner, "halves", each)


def _halves_of(dot: ir.Operation) -> tuple[ir.Value, tuple[int, int]] | None:
    """The ring of its `b`, the axis of N there, and the columns of one instruction."""
    target = inspect.target_of(inspect.function_of(dot))
    instruction = target.instruction(attributes.get(dot, "instruction"))
    assert instruction and target.bulk_copy
    axis, source = int(ops.dot_issue.matches(dot)), inspect.producer(dot.operands[1])
    while source is not None and ops.transpose.matches(source):
        axis, source = attributes.get(source, "dims")[axis], inspect.producer(source.operands[0])
    if source is None or not ops.await_.matches(source):
        return None
    ring, tile = source.operands[0], source.result.type
    copies = filter(ops.copy_in.matches, inspect.users(ring))
    if attributes.get(ring.owner, "route") != "tma" or not all(map(_is_plain_and_common, copies)):
        return None
    columns = tile.shape[axis] // partition_of(types.layout_of(dot.result.type))[1]
    panels = bulk_copies.panels_for(target.bulk_copy, types.layout_of(tile), types.bits_of(tile))
    fits = instruction.fragment.shape[0] == _ROWS and columns <= instruction.max_n
    if not (fits and panels) or columns % max(_COLUMN_STEP, 2 * panels[1] * (panels[0] == axis)):
        return None
    return ring, (axis, columns)


def _is_plain_and_common(copy: ir.Operation) -> bool:
    return attributes.COMMON in copy.attributes and not (ops.line_count(copy) or ops.fold_of(copy))


def _is_only_second_operand(ring: ir.Value) -> bool:
    sources = {x for x in inspect.users(ring) if ops.await_.matches(x)}
    return all(
        ops.hold.matches(x) or (ops.is_issue(x) and memory.origin(x.operands[0]) not in sources)
        for x in memory.ring_readers(ring)
    )
