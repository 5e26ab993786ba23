"""Checks a module and its kernels' signatures, and gives each op to its rules."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from tilewright.dialect import attributes, inspect
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.verifier import annotations, op_rules
from tilewright.dialect.verifier.forms import Forms, Sort, Violation
from tilewright.dialect.verifier.site import Kernel, Site, check_op_name
from tilewright.errors import CompileError

MAX_ARGUMENTS = 256
MAX_NESTING = 64
_ADDED_NESTING = 16  # by the passes, for the grid, roles, guards and pipelines


def verify(module: ir.Module) -> None:
    """Raise a CompileError, at the user's line, for the first rule that the module breaks."""
    with _blaming(module.operation):
        annotations.of_module(module.operation)
    try:
        module.operation.verify()
    except ir.MLIRError as failure:
        raise from_diagnostics(failure) from None
    functions = inspect.children(module.body)
    if not functions:
        raise inspect.error_at(module.operation, "the module is empty; a kernel is a func.func")
    for nameless in (x for x in functions if attributes.get(x, "sym_name") == ""):
        raise inspect.error_at(nameless, "a function needs a name")  # MLIR could not read it back
    for function in itertools.filterfalse(inspect.is_host, functions):
        with _blaming(function):
            kernel = _kernel_of(function)
        with module.context, function.location:  # inferring a result builds its type
            _verify_block(inspect.body(function), kernel, 0)


def from_diagnostics(failure: ir.MLIRError) -> CompileError:
    """MLIR's first complaint, at its place."""
    if not failure.error_diagnostics:
        return CompileError(failure.message)
    first = failure.error_diagnostics[0]
    return CompileError(first.message, inspect.place_at(first.location))


@contextmanager
def _blaming(op: ir.Operation) -> Iterator[None]:
    try:
        yield
    except Violation as violation:
        raise inspect.error_at(op, str(violation)) from None


def _kernel_of(function: ir.Operation) -> Kernel:
    if function.name != "func.func":
        raise Violation(f"a module holds only functions, not {function.name}")
    if (count := len(inspect.blocks(function))) != 1:
        raise Violation(
            f"a kernel's body is one block, not {count}; branch with scf.if and scf.for"
        )
    if function.attributes["function_type"].value.results:
        raise Violation("a kernel returns nothing; store its results in a view")
    if (count := len(inspect.body(function).arguments)) > MAX_ARGUMENTS:
        raise Violation(
            f"a kernel takes at most {MAX_ARGUMENTS} arguments, not {count}; stack them in arrays"
        )
    forms = Forms()
    names = set()
    for argument in inspect.body(function).arguments:
        form = forms[argument.type]
        if form.sort not in (Sort.VIEW, Sort.SCALAR):
            raise Violation(f"a kernel takes views and scalars, not {form}")
        annotations.of_argument(argument, form)
        if (name := inspect.name_of(argument)) in names:
            raise Violation(
                f"two arguments are named '{name}'; give each its own {attributes.NAME}"
            )
        names.add(name)
    return Kernel(function, annotations.of_function(function), forms)


def _verify_block(block: ir.Block, kernel: Kernel, depth: int) -> None:
    for op in inspect.children(block):
        with _blaming(op):
            check_op_name(op.name)
            _verify_op(op, kernel, depth)
        for nested in inspect.blocks(op):
            _verify_block(nested, kernel, depth + 1)


def _verify_op(op: ir.Operation, kernel: Kernel, depth: int) -> None:
    try:
        most = MAX_NESTING + (kernel.level != Level.PORTABLE) * _ADDED_NESTING
        if depth == most and len(op.regions):
            raise Violation(f"loops and branches nest more than {most} deep")
        op_rules.check(Site(op, kernel, depth, annotations.of_op(op)))
    except Violation as violation:
        raise Violation(f"{op.name}: {violation}") from None
