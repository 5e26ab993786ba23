"""Editing IR: cloning, replacing, reshaping what a loop or branch carries, removing dead code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.ops.definition import Effect
from tilewright.dialect.ops.loop import Loop
from tilewright.dialect.ops.traits import Trait

_KEPT_BY = {ops.dot.name: (attributes.WAIT,), ops.load.name: (attributes.ONCE, attributes.COMMON)}


@contextmanager
def before(op: ir.Operation, source: ir.Operation | None = None) -> Iterator[None]:
    """Build in front of `op`, with its source location or that of `source`."""
    with ir.InsertionPoint(op), (source or op).location:
        yield


@contextmanager
def after(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.after(op), op.location:
        yield


def replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def rebuild(
    op: ir.Operation, build: Callable[..., Sequence[ir.Value] | None], *more: object
) -> None:
    """Replace an op by the values that `build(op, *more)` makes, unless it gives None.

    New tiles take the op's place in the schedule, or after a dot, that of its wait.
    """
    # The pieces are built in a block of their own, to tell them from their neighbours.
    pieces = ir.Module.create()
    with ir.InsertionPoint(pieces.body), op.location:
        results = build(op, *more)
    names = attributes.STAGE, attributes.ORDER
    place = [attributes.get(op, name) for name in names]
    for piece in inspect.children(pieces.body):
        piece.move_before(op)
        if all(types.is_tile(x.type) for x in piece.results):
            for name, number in zip(names, place):
                attributes.put(piece, name, number)
            for name in _KEPT_BY.get(piece.name, ()):
                attributes.put(piece, name, attributes.get(op, name))
            place = attributes.get(piece, attributes.WAIT, place)
    if results is not None:
        replace(op, results)


def clone(op: ir.Operation, lookup: Callable[[ir.Value], ir.Value]) -> ir.Operation:
    """Copy an op to the insertion point, passing each value that it reads through `lookup`."""
    replacements = {value: lookup(value) for value in inputs(op)}
    copy = inspect.Op(op.clone())
    for user in (copy, *inspect.walk(copy)):
        for index, value in enumerate(user.operands):
            if value in replacements:
                user.operands[index] = replacements[value]
    return copy


def inline(op: ir.Operation, block: ir.Block, arguments: Sequence[ir.Value] = ()) -> None:
    """Replace a loop or a branch by one run of one of its blocks."""
    for argument, value in zip(block.arguments, arguments):
        argument.replace_all_uses_with(value)
    *body, end = inspect.children(block)
    for each in body:
        each.move_before(op)
    replace(op, list(end.operands))


def disarm(op: ir.Operation) -> None:
    """Remove an op if it has an effect. Dead code removal must then take whatever used it."""
    if _must_run(op):
        with before(op):
            replace(op, [ir.Operation.create("ub.poison", [x.type]).result for x in op.results])


def inputs(op: ir.Operation) -> list[ir.Value]:
    """The values from outside an op that it, or anything nested in it, reads."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    family = [op, *inspect.walk(op)]
    inner = {value for each in family for value in each.results}
    inner.update(x for each in family for block in inspect.blocks(each) for x in block.arguments)
    return list({x: None for each in family for x in each.operands if x not in inner})


def needed_by(values: Iterable[ir.Value], block: ir.Block) -> list[ir.Operation]:
    """The ops of a block that compute these values, in order."""
    wanted, found = set(values), []
    for op in reversed(inspect.children(block)):
        if not wanted.isdisjoint(op.results):
            wanted.update(inputs(op))
            found.append(op)
    return found[::-1]


def ancestor_in(block: ir.Block, op: ir.Operation) -> ir.Operation:
    """The op of `block` that is or holds `op`."""
    while op.block != block:
        op = op.parent
    return op


def block_of(value: ir.Value) -> ir.Block:
    op = inspect.producer(value)
    return value.owner if op is None else op.block


def carried(op: ir.Operation, index: int) -> list[ir.Value]:
    """Every value that stands for one result of a loop or branch: before, within and after it."""
    values = [inspect.terminator(block).operands[index] for block in inspect.blocks(op)]
    if ops.is_loop(op):
        values += [op.operands[Loop.operand_number(index)], inspect.body(op).arguments[1 + index]]
    return [*values, op.results[index]]


def passed_to(use: ir.OpOperand) -> list[ir.Value]:
    """The names that a value gets, if this use hands it into or out of a loop or branch."""
    op, index = inspect.Op(use.owner), use.operand_number
    if ops.is_loop(op) and (variable := index - Loop.operand_number(0)) >= 0:
        return carried(op, variable)[2:]
    return carried(op.parent, index)[2:] if op.name == "scf.yield" else []


