"""A warpgroup's asynchronous dots. Each warp computes its own 16 rows."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.clocks import IN_FLIGHT
from tilewright.emulators.ptx.descriptors import Descriptor
from tilewright.emulators.ptx.formats import PRED, U64, Type
from tilewright.emulators.ptx.listing import Instruction
from tilewright.emulators.ptx.mma import Fragment, shape_of, summed
from tilewright.emulators.ptx.operands import Decoder, Operands, integer
from tilewright.emulators.ptx.races import Access, Trace
from tilewright.emulators.ptx.warp import Action, Warp

_READ = Access("read", None, IN_FLIGHT, "wgmma")


class _Accumulator:
    """Of a chain of instructions."""

    def __init__(self, fragment: Fragment, instruction: Instruction) -> None:
        self.fragment, self.instruction, self.in_flight = fragment, instruction, 0
        self.matrix = self.words = np.empty(0)
        self.parts = [_Part(self, row) for row in range(len(fragment.slots))]


class _Part:
    """Stands in one register of an accumulator. Whatever reads a register calls its `view`."""

    __slots__ = "row", "whole"

    def __init__(self, whole: _Accumulator, row: int) -> None:
        self.whole, self.row = whole, row

    def view(self, dtype: Any) -> np.ndarray:
        if self.whole.in_flight:
            raise Fault(f"missing wait: {self.whole.instruction} is still writing an operand")
        return self.whole.words[self.row].view(dtype)


def _shared_operand(
    ops: Operands, text: str, kind: Type, transposed: bool
) -> Callable[[Warp, range], tuple[np.ndarray, Trace | None]]:
    read = ops.uniform(text, U64)
    return lambda warp, lines: Descriptor.of(read(warp), 0).operand(
        warp, warp.block, _READ, kind, lines, transposed
    )


def _require_fenced(warp: Warp, slots: list[int]) -> None:
    """Values that were only renamed since the fence pass, as ptxas gives them one register."""
    before = warp.fenced_registers
    if before is None:
        raise Fault("missing fence: no wgmma.fence comes before it")
    moved = {id(warp.r[x]) for x in slots if warp.r[x] is not before[x]}
    if moved and not moved.issubset(map(id, before)):
        raise Fault("missing fence: an operand's register was written after the last wgmma.fence")


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _accumulator(warp: Warp, d: Fragment, adds: bool) -> _Accumulator:
    held = [warp.r[slot] for slot in d.slots]
    last = held[0].whole if type(held[0]) is _Part else None
    if last and last.in_flight and _same(held, last.parts):
        return last
    acc = _Accumulator(d, warp.instruction)
    _require_fenced(warp, d.slots if adds else [])
    if adds:
        acc.matrix = d.addend(np.concatenate([x.view(np.uint32) for x in held]))
    for slot, result in zip(d.slots, acc.parts):
        warp.r[slot] = result
    return acc


def _finish(
    acc: _Accumulator, traces: list[Trace | None], held: dict[int, Any], warp: Warp
) -> None:
    if any(warp.r[slot] is not value for slot, value in held.items()):
        raise Fault(f"missing wait: a register was written while {acc.instruction} read it")
    acc.in_flight -= 1
    if not acc.in_flight:
        acc.words = acc.fragment.registers(acc.matrix)
    for trace in filter(None, traces):
        trace.finish(warp.clock.whole, warp.record())


def _multiply(ops: Operands) -> Action:
    (m, n, k), saturates = shape_of(ops), bool(ops.take("satfinite"))
    if len(ops.types) != 3 or m != 64 or k * ops.types[1].bits != 256:
        raise Fault("unknown instruction: this shape is not modelled for these types")
    result, left, right = ops.types
    in_registers = ops.expect(*range(4, 9))[1].startswith("{")
    flags = 2 * left.is_float + (2 - in_registers) * (left.bits == 16)
    target, a, b, adds, *rest = ops.expect(4 + flags)
    sign, transposes = np.prod([integer(x) for x in rest[:2]]), [integer(x) > 0 for x in rest[2:]]
    d, read_adds = Fragment(ops, target, result, (16, n), False), ops.uniform(adds, PRED)
    fragment = Fragment(ops, a, left, (16, k), True) if in_registers else None
    read_a = None if fragment else _shared_operand(ops, a, left, any(transposes[:1]))
    read_b = _shared_operand(ops, b, right, any(transposes[-1:]))

    def act(warp: Warp) -> None:
        first, held, adds = warp.number % 4 * 16, {}, bool(read_adds(warp))
        if read_a:
            rows, a_trace = read_a(warp, range(first, first + 16))
        elif fragment:
            _require_fenced(warp, fragment.slots)
            rows, a_trace = fragment.factor(warp), None
            held = {slot: warp.r[slot] for slot in fragment.slots}
        columns, b_trace = read_b(warp, range(n))
        acc, exact = _accumulator(warp, d, adds), (sign * rows).dot(columns.T)
        acc.matrix = summed(exact + acc.matrix if adds else exact, result, saturates)
        acc.in_flight, acc.instruction = acc.in_flight + 1, ops.instruction
        warp.dots.add(partial(_finish, acc, [a_trace, b_trace], held))

    return ops.converged(act)


def _fence(ops: Operands) -> Action:
    def act(warp: Warp) -> None:
        warp.fenced_registers = warp.r.copy()

    return ops.converged(act)


def _wait(ops: Operands) -> Action:
    pending = integer(ops.expect(1)[0])
    return ops.converged(lambda warp: warp.dots.wait(warp, pending))


DECODERS: dict[str, Decoder] = {
    "wgmma.mma_async.sync.aligned": _multiply,
    "wgmma.fence.sync.aligned": _fence,
    "wgmma.commit_group.sync.aligned": lambda ops: ops.converged(lambda x: x.dots.commit(x)),
    "wgmma.wait_group.sync.aligned": _wait,
}
