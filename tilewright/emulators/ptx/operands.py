"""Decodes an instruction's modifiers and operands, once, into slots of the register file."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.formats import TYPES, Type, unsigned
from tilewright.emulators.ptx.listing import Instruction, Scope, split
from tilewright.emulators.ptx.warp import LANES, Action, Warp

Reader = Callable[[Warp], np.ndarray]

# What unwritten registers hold: a NaN as f32, and in each half as bf16 and f16.
_POISON = {n: np.full(32, 0x7FDE7FAD7FDE7FAD % 2**n, unsigned(n).dtype) for n in (1, 8, 16, 32, 64)}
_SPECIAL = re.compile(
    r"%(n?(tid|ctaid)\.[xyz]|cluster_n?ctarank|n?clusterid\.x|laneid|warpid|n?smid|clock(64)?|lanemask_(eq|l[te]|g[te]))"
)
_ADDRESS = re.compile(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(-?\w+)\s*)?\]")


class RegisterFile:
    """A slot for each register, constant, special register and address of a variable."""

    def __init__(self, variables: set[str]) -> None:
        self.initial: list[np.ndarray] = []
        self.widths: list[int] = []
        self.named: dict[tuple[str, int], int] = {}  # which the launch fills in
        self.narrowest_write = {"shared": 16, "global": 16}
        self.guesses: set[str] = set()  # registers that hold what a `cas` expects
        self._variables = variables
        self._slots: dict[object, int] = {}

    def register(self, name: str, scope: Scope | None) -> int | None:
        while scope:
            if (slot := self._slots.get((name, scope))) is not None:
                return slot
            if bits := scope.widths.get(name) or scope.widths.get(name.rstrip("0123456789") + "<"):
                return self._add((name, scope), _POISON[bits], bits)
            scope = scope.outer
        return None

    def other(self, text: str, kind: Type) -> int:
        if (slot := self._slots.get(key := (text, kind))) is not None:
            return slot
        if text in self._variables or _SPECIAL.fullmatch(text):
            if (text, kind.bits) not in self.named:
                self.named[text, kind.bits] = self._add(key, _POISON[kind.bits], kind.bits)
            return self.named[text, kind.bits]
        return self._add(
            key, _POISON[kind.bits] if text == "_" else _constant(text, kind), kind.bits
        )

    def _add(self, key: object, value: np.ndarray, bits: int) -> int:
        self._slots[key] = len(self.initial)
        self.initial.append(value)
        self.widths.append(bits)
        return self._slots[key]


def integer(text: str) -> int:
    try:
        return int(text.removesuffix("U"), 0)
    except ValueError:
        raise Fault(f"unknown operand {text}") from None


def _constant(text: str, kind: Type) -> np.ndarray:
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        size = len(text) // 2 - 1
        number = np.full(32, int(text[2:], 16), f"u{size}")
        return number if 8 * size == kind.bits else number.view(f"f{size}").astype(kind.dtype)
    if kind.is_float and re.fullmatch(r"-?\d+\.\d*", text):
        return np.full(32, float(text), kind.dtype)
    return np.full(32, integer(text) % 2**kind.bits, unsigned(kind.bits).dtype)


class Operands:
    """A decoder takes the modifiers that it knows. Any that are left are unknown."""

    def __init__(self, instruction: Instruction, file: RegisterFile, name: str) -> None:
        self.instruction, self.file, self.name = instruction, file, name
        self.texts = instruction.operands
        words = instruction.opcode[len(name) :].split(".")[1:]
        self.types = [TYPES[word] for word in words if word in TYPES]
        self.modifiers = [word for word in words if word not in TYPES]
        self.targets: list[int] = []  # of a branch

    @property
    def type(self) -> Type:
        if len(self.types) != 1:
            raise Fault(f"unknown instruction: {self.name} takes one type")
        return self.types[0]

    def take(self, *choices: str) -> str | None:
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return None

    def need(self, *choices: str) -> str:
        if word := self.take(*choices):
            return word
        raise Fault(f"unknown instruction: it needs one of .{', .'.join(choices)}")

    def match(self, pattern: str) -> re.Match[str] | None:
        found = next(filter(None, (re.fullmatch(pattern, x) for x in self.modifiers)), None)
        if found:
            self.modifiers.remove(found[0])
        return found

    def ignore(self, pattern: str) -> None:
        self.modifiers = [word for word in self.modifiers if not re.fullmatch(pattern, word)]

    def expect(self, *counts: int) -> list[str]:
        if len(self.texts) not in counts:
            raise Fault(f"unknown operands: it takes {' or '.join(map(str, counts))}")
        return self.texts

    def width(self, text: str) -> int | None:
        """Of a register, or None for anything else."""
        slot = self.file.register(text, self.instruction.scope)
        return None if slot is None else self.file.widths[slot]

    def slot(self, text: str, kind: Type) -> int:
        slot = self.file.register(text, self.instruction.scope)
        if slot is None:
            return self.file.other(text, kind)
        if self.file.widths[slot] != kind.bits:
            raise Fault(f"unknown operand: {text} does not have {kind.bits} bits")
        return slot

    def reader(self, text: str, kind: Type) -> Reader:
        """Of the low bits, if the register is wider than the type."""
        if text.startswith("!"):
            plain = self.reader(text[1:], kind)
            return lambda warp: ~plain(warp)
        dtype, bits = kind.dtype, self.width(text) or kind.bits
        if bits <= kind.bits:
            slot = self.slot(text, kind)
            return lambda warp: warp.r[slot].view(dtype)
        slot, wide, low = self.slot(text, unsigned(bits)), unsigned(bits), unsigned(kind.bits)
        return lambda warp: warp.r[slot].view(wide.dtype).astype(low.dtype).view(dtype)

    def destination(self, text: str, kind: Type) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
        """A slot, and what extends a value to its width."""
        wide = unsigned(max(self.width(text) or 0, kind.bits))
        own = kind.dtype if kind.dtype.kind == "i" else unsigned(kind.bits).dtype
        return self.slot(text, wide), lambda x: x.view(own).astype(wide.dtype)

    def uniform(self, text: str, kind: Type) -> Callable[[Warp], int]:
        """An operand in which the active lanes must agree."""
        read = self.reader(text, kind)

        def value(warp: Warp) -> int:
            values = (read(warp) if warp.mask is None else read(warp)[warp.mask]).tolist()
            if values.count(values[0]) != len(values):
                raise Fault(f"divergence: the lanes differ in {text}")
            return values[0]

        return value

    def address(self, text: str) -> Reader:
        """Of each active lane."""
        if not (found := _ADDRESS.fullmatch(text)):
            raise Fault(f"unknown operand {text}")
        kind = unsigned(self.width(found[1]) or 64)
        slot, dtype = self.slot(found[1], kind), kind.dtype
        offset = dtype.type(integer(found[2] or "0") % 2**kind.bits)

        def read(warp: Warp) -> np.ndarray:
            addresses = (warp.r[slot].view(dtype) + offset).astype(np.int64)
            return addresses if warp.mask is None else addresses[warp.mask]

        return read

    def writes(self, space: str | None, size: int) -> None:
        """Note the width of a write. No space is any."""
        for name, least in self.file.narrowest_write.items():
            if space in (name, None):
                self.file.narrowest_write[name] = min(least, size)

    def compute(self, function: Callable[..., Any], result: Type, *sources: Type) -> Action:
        """The first operand becomes a function of the others, lane by lane."""
        target, *texts = self.expect(1 + len(sources))
        d, slots = self.slot(target, result), list(map(self.slot, texts, sources))
        dtypes = [each.dtype for each in sources]
        if result.pack > 1:
            each_element, word = function, unsigned(result.bits).dtype
            function = lambda *values: each_element(*values).view(word)  # noqa: E731
        if len(slots) == 2:  # most are, and this is twice as quick
            (a, b), (first, second) = slots, dtypes

            def binary(warp: Warp) -> None:
                r = warp.r
                if warp.mask is None:
                    r[d] = function(r[a].view(first), r[b].view(second))
                else:
                    warp.set(d, function(r[a].view(first), r[b].view(second)))

            return binary
        pairs = list(zip(slots, dtypes))
        return lambda warp: warp.set(d, function(*[warp.r[x].view(dtype) for x, dtype in pairs]))

    def converged(self, act: Action, members: str | None = None) -> Action:
        """`act`, once the lanes in the mask `members` are all here, or else the whole warp."""
        read = self.reader(members or "-1", unsigned(32))
        is_whole = members is None or members in ("-1", "0xffffffff")

        def together(warp: Warp) -> bool | None:
            if warp.mask is None and is_whole:
                return act(warp)
            named = read(warp)
            if not (named >> LANES & 1)[warp.active].all():
                raise Fault("divergence: a lane is not in its own member mask")
            wanted = (np.bitwise_or.reduce(named[warp.active]) >> LANES & 1).astype(bool)
            absent = wanted & warp.living & ~warp.active
            if absent.any():
                return warp.retry(lambda: not (absent & warp.living).any(), lambda: "other lanes")
            return act(warp)

        return together


def elements(text: str) -> list[str]:
    """Of a vector in braces. Anything else is a vector of one."""
    return split(text[1:-1]) if text.startswith("{") else [text]


Decoder = Callable[[Operands], Action]
