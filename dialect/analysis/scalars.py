"""What can be known about scalars: their divisors, and whether tiles go into them."""

import math
from collections import defaultdict
from collections.abc import Callable

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, memory
from tilewright.dialect.layout import Axis
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait

_WRAP = 1 << 32  # only powers of two survive overflow
_KEEP_COMMON_DIVISOR = {"arith.addi", "arith.subi", "arith.maxsi", "arith.minsi", "arith.remsi"}
_KEEP_COMMON_DIVISOR |= {"arith.select", ops.broadcast.name, ops.slice_.name, ops.move.name}
_KEEP_SIGN = {"arith.addi", "arith.muli", "arith.minsi", "arith.shrsi", "arith.divsi"}
_KEEP_SIGN |= {"arith.remsi", "arith.floordivsi", "arith.ceildivsi"}
_ACROSS_LANES = ops.reduce.name, ops.take.name, ops.move.name


def divisors(function: ir.Operation) -> dict[ir.Value, int]:
    """For each integer scalar or tile, a power of two that divides it."""
    assumed = assumed_divisors(function)
    known: dict[ir.Value, int] = defaultdict(lambda: _WRAP)
    known.update({x: assumed[x] for x in inspect.body(function).arguments})
    derived = []
    for op in inspect.walk(function):
        if rule := min if op.regions else _rule_of(op):
            derived += [(value, rule, sources) for value, sources in _results_and_sources(op)]
        else:
            for value in op.results:
                known[value] = max(assumed[value], own_divisor(op))
    changed = True
    while changed:  # optimistic, so that a counter in a loop keeps its divisor
        changed = False
        for value, rule, sources in derived:
            divisor = max(assumed[value], rule([known[x] for x in sources]))
            if divisor < known[value]:
                known[value], changed = divisor, True
    return known


def _results_and_sources(op: ir.Operation) -> list[tuple[ir.Value, list[ir.Value]]]:
    if not op.regions:
        operands = list(op.operands)[1 if op.name == "arith.select" else 0 :]
        return [(result, operands) for result in op.results]
    groups = [rewrite.carried(op, i) for i in range(len(op.results))]
    if op.name == "scf.if":
        return [(group[-1], group[:-1]) for group in groups]
    counter = inspect.body(op).arguments[0], [op.operands[0], op.operands[2]]
    return [counter, *((value, group[:2]) for group in groups for value in group[2:])]


