"""The entry function: it unpacks the arguments, and runs this worker's share of the grid."""

import itertools
import math
from collections.abc import Iterator

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.lowering.cpu import builder, narrow
from tilewright.lowering.cpu.builder import Num
from tilewright.lowering.cpu.host import Processor
from tilewright.lowering.cpu.program import Walker
from tilewright.lowering.cpu.scratch import Scratch
from tilewright.lowering.cpu.views import View


def build_entry(function: ir.Operation, name: str, processor: Processor) -> int:
    """Build the function that runtime/signature.py describes. Returns the bytes of its scratch."""
    inputs = [builder.pointer_type(), builder.pointer_type(), types.i32(), types.i32()]
    signature = ir.Type.parse("!llvm.func<void (ptr, ptr, i32, i32)>")
    # Loops must not become calls of memset or memcpy: see `libllvm.names_library_calls`.
    loops_stay = ir.ArrayAttr.get([ir.StringAttr.get("no-builtins")])
    entry = llvm.LLVMFuncOp(
        name, ir.TypeAttr.get(signature), no_unwind=True, passthrough=loops_stay
    )
    block = entry.body.blocks.append(*inputs)
    words, base, worker, workers = block.arguments
    scratch = Scratch(base, processor.lanes)
    program = Walker(scratch, processor.registers, (Num(worker), Num(workers)))

    body = inspect.body(function)
    operations = inspect.children(body)
    with ir.InsertionPoint(block):
        stream = _words(words)
        program.bind(body.arguments, [_unpack(x.type, stream) for x in body.arguments])
        if grid := next(filter(ops.program_id.matches, operations), None):
            _run_grid(program, operations, grid)
        elif any(map(ops.worker.matches, inspect.walk(function))):
            program.run(operations)
        else:
            with builder.when(Num(worker).equals(0)):
                program.run(operations)
        llvm.ReturnOp()
    return scratch.size


def _words(pointer: ir.Value) -> Iterator[Num]:
    word = types.integer(64)
    for number in itertools.count():
        yield builder.load(builder.advance(pointer, builder.i64(number), word), word)


def _unpack(type_: ir.Type, words: Iterator[Num]) -> Num | View:
    if types.is_view(type_):
        return View.unpack(type_, words)
    bits = next(words).resize(types.bits_of(type_))
    return narrow.from_memory(bits.bitcast(narrow.memory_type(type_)), type_)


def _run_grid(program: Walker, operations: list[ir.Operation], grid: ir.Operation) -> None:
    """Deal the programs out in rounds, one to each worker.

    Every other round is dealt backwards, which evens out work that grows along the grid, as that
    of causal attention does.
    """
    program.run(rewrite.needed_by(grid.operands, grid.block))
    extents = [program.lowered(x).resize(64).max(0) for x in grid.operands]
    total = math.prod(extents, start=builder.i64(1))
    worker, workers = (x.resize(64) for x in program.worker)
    with builder.each(0, (total + workers - 1) // workers) as round_:
        seat = worker.where((round_ & 1).equals(0), workers - worker - 1)
        number = round_ * workers + seat
        with builder.when(number < total):
            coordinates = []
            for extent in extents:
                coordinates.append((number % extent).resize(32))
                number //= extent
            program.bind(grid.results, coordinates)
            program.run([op for op in operations if op != grid])
