"""Compile a kernel, or show one stage of compiling it."""

import argparse
import json

from tilewright.cli import debugging, requests
from tilewright.driver.imports import ChainProgram
from tilewright.driver.stages import LOWERED
from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.chain import Chain
from tilewright.runtime.storage.files import write_atomically

STAGES = ("tile", "scheduled", "buffered", *LOWERED, "contract", "object", "binary")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emit", choices=STAGES, default="binary", help="the stage to stop at")
    parser.add_argument("-o", dest="out", help="where to write the artifact, or the stage's text")
    for flag, purpose in debugging.FLAGS.items():
        parser.add_argument(flag, action="store_true", help=purpose)


def main(request: argparse.Namespace) -> None:
    variant = requests.variant_of(request)
    requests.refuse_overwriting_source(request, "-o", request.out)
    if request.emit == "object" and request.out is None:
        raise Error("--emit object gives machine code; name a file for it with -o")
    if request.emit in ("contract", "object") and isinstance(variant.program, ChainProgram):
        names = ", ".join(dict.fromkeys(x.name for x in variant.program.kernels))
        raise Error(f"{variant.program.name} is a chain; choose with --kernel from {names}")
    with debugging.following(request):
        if request.emit == "contract":
            text = json.dumps(variant.unlinked.contract, indent=2)
        elif request.emit == "object":
            return write_atomically(request.out, variant.artifact.binary)
        elif request.emit == "binary":
            artifact = variant.program.compile(variant.target, variant.options)
            if request.out is not None:
                artifact.save(request.out)
            return print(*_artifact_summary(artifact), sep="\n")
        else:
            text = variant.program.emit(request.emit, variant.target, variant.options).rstrip("\n")
    if request.out not in (None, "-"):
        write_atomically(request.out, f"{text}\n".encode())
    else:
        print(text)


def _artifact_summary(artifact: Artifact | Chain) -> list[str]:
    if isinstance(artifact, Chain):
        lines = (line for kernel in artifact.kernels for line in _artifact_summary(kernel))
        return [f"{artifact.name}: a chain of kernels", *(f"  {line}" for line in lines)]
    code = artifact.code
    facts = {"code": f"{len(code.binary)} bytes"}
    if artifact.target == "cpu":
        facts["scratch"] = f"{code.scratch_bytes} bytes a worker"
    else:
        facts["threads"] = str(code.threads)
        facts["registers"] = str(artifact.registers)
        facts["shared memory"] = f"{artifact.shared_bytes} bytes"
        facts["spills"] = f"{artifact.spill_bytes} bytes"
        if code.scalar_spills:
            facts["spills"] += f", and {code.scalar_spills} scalar registers"
    return [
        f"{artifact.name}: compiled for {artifact.target}",
        *(f"  {name}: {fact}" for name, fact in facts.items()),
        *(f"  remark: {remark}" for remark in artifact.remarks),
    ]
