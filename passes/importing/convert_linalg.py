"""Converts functions of linalg ops into kernels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, targets, tracing, types
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass, remark
from tilewright.passes.importing import integer_division, partition, terms
from tilewright.passes.importing.emission import Emitter
from tilewright.passes.importing.reading import Function
from tilewright.passes.importing.terms import Buffer
from tilewright.passes.importing.tiling import Plan, Tiler
from tilewright.passes.importing.values import Parameter
from tilewright.passes.importing.windows import Window, window_for

_KEPT = attributes.NAME, attributes.UNSIGNED, attributes.EXAMPLE


@dataclass(frozen=True)
class ConvertLinalg(Pass):
    """Requires a function with one block, of linalg, tensor and memref ops. Gives tiled and fused
    kernels for `target`, whose last arguments are the function's results.

    With static sizes, a function that is one kernel becomes that kernel. Any other becomes a host
    function, `tile.host`, that calls its kernels in turn.

        %c = linalg.matmul ins(%a, %b) outs(%zero)      %acc = scf.for ... { tile.dot }
        %d = linalg.generic ins(%c) { math.tanh }   ->  tile.store(math.tanh %acc, %result)
    """

    name = "convert-linalg-to-tile"
    accepts = (Level.PORTABLE,)
    imports = True
    target: str = "cpu"

    def __call__(self, module: ir.Module) -> None:
        with tracing.step(self.name, module):
            functions = list(filter(is_linalg, inspect.functions(module)))
            if functions:
                module.context.load_all_available_dialects()
            for function in functions:
                with module.context, function.location, terms.new_table():
                    self.run(function)
            used = {
                op.attributes["name"].value
                for op in inspect.walk(module.operation)
                if op.name == "memref.get_global"
            }
            for op in inspect.children(module.body) if functions else ():
                if op.name == "memref.global" and attributes.get(op, "sym_name") not in used:
                    op.erase()

    def run(self, function: ir.Operation) -> None:
        from tilewright.passes.importing.host import Host  # its dialects are slow to import

        if (count := len(inspect.blocks(function))) != 1:
            raise inspect.error_at(function, f"a function to convert has one block, not {count}")
        integer_division.restore(function)
        read, name = Function(function), attributes.get(function, "sym_name")
        plans = partition.kernels(read.outputs, Tiler(targets.table_for(self.target)))
        for plan in plans:
            _check_gathers(plan, read)
        taken = {attributes.get(x, "sym_name") for x in inspect.children(function.block)}
        names = (x for n in itertools.count() if (x := f"{name}_{n}") not in taken)
        with ir.InsertionPoint(function):
            calls = [self._kernel(next(names), plan, function) for plan in plans]
            if len(calls) == 1 and _takes_the_arguments(calls[0][1], read):
                _become(*calls[0], read, function)
            else:
                block = inspect.body(host := _new_function(name))
                for type_ in _host_types(read, function):
                    block.add_argument(type_, function.location)
                _sign(host, list(_kept_attributes(read, function)))
                attributes.put(host, attributes.HOST, True)
                with ir.InsertionPoint(block):
                    Host(host, read, calls)
                    ir.Operation.create("func.return")
        function.erase()

    def _kernel(
        self, name: str, plan: Plan, source: ir.Operation
    ) -> tuple[ir.Operation, list[Parameter]]:
        with plan.store.value.location:
            kernel = _new_function(name)
            with ir.InsertionPoint(block := inspect.body(kernel)):
                parameters = Emitter(plan, block).parameters
                ir.Operation.create("func.return")
        is_gpu = self.target != "cpu"
        aligned = [
            is_gpu and isinstance(x, Window) and x.alignment() is not False for x in parameters
        ]
        _sign(kernel, [{attributes.ALIGNED: x or None} for x in aligned])
        for op in inspect.walk(kernel):
            if ops.gather.matches(op):
                remark(kernel, op, "this access is not strided, so it goes an element at a time")
        for op in itertools.islice(filter(_gives_f64, inspect.walk(source)), 1):
            remark(kernel, op, "f64 values are computed as f32")
        return kernel, parameters


def _check_gathers(plan: Plan, read: Function) -> None:
    """A gather or a scatter sees an array as one axis that begins at its first element."""
    for location in (*plan.store.loads(), plan.store.location):
        buffer = location.buffer
        if buffer.argument is None or window_for(location) is not None:
            continue
        problem = f"argument {buffer.argument} is gathered, so no stride may be negative"
        for size, stride in zip(buffer.shape, buffer.strides):
            if size != 1:
                with plan.store.value.location:
                    read.require(terms.nonnegative(stride), problem)


def _gives_f64(op: ir.Operation) -> bool:
    is_computed = op.name not in ("arith.constant", "arith.extf") and not op.regions
    return is_computed and any(str(x.type) == "f64" for x in op.results)


def is_linalg(function: ir.Operation) -> bool:
    names = {op.name for op in inspect.walk(function)}
    signature = function.attributes["function_type"].value
    if not names or not names.isdisjoint(ops.TILE_OPS):
        return False
    has_tensors = any(
        isinstance(x, ir.ShapedType) and not types.is_view(x) for x in signature.inputs
    )
    return (
        has_tensors
        or bool(signature.results)
        or any(x.startswith("linalg.") or x == "memref.copy" for x in names)
    )


def _new_function(name: str) -> ir.Operation:
    values = {"sym_name": name, "function_type": ir.FunctionType.get([], [])}
    encoded = {key: attributes.encode(x) for key, x in values.items()}
    function = ir.Operation.create("func.func", attributes=encoded, regions=1)
    function.regions[0].blocks.append()
    return inspect.Op(function)


def _sign(function: ir.Operation, values: Sequence[dict[str, object]]) -> None:
    """State the types of its block's arguments, with these attributes."""
    inputs = [x.type for x in inspect.body(function).arguments]
    attributes.put(function, "function_type", ir.FunctionType.get(inputs, []))
    entries = [
        {key: attributes.encode(x) for key, x in each.items() if x is not None} for each in values
    ]
    attributes.put(
        function, "arg_attrs", list(map(ir.DictAttr.get, entries)) if any(entries) else None
    )


