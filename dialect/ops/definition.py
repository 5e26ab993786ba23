"""The op table, what a row of it is, and how a row builds an op."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from tilewright.dialect import attributes
from tilewright.dialect.ops.results import Inference
from tilewright.dialect.ops.traits import Trait
from tilewright.errors import CompileError


class Level(enum.StrEnum):
    """How far a function has been compiled."""

    PORTABLE = "portable"
    PLACED = "placed"
    BUFFERED = "buffered"


class Effect(enum.Enum):
    """What stops an op from being merged, moved or removed."""

    NONE = "none"
    READ = "reads its view"
    WRITE = "writes its view"
    ORDERED = "keeps its place"


@dataclass(frozen=True)
class Definition:
    """One op. Operands and results are named; a last name that ends in `...` is variadic, and
    IRDL gives all its values one type."""

    name: str
    doc: str = ""
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    required: dict[str, type] = field(default_factory=dict, compare=False)
    optional: dict[str, type] = field(default_factory=dict, compare=False)
    effect: Effect = Effect.NONE
    levels: tuple[Level, ...] = tuple(Level)
    traits: Trait = Trait.NONE
    infer: Inference | None = None  # absent if the operands and attributes leave the types open
    function: Callable[..., Any] | None = None  # on f64 arrays; the op is this, rounded once

    def __call__(self, *operands: ir.Value, to: Any = None, **values: Any) -> Any:
        """Build the op at the insertion point, with the result types `to` or else inferred ones.

        Returns the only result, the list of results if there may be several, or else the op.
        """
        if to is None and self.results:
            if self.infer is None:
                raise CompileError(f"{self.name} cannot infer its result's type; pass it as `to`")
            to = self.infer([x.type for x in operands], values)
            to = to[0] if len(to) == 1 and not self.results[0].endswith("...") else to
        types = [] if to is None else list(to) if isinstance(to, Sequence) else [to]
        encoded = {key: attributes.encode(x) for key, x in values.items() if x is not None}
        op = ir.Operation.create(self.name, types, list(operands), encoded)
        if not self.results:
            return op
        return list(op.results) if isinstance(to, Sequence) else op.result

    def matches(self, op: ir.Operation | None) -> bool:
        return op is not None and op.name == self.name


TABLE: dict[str, Definition] = {}
TILE_OPS: dict[str, Definition] = {}  # the rows that are not for upstream ops
PORTABLE, FROM_PLACED = (Level.PORTABLE,), (Level.PLACED, Level.BUFFERED)


def define(name: str, operands: str, results: str, doc: str, **rest: Any) -> Definition:
    """Add the row of a `tile` op."""
    names = tuple(operands.split()), tuple(results.split())
    definition = Definition(f"tile.{name}", " ".join(doc.split()), *names, **rest)
    TABLE[definition.name] = TILE_OPS[definition.name] = definition
    return definition


@functools.cache
def names_with(traits: Trait) -> frozenset[str]:
    """The ops that have any of these traits."""
    return frozenset(name for name, op in TABLE.items() if op.traits & traits)


def has(op: Any, traits: Trait) -> bool:
    """Whether an op, or anything with an op's `name`, has any of these traits. None has none."""
    return op is not None and op.name in names_with(traits)


def effect_of(op: ir.Operation) -> Effect:
    """The op's own effect, leaving aside its regions."""
    definition = TILE_OPS.get(op.name)
    return definition.effect if definition else Effect.NONE


def operand(op: ir.Operation, name: str) -> Any:
    """An operand by its name in the table; a list for a variadic one."""
    names = TABLE[op.name].operands
    if name in names:
        return op.operands[names.index(name)]
    return list(op.operands)[names.index(f"{name}...") :]
