"""What upstream ops, the grid, loops and prints require of their types and position."""

import itertools
import math

from mlir import ir

from tilewright.dialect import attributes, formats, inspect, ops, printing, types
from tilewright.dialect.analysis import exits, memory
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.verifier.forms import MAX_INDEX, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rules,
    Site,
    check_axis,
    expect,
    expect_index,
    expect_like,
    expect_registers,
)

RULES = Rules()
_ROUND_TO_NEAREST_EVEN = 0


@RULES.on("builtin.module", "func.func")
def _container(site: Site) -> None:
    raise Violation("may not be nested in a kernel")


@RULES.on("arith.constant")
def _constant(site: Site) -> None:
    value = site.op.attributes["value"]
    if site.result.sort == Sort.TILE:
        if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
            raise Violation("a constant tile has one value throughout; load others from a view")
    elif not isinstance(value, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr):
        raise Violation(f"a constant scalar is a number, not {value}")


@RULES.on(*ops.names_with(Trait.ELEMENTWISE))
def _elementwise(site: Site) -> None:
    result = site.result
    for number, operand in enumerate(site.operands):
        chooses_whole = site.name == "arith.select" and number == 0 and operand.sort == Sort.SCALAR
        if not chooses_whole and (operand.sort, operand.shape) != (result.sort, result.shape):
            raise Violation(f"operand {number} is {operand}, but the result is {result}")


@RULES.on(*ops.names_with(Trait.ELEMENTWISE) - {"arith.select", "arith.bitcast", "arith.extf"})
def _no_fp8_arithmetic(site: Site) -> None:
    narrows = site.name == "arith.truncf" and site.operands[0].element == "f32"
    for form in site.operands + site.results:
        if form.element in formats.FP8 and not narrows:
            raise Violation(
                f"{form.element} is only for storage and dots; widen it with arith.extf,"
                " and make it with arith.truncf from f32"
            )


@RULES.on("arith.truncf")
def _rounding(site: Site) -> None:
    entries = site.op.attributes
    if "roundingmode" in entries and entries["roundingmode"].value != _ROUND_TO_NEAREST_EVEN:
        raise Violation("the only rounding mode is to_nearest_even")


@RULES.on(ops.for_)
def _loop(site: Site) -> None:
    expect_index(site.operands[0], "a loop's counter")
    if "unsignedCmp" in site.op.attributes:
        raise Violation("a loop's counter is signed; remove 'unsigned'")
    step = inspect.constant_of(site.op.operands[2])
    if step is not None and step <= 0:
        raise Violation(f"the step must be positive, not {step}; count upwards and subtract")


@RULES.on(ops.cluster, ops.cluster_sum, ops.stand_by)
def _cluster(site: Site) -> None:
    if attributes.CLUSTER not in inspect.function_of(site.op).attributes:
        raise Violation(f"the function needs the attribute {attributes.CLUSTER}")
    for result in () if site.operands else site.results:
        expect_index(result, "each result")


@RULES.on(ops.cluster_sum)
def _cluster_sum(site: Site) -> None:
    if site.result.sort != Sort.TILE or site.result.element not in ("f32", "i32"):
        raise Violation(f"the result must be a tile of f32 or i32, not {site.result}")
    expect_like(site.operands[0], "the part", site.result.shape, site.result.element)


@RULES.on(ops.program_id, ops.worker)
def _grid(site: Site) -> None:
    seen = site.kernel.grid_ops
    if ops.program_id.name in seen or (seen and site.name == ops.program_id.name):
        raise Violation(f"the kernel already has a {seen[0]}; use that op's results")
    seen.append(site.name)
    for result in site.results:
        expect_index(result, "each result")


@RULES.on(ops.program_id)
def _program_id(site: Site) -> None:
    if not site.top_level:
        raise Violation("must be outside any loop or branch")
    if not site.operands or len(site.operands) != len(site.results):
        raise Violation(
            "takes one or more extents and gives a coordinate for each, not"
            f" {len(site.results)} for {len(site.operands)}"
        )
    for extent in site.operands:
        expect_index(extent, "each extent")
    known = [inspect.constant_of(extent) for extent in site.op.operands]
    if (count := math.prod(max(x, 0) for x in known if x is not None)) > MAX_INDEX:
        raise Violation(
            f"a grid has under 2^31 programs, but its constant extents make {count};"
            " give each program more work"
        )


@RULES.on(ops.program_id)
def _extents(site: Site) -> None:
    """What they come from runs before any program does, so it may neither write nor see a write."""

    def sources(op: ir.Operation) -> list[ir.Operation]:
        return [*inspect.walk(op), *filter(None, map(inspect.producer, op.operands))]

    behind, written = set(reachable(sources(site.op), sources)), set()
    for op in itertools.takewhile(lambda x: x != site.op, inspect.walk(site.kernel.function)):
        if op not in behind:
            written |= {memory.region_of(op)} if memory.writes(op) else set()
        elif any(types.is_tile(value.type) for value in (*op.operands, *op.results)):
            raise Violation(f"extents come from scalars alone, but {op.name} uses a tile")
        elif memory.writes(op):
            raise Violation(
                f"extents come from a loop or branch that has a {op.name};"
                " give the store a branch of its own"
            )
        elif memory.region_of(op) in written:
            raise Violation(
                f"extents are read from '{inspect.name_of(ops.view_of(op))}' before any program"
                " runs, and would miss what this one has written there; read them first"
            )


@RULES.on(ops.dim)
def _dim(site: Site) -> None:
    expect(view := site.operands[0], "the operand", Sort.VIEW)
    check_axis(site["axis"], len(view.sizes))


@RULES.on(ops.assume)
def _assume(site: Site) -> None:
    expect_like(site.operands[0], "the condition", (), "i1")


@RULES.on(ops.stop)
def _stop(site: Site) -> None:
    expect_like(site.operands[0], "the condition", (), "i1")
    loop = inspect.Op(site.op.parent)
    if not ops.is_loop(loop) or exits.stop_of(loop) != site.op:
        raise Violation(
            "a loop has at most one, directly in its body; yield the condition to there"
        )


@RULES.on(ops.print_)
def _print(site: Site) -> None:
    if len(site.operands) > 1:
        raise Violation(f"takes at most one value, not {len(site.operands)}; use an op for each")
    for value in site.operands:
        expect(value, "the value", Sort.SCALAR, Sort.TILE)
        if not printing.is_style(site["style"] or "", types.is_float(value.type)):
            raise Violation(f'the style "{site["style"]}" must be {printing.STYLE_RULE}')


@RULES.at([Level.PLACED], ops.for_, ops.if_)
def _carried(site: Site) -> None:
    for result in site.results:
        expect_registers(result, "a carried or yielded tile")
