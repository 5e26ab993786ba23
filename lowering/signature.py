"""A kernel's parameters, read from its IR for the runtime."""

from mlir import ir

from tilewright.dialect import attributes, inspect, types
from tilewright.passes.support import memory
from tilewright.runtime.signature import Parameter


def parameters_of(function: ir.Operation) -> tuple[Parameter, ...]:
    return tuple(_parameter(argument) for argument in inspect.body(function).arguments)


def _parameter(argument: ir.Value) -> Parameter:
    name, element = inspect.name_of(argument), str(types.element_of(argument.type))
    if not types.is_view(argument.type):
        return Parameter(name, element)
    return Parameter(
        name,
        "u8" if attributes.of_argument(argument, attributes.UNSIGNED) else element,
        types.sizes_of(argument.type),
        types.strides_of(argument.type),
        aligned=bool(attributes.of_argument(argument, attributes.ALIGNED)),
        alias=attributes.of_argument(argument, attributes.ALIAS),
        written=any(memory.writes(user) for user in inspect.users(argument)),
    )
