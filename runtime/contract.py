"""What another runtime must know to launch GPU code, as JSON's types.

docs/reference/launch-contract.md says what each key means.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.signature import DIGIT_SIZE, DIGIT_STRIDES, Code, Parameter, TensorMap

VERSION = 1


def describe(name: str, target: str, parameters: Sequence[Parameter], code: Code) -> dict[str, Any]:
    if target == "cpu":
        raise Error(
            f"only GPU code has a launch contract, and {name} is for cpu; choose a GPU target, or "
            "call it from C by tilewright.export"
        )
    is_cuda, maps = target.startswith("sm_"), len(code.tensor_maps)
    arguments = [_tensor_map(each, parameters[each.parameter]) for each in code.tensor_maps]
    arguments += [word for each in parameters for word in _words(each)]
    contract = {
        "version": VERSION,
        "name": name,
        "target": target,
        "format": "cubin" if is_cuda else "hsaco",
        "entry": code.entry,
        "block": [code.threads, 1, 1],
        "cluster": [code.cluster, 1, 1],
        "dependent_launch": code.dependent_launch,
        "grid": "resident",
        "dynamic_shared_bytes": code.scratch_bytes if is_cuda else 0,
        "parameters": [asdict(each) for each in parameters],
        "arguments": arguments if is_cuda else [*arguments, {"kind": "blocks"}],
        "stride_limits": [
            {"parameter": parameters[position].name, "axis": axis, "most": most}
            for position, axis, most in code.stride_limits
        ],
        "programs": [
            {"op": "argument", "bits": bits, "operands": [maps + operands[0]]}
            if op == "word"
            else {"op": op, "bits": bits, "operands": operands}
            for op, bits, operands in code.grid
        ],
    }
    return json.loads(json.dumps(contract))  # with lists for tuples


def _words(parameter: Parameter) -> Iterator[dict[str, Any]]:
    if parameter.shape is None:
        yield {"kind": "scalar", "parameter": parameter.name, "element": parameter.element}
        return
    yield {"kind": "address", "parameter": parameter.name}
    for kind in ("size", "stride"):
        for axis in range(len(parameter.shape)):
            yield {"kind": kind, "parameter": parameter.name, "axis": axis}


def _tensor_map(layout: TensorMap, view: Parameter) -> dict[str, Any]:
    sizes: list[Any] = [{"axis": axis} for axis in layout.axes]
    strides: list[Any] = [{"axis": x, "times": WIDTHS[view.element]} for x in layout.axes[1:]]
    if layout.clipped:
        sizes[1:] = layout.box[1], DIGIT_SIZE, DIGIT_SIZE
        strides += DIGIT_STRIDES
    data_type, swizzle = layout.driver_names(view.element)
    return {
        "kind": "tensor_map",
        "parameter": view.name,
        "data_type": data_type,
        "sizes": sizes,
        "strides": strides,
        "box": layout.box,
        "element_strides": [1] * len(layout.box),
        "interleave": "CU_TENSOR_MAP_INTERLEAVE_NONE",
        "swizzle": swizzle,
        "l2_promotion": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
        "oob_fill": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    }
