"""Dependences that the hardware does not check, so that the code has to keep its distance.

The figures are those of the ISA manuals: CDNA3's tables 11 and 37, and CDNA4's 11 and 38. Each
instruction in between is one wait state, and `s_nop n` is n + 1.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.emulators.amdgcn.listing import Instruction
from tilewright.emulators.amdgcn.operands import constant, registers_named
from tilewright.emulators.amdgcn.wave import SCALARS
from tilewright.errors import SimulationError

_LONGEST = 20
_SCALAR = 2**SCALARS - 1
_VCC, _EXEC, _M0 = (registers_named(name) for name in ("vcc", "exec", "m0"))

# By passes of four cycles: until the result is written, until a matrix instruction of another kind
# can add to it, and until the addend has been read.
_MATRIX = {
    "gfx942": {4: (7, 5, 3), 8: (11, 9, 7), 16: (19, 17, 15)},
    "gfx950": {4: (8, 6, 3), 8: (12, 10, 7), 16: (20, 18, 15)},
}
_F32_MATRIX = {8: (10, 8, 0), 16: (18, 16, 0)}  # on both chips; these are not XDL instructions
_MEMORY = "buffer_", "global_", "flat_", "scratch_"
_NO_RESULT = re.compile(r"_store_|ds_write|_load_lds_|s_(cmp|bitcmp|setpc)")
_TWO_RESULTS = re.compile(r"v_(\w+_co_|div_scale|mad_[ui]64|swap|permlane)")
_READS_RESULT = re.compile(r"v_(\w*mac_|dot\dc|swap|permlane)")
_WRITES_A_PART = re.compile(
    r"dst_sel:(BYTE|WORD)|^v_(?!pk_|\w+_mix|cvt_scale).*op_sel:\[[01,]+,1\]"
)
_WIDE_STORES = "store_dwordx3", "store_dwordx4", "cmpswap_x2"
_TAKES_CARRY = re.compile(r"v_(addc|subb|subbrev)_co")


@dataclass(frozen=True)
class _Use:
    """An instruction's registers, as bits."""

    instruction: Instruction
    opcode: str
    kind: str
    operands: tuple[int, ...]
    reads: int
    writes: int
    states: int

    @property
    def is_vector(self) -> bool:
        return self.kind in ("valu", "transcendental")


def _use_of(instruction: Instruction) -> _Use:
    opcode, operands = instruction.opcode, tuple(map(registers_named, instruction.operands))
    results = 2 if _TWO_RESULTS.match(opcode) else 1
    is_silent_atomic = "_atomic_" in opcode and "sc0" not in instruction.modifiers
    if _NO_RESULT.search(opcode) or "lds" in instruction.modifiers or is_silent_atomic:
        results = 0
    is_updated = _READS_RESULT.match(opcode) or opcode.startswith("buffer_atomic")
    reads = writes = 0
    for index, bits in enumerate(operands):
        writes |= bits * (index < results)
        reads |= bits * bool(index >= results or is_updated)
    writes |= _EXEC * opcode.startswith("v_cmpx")
    states = constant(instruction.operands[0], 32) % 16 + 1 if opcode == "s_nop" else 1
    return _Use(instruction, opcode, instruction.kind, operands, reads, writes, states)


def _after_matrix(first: _Use, second: _Use, chip: str) -> Iterator[tuple[int, int]]:
    table = _F32_MATRIX if first.opcode.endswith("_f32") else _MATRIX[chip]
    written, forwarded, consumed = table[first.instruction.passes]
    if second.kind == "mfma":
        _, a, b, addend, *scales = second.operands
        for operand in (a, b, *scales):
            yield first.writes & operand, written
        shapes = {(x.opcode, x.instruction.passes) for x in (first, second)}
        if len(shapes) > 1 or first.writes != addend:
            yield first.writes & addend, forwarded
        return
    yield first.writes & second.reads, written
    if second.is_vector:
        yield first.writes & second.writes, written
        yield first.operands[3] & second.writes, consumed


