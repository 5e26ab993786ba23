"""Rules for loops and branches. A versioned loop starts in a copy without its assumed checks."""

import functools
import operator

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr
from tilewright.lowering.rocdl import buffers, gathers
from tilewright.lowering.rocdl.emitter import RocdlEmitter
from tilewright.lowering.simt import register_tiles
from tilewright.lowering.simt.emitter import Registers, Rule, assembly, lower_branch, lower_loop


def _loop(emitter: RocdlEmitter, op: ir.Operation) -> list[Registers]:
    packed = [x for x in ops.Loop(op).initial if _is_packed(emitter, x)]
    outer = {x: emitter.values[x] for x in packed if rewrite.block_of(x) != op.block}
    for tile in packed:
        words = (assembly("", ["=v", "0"], [x], [x.type])[0] for x in emitter.flatten([tile]))
        (emitter.values[tile],) = emitter.unflatten([tile], list(words))
    with emitter.pairing(("f16",) if attributes.UNPACKED in op.attributes else emitter.paired):
        results = _versions(emitter, op)
    emitter.values.update(outer)  # the copies do not reach past this block
    return results


def _is_packed(emitter: RocdlEmitter, tile: ir.Value) -> bool:
    """From wider values, or from narrow loads. If LLVM saw that, it would carry the parts and pack
    them at the loop's head. It does not rotate a loop whose head is long, and then keeps all its
    state twice."""
    if not types.is_tile(tile.type) or types.is_shared(tile.type):
        return False
    op, bits = inspect.producer(tile), types.bits_of(tile.type)
    if op is None or bits not in (8, 16) or bits * types.layout_of(tile.type).registers % 32:
        return False
    if ops.load.matches(op) and attributes.get(op, attributes.ACCESS) != "words":
        return bits * memory.access_width(op, tile.type, emitter.threads, emitter.divisors) < 32
    return op.name == "arith.truncf"


def _versions(emitter: RocdlEmitter, op: ir.Operation) -> list[Registers]:
    outer = emitter.loop_thread
    if attributes.HOISTS_ADDRESSES in op.attributes:
        emitter.loop_thread = emitter.thread()
        for copy in filter(gathers.has_fixed_lines, inspect.children(inspect.body(op))):
            emitter.fixed_lines[copy] = list(gathers.sources(emitter, copy))
    state = None
    if attributes.VERSIONED in op.attributes:
        start = emitter.scalar(ops.Loop(op).bounds[0]).like(0)
        state = [start.value, *emitter.flatten(ops.Loop(op).initial)]
        body = inspect.children(inspect.body(op))
        if near := [x for x in body if attributes.get(x, attributes.ACCESS) == "offsets"]:
            views = dict.fromkeys(map(ops.view_of, near))
            fit = functools.reduce(operator.and_, (gathers.is_near(emitter, x) for x in views))
            emitter.near = set(near)
            state = _fast_version(emitter, op, state, fit)
            emitter.near = set()
        state = _fast_version(emitter, op, state)
        emitter.loop_thread = None  # the last iterations need their registers for masks
        emitter.fixed_lines.clear()
        if any(map(ops.copy_in.matches, body)) and not any(x.regions for x in body):
            emitter.remainder = op
    views = {x: emitter.values[x] for x in rewrite.inputs(op) if types.is_view(x.type)}
    results = lower_loop(emitter, op, state)
    emitter.values.update(views)  # a remainder reads its own
    emitter.loop_thread, emitter.remainder = outer, None
    return results