def _rule_of(op: ir.Operation) -> Callable[[list[int]], int] | None:
    """How the divisor of an op's result follows from those of its sources, if it does."""
    match op.name:
        case "arith.muli":
            return lambda sources: min(math.prod(sources), _WRAP)
        case "arith.andi":
            return max
        case "arith.shli":
            shift = int(inspect.constant_of(op.operands[1]) or 0) % 32
            return lambda sources: min(sources[0] << shift, _WRAP)
        case "arith.divsi" | "arith.floordivsi" | "arith.shrsi":
            by = int(inspect.constant_of(op.operands[1]) or 0)
            if op.name == "arith.shrsi":
                by = 1 << by if 0 < by < 32 else 0
            is_power = by > 1 and by.bit_count() == 1
            return (lambda sources: max(sources[0] // by, 1)) if is_power else None
        case name:
            return min if name in _KEEP_COMMON_DIVISOR else None


def own_divisor(op: ir.Operation) -> int:
    """Of a constant, or of the length of an aligned view's contiguous axis."""
    if ops.dim.matches(op) and attributes.of_argument(view := op.operands[0], attributes.ALIGNED):
        strides = types.strides_of(view.type)
        is_contiguous = strides.count(1) == 1 and strides[attributes.get(op, "axis")] == 1
        return WIDEST // max(types.bits_of(view.type), 8) if is_contiguous else 1
    number = inspect.constant_of(op.result) if ops.constant.matches(op) else None
    return math.gcd(number, _WRAP) if isinstance(number, int) else 1


def assumed_divisors(function: ir.Operation) -> dict[ir.Value, int]:
    """From each `assume(x % c == 0)` that runs whenever `x` is computed."""
    assumed: dict[ir.Value, int] = defaultdict(lambda: 1)
    for op in filter(ops.assume.matches, inspect.walk(function)):
        test = inspect.producer(op.operands[0])
        if test is None or test.name != "arith.cmpi" or test.attributes["predicate"].value != 0:
            continue
        remainder = _remainder(test.operands[0])
        if remainder is None or inspect.constant_of(test.operands[1]) != 0:
            continue
        value, modulus = remainder.operands[0], inspect.constant_of(remainder.operands[1])
        if modulus and rewrite.block_of(value) in _blocks_that_always_run(op):
            assumed[value] = max(assumed[value], math.gcd(int(modulus), _WRAP))
    return assumed


def _blocks_that_always_run(op: ir.Operation) -> list[ir.Block]:
    """The op's block, and those around it that only deal out programs or roles."""
    blocks = [op.block]
    for outer in inspect.ancestors(op):
        splits_roles = ops.in_role.matches(inspect.producer(outer.operands[0]))
        if not (splits_roles or attributes.get(outer, attributes.PROGRAMS)):
            break
        blocks.append(outer.block)
    return blocks


def _remainder(value: ir.Value) -> ir.Operation | None:
    """The remainder behind a value, looking through the select that gives it Python's sign."""
    op = inspect.producer(value)
    if op is not None and op.name == "arith.select":
        adjusted, op = (inspect.producer(x) for x in list(op.operands)[1:])
        if op is None or adjusted is None or adjusted.name != "arith.addi":
            return None
        if set(adjusted.operands) != {op.results[0], *list(op.operands)[1:]}:
            return None
    return op if op is not None and op.name in ("arith.remsi", "arith.remui") else None


def counts_up(value: ir.Value) -> bool:
    """Whether a scalar is built from counters and sizes, so that it is negative only if it has
    overflowed, and is then far out of range."""
    seen, pending = set(), [(value, True)]
    while pending:
        if (claim := pending.pop()) in seen:
            continue
        seen.add(claim)
        value, may_overflow = claim
        op, sources = inspect.producer(value), _signs_behind(value)
        if sources is None or (ops.has(op, Trait.OVERFLOWS) and not may_overflow):
            return False
        pending += [(x, may_overflow and not ops.has(op, Trait.SHRINKS)) for x in sources]
    return True


def _signs_behind(value: ir.Value) -> list[ir.Value] | None:
    """The scalars that must not be negative if this one is not to be."""
    op = inspect.producer(value)
    if op is None:
        loop, number = value.owner.owner, value.arg_number
        if not ops.is_loop(loop):
            return None
        return rewrite.carried(loop, number - 1)[:2] if number else [loop.operands[0]]
    if (number := inspect.constant_of(value)) is not None:
        return [] if number >= 0 else None
    if op.name in (ops.dim.name, ops.program_id.name):
        return []
    if op.name == "arith.maxsi":
        known = [x for x in op.operands if inspect.constant_of(x) is not None]
        return known or list(op.operands)
    if op.name == "scf.if":
        return rewrite.carried(op, value.result_number)[:-1]
    if op.name != "arith.select":
        return list(op.operands) if op.name in _KEEP_SIGN else None
    if _needs_mixed_signs(op.operands[0], op.operands[2]):
        return [op.operands[2]]
    return list(remainder.operands if (remainder := _remainder(value)) else op.operands[1:])


def _needs_mixed_signs(condition: ir.Value, quotient: ir.Value) -> bool:
    """As floor division's correction does: `... & ((x - quotient * y) ^ y < 0)`."""

    def parts(value: ir.Value, name: str) -> list[ir.Value]:
        op = inspect.producer(value)
        return list(op.operands) if op is not None and op.name == name else []

    if not (terms := parts(quotient, "arith.divsi")):
        return False
    for test in filter(None, map(inspect.producer, parts(condition, "arith.andi"))):
        if (
            test.name != "arith.cmpi"
            or attributes.get(test, "predicate") != arith.CmpIPredicate.slt
        ):
            continue
        signs, zero = test.operands
        remainder, y = parts(signs, "arith.xori") or (signs, signs)
        x, whole = parts(remainder, "arith.subi") or (signs, signs)
        if [x, y] == terms and parts(whole, "arith.muli") == [quotient, y]:
            return inspect.constant_of(zero) == 0
    return False


def early_loads(function: ir.Operation) -> list[ir.Operation]:
    """The loads that depend only on scalars and lists of indices."""
    written = memory.written_regions(function)
    copiers = inspect.target_of(function).copiers(inspect.threads_of(function))
    late: set[ir.Value] = set()
    everything = list(inspect.walk(function))

    def bounds(op: ir.Operation) -> list[ir.Value]:
        return ops.Loop(op).bounds if ops.is_loop(op) else list(op.operands)

    def is_late(op: ir.Operation) -> bool:
        operands = list(op.operands)
        if not late.isdisjoint(operands) or memory.region_of(op) in written:
            return True
        has_tiles = any(types.is_tile(x.type) for x in (*op.results, *operands))
        return has_tiles and not _is_for_copiers(op, copiers.warps)

    flows = []  # values, and those that are late if any of them is
    for op in everything:
        if op.regions:
            groups = (rewrite.carried(op, index) for index in range(len(op.results)))
            flows += [([*group[:-1], *bounds(op)], group[2:]) for group in groups]
            flows.append((exits.controls(op), list(op.results)))
        elif is_late(op):
            late.update(op.results)
        else:
            flows.append((list(op.operands), list(op.results)))
    size = -1
    while size != len(late):
        size = len(late)
        for sources, results in flows:
            if not late.isdisjoint(sources):
                late.update(results)
    return [
        op
        for op in filter(ops.load.matches, everything)
        if late.isdisjoint(op.operands)
        and all(late.isdisjoint(bounds(outer)) for outer in inspect.ancestors(op))
    ]


def _is_for_copiers(op: ir.Operation, warps: int) -> bool:
    """Whether the warps that fill a ring can compute the op's tile by themselves."""
    tiles = [x.type for x in (*op.results, *op.operands) if types.is_tile(x.type)]
    if ops.has(op, Trait.THREAD_LOCAL):
        tiles = tiles[:1]
    elif op.name in _ACROSS_LANES and not any(map(types.is_shared, tiles)):
        warps = 1
    else:
        return False
    layouts = (types.has_layout(x) and types.layout_of(x) for x in tiles)
    return all(x and len(x.dims) == 1 and x.span(Axis.WARP) <= warps for x in layouts)
