"""A kernel's parameters, read from its IR for the runtime."""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Effect
from tilewright.runtime.signature import Parameter


def parameters_of(function: ir.Operation) -> tuple[Parameter, ...]:
    return tuple(_parameter(argument) for argument in inspect.body(function).arguments)


def _parameter(argument: ir.Value) -> Parameter:
    name, element = inspect.name_of(argument), str(types.element_of(argument.type))
    if not types.is_view(argument.type):
        return Parameter(name, element)
    return Parameter(
        name,
        element,
        types.sizes_of(argument.type),
        types.strides_of(argument.type),
        aligned=bool(attributes.of_argument(argument, attributes.ALIGNED)),
        alias=attributes.of_argument(argument, attributes.ALIAS),
        written=any(_writes(user) for user in inspect.users(argument)),
    )


def _writes(op: ir.Operation) -> bool:
    return ops.effect_of(op) is Effect.WRITE or ops.copy_out.matches(op)
