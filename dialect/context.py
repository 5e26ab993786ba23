"""Registers the dialect with MLIR, through IRDL built from the op table."""

import sys
from types import ModuleType

from mlir import ir
from mlir.dialects import irdl

from tilewright.dialect.ops import TABLE

# The bindings look for this module at every op until they find it, which doubles the passes' time.
sys.modules.setdefault("mlir.dialects.tile", ModuleType("mlir.dialects.tile"))


def new_context() -> ir.Context:
    """A context that knows the `tile` dialect."""
    context = ir.Context()
    # Kernels are single functions, so MLIR's thread pool would only cost start-up time.
    context.enable_multithreading(False)
    register(context)
    return context


def register(context: ir.Context) -> None:
    """Add the dialect to a context, unless it is there."""
    if context.is_registered_operation("tile.dot"):
        return
    with context, ir.Location.unknown():
        irdl.load_dialects(describe())


def describe() -> ir.Module:
    """The dialect as IRDL. Types and attributes are left to the verifier, which explains more."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        dialect = irdl.dialect("tile")
    with ir.InsertionPoint(dialect.body):
        irdl.type_("slots")
        for name in ("registers", "shared"):
            with ir.InsertionPoint(irdl.attribute(name).body):
                irdl.parameters([irdl.base(base_name="#builtin.string")], ["digits"])
        for definition in TABLE.values():
            with ir.InsertionPoint(irdl.operation_(definition.name.removeprefix("tile.")).body):
                irdl.operands_(*_any_types(definition.operands))
                irdl.results_(*_any_types(definition.results))
    return module


def _any_types(names: tuple[str, ...]) -> tuple[list[ir.Value], list[str], list[irdl.Variadicity]]:
    kinds = irdl.Variadicity
    return (
        [irdl.any() for _ in names],
        [name.removesuffix("...") for name in names],
        [kinds.variadic if name.endswith("...") else kinds.single for name in names],
    )
