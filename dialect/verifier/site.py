"""What a rule is given: one op with its types and attributes read, and the kernel around it."""

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, ops, targets
from tilewright.dialect.layout import Layout
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.ops.definition import Definition, Level
from tilewright.dialect.verifier.forms import Form, Forms, Sort, Violation

_CONTAINERS = frozenset({"builtin.module", "func.func"})
_ACCEPTED = _CONTAINERS | set(ops.TABLE)


def check_op_name(name: str) -> None:
    if name not in _ACCEPTED:
        raise Violation(
            f"{name} is not part of tile IR; docs/reference/dialect.md lists the ops that are"
        )


class Kernel:
    """The function being verified, and what has been seen of it so far."""

    def __init__(self, function: ir.Operation, values: dict[str, Any], forms: Forms) -> None:
        self.function = function
        self.values = values
        self.forms = forms
        self.level = Level(values.get(attributes.LEVEL, Level.PORTABLE))
        self.grid_ops: list[str] = []

    @property
    def target(self) -> targets.Target:
        return targets.gpu_target(self.values[attributes.TARGET])

    @property
    def threads(self) -> Threads:
        return Threads(self.values[attributes.WARPS], self.target.lanes)


class Site:
    """One op. `site["dims"]` is an attribute's value, and None if it is absent."""

    def __init__(
        self, op: ir.Operation, kernel: Kernel, depth: int, values: dict[str, Any]
    ) -> None:
        self.op = op
        self.name: str = op.name
        self.kernel = kernel
        self.top_level = depth == 0
        self.operands = [kernel.forms[value.type] for value in op.operands]
        self.results = [kernel.forms[value.type] for value in op.results]
        self.values = values

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    @property
    def result(self) -> Form:
        return self.results[0]


Rule = Callable[[Site], None]


class Rules(list[tuple[str, Level | None, Rule]]):
    """Each has an op's name, and a level unless it is about shapes and types alone."""

    def on(self, *subjects: Definition | str) -> Callable[[Rule], Rule]:
        return self.at([None], *subjects)

    def at(
        self, levels: Sequence[Level | None], *subjects: Definition | str
    ) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            names = (x if isinstance(x, str) else x.name for x in subjects)
            self.extend((name, level, rule) for name in names for level in levels)
            return rule

        return add


def expect(form: Form, role: str, *sorts: Sort, elements: Sequence[str] = ()) -> None:
    """Require that the operand or result called `role` is of one of these sorts and elements."""
    if form.sort not in sorts or (elements and form.element not in elements):
        of = f" of type {' or '.join(elements)}" if elements else ""
        raise Violation(f"{role} must be a {' or a '.join(sorts)}{of}, not {form}")


def expect_index(form: Form, role: str) -> None:
    expect(form, role, Sort.SCALAR, elements=["i32"])


def expect_like(form: Form, role: str, shape: Sequence[int], element: str) -> None:
    """Require a tile of this shape and element, in any layout; a scalar if `shape` is empty."""
    sort = Sort.TILE if shape else Sort.SCALAR
    if (form.sort, form.shape, form.element) != (sort, tuple(shape), element):
        wanted = "x".join([*map(str, shape), element])
        raise Violation(f"{role} must be a {sort} of {wanted}, not {form}")


def check_axis(axis: int, rank: int) -> None:
    if not 0 <= axis < rank:
        raise Violation(f"axis must be from 0 to {rank - 1}, not {axis}")


def check_dims(dims: Sequence[int], count: int, rank: int) -> None:
    if len(dims) != count or len(set(dims)) != count or not all(0 <= dim < rank for dim in dims):
        raise Violation(
            f"dims must name {count} different axes from 0 to {rank - 1}, not {list(dims)}"
        )


def expect_registers(form: Form, role: str) -> None:
    if form.shared:
        raise Violation(f"{role} must be in registers, unlike {form}; tile.move it there")


def expect_shared(form: Form, role: str) -> None:
    if not form.shared:
        raise Violation(f"{role} must be in shared memory, unlike {form}; tile.move it there")


def expect_layout(form: Form, role: str, layout: Layout | None) -> None:
    if layout is None:
        raise Violation(f"{role} cannot keep the source's storage; tile.move the source first")
    if form.placement != layout:
        raise Violation(f'{role} must have the layout "{layout}", not "{form.placement}"')


def check_allocated(site: Site, end: int) -> None:
    kernel = site.kernel
    size = kernel.values.get(attributes.SHARED_BYTES, kernel.target.shared_bytes)
    if end > size:
        raise Violation(f"reaches byte {end} of shared memory, which has {size}")
