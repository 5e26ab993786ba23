"""Instructions by which a warp's lanes exchange values. None of them orders memory."""

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.formats import PRED, S32, U32, Type
from tilewright.emulators.ptx.operands import Decoder, Operands, Reader
from tilewright.emulators.ptx.warp import LANES, Action, Warp

_BITS = np.uint32(1) << LANES.astype(np.uint32)
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _ballot(holds: np.ndarray) -> np.ndarray:
    return (holds * _BITS).sum(-1, np.uint32)


def _shuffle(ops: Operands) -> Action:
    mode = ops.need("up", "down", "bfly", "idx")
    targets, *texts, members = ops.expect(5)
    d, *found = map(ops.slot, targets.split("|"), (U32, PRED))
    value, operand, limits = (ops.reader(x, S32) for x in texts)

    def sources(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b, segment = b & 31, c >> 8 & 31
        bound = LANES & segment | c & 31 & ~segment
        lanes = {
            "up": LANES - b,
            "down": LANES + b,
            "bfly": LANES ^ b,
            "idx": LANES & segment | b & ~segment,
        }[mode]
        inside = lanes >= bound if mode == "up" else lanes <= bound
        return np.where(inside, lanes, LANES), inside

    is_fixed = not any(map(ops.width, texts[1:]))
    fixed = is_fixed and sources(
        *(ops.file.initial[ops.slot(x, S32)].view("i4") for x in texts[1:])
    )

    def act(warp: Warp) -> None:
        lanes, inside = fixed or sources(operand(warp), limits(warp))
        if warp.mask is not None and not warp.mask[lanes[warp.mask]].all():
            raise Fault("divergence: it reads a lane that takes no part")
        warp.set(d, value(warp).take(lanes))
        for slot in found:
            warp.set(slot, inside)

    return ops.converged(act, members)


def _operands(ops: Operands, result: Type, source: Type) -> tuple[int, Reader, Reader]:
    """The result's slot, the source, and the mask of the lanes that take part."""
    target, value, members = ops.expect(3)
    return ops.slot(target, result), ops.reader(value, source), ops.reader(members, U32)


def _vote(ops: Operands) -> Action:
    mode = ops.need("all", "any", "uni", "ballot")
    d, read, read_members = _operands(ops, ops.type, PRED)

    def act(warp: Warp) -> None:
        voters = read_members(warp) & _ballot(warp.active)
        ayes = voters & _ballot(read(warp))
        every, some = ayes == voters, ayes != 0
        warp.set(d, {"all": every, "any": some, "uni": every | ~some, "ballot": ayes}[mode])

    return ops.converged(act, ops.texts[2])


def _match(ops: Operands) -> Action:
    d, read, read_members = _operands(ops, U32, ops.type)

    def act(warp: Warp) -> None:
        equals = _ballot((read(warp)[:, None] == read(warp)) & warp.active)
        warp.set(d, equals & read_members(warp))

    return ops.converged(act, ops.texts[2])


def _reduce(ops: Operands) -> Action:
    function, kind = _REDUCTIONS[ops.need(*_REDUCTIONS)], ops.type
    if kind.is_float:
        raise Fault("unknown instruction: only integers are reduced")
    d, read, read_members = _operands(ops, kind, kind)

    def act(warp: Warp) -> None:
        teams, result = read_members(warp), read(warp).copy()
        for team in set(teams[warp.active].tolist()):
            lanes = (teams == team) & warp.active
            result[lanes] = function.reduce(result[lanes], dtype=kind.dtype)
        warp.set(d, result)

    return ops.converged(act, ops.texts[2])


def _elect(ops: Operands) -> Action:
    targets, members = ops.expect(2)
    d, p = map(ops.slot, targets.split("|"), (U32, PRED))

    def act(warp: Warp) -> None:
        leader = warp.lanes[0]
        warp.set(d, np.full(32, leader, np.uint32))
        warp.set(p, leader == LANES)

    return ops.converged(act, members)


def _active_mask(ops: Operands) -> Action:
    d = ops.slot(ops.expect(1)[0], U32)
    return lambda warp: warp.set(d, np.full(32, _ballot(warp.active)))


DECODERS: dict[str, Decoder] = {
    "shfl.sync": _shuffle,
    "vote.sync": _vote,
    "match.any.sync": _match,
    "redux.sync": _reduce,
    "elect.sync": _elect,
    "activemask": _active_mask,
}
