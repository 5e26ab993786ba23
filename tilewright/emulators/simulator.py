"""`tilewright.simulate`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.dialect.targets import back_end_of
from tilewright.driver import targets
from tilewright.errors import CompileError
from tilewright.runtime import simulation
from tilewright.runtime.arrays import Array, to_numpy
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import outputs
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.signature import Code, Parameter, with_block_count
from tilewright.runtime.variables import setting

if TYPE_CHECKING:
    from tilewright.driver.stages import Program

_AS_WRITTEN = "interpreter"
# As (workers, seed). One worker reuses its rings from program to program; several share the grid.
_RUNS = ((1, 0), (2, 1))
# For the emulators: several share the grid, and few enough that each reuses its shared memory.
_BLOCKS = 2


@contextlib.contextmanager
def simulate(target: str, *, emulate: bool = False) -> Iterator[None]:
    """Within this block, calls on host arrays run `target`'s code with race checks.

    AMD's assembly runs in an emulator, as NVIDIA's PTX does with `emulate`. Otherwise tile IR runs
    in the interpreter. The target "interpreter" runs kernels as written. In all, kernels print.
    It holds for the thread or task that enters it.
    """
    with setting(simulation.ACTIVE, simulator_for(target, emulate)):
        yield


def simulator_for(target: str, emulate: bool = False) -> simulation.Simulator:
    if str(target) == _AS_WRITTEN:
        return simulation.Simulator("cpu", _run_final_ir, _emulate, _run_as_written)
    try:
        target = targets.known(target)
    except CompileError as error:
        raise CompileError(f"{error.message}, {_AS_WRITTEN}") from None
    emulates = back_end_of(target) == "rocdl" or (emulate and back_end_of(target) == "nvvm")
    return simulation.Simulator(target, _run_final_ir, _emulate, _run_for_prints, emulates)


def interpret(program: "Program", accepted: Sequence[Any]) -> None:
    """Run a program as written, one point of its grid after another."""
    _interpret(program.text, accepted, workers=2, seed=0)


def _run_as_written(program: "Program", accepted: Sequence[Any]) -> bool:
    interpret(program, accepted)
    return True


def _run_for_prints(program: "Program", accepted: Sequence[Any]) -> bool:
    """A target's code has no prints, since they would change the schedule under test."""
    if program.prints:
        with outputs.preserved(outputs.among(program.parameters, accepted)):
            interpret(program, accepted)
    return False


def _run_final_ir(text: str, parameters: Sequence[Parameter], accepted: Sequence[Any]) -> None:
    for run in _RUNS[:-1]:
        with outputs.preserved(outputs.among(parameters, accepted)):
            _interpret(text, accepted, *run)
    _interpret(text, accepted, *_RUNS[-1])


def _emulate(artifact: Artifact, accepted: Sequence[Any]) -> None:
    emulate = _emulate_amdgcn if back_end_of(artifact.target) == "rocdl" else _emulate_ptx
    buffers = []
    for parameter, value in zip(artifact.parameters, accepted):
        if type(value) is Array:
            buffers.append(to_numpy(value))
            buffers[-1].flags.writeable &= parameter.written
    emulate(artifact.code, accepted, artifact.pack(accepted), buffers)


def _emulate_amdgcn(code: Code, accepted: Sequence[Any], words: bytes, buffers: list[Any]) -> None:
    from tilewright.emulators import amdgcn

    amdgcn.run(
        code.assembly,
        arguments=with_block_count(words, _BLOCKS),
        buffers=buffers,
        blocks=_BLOCKS,
        threads=code.threads,
    )


def _emulate_ptx(code: Code, accepted: Sequence[Any], words: bytes, buffers: list[Any]) -> None:
    from tilewright.emulators import ptx

    arguments = []
    for layout in code.tensor_maps:
        view = accepted[layout.parameter]
        element = "f32" if view.element == "f32" else f"u{8 * WIDTHS[view.element]}"
        extents = layout.extents(view.shape, view.strides, view.element)
        arguments.append(
            ptx.tensor_map(view.address, element, *extents, layout.box, layout.swizzle)
        )
    ptx.run(
        code.assembly,
        arguments=arguments + [words[at : at + 8] for at in range(0, len(words), 8)],
        buffers=buffers,
        blocks=max(_BLOCKS, code.cluster),
        threads=code.threads,
        dynamic_shared=code.scratch_bytes,
        cluster=code.cluster,
    )


def _interpret(text: str, accepted: Sequence[Any], workers: int, seed: int) -> None:
    from tilewright.dialect import attributes, interpreter

    program = _loaded(text)
    if workers > 1:  # a whole cluster
        workers = program.function.attributes.get(attributes.CLUSTER, workers)
    interpreter.run_loaded(program, for_interpreter(accepted), workers, seed)


def for_interpreter(accepted: Sequence[Any]) -> list[Any]:
    return [_signless(to_numpy(x)) if type(x) is Array else _signless(x).item() for x in accepted]


def _signless(x: Any) -> Any:
    return x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x


@functools.lru_cache(maxsize=16)
def _loaded(text: str) -> Any:
    from tilewright.dialect import interpreter
    from tilewright.dialect.context import new_context
    from tilewright.dialect.parse import parse

    return interpreter.load(parse(text, "<artifact>", new_context()))
