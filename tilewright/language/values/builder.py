"""Creates the MLIR. Callers have checked types and shapes; this checks that values are in scope."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlir import ir

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.sign import Sign
from tilewright.errors import CompileError, Place
from tilewright.language import limits
from tilewright.language.functions.schedules import Schedule
from tilewright.language.values import dtypes, hidden_lengths
from tilewright.language.values.dtypes import DType, Kind, Number, Type
from tilewright.runtime.signature import Parameter


@dataclass(eq=False)
class Region:
    """The body of the function, of a loop or of one side of a branch."""

    block: ir.Block
    loop_depth: int
    arguments: list["Handle"] = field(default_factory=list)
    steps: list["Step"] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not len(self.block.operations)


@dataclass(eq=False)
class Handle:
    """An SSA value, usable while its region is open."""

    value: ir.Value
    region: Region
    sign: Sign = Sign.UNKNOWN  # of every element
    writes: int = 0  # to an array, so far


class Step(NamedTuple):
    """An op as it was asked for, from which it can be differentiated or built again."""

    name: str
    operands: Sequence[Handle]
    results: Sequence[Handle]
    values: dict[str, Any]
    regions: Sequence[Region]
    places: tuple[Place, ...]

    @property
    def writes(self) -> bool:
        return self.name in ops.names_with(Trait.WRITES)


class Builder:
    """Builds a module with one function. Use it inside its MLIR context, and `close` it."""

    def __init__(self, name: str, parameters: Sequence[Parameter], place: Place) -> None:
        # The place being evaluated, then the calls that led there, innermost first.
        self.places: tuple[Place, ...] = (place,)
        self.schedule: Schedule | None = None
        self.has_grid = False
        self.wraps_indices = False
        # Changes whenever a load might read something new.
        self.memory_version = 0
        self._dots: list[ir.Operation] = []  # made since the last statement ended
        self._op_count = 0
        self._symbols: dict[Hashable, Handle] = {}
        self._locations: dict[tuple[Place, ...], ir.Location] = {}
        with self._location():
            self.module = ir.Module.create()
            attributes.put(self.module.operation, attributes.VERSION, attributes.CURRENT_VERSION)
            self._parameters, self._own_count = list(parameters), len(parameters)
            self.body = _function(self.module, name, parameters)
            # A region is built before the op that will own it, whose types depend on it. It waits
            # here, and stays here if it is abandoned.
            self._workshop = ir.Operation.create("scf.execute_region", regions=1, ip=False)
        self._open = [self.body]

    def close(self) -> None:
        self._workshop.erase()

    @property
    def region(self) -> Region:
        return self._open[-1]

    def can_use(self, handle: Handle) -> bool:
        return handle.region in self._open

    def emit(
        self, name: str, operands: Sequence[Handle], results: Sequence[Type] = (), **values: Any
    ) -> list[Handle]:
        """Append an op, with `values` as its attributes. The op table infers absent `results`."""
        if name in ops.names_with(Trait.WRITES):
            self.memory_version += 1
            for operand in operands:
                operand.writes += 1
        op, handles = self._create(name, operands, results, values)
        if ops.is_dot(op):
            self._dots.append(op)
        sign = ops.sign_of(name, (operand.sign for operand in operands))
        for handle in handles:
            handle.sign = sign
        return handles

    def alias(self, name: str, operands: Sequence[Handle], **values: Any) -> Handle:
        """Another handle of the first operand, by a step that makes no op."""
        handle = Handle(operands[0].value, operands[0].region)
        self.region.steps.append(Step(name, operands, [handle], values, (), self.places))
        return handle

    def type_of(self, handle: Handle) -> Type:
        type_ = handle.value.type
        return Type(types.shape_of(type_), dtypes.BY_NAME[str(types.element_of(type_))])

    def float_arrays(self) -> dict[str, tuple[Handle, int]]:
        """The kernel's, by name, with their ranks."""
        return {
            parameter.name: (handle, len(parameter.shape))
            for parameter, handle in zip(self._parameters, self.body.arguments)
            if parameter.shape is not None and dtypes.BY_NAME[parameter.element].kind is Kind.FLOAT
        }

    @contextlib.contextmanager
    def at(self, places: tuple[Place, ...]) -> Iterator[None]:
        outer, self.places = self.places, places
        try:
            yield
        finally:
            self.places = outer

    def constant(self, number: Number, dtype: DType) -> Handle:
        element = _element(dtype)
        if dtype.kind is Kind.FLOAT:
            value = ir.FloatAttr.get(element, float(number), loc=self._location())
        elif dtype.kind is Kind.BOOLEAN:
            value = ir.BoolAttr.get(bool(number))
        else:
            value = ir.IntegerAttr.get(element, int(number))
        [handle] = self.emit("arith.constant", [], [Type((), dtype)], value=value)
        if dtype.kind is Kind.INTEGER and number >= 0:
            handle.sign = Sign.NONNEGATIVE
        return handle

    def added(self, position: int, dtype: DType) -> Handle:
        """A scalar parameter after the kernel's own: one of those so far, or the next."""
        if self._own_count + position == len(self._parameters):
            self._parameters.append(Parameter(f"captured[{position}]", dtype.name))
            with self._location():
                argument = self.body.block.add_argument(_element(dtype), self._location())
                for key, value in _signature(self._parameters).items():
                    attributes.put(self.body.block.owner.operation, key, value)
            self.body.arguments.append(Handle(argument, self.body))
        return self.body.arguments[self._own_count + position]

    def symbol(self, recipe: Hashable, handle: Handle) -> Handle:
        """The first scalar that was computed by this recipe, which equals `handle`."""
        return self._symbols.setdefault(recipe, handle)

    def name(self, handle: Handle, name: str) -> None:
        """Record the first variable that an op's only result is assigned to."""
        if handle.region is self.region and not isinstance(handle.value.owner, ir.Block):
            _name(handle.value.owner.operation, name)

    def end_statement(self, variable: str | None) -> None:
        """Dots within its expression are named for its variable too, if it has just one."""
        if variable:
            for op in self._dots:
                _name(op, variable)
        self._dots.clear()

    def new_region(self, arguments: Sequence[Type] = (), *, is_loop: bool = False) -> Region:
        locations = [self._location()] * len(arguments)
        blocks = self._workshop.regions[0].blocks
        block = blocks.append(*map(_type, arguments), arg_locs=locations)
        return _region(block, self.region.loop_depth + is_loop)

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        self.memory_version += 1
        self._open.append(region)
        try:
            yield
        finally:
            self._open.pop()

    def loop(
        self, operands: Sequence[Handle], results: Sequence[Type], body: Region, schedule: dict
    ) -> list[Handle]:
        return self._create(ops.for_.name, operands, results, _prefixed(schedule), [body])[1]

    def branch(
        self, condition: Handle, results: Sequence[Type], sides: Sequence[Region]
    ) -> list[Handle]:
        return self._create(ops.if_.name, [condition], results, {}, sides)[1]

    def _create(
        self,
        name: str,
        operands: Sequence[Handle],
        results: Sequence[Type],
        values: dict[str, Any],
        regions: Sequence[Region] = (),
    ) -> tuple[ir.Operation, list[Handle]]:
        if not all(map(self.can_use, operands)):
            raise CompileError(
                "this uses a value outside the run-time loop, branch or kernel that computed it; "
                "pass values out by assigning them to variables"
            )
        self._op_count += 1
        if self._op_count > limits.OPS:
            raise CompileError(
                f"the kernel has more than {limits.OPS} operations; unroll less and loop over range"
            )
        with self._location():
            result_types = list(map(_type, results))
            if not results and (infer := ops.TABLE[name].infer):
                result_types = infer([operand.value.type for operand in operands], values)
        written = values
        if self.schedule is not None and any(map(types.is_tile, result_types)):
            written = values | _prefixed(self.schedule.settings_for(name))
        op = ir.Operation.create(
            name,
            result_types,
            [operand.value for operand in operands],
            {key: attributes.encode(x) for key, x in written.items() if x is not None},
            regions=len(regions),
            loc=self._location(),
            ip=ir.InsertionPoint(self.region.block),
        )
        for region, destination in zip(regions, op.regions):
            region.block.append_to(destination)
        handles = [Handle(result, self.region) for result in op.results]
        self.region.steps.append(Step(name, [*operands], [*handles], values, regions, self.places))
        return op, handles

    def _location(self) -> ir.Location:
        if self.places not in self._locations:
            here, *callers = [
                ir.Location.file(attributes.storable(p.file), p.line, p.column) for p in self.places
            ]
            self._locations[self.places] = ir.Location.callsite(here, callers) if callers else here
        return self._locations[self.places]


