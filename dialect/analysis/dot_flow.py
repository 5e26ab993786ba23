"""What flows into dots and out of them."""

from collections.abc import Container, Iterator

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis.graphs import final_uses, reachable
from tilewright.dialect.analysis.memory import loaded_by
from tilewright.dialect.targets.matrix import FMA

ACCUMULATOR = 2  # its place among a dot's operands
_HIDING_WIDTH = 64


def factors(dot: ir.Operation) -> list[ir.Value]:
    """Its operands and their scales."""
    return [x for index, x in enumerate(dot.operands) if index != ACCUMULATOR]


def is_packed(load: ir.Operation) -> bool:
    """Whether a load gives a matrix of bytes, or of integers that threads decode, that goes into a
    dot's operand or scales."""
    tile = load.result.type
    if len(types.shape_of(tile)) != 2:
        return False
    operands = (operand for _, operand in _operands_fed_by(load))
    if tile.element_type.width == 8:
        return any(True for _ in operands)
    is_words = tile.element_type.width > 8 and not types.is_float(tile)
    return is_words and not all(map(follows_a_dot, operands))


def is_split(load: ir.Operation) -> bool:
    """Whether a load gives an f32 matrix that goes into an operand of a tf32 dot."""
    tile = load.result.type
    is_wide = len(types.shape_of(tile)) == 2 and tile.element_type == types.f32()
    return is_wide and any(inspect.signature_of(x)[0] == "tf32" for x, _ in _operands_fed_by(load))


def is_prepared(load: ir.Operation) -> bool:
    """Whether a load gives a matrix of floats that a matrix instruction waits for, by way of
    registers. One that only joins an earlier dot's result, such as a bias, does not count."""
    tile = load.result.type
    if len(types.shape_of(tile)) != 2 or not types.is_float(tile) or is_split(load):
        return False
    return any(
        attributes.get(dot, "instruction") != FMA and not follows_a_dot(operand)
        for dot, operand in _operands_fed_by(load)
    )


def _operands_fed_by(load: ir.Operation) -> Iterator[tuple[ir.Operation, ir.Value]]:
    for use in final_uses(load.result, lambda x: not (_may_be_a_dot(x) or ops.view_of(x))):
        if ops.is_dot(dot := inspect.Op(use.owner)) and use.operand_number != ACCUMULATOR:
            yield dot, dot.operands[use.operand_number]


def _makers(tile: ir.Value) -> Iterator[ir.Operation | None]:
    """The ops behind a tile, as far back as dots, loops and branches. None is a carried value."""

    def sources(op: ir.Operation | None) -> list[ir.Operation | None]:
        operands = () if op is None or _may_be_a_dot(op) else op.operands
        return [inspect.producer(x) for x in operands if types.is_tile(x.type)]

    return reachable([inspect.producer(tile)], sources)


def _may_be_a_dot(op: ir.Operation | None) -> bool:
    return op is None or bool(op.regions) or ops.is_dot(op)


def follows_a_dot(tile: ir.Value) -> bool:
    return any(map(_may_be_a_dot, _makers(tile)))


def feeds_a_dot(dot: ir.Operation) -> bool:
    """Whether a dot's result goes into an operand of another, in this iteration or a later one."""
    return any(
        (ops.is_dot(use.owner) or ops.is_issue(use.owner)) and use.operand_number != ACCUMULATOR
        for value in reachable([dot.result], lambda x: (y for use in x.uses for y in made_by(use)))
        for use in value.uses
    )


def made_by(use: ir.OpOperand) -> list[ir.Value]:
    """The values that one use of a value goes into."""
    return rewrite.passed_to(use) or ([] if use.owner.regions else list(use.owner.results))


def wants_long_runs(operand: ir.Value) -> bool:
    """Whether threads decode or split an operand, which is cheapest for neighbouring elements."""
    if loaded_by(operand) or follows_a_dot(operand):
        return False
    return any(is_packed(x) or is_split(x) for x in filter(ops.load.matches, _makers(operand)))


def is_unpacked_in_parts(dot: ir.Operation, within: Container[ir.Operation]) -> bool:
    """Whether threads make its first operand from integers in a ring, by these ops and with no
    branch, and each of its instructions is long enough to hide the work for the next."""
    operand = dot.operands[0]
    if inspect.producer(operand) not in within or not types.is_in_registers(operand.type):
        return False
    makers = [x for x in _makers(operand) if x is not None and x in within]
    if dot.result.type.shape[1] < _HIDING_WIDTH or any(map(ops.apply_scales.matches, makers)):
        return False
    reads = (x for x in makers if ops.move.matches(x) and types.is_shared(x.operands[0].type))
    return not all(types.is_float(x.result.type) for x in reads)


def is_matmul(loop: ir.Operation) -> bool:
    """Whether a loop has dots, and none multiplies what another gave."""
    body = inspect.children(inspect.body(loop))
    dots = [x for x in body if ops.is_dot(x) or ops.is_issue(x)]
    return bool(dots) and not any(map(feeds_a_dot, dots))


def is_decoded(operand: ir.Value) -> bool:
    """Whether an operand comes straight from `decode_pairs`."""
    op = inspect.producer(operand)
    while op is not None and op.name in (ops.transpose.name, ops.reinterpret.name):
        op = inspect.producer(op.operands[0])
    return ops.decode_pairs.matches(op)


def works_by_rows(function: ir.Operation) -> bool:
    """Whether dots are reduced or multiplied again, which is free if a row is one warp's."""
    everything = list(inspect.walk(function))
    return sum(map(ops.is_dot, everything)) > 1 or any(map(ops.reduce.matches, everything))


def dots_in(block: ir.Block) -> list[ir.Operation]:
    return list(filter(ops.is_dot, inspect.children(block)))


def only_multiplies(loop: ir.Operation) -> bool:
    """Whether all the floats that a loop computes come from dots on loaded tiles."""
    moving = {x.name for x in (ops.load, ops.transpose, ops.move, ops.slice_, ops.dot)}
    work = (op for op in inspect.walk(loop) if op.name not in moving)
    return not any(types.is_float(x.type) for op in work for x in op.results)


def is_matrix_exp2(op: ir.Operation) -> bool:
    is_exp2 = op.name in ("math.exp2", ops.shifted_exp2.name)
    return is_exp2 and len(types.shape_of(op.result.type)) > 1


def accumulates(dot: ir.Operation) -> bool:
    """Whether a dot's result goes only into its own accumulator, in the next iteration."""
    uses, accumulator = list(dot.result.uses), dot.operands[2]
    if not ops.is_loop(dot.parent) or len(uses) != 1 or uses[0].owner.name != "scf.yield":
        return False
    carried = dot.block.arguments[1 + uses[0].operand_number]
    return carried == accumulator and len(inspect.users(accumulator)) == 1


def chains_into(dot: ir.Operation) -> ir.Operation | None:
    """The dot of the same block and instruction whose accumulator is this one's only use."""
    uses = list(dot.result.uses)
    if len(uses) != 1 or uses[0].operand_number != ACCUMULATOR:
        return None
    user = inspect.Op(uses[0].owner)
    is_alike = attributes.get(user, "instruction") == attributes.get(dot, "instruction")
    return user if ops.dot.matches(user) and user.block == dot.block and is_alike else None