def _fast_version(
    emitter: RocdlEmitter, op: ir.Operation, state: Registers, applies: Expr | None = None
) -> Registers:
    """Run iterations for as long as the assumed checks pass, and give the loop's state then."""
    body = inspect.body(op)
    assumed = [x for x in inspect.children(body) if attributes.ASSUMED in x.attributes]
    guards = [x for x in assumed if x.regions]
    columns = {x: memory.scalar_column(x) for x in assumed if not x.regions}
    slopes = {column: attributes.get(x, attributes.SLOPE) for x, column in columns.items()}
    tests = rewrite.needed_by([*(guard.operands[0] for guard in guards), *slopes], body)
    lower, upper, step = map(emitter.scalar, ops.Loop(op).bounds)
    arguments, reach = list(body.arguments), upper.maximum(lower) - lower
    reach = reach if applies is None else applies.select(reach, 0)
    limits = {
        column: functools.reduce(
            Expr.minimum,
            (buffers.column_limit(emitter, x) for x in columns if columns[x] == column),
        )
        for column in columns.values()
    }
    emitter.values.update(zip(arguments, emitter.unflatten(arguments, [lower.value, *state[1:]])))
    emitter.emit_ops(tests)
    for column in list(limits):
        if slope := slopes[column]:  # then one test, of the counter, serves for all iterations
            first, limit = emitter.scalar(column), limits.pop(column)
            whole = first.below(limit).select((limit - first - 1) // slope + 1, 0)
            reach = whole.below(reach).select(whole, reach)

    def bind(state: Registers) -> Expr:
        distance, *carried = state
        flat = [(lower + distance).value, *carried]
        emitter.values.update(zip(arguments, emitter.unflatten(arguments, flat)))
        return Expr(distance)

    def with_verdict(state: Registers) -> Registers:
        """Tested an iteration ahead. LLVM does not rotate a loop whose first block is long, and
        then copies all its state in every iteration."""
        bind(state)
        emitter.emit_ops(tests)
        checks = [emitter.scalar(guard.operands[0]) for guard in guards]
        checks += [emitter.scalar(column).below(limit) for column, limit in limits.items()]
        return [*state, *([functools.reduce(operator.and_, checks).value] if checks else [])]

    initial = with_verdict(state)
    loop = scf.WhileOp([x.type for x in state], initial)
    with ir.InsertionPoint(test := loop.before.blocks.append(*(x.type for x in initial))):
        given = list(test.arguments)
        proceed = functools.reduce(operator.and_, given[len(state) :], Expr(given[0]).below(reach))
        scf.condition(proceed.value, given[: len(state)])
    with ir.InsertionPoint(after := loop.after.blocks.append(*(x.type for x in state))):
        distance = bind(list(after.arguments))
        emitter.taken = set(assumed)
        following = [(distance + step).value, *emitter.emit(body)]
        emitter.taken = set()
        scf.yield_(with_verdict(following))
    return list(loop.results)


def _branch(emitter: RocdlEmitter, op: ir.Operation) -> list[Registers]:
    if op in emitter.taken:
        return emitter.unflatten(list(op.results), emitter.emit(inspect.body(op)))
    return lower_branch(emitter, op)


def _iota(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    """Hoisted, a mask's indices would hold a register each, for a branch that is seldom taken.
    A lone one is worth that: what is computed from it twice can then be merged."""
    if types.layout_of(op.result.type).registers == 1:
        return register_tiles.RULES[ops.iota.name](emitter, op)
    kept, emitter.loop_thread = emitter.loop_thread, None
    indices = register_tiles.RULES[ops.iota.name](emitter, op)
    emitter.loop_thread = kept
    return indices


def _multiply(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    """A rescale that can be skipped has a block of its own, with no MFMA to hide it."""
    if attributes.SHORTCUT not in op.attributes:
        return register_tiles.elementwise(emitter, op)
    with emitter.pairing(RocdlEmitter.paired):
        return register_tiles.multiply_unless_by_one(emitter, op)


def _multiply_add(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    """Only an unpacked instruction takes an operand's magnitude for nothing."""
    sources = filter(None, map(inspect.producer, op.operands))
    takes_magnitude = any(x.name == "math.absf" for x in sources)
    with emitter.pairing(("f16",) if takes_magnitude else emitter.paired):
        return register_tiles.elementwise(emitter, op)


RULES: dict[str, Rule] = {
    ops.for_.name: _loop,
    ops.if_.name: _branch,
    ops.iota.name: _iota,
    "arith.mulf": _multiply,
    "math.fma": _multiply_add,
}
