"""A compiled kernel: launching it and saving it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tilewright.errors import Diagnostic, LaunchError
from tilewright.runtime import arguments, arrays, autograd, contract, host, simulation, specialise
from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.bound import Bound
from tilewright.runtime.devices import gpus, staging
from tilewright.runtime.grids import Grid
from tilewright.runtime.host import Host
from tilewright.runtime.replay import tape
from tilewright.runtime.replay.replays import Replays
from tilewright.runtime.signature import Code, Parameter, TensorMap
from tilewright.runtime.storage import saved
from tilewright.runtime.storage.files import PathName

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Artifact:
    """A kernel compiled for one target. Call it with its arguments, by position or by name."""

    name: str
    target: str
    parameters: tuple[Parameter, ...] = field(repr=False)
    code: Code = field(repr=False)
    ir: str = field(repr=False)  # the tile IR that `code` was lowered from, for the simulator
    host: Host | None = field(default=None, repr=False)  # what CPU code needs

    @property
    def registers(self) -> int | None:
        """For each thread, in the role that has most. None for the CPU."""
        return self.code.registers

    @property
    def shared_bytes(self) -> int:
        """For each block. The CPU has no shared memory."""
        return 0 if self.target == "cpu" else self.code.scratch_bytes

    @property
    def spill_bytes(self) -> int | None:
        """Spilled from registers, but for AMD's scalar ones. None for the CPU."""
        return self.code.spill_bytes

    @property
    def remarks(self) -> tuple[str, ...]:
        """Where the compiler took a slower route, and why."""
        return self.code.remarks

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The remarks, as data."""
        found = {number: Diagnostic("remark", text) for number, text in enumerate(self.remarks)}
        for number, file, line, column in self.code.remark_places:
            if number in found:
                message = found[number].message.removeprefix(f"line {line}: ")
                found[number] = Diagnostic("remark", message, file, line, column)
        return tuple(found.values())

    @property
    def binary(self) -> bytes:
        """A cubin, an AMD code object, or an object file for the host."""
        return self.code.binary

    @property
    def contract(self) -> dict[str, Any]:
        """How another runtime [launches](launch-contract.md) a GPU's `binary`, in JSON's types."""
        return contract.describe(self.name, self.target, self.parameters, self.code)

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        self._replays.call(self.check_and_launch, positional, named)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves behind what this process has loaded."""
        return Artifact, tuple(getattr(self, each.name) for each in fields(self))

    def bind(self, /, *positional: Any, **named: Any) -> Bound:
        """Check these arguments once, for launching on them many times."""
        return Bound(self, self._described(positional, named), self.check_and_launch)

    # The steps of a call, for kernels and bound launches that take only some of them.

    def check_and_launch(self, /, *positional: Any, **named: Any) -> None:
        self.launch(*self.checked(self._described(positional, named)))

    def _described(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = self.signature.names
        given = arguments.in_order(self.name, names, positional, named)
        return arguments.described(names, given, lift_scalars=True)

    def checked(self, values: Sequence[Any]) -> tuple[list[Any], Device]:
        signature = self.signature
        device = arguments.device_of(signature.names, values)
        accepted = signature.accept(values)
        signature.refuse_overlaps(accepted)
        return accepted, device

    def launch(self, accepted: Sequence[Any], device: Device) -> None:
        if device != HOST:
            kernel, words = self.gpu_kernel(device), self.pack(accepted)
            kernel.launch(accepted, words, arrays.launch_stream(device, accepted))
            if running := tape.RUNNING.get():
                launch = tape.Launch(kernel, device, self.parameters, accepted, words, self._grid)
                running.launches.append(launch)
        elif simulator := simulation.ACTIVE.get():
            if simulator.target != self.target:
                raise LaunchError(
                    f"{self.name} was compiled for {self.target}, so it cannot be simulated as "
                    f"{simulator.target}; compile it for {simulator.target}"
                )
            self.simulate(simulator, accepted)
        elif self.target == "cpu":
            self._cpu_kernel.launch(self.pack(accepted))
        else:
            gpu = gpus.default_for(self.target)
            kernel = self.gpu_kernel(gpu.device)
            with staging.staged(gpu, self.parameters, accepted) as moved:
                kernel.launch(moved, self.pack(moved), staging.STREAM)
        autograd.note_writes(self.name, *autograd.tensors_of(self.parameters, accepted))

    def simulate(self, simulator: simulation.Simulator, accepted: Sequence[Any]) -> None:
        if simulator.emulates:
            simulator.emulate(self, accepted)
        else:
            simulator.run(self.ir, self.parameters, accepted)

    def pack(self, accepted: Sequence[Any]) -> bytes:
        for position, axis, least, most in specialise.out_of_reach(self.code, accepted):
            raise LaunchError(
                f"axis {axis} of '{self.parameters[position].name}' has a stride of "
                f"{accepted[position].strides[axis]} elements, but tiles of {self.name} on "
                f"{self.target} need at least {least} and at most {most}; pass a compact copy"
            )
        words = self.signature.pack(accepted)
        self._grid.check(words)
        return words

    @functools.cached_property
    def _grid(self) -> Grid:
        return Grid(self.name, self.code.grid)

    @functools.cached_property
    def signature(self) -> arguments.Signature:
        return arguments.Signature(self.parameters)

    @functools.cached_property
    def _replays(self) -> Replays:
        return Replays(is_kernel=True)

    @functools.cached_property
    def _cpu_kernel(self) -> Any:
        from tilewright.runtime.devices.cpu import CpuKernel

        assert self.host is not None
        host.require(self.host, self.name)
        return CpuKernel(self.code)

    @functools.cached_property
    def _gpu_kernels(self) -> dict[Device, gpus.LoadedKernel]:
        return {}

    def gpu_kernel(self, device: Device) -> gpus.LoadedKernel:
        if device not in self._gpu_kernels:
            if self.target == "cpu":
                raise LaunchError(
                    f"{self.name} was compiled for cpu, but its arrays are on {device}; "
                    "move them to the host, or compile it for that GPU"
                )
            gpu = gpus.at(device)
            if not gpus.runs(gpu, self.target):
                raise LaunchError(
                    f"{self.name} was compiled for {self.target}, but {device} is {gpu.target}"
                )
            self._gpu_kernels[device] = gpus.load(self.code, gpu)
        return self._gpu_kernels[device]

    def save(self, path: PathName) -> None:
        """Write a file that `tilewright.load` opens. It appears whole or not at all."""
        saved.write(path, FORMAT_VERSION, *self.encoded())

    def encoded(self) -> tuple[dict[str, Any], bytes]:
        description = asdict(self)
        return description, description["code"].pop("binary")


def decoded(described: dict[str, Any], binary: bytes) -> Artifact:
    tensor_maps = tuple(TensorMap(**each) for each in described["code"].pop("tensor_maps"))
    return Artifact(
        described["name"],
        described["target"],
        tuple(Parameter(**each) for each in described["parameters"]),
        Code(**described["code"], binary=binary, tensor_maps=tensor_maps),
        described["ir"],
        described["host"] and Host(**described["host"]),
    )
