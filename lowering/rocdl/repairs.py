"""Adds the instructions that LLVM 22.1 leaves out. They depend on registers and on the final order.

- LLVM looks back 19 wait states for an MFMA, and gfx950's longest needs 20 (llvm-project 222040).
- It lets any MFMA add to another's result at once, which only a like one can (218363).
- Where branches join, it can overlook the shortest way from a vector instruction to an MFMA, or
  from a wide store to an instruction that overwrites its data.
- It takes the high half of `v_ashr_pk_*`'s result as zero. Sources disagree on whether the chip
  clears that or keeps it, so the code clears it.
"""

import heapq
import re
from collections import Counter

from tilewright.lowering.rocdl.assembly import Assembly, Instruction, added

_LONGEST_NOP, _FROM_VECTOR_TO_MFMA, _FROM_WIDE_STORE = 8, 2, 2  # wait states


def repaired(text: str, chip: str) -> str:
    code = Assembly(text)
    nops = {
        index: [
            added(f"s_nop {min(left, _LONGEST_NOP) - 1}", "a result is unfinished")
            for left in range(states, 0, -_LONGEST_NOP)
        ]
        for index, states in _missing_wait_states(code, chip).items()
    }
    masks = {
        index: [added("v_and_b32_e32 {0}, 0xffff, {0}".format(*each.rest.split(",")), "high half")]
        for index, each in enumerate(code.instructions)
        if each.opcode.startswith("v_ashr_pk_")
    }
    return code.with_added(nops, masks)


def _missing_wait_states(code: Assembly, chip: str) -> Counter[int]:
    """How many must go in front of each instruction, for the shortest way to it from any MFMA,
    wide store or vector instruction."""
    missing: Counter[int] = Counter()
    for start, first in enumerate(code.instructions):
        if first.opcode.startswith("v_mfma"):
            latency = _passes(first) + (2 if _takes_f32(first) else 4 if chip == "gfx950" else 3)
        elif _stored_late(first):
            latency = _FROM_WIDE_STORE
        else:
            latency = _FROM_VECTOR_TO_MFMA * _may_precede_an_mfma(code, start)
        frontier, seen = [(0, start + 1)], set()
        while frontier:
            distance, index = heapq.heappop(frontier)
            if index in seen or distance >= latency or index == len(code.instructions):
                continue
            seen.add(index)
            each = code.instructions[index]
            missing[index] = max(missing[index], _distance(first, each, latency) - distance)
            distance += missing[index] + (int(each.rest) + 1 if each.opcode == "s_nop" else 1)
            for following in code.successors(index):
                heapq.heappush(frontier, (distance, following))
    return +missing


def _may_precede_an_mfma(code: Assembly, index: int) -> bool:
    """Whether it is a vector instruction that an MFMA or a branch follows too closely."""
    first, *following = code.instructions[index : index + 1 + _FROM_VECTOR_TO_MFMA]
    is_near = any(x.opcode.startswith(("v_mfma", "s_branch", "s_cbranch")) for x in following)
    return is_near and first.opcode.startswith("v_")


def _stored_late(store: Instruction) -> frozenset[tuple[str, int]]:
    """The data of a store of over two words, unless it is to a buffer at a scalar offset."""
    if not store.opcode.endswith(("store_dwordx3", "store_dwordx4")):
        return frozenset()
    if not store.opcode.startswith("buffer"):
        return store.operands[1]
    return frozenset() if store.rest.split(", ")[3].startswith("s") else store.operands[0]


def _takes_f32(mfma: Instruction) -> bool:
    return mfma.opcode.endswith("_f32")


def _passes(mfma: Instruction) -> int:
    """Of four cycles each. Twice as many for f32, and for an f8f6f4 with a format of 8 bits."""
    side = int(re.findall(r"_(\d+)x", mfma.opcode)[0])
    codes = [int(x) for x in re.findall(r"(?:cbsz|blgp):(\d)", mfma.rest)]
    is_slow = "f8f6f4" in mfma.opcode and sum(code >= 2 for code in codes) < 2
    return side // 4 * (2 if is_slow or _takes_f32(mfma) else 1)


def _distance(first: Instruction, later: Instruction, latency: int) -> int:
    """The wait states that must lie between the two."""
    if first.opcode.startswith("v_mfma"):
        return _distance_from_mfma(first, later, latency)
    if data := _stored_late(first):
        return latency * bool(later.opcode.startswith("v_") and data & later.operands[0])
    sources = later.operands[1:4] if later.opcode.startswith("v_mfma") else ()
    return latency * any(written & x for x in sources for written in first.operands[:1])


def _distance_from_mfma(mfma: Instruction, later: Instruction, latency: int) -> int:
    result, _, _, addend, *_ = mfma.operands
    if later.opcode.startswith("v_mfma"):
        _, a, b, acc, *scales = later.operands
        if any(result & x for x in (a, b, *scales)):
            return latency
        is_alike = later.opcode == mfma.opcode and _passes(later) == _passes(mfma)
        return latency - 2 if result & acc and not (is_alike and acc == result) else 0
    if any(result & x for x in later.operands):
        return latency
    overwrites = later.opcode.startswith("v_") and addend & later.operands[0]
    return _passes(mfma) - 1 if overwrites and not _takes_f32(mfma) else 0
