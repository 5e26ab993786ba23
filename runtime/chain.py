"""A compiled function that is several kernels, or one with sizes to check or constants to hold."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from tilewright.errors import Diagnostic, LaunchError
from tilewright.runtime import arguments, arrays, artifact, host_steps
from tilewright.runtime.arrays import Array, Device
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import outputs
from tilewright.runtime.elements import DTYPES
from tilewright.runtime.host_steps import Step
from tilewright.runtime.signature import Parameter
from tilewright.runtime.storage import saved
from tilewright.runtime.storage.files import PathName

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Constant:
    element: str
    shape: tuple[int, ...]
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class HostFunction:
    name: str
    parameters: tuple[Parameter, ...]
    steps: tuple[Step, ...] = field(repr=False)
    constants: tuple[Constant, ...] = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves behind the constants that lie on a device."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    @functools.cached_property
    def _signature(self) -> arguments.Signature:
        return arguments.Signature(self.parameters)

    @functools.cached_property
    def _placed(self) -> dict[tuple[int, Device], Array]:
        return {}

    def launches(
        self, values: Sequence[Any], signature_of: Callable[[int], arguments.Signature]
    ) -> list[tuple[int, list[Any]]]:
        """For described arguments: each kernel to run, by its number, with its accepted ones."""
        arguments.device_of(self._signature.names, values)
        accepted = self._signature.accept(values)
        self._signature.refuse_overlaps(accepted)
        model = next((x for x in accepted if type(x) is Array), np.empty(0))

        def allocate(shape: Sequence[int], element: str) -> Array:
            return arrays.describe(arrays.empty(model, shape, element), lift_scalar=True)

        def constant(number: int) -> Array:
            key, own = (number, arrays.describe(model).device), self.constants[number]
            if key not in self._placed:
                array = allocate(own.shape, own.element)
                contents = np.frombuffer(own.data, DTYPES[own.element]).reshape(array.shape)
                outputs.write({"": array}, {"": contents})
                self._placed[key] = array
            return self._placed[key]

        found = []
        memory = host_steps.Memory(allocate, constant)
        for choices, given in host_steps.launches(self.steps, accepted, memory):
            written = [x for x, p in zip(given, signature_of(choices[0]).parameters) if p.written]
            if not all(0 in x.shape for x in written):
                found.append(_first_fit(choices, given, signature_of))
        return found


def _first_fit(
    choices: Sequence[int], given: list[Any], signature_of: Callable[[int], arguments.Signature]
) -> tuple[int, list[Any]]:
    number, *others = choices
    try:
        accepted = signature_of(number).accept(given)
    except LaunchError:
        if others:
            return _first_fit(others, given, signature_of)
        raise
    signature_of(number).refuse_overlaps(accepted)
    return number, accepted


@dataclass(frozen=True)
class Chain:
    """Kernels, and the function that launches them in turn. Call it as you would an artifact.

    It allocates its temporaries at each call, beside the arguments, and keeps a copy of its
    constants on each device.
    """

    target: str
    function: HostFunction
    kernels: tuple[Artifact, ...]

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.function.parameters

    @property
    def remarks(self) -> tuple[str, ...]:
        """Of the kernels that run on aligned arrays."""
        return tuple(dict.fromkeys(x for each in self._usual for x in each.remarks))

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The remarks, as data."""
        return tuple(dict.fromkeys(x for each in self._usual for x in each.diagnostics))

    @property
    def _usual(self) -> list[Artifact]:
        return [self.kernels[x.detail[0]] for x in self.function.steps if x.name == "launch"]

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        names = [x.name for x in self.parameters]
        given = arguments.in_order(self.name, names, positional, named)
        values = arguments.described(names, given, lift_scalars=True)
        device = arguments.device_of(names, values)
        for number, accepted in self.function.launches(values, lambda x: self.kernels[x].signature):
            self.kernels[number].launch(accepted, device)

    def save(self, path: PathName) -> None:
        """Write a file that `tilewright.load` opens. It appears whole or not at all."""
        function, encoded = self.function, [x.encoded() for x in self.kernels]
        blobs = [*(binary for _, binary in encoded), *(x.data for x in function.constants)]
        description = {
            "name": self.name,
            "target": self.target,
            "parameters": list(map(asdict, self.parameters)),
            "steps": function.steps,
            "kernels": [each for each, _ in encoded],
            "constants": [(x.element, x.shape) for x in function.constants],
            "lengths": list(map(len, blobs)),
        }
        saved.write(path, FORMAT_VERSION, description, b"".join(blobs))


def _decoded(described: dict[str, Any], binary: bytes) -> Chain:
    ends = np.cumsum([0, *described["lengths"]])
    blobs = (binary[start:end] for start, end in itertools.pairwise(ends))
    kernels = tuple(map(artifact.decoded, described["kernels"], blobs))
    function = HostFunction(
        described["name"],
        tuple(Parameter(**each) for each in described["parameters"]),
        tuple(Step(*each) for each in described["steps"]),
        tuple(
            Constant(element, shape, data)
            for (element, shape), data in zip(described["constants"], blobs)
        ),
    )
    return Chain(described["target"], function, kernels)


def load(path: PathName) -> Artifact | Chain:
    """Open a saved artifact. It holds machine code, so trust it as you would a shared library."""
    return saved.read(path, {artifact.FORMAT_VERSION: artifact.decoded, FORMAT_VERSION: _decoded})