def _prefixed(settings: dict[str, Any]) -> dict[str, Any]:
    """A schedule's settings as attributes: `stage` is `tile.stage`."""
    return {f"tile.{name}": value for name, value in settings.items()}


def _name(op: ir.Operation, name: str) -> None:
    if len(op.results) == 1 and not op.location.is_a_name():
        op.location = ir.Location.name(name, op.location)


def _signature(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {
        "function_type": ir.FunctionType.get(list(map(_parameter_type, parameters)), []),
        "arg_attrs": [_parameter_attributes(parameter) for parameter in parameters] or None,
    }


def _function(module: ir.Module, name: str, parameters: Sequence[Parameter]) -> Region:
    values = {"sym_name": name, **_signature(parameters)}
    inputs = values["function_type"].inputs
    function = ir.Operation.create(
        "func.func",
        attributes={key: attributes.encode(x) for key, x in values.items() if x is not None},
        regions=1,
        ip=ir.InsertionPoint(module.body),
    )
    return _region(function.regions[0].blocks.append(*inputs), loop_depth=0)


def _region(block: ir.Block, loop_depth: int) -> Region:
    region = Region(block, loop_depth)
    region.arguments = [Handle(argument, region) for argument in block.arguments]
    return region


def _parameter_type(parameter: Parameter) -> ir.Type:
    element = _element(dtypes.BY_NAME[parameter.element])
    if parameter.shape is None:
        return element
    strides = parameter.strides or (None,) * len(parameter.shape)
    return types.view(parameter.shape, strides, element)


def _parameter_attributes(parameter: Parameter) -> ir.Attribute:
    values = {
        attributes.NAME: parameter.name,
        attributes.ALIGNED: parameter.aligned or None,
        attributes.ALIAS: parameter.alias,
        attributes.UNSIGNED: parameter.element.startswith("u") or None,
    }
    return ir.DictAttr.get({k: attributes.encode(x) for k, x in values.items() if x is not None})


def _type(type_: Type) -> ir.Type:
    element = _element(type_.dtype)
    if not type_.shape:
        return element
    with ir.Location.unknown():
        return types.tile(hidden_lengths.revealed(type_.shape), element)


def _element(dtype: DType) -> ir.Type:
    return ir.Type.parse(dtype.stored.name)