def add_result(
    op: ir.Operation, initial: ir.Value, advance: Callable[[ir.Block, ir.Value], ir.Value]
) -> ir.Operation:
    """Thread one more value through a loop or branch; `advance` gives each block's new value."""
    return add_results(op, [initial], lambda block, entry: [advance(block, *entry)])


def add_results(
    op: ir.Operation,
    initial: list[ir.Value],
    advance: Callable[[ir.Block, list[ir.Value]], list[ir.Value]],
) -> ir.Operation:
    operands, added = list(op.operands), [x.type for x in initial]
    if ops.is_loop(op):
        operands += initial
    elif not op.regions[1].blocks:
        with ir.InsertionPoint(op.regions[1].blocks.append()):
            scf.yield_([])
    for block in inspect.blocks(op):
        entry = [block.add_argument(x, op.location) for x in added] if ops.is_loop(op) else initial
        final = advance(block, entry)
        _set_yield(block, [*inspect.terminator(block).operands, *final])
    new = _recreate(op, operands, [*(x.type for x in op.results), *added])
    replace(op, list(new.results)[: len(op.results)])
    return new


def remove_dead_code(function: ir.Operation) -> None:
    """Remove whatever no write or ordered op needs, cycles through loops included."""
    everything = list(inspect.walk(function))
    live, running = _liveness(function, everything)
    changes: list[tuple[ir.Operation, list[int] | None]] = []  # the results that stay, if it does
    for op in everything:
        if op.regions:
            kept = [i for i, result in enumerate(op.results) if result in live]
            if not kept and running.isdisjoint(inspect.blocks(op)):
                changes.append((op, None))
            elif len(kept) < len(op.results):
                changes.append((op, kept))
        elif ops.stop.matches(op):
            changes += [] if op.block in running else [(op, None)]
        elif live.isdisjoint(op.results) and not (_must_run(op) or ops.has(op, Trait.TERMINATOR)):
            changes.append((op, None))
    for op, staying in changes:
        for block in inspect.blocks(op):
            _set_yield(block, [inspect.terminator(block).operands[i] for i in staying or ()])
    # Backwards, because MLIR aborts on erasing an op that still has uses.
    for op, staying in reversed(changes):
        if staying is None:
            op.erase()
        else:
            _keep_results(op, staying)


def _must_run(op: ir.Operation) -> bool:
    return ops.effect_of(op) in (Effect.WRITE, Effect.ORDERED)


def _liveness(
    function: ir.Operation, everything: list[ir.Operation]
) -> tuple[set[ir.Value], set[ir.Block]]:
    """The values that are needed, and the blocks that hold an op that is."""
    live: set[ir.Value] = set()
    running = {inspect.body(function)}
    work: list[ir.Value] = []
    stops = {op.block: op for op in everything if ops.stop.matches(op)}

    def need(op: ir.Operation) -> None:
        work.extend(Loop(op).bounds if ops.is_loop(op) else op.operands)
        if (block := op.block) not in running:
            running.add(block)
            work.extend(stops[block].operands if block in stops else ())
            need(op.parent)

    for op in filter(_must_run, everything):
        need(op)
    while work:
        if (value := work.pop()) in live:
            continue
        live.add(value)
        if (op := inspect.producer(value)) is not None:
            need(op)
            if stops and ops.is_loop(op) and inspect.body(op) in stops:
                need(stops[inspect.body(op)])
            if op.regions:
                work += carried(op, value.result_number)
        elif (loop := value.owner.owner) != function and value.arg_number > 0:
            work.append(loop.results[value.arg_number - 1])
    return live, running


def _keep_results(op: ir.Operation, kept: list[int]) -> None:
    operands = list(op.operands)
    if ops.is_loop(op):
        operands = Loop(op).bounds + [operands[Loop.operand_number(i)] for i in kept]
        for index in sorted(set(range(len(op.results))) - set(kept), reverse=True):
            inspect.body(op).erase_argument(1 + index)
    new = _recreate(op, operands, [op.results[i].type for i in kept])
    for index, result in zip(kept, new.results):
        op.results[index].replace_all_uses_with(result)
    op.erase()


def _set_yield(block: ir.Block, values: list[ir.Value]) -> None:
    old = inspect.terminator(block)
    with before(old, old.parent):  # an empty yield is not printed, so it loses its location
        scf.yield_(values)
    old.erase()


def _recreate(op: ir.Operation, operands: list[ir.Value], results: list[ir.Type]) -> ir.Operation:
    """A new op in front of `op`, which takes over its attributes and blocks."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    with before(op):
        new = ir.Operation.create(op.name, results, operands, attributes, regions=len(op.regions))
    for source, destination in zip(op.regions, new.regions):
        for block in list(source.blocks):
            block.append_to(destination)
    return inspect.Op(new)