def _kept_attributes(read: Function, function: ir.Operation) -> Iterator[dict[str, object]]:
    arguments = inspect.body(function).arguments
    given = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else None  # noqa: SIM401
    for number in range(len(arguments)):
        yield {x.name: x.attr for x in (given[number] if given else ()) if x.name in _KEPT}
    count = len(read.arguments) - len(arguments)
    for number in range(count):
        yield {attributes.NAME: "result" if count == 1 else f"result{number}"}


def _host_types(read: Function, function: ir.Operation) -> Iterator[ir.Type]:
    signature = function.attributes["function_type"].value
    for number, type_ in enumerate([*signature.inputs, *signature.results]):
        if isinstance(type_, ir.ShapedType) and (
            types.is_tile(type_) or number >= len(signature.inputs)
        ):
            type_ = ir.MemRefType.get(type_.shape, type_.element_type)
        elif number >= len(signature.inputs):
            type_ = ir.MemRefType.get([], type_)
        yield type_


def _takes_the_arguments(parameters: Sequence[Parameter], read: Function) -> bool:
    """Whether a kernel can stand for the function, with nothing left for a host to do."""
    buffers = [x for x in read.arguments if isinstance(x, Buffer)]
    if read.checks or read.has_symbols or any(not x.is_aligned for x in buffers):
        return False
    views = [x for x in parameters if isinstance(x, Window)]
    return all(x.buffer.argument is not None and x == Window.whole(x.buffer) for x in views)


def _become(
    kernel: ir.Operation, parameters: Sequence[Parameter], read: Function, function: ir.Operation
) -> None:
    """Give the kernel the function's name, and all its arguments in their order."""
    block, values = inspect.body(kernel), list(_kept_attributes(read, function))
    old = {
        x.buffer.argument if isinstance(x, Window) else x: y
        for x, y in zip(parameters, block.arguments)
    }
    for number, given in enumerate(read.arguments):
        type_ = Window.whole(given).type if isinstance(given, Buffer) else ir.Type.parse(given.type)
        argument = block.add_argument(type_, function.location)
        if number in old:
            old[number].replace_all_uses_with(argument)
            values[number][attributes.ALIGNED] = attributes.of_argument(
                old[number], attributes.ALIGNED
            )
    for _ in parameters:
        block.erase_argument(0)
    _sign(kernel, values)
    attributes.put(kernel, "sym_name", attributes.get(function, "sym_name"))
    kernel.location = function.location
