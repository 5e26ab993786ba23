"""Gives every tile a layout and every dot an instruction."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, targets, types
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.placement import costs, divisions, layout_rules, orientation, scans
from tilewright.passes.placement.divisions import Division
from tilewright.passes.placement.route_operands import RouteOperands
from tilewright.passes.placement.route_results import RouteResults
from tilewright.passes.placement.share_rings import ShareRings

_MAX_GROUPS = 4
_CLEAR_GAIN = 0.9  # costs are rough, so the usual division stays unless another beats it by this


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Place portable IR on a target's threads.

    Requires decomposed IR. Where an op needs an operand in another layout, a tile of indices and
    scalars is recomputed, and any other gets a `move`, through shared memory if threads must trade.

    Each dot has its own partition and orientation. Where the usual ones do not suit, others are
    tried on copies of the function, and the cheapest is taken. Layouts of their own for a
    matrix's scans are tried likewise.

        dot %p, %v, %c   ->   dot (move %p: registers), (move %v: shared), %c {instruction}
    """

    name = "assign-layouts"
    accepts = (Level.PORTABLE,)

    target: str = targets.SM_90A.name
    warps: int | None = None

    def run(self, function: ir.Operation) -> None:
        target = targets.gpu_target(self.target)
        most = target.group_warps * _MAX_GROUPS
        if self.warps is not None and self.warps not in range(most, 0, -target.group_warps):
            rule = f"on {target.name} it is a multiple of {target.group_warps} up to {most}"
            raise inspect.error_at(function, f"warps is {self.warps}; {rule}")
        for op in inspect.walk(function):
            is_constant_tile = op.name == "arith.constant" and types.is_tile(op.result.type)
            if is_constant_tile or ops.online_softmax.matches(op):
                raise inspect.error_at(op, f"run simplify and decompose before {self.name}")
            if ops.dequantize.matches(op):
                raise inspect.error_at(op, f"run decode before {self.name}")
        attributes.put(function, attributes.TARGET, target.name)
        cost = functools.cache(functools.partial(_cost, function))
        candidates = divisions.candidates(function, target, self.warps)
        chosen = _cheapest(candidates, cost)
        if any(chosen.partitions) and scans.may_stand_apart(function):
            # That frees so many registers that another number of warps may now be best.
            counts = dict.fromkeys(x.warps for x in (chosen, *candidates))
            best = (_cheapest([x for x in candidates if x.warps == n], cost) for n in counts)
            chosen = _cheapest([chosen, *(x._replace(scans_apart=True) for x in best)], cost)
        _place(function, chosen)


def _cheapest(candidates: list[Division], cost: Callable[[Division], float]) -> Division:
    usual, *others = candidates
    best = min(others, key=cost, default=None)
    return best if best and cost(best) < cost(usual) * _CLEAR_GAIN else usual


def _place(function: ir.Operation, division: Division) -> None:
    dots = zip(filter(ops.is_dot, inspect.walk(function)), division.partitions)
    orientation.transpose(function, [dot for dot, x in dots if x and x.transposed])
    attributes.put(function, attributes.WARPS, division.warps)
    families = _part_broadcasts(function) if any(division.partitions) else []
    layout_rules.place(function, division.partitions, division.scans_apart)
    _rejoin(families)
    attributes.put(function, attributes.LEVEL, Level.PLACED.value)
    rewrite.remove_dead_code(function)


def _part_broadcasts(function: ir.Operation) -> list[list[ir.Operation]]:
    """Give each user of a line's broadcast its own, or they would all get one layout."""
    families = []
    for op in filter(ops.broadcast.matches, inspect.walk(function)):
        if types.shape_of(op.operands[0].type) and len(uses := list(op.result.uses)) > 1:
            families.append([op])
            for use in uses[1:]:
                with rewrite.after(op):
                    families[-1].append(inspect.Op(op.clone()))
                use.owner.operands[use.operand_number] = families[-1][-1].result
    return families


def _rejoin(families: list[list[ir.Operation]]) -> None:
    for first, *others in families:
        for op in (x for x in others if x.result.type == first.result.type):
            op.result.replace_all_uses_with(first.result)


def _cost(function: ir.Operation, division: Division) -> float:
    module = ir.Module.create()
    trial = inspect.Op(function.clone(ir.InsertionPoint(module.body)))
    _place(trial, division)
    for route in (RouteOperands(), ShareRings(), RouteResults()):
        route.run(trial)
    return costs.cycles(trial)
