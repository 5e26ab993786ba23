"""A kernel, decoded once for all its launches."""

import functools
import itertools
from collections import Counter, defaultdict

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import (
    barriers,
    clusters,
    control,
    copies,
    floats,
    integers,
    lanes,
    listing,
    mbarriers,
    memory_instructions,
    mma,
    moves,
    tcgen05,
    tensor_memory,
    wgmma,
)
from tilewright.emulators.ptx.listing import Instruction
from tilewright.emulators.ptx.operands import Decoder, Operands, RegisterFile
from tilewright.emulators.ptx.warp import Action, Warp
from tilewright.errors import SimulationError

_FAMILIES = (
    barriers,
    clusters,
    control,
    copies,
    integers,
    lanes,
    mbarriers,
    memory_instructions,
    mma,
    moves,
    tcgen05,
    tensor_memory,
    wgmma,
)
_DECODERS: dict[str, Decoder] = {
    name: decoder for family in _FAMILIES for name, decoder in family.DECODERS.items()
}


@functools.cache
def _name_of(opcode: str) -> str:
    """Its longest prefix that has a decoder."""
    name = opcode
    while name and name not in _DECODERS and name not in floats.DECODERS:
        name = name.rpartition(".")[0]
    return name


def _past_the_end(warp: Warp) -> None:
    warp.pc -= 1
    raise Fault("the warp runs past the last instruction")


def _guesses(instructions: list[Instruction]) -> set[str]:
    """The registers whose values reach a `cas` as what it expects."""
    found = {name for each in instructions if ".cas" in each.opcode for name in each.operands[2:3]}
    moves = [each.operands for each in instructions if found and each.opcode.startswith("mov")]
    while more := {names[-1] for names in moves if names[0] in found} - found:
        found |= more
    return found


class Program:
    def __init__(self, ptx: str) -> None:
        self.instructions, self.variables, self.directives = listing.parse(ptx)
        self.file = RegisterFile({each.name for each in self.variables})
        self.file.guesses = _guesses(self.instructions)
        self._targets: dict[int, list[int]] = {}
        self.steps = [*map(self.decode, self.instructions, itertools.count()), _past_the_end]
        self.labelled = {x for targets in self._targets.values() for x in targets}

    def decode(self, instruction: Instruction, index: int) -> Action:
        ops = Operands(instruction, self.file, _name_of(instruction.opcode))
        is_float = ops.name in floats.DECODERS and any(each.is_float for each in ops.types)
        try:
            if not (decoder := (floats.DECODERS if is_float else _DECODERS).get(ops.name)):
                raise Fault("unknown instruction")
            act = decoder(ops)
            if ops.modifiers:
                raise Fault(f"unknown modifier .{ops.modifiers[0]}")
            if ops.targets:
                self._targets[index] = ops.targets
            return control.guarded(ops, instruction.guard, act) if instruction.guard else act
        except Fault as fault:
            raise SimulationError(f"{instruction}: {fault}") from None

    @functools.cached_property
    def ranks(self) -> dict[int, int]:
        """An order in which a join comes after all that leads to it, and an exit after its loop."""
        ranks, sources = self._reverse_postorder(Counter()), defaultdict(list)
        for index in ranks:
            for successor in self._successors(index):
                sources[successor].append(index)
        depths: Counter[int] = Counter()
        for header in self.labelled & ranks.keys():
            left, body = [x for x in sources[header] if ranks[x] >= ranks[header]], {header}
            while left:
                if (index := left.pop()) not in body:
                    body.add(index)
                    left += sources[index]
            depths.update(body if len(body) > 1 else ())
        return self._reverse_postorder(depths)

    def _reverse_postorder(self, depths: Counter[int]) -> dict[int, int]:
        order, seen, stack = [], {0}, [0]
        while stack:
            if unseen := [x for x in self._successors(stack[-1]) if x not in seen]:
                stack.append(min(unseen, key=lambda x: (depths[x], -x)))
                seen.add(stack[-1])
            else:
                order.append(stack.pop())
        return {index: -place for place, index in enumerate(order)}

    def _successors(self, index: int) -> list[int]:
        if index == len(self.instructions):
            return []
        each = self.instructions[index]
        goes_on = each.guard or not each.opcode.startswith(("bra", "brx", "ret", "exit"))
        return self._targets.get(index, []) + ([index + 1] if goes_on else [])


@functools.lru_cache(maxsize=16)
def load(ptx: str) -> Program:
    return Program(ptx)
