"""`tilewright run` and `tilewright compile`."""

import argparse
import os
from typing import Any

import numpy as np

from tilewright.cli import check, values
from tilewright.cli.sources import MlirSource, Source, open_source
from tilewright.errors import Error
from tilewright.jit import Variant
from tilewright.runtime import arguments
from tilewright.runtime.arrays import HOST, Array, to_numpy
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.files import write_atomically
from tilewright.runtime.signature import Parameter
from tilewright.simulator import simulator_for

_SIMULATED_BY_DEFAULT = "sm_90a"


def compile_(request: argparse.Namespace) -> None:
    source = _open(request)
    if request.out and os.path.exists(request.out) and os.path.samefile(request.out, request.file):
        raise Error(f"-o {request.out} would overwrite the source; choose another name")
    if not isinstance(source, MlirSource):
        variant, _ = _bind(source, request, request.target)
    elif request.input or request.zeros:
        raise Error("MLIR states its own parameters; compile it without --input or --zeros")
    else:
        variant = source.variant(request.target)

    if request.emit == "binary":
        if request.out:
            variant.artifact.save(request.out)
        print(*_artifact_summary(variant.artifact), sep="\n")
        return
    text = variant.program.emit(request.emit, variant.target, variant.options).rstrip("\n")
    if request.out:
        write_atomically(request.out, f"{text}\n".encode())
    else:
        print(text)


def run(request: argparse.Namespace) -> None:
    target = request.target or (_SIMULATED_BY_DEFAULT if request.simulate else None)
    variant, described = _bind(_open(request), request, target)
    program, signature = variant.program, variant.signature
    if (device := arguments.device_of(signature.names, described)) != HOST:
        raise Error(f"the example's arrays are on {device}; this command takes host arrays")
    views = [parameter.name for parameter in program.parameters if parameter.shape is not None]
    values.check_names(request.output, views, "array")
    accepted = signature.accept(described)
    signature.refuse_overlaps(accepted)
    host_values = [to_numpy(x) if type(x) is Array else x.item() for x in accepted]
    by_name = dict(zip(signature.names, host_values))

    expected = check.expected_outputs(program, accepted) if request.check else {}
    if request.simulate:
        variant.simulate(simulator_for(variant.target), accepted)
    else:
        variant.artifact(*accepted)

    print(f"{program.name}: {'simulated' if request.simulate else 'ran on'} {variant.target}")
    for parameter, value in zip(program.parameters, host_values):
        print(f"  {parameter.name}: {_value_summary(parameter, value)}")
    for name, path in request.output:
        values.write_array(path, by_name[name])
    if request.check:
        tolerance = check.tolerance_of(program)
        errors = [check.compare(name, by_name[name], x, tolerance) for name, x in expected.items()]
        print(f"check passed: at most {max(errors, default=0):.3g} from the interpreter's result")


def _open(request: argparse.Namespace) -> Source:
    options = {name: values.literal(text) for name, text in request.option}
    return open_source(request.file, request.kernel, options)


def _bind(
    source: Source, request: argparse.Namespace, target: str | None
) -> tuple[Variant, list[Any]]:
    """The example's arguments with the user's in their place, and the kernel for them."""
    given = values.given_arguments(source, request.input, request.zeros)
    example = source.example(given)
    variant, described = source.bind(example | given, target)
    written = [parameter.name for parameter in variant.program.parameters if parameter.written]
    if resized := values.resized_outputs(example, given, written):
        return source.bind(example | given | resized, target)
    return variant, described


def _value_summary(parameter: Parameter, value: Any) -> str:
    if parameter.shape is None:
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    form = "x".join([*map(str, value.shape), parameter.element])
    if not parameter.written:
        return form
    numbers = value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    facts = [form, "written"]
    if finite.size:
        facts += [f"min {finite.min():.4g}", f"mean {finite.mean():.4g}", f"max {finite.max():.4g}"]
    if finite.size < numbers.size:
        facts.append(f"{numbers.size - finite.size} not finite")
    return ", ".join(facts)


def _artifact_summary(artifact: Artifact) -> list[str]:
    code = artifact.code
    facts = {"code": f"{len(code.binary)} bytes"}
    if artifact.target == "cpu":
        facts["scratch"] = f"{code.scratch_bytes} bytes a worker"
    else:
        facts["threads"] = str(code.threads)
        facts["registers"] = str(artifact.registers)
        facts["shared memory"] = f"{artifact.shared_bytes} bytes"
        facts["spills"] = f"{artifact.spill_bytes} bytes"
    return [
        f"{artifact.name}: compiled for {artifact.target}",
        *(f"  {name}: {fact}" for name, fact in facts.items()),
        *(f"  remark: {remark}" for remark in artifact.remarks),
    ]