def _after_vector(first: _Use, second: _Use) -> Iterator[tuple[int, int]]:
    read, opcode = first.writes & second.reads, second.opcode
    if opcode.startswith(_MEMORY):
        yield read & _SCALAR, 5
    if first.opcode.startswith("v_dot"):
        is_same = first.opcode == opcode
        factors = second.operands[1] | second.operands[2] if is_same else second.reads
        yield first.writes & (factors | second.writes * (second.is_vector and not is_same)), 3
    if second.kind == "mfma":
        yield read, 2
        yield first.writes & _EXEC, 4
    if not second.is_vector:
        return
    carry = second.operands[-1] if _TAKES_CARRY.match(opcode) else 0
    yield read & _SCALAR & ~carry, 2
    if opcode.startswith("v_div_fmas"):
        yield first.writes & _VCC, 4
    if opcode.startswith(("v_readlane", "v_writelane")):
        yield first.writes & second.operands[2], 4
    if opcode.startswith(("v_readlane", "v_readfirstlane", "v_writelane")):
        yield first.writes & _EXEC, 4
        yield read, 1
    if opcode.endswith("_dpp"):
        yield first.writes & _EXEC, 5
    if opcode.startswith("v_permlane"):
        yield first.writes & _EXEC, 4
    if opcode.endswith("_dpp") or opcode.startswith("v_permlane"):
        yield read, 2
    is_shifted = _WRITES_A_PART.search(first.instruction.text)
    if is_shifted or (first.kind == "transcendental" and second.kind == "valu"):
        yield read, 1


def _after_store(first: _Use, second: _Use) -> Iterator[tuple[int, int]]:
    """Its last words are read late, unless it is to a buffer and has its offset in a register."""
    is_buffer = first.opcode.startswith("buffer")
    data = first.operands[0 if is_buffer else 1 + bool(first.writes)]
    if (second.is_vector or second.kind == "mfma") and not (is_buffer and first.operands[3]):
        yield data & second.writes, 2


def _needed(first: _Use, second: _Use, chip: str) -> int:
    """Each rule gives the registers that it concerns, and its wait states."""
    if first.kind == "mfma":
        rules = _after_matrix(first, second, chip)
    elif first.is_vector:
        rules = _after_vector(first, second)
    elif first.kind == "salu":
        is_async_copy = "lds" in second.instruction.modifiers or "_load_lds_" in second.opcode
        return int(is_async_copy and first.writes == _M0)
    else:
        rules = _after_store(first, second)
    return max((states for registers, states in rules if registers), default=0)


def _reach(use: _Use) -> int:
    """No rule asks for more wait states than this after it."""
    if use.kind == "mfma":
        return _LONGEST
    if use.is_vector:
        return 5 if use.writes & _SCALAR else 3 if use.opcode.startswith("v_dot") else 2
    return 2 if use.writes == _M0 or use.opcode.endswith(_WIDE_STORES) else 0


# The instructions that may still hold up another: each one's index, and the wait states since.
Recent = tuple[tuple[int, int], ...]


class WaitStates:
    """Checks the way that a wave took. Waves mostly take the same ways, so that is done once."""

    def __init__(self, instructions: Sequence[Instruction], chip: str) -> None:
        self._chip = chip
        self._use = functools.cache(lambda index: _use_of(instructions[index]))
        self.follow = functools.cache(self._follow)

    def _follow(self, recent: Recent, first: int, last: int) -> Recent:
        """What is recent after these instructions have run in a row."""
        window = [(index, self._use(index), since, _LONGEST) for index, since in recent]
        for index in range(first, last + 1):
            use = self._use(index)
            for _, earlier, since, _ in window:
                if since < (needed := _needed(earlier, use, self._chip)):
                    raise SimulationError(
                        f"{use.instruction}: missing wait state: it must be {needed} behind "
                        f"{earlier.instruction}, and is {since}"
                    )
            window = [
                (i, x, n + use.states, end) for i, x, n, end in window if n + use.states < end
            ]
            if reach := _reach(use):
                window.append((index, use, 0, reach))
        return tuple((index, since) for index, _, since, _ in window)
