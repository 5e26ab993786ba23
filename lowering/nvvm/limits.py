"""Refuses what ptxas would, at its place in the source, and also where ptxas does not run."""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import tensor_memory
from tilewright.dialect.targets.matrix import WGMMA, partition_of
from tilewright.lowering.simt import entry

_PARAMETER_BYTES, _PORTABLE_PARAMETER_BYTES = 32_764, 4_352  # since PTX 8.1, and before


def check(function: ir.Operation, threads: int, map_bytes: int) -> None:
    target = inspect.target_of(function)
    size = map_bytes + 8 * len(entry.words_of(inspect.body(function).arguments))
    most = _PORTABLE_PARAMETER_BYTES if target.architecture[-1].isdigit() else _PARAMETER_BYTES
    if size > most:
        raise inspect.error_at(
            function,
            f"the arguments take {size} bytes with their sizes and strides, and {target.name} "
            f"allows {most}; stack them into fewer arrays",
        )
    if target.tensor_columns:
        return _check_tensor_memory(function)
    share = target.starting_registers(threads // target.lanes)
    for dot in filter(ops.dot_issue.matches, inspect.walk(function)):
        held = types.layout_of(dot.result.type)
        columns = min(held.shape[1] // partition_of(held)[1], WGMMA.max_n)
        is_held = not types.is_shared(dot.operands[0].type)
        if (needed := WGMMA.least_registers(columns, is_held)) > share:
            raise inspect.error_at(
                dot,
                f"a dot of {columns} columns needs {needed} registers a thread, and a block of "
                f"{threads} threads starts with {share}; use fewer columns or fewer warps",
            )


def _check_tensor_memory(function: ir.Operation) -> None:
    if not any(op.name in (*ops.ISSUES, ops.dot_wait.name) for op in inspect.walk(function)):
        return
    if (each := attributes.get(function, attributes.TENSOR_COLUMNS)) is None:
        raise inspect.error_at(function, "its dots need tensor memory; run allocate-tensor-memory")
    used = each * tensor_memory.shares_of(function)
    most = inspect.target_of(function).tensor_columns
    if used > most:
        raise inspect.error_at(function, f"tensor memory has {most} columns, not {used}")
