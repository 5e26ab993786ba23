"""Gives each role its own copy of the program."""

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget

_DOTS = ops.dot.name, ops.scaled_dot.name, *ops.ISSUES


@dataclass(frozen=True)
class SplitRoles(Pass):
    """Warp specialization: give the load role a warpgroup, which lends its registers to the rest.

    Each role keeps the scalars and loops that its own ops need. They meet only at rings.

        for { copy_in {role = "load"}; dot_issue }   ->   if in_role "load" { for { copy_in } }
                                                          else { for { dot_issue } }
    """

    name = "split-roles"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        copies = [
            op
            for op in inspect.walk(function)
            if ops.copy_in.matches(op) and memory.by_load_role(op)
        ]
        if not copies:
            return
        target = inspect.target_of(function)
        routes = {attributes.get(op.operands[0].owner, "route") for op in copies}
        blocks = [block for op in inspect.walk(function) for block in inspect.blocks(op)]
        issues = (list(filter(ops.is_issue, inspect.children(x))) for x in blocks)
        need = max(map(budget.registers_in_flight, issues), default=0)
        warps = inspect.threads_of(function).warps
        has_dots = any(op.name in _DOTS for op in inspect.walk(function))
        need = need if has_dots else budget.peak_registers(inspect.body(function))
        registers = budget.role_registers(target, warps, routes, need)
        if not has_dots and budget.keeps_even_share(target, warps, need):
            registers = None  # lending takes them all at launch, and so rules out a second block
        *body, end = inspect.children(inspect.body(function))
        with rewrite.before(end, function):
            is_load = ops.in_role(to=types.integer(1), role="load")
            branch = scf.IfOp(is_load, has_else=True)
        for role, block in (("load", branch.then_block), ("math", branch.else_block)):
            with ir.InsertionPoint(block):
                _copy_for(role, [op for op in body if not ops.ring.matches(op)])
                scf.yield_([])
            if registers:
                with ir.InsertionPoint.at_block_begin(block):
                    ops.set_registers(count=getattr(registers, role))
        for op in reversed(body):
            if not ops.ring.matches(op):
                op.erase()
        attributes.put(function, attributes.LOAD_WARPS, target.group_warps)
        rewrite.remove_dead_code(function)


def _copy_for(role: str, body: list[ir.Operation]) -> None:
    """Copy the ops, and disarm those with the other role's effects for dead code removal."""
    mapping: dict[ir.Value, ir.Value] = {}
    copies = []
    for op in body:
        copy = rewrite.clone(op, lambda value: mapping.get(value, value))
        mapping.update(zip(op.results, copy.results))
        copies += [copy, *inspect.walk(copy)]
    for op in copies:
        is_others = memory.by_load_role(op) != (role == "load")
        attributes.put(op, attributes.ROLE, None)
        if is_others and ops.cluster_sum.matches(op):
            with rewrite.before(op):
                ops.stand_by()
        if is_others:
            rewrite.disarm(op)
