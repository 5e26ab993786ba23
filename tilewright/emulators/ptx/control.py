"""Guards, branches and exits."""

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import barriers
from tilewright.emulators.ptx.clocks import AGENT, ORDERED
from tilewright.emulators.ptx.formats import PRED, U32
from tilewright.emulators.ptx.listing import Scope
from tilewright.emulators.ptx.operands import Decoder, Operands
from tilewright.emulators.ptx.warp import ALL, EVERY_LANE, NONE, Action, Block, Warp

MOST_JUMPS = 200_000  # backwards, for one warp


def guarded(ops: Operands, guard: str, act: Action) -> Action:
    read = ops.reader(guard, PRED)

    def when(warp: Warp) -> bool | None:
        mask = read(warp) if warp.path is None else read(warp) & warp.path
        if (bits := mask.tobytes()) == NONE:
            return None
        warp.mask = None if bits == ALL else mask
        stops = act(warp)
        warp.mask = warp.path
        return stops

    return when


def _others(warp: Warp) -> np.ndarray | None:
    """The running lanes for which the guard does not hold."""
    if warp.mask is None:
        return None
    others = ~warp.mask & (EVERY_LANE if warp.path is None else warp.path)
    return others if others.any() else None


def _declaring(ops: Operands, label: str) -> Scope:
    scope: Scope | None = ops.instruction.scope
    while scope and label not in scope.labels:
        scope = scope.outer
    if not scope:
        raise Fault(f"unknown operand: there is no label {label}")
    return scope


def _jump(warp: Warp, target: int, is_uniform: bool) -> bool:
    if (others := _others(warp)) is not None:
        if is_uniform:
            raise Fault("divergence: only some lanes take this branch")
        warp.park(warp.pc, others)
        warp.path = warp.mask
    warp.jumps += target < warp.pc
    if warp.jumps > MOST_JUMPS:
        raise Fault(f"deadlock or runaway loop: this warp has jumped back {MOST_JUMPS} times")
    warp.pc = target
    return True


def _branch(ops: Operands) -> Action:
    (label,), is_uniform = ops.expect(1), bool(ops.take("uni"))
    ops.targets.append(target := _declaring(ops, label).labels[label])
    return lambda warp: _jump(warp, target, is_uniform)


def _switch(ops: Operands) -> Action:
    (index, table), is_uniform = ops.expect(2), bool(ops.take("uni"))
    read, labels = ops.reader(index, U32), _declaring(ops, table).tables.get(table, [])
    ops.targets += [_declaring(ops, label).labels[label] for label in labels]

    def act(warp: Warp) -> bool:
        cases, active = read(warp), warp.active
        first, *rest = sorted(set(cases[active].tolist()), reverse=True)
        if first >= len(labels) or (rest and is_uniform):
            raise Fault(f"wild address: case {first} of {len(labels)}, or the lanes differ")
        for case in rest:
            warp.park(ops.targets[case], leaving := active & (cases == case))
            warp.path = ~leaving & (EVERY_LANE if warp.path is None else warp.path)
            warp.mask = warp.active & ~leaving
        return _jump(warp, ops.targets[first], is_uniform)

    return act


def _exit(ops: Operands) -> Action:
    ops.take("uni")

    def act(warp: Warp) -> bool:
        warp.living = warp.living & ~warp.active
        if (others := _others(warp)) is not None:
            warp.park(warp.pc, others)
        warp.path = ~EVERY_LANE
        if not warp.parked:
            if warp.bulk_reads.unfinished:
                raise Fault("missing wait: the warp ends while its TMA store reads shared memory")
            warp.ended = True
            barriers.settle(warp.block)
            if all(x.ended for x in warp.block.warps):
                _check_end(warp.block)
        return True

    return act


def _check_end(block: Block) -> None:
    """The next block gets this one's shared and tensor memory."""
    if block.tensor.allocated.any():
        raise Fault("the block ends with tensor memory that it has not freed")
    stamps = block.shared.latest_writes(np.array(list(block.boxes), np.int64))
    known = np.max([x.clock.release(None)[ORDERED] for x in block.warps], 0)
    if len(late := stamps[stamps > known.take(stamps & AGENT)]):
        copy = block.warps[0].clock.history.describe(int(late[0]))
        raise Fault(f"missing wait: the block ends before any warp has waited for {copy}")


def _wait_for_previous_kernel(ops: Operands) -> Action:
    ops.expect(0)
    return lambda warp: setattr(warp, "is_early", False)


def _trap(warp: Warp) -> None:
    raise Fault("the kernel trapped, as it does when an assumption is false")


DECODERS: dict[str, Decoder] = {
    "bra": _branch,
    "brx.idx": _switch,
    "ret": _exit,
    "exit": _exit,
    "trap": lambda _: _trap,
    "griddepcontrol.wait": _wait_for_previous_kernel,
    "griddepcontrol.launch_dependents": lambda _: lambda warp: None,
}
