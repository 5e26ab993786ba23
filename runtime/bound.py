"""A launch that has been checked and packed once, to be repeated."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import LaunchError
from tilewright.runtime import arrays, autograd
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.replay.replays import Replays

if TYPE_CHECKING:
    from tilewright.runtime.artifact import Artifact


class Bound:
    """Call it with no arguments to launch on the bound ones, which it keeps alive.

    Call it with other run-time arguments to launch the same code on those. It never compiles.
    """

    def __init__(
        self, artifact: "Artifact", values: Sequence[Any], launch_on: Callable[..., None]
    ) -> None:
        """`values` are described arguments, and `launch_on` checks and launches other ones."""
        self.artifact = artifact
        self._accepted, self._device = artifact.checked(values)
        self._launch_on, self._replays = launch_on, Replays(is_kernel=True)
        self._words = artifact.pack(self._accepted)
        self._kernel = None if self._device == HOST else artifact.gpu_kernel(self._device)
        self._written, self._taken = autograd.tensors_of(artifact.parameters, values)
        # PyTorch can give a tensor other memory, and free what it had.
        self._tensors = [
            (x.owner.data_ptr, x.owner.data_ptr(), parameter.name)
            for x, parameter in zip(values, artifact.parameters)
            if type(x) is Array and hasattr(x.owner, "data_ptr")
        ]

    def __repr__(self) -> str:
        return f"<{self.artifact.name} bound on {self._device}>"

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        if positional or named:
            return self._replays.call(self._launch_on, positional, named)
        for address_now, address, name in self._tensors:
            if address_now() != address:
                raise LaunchError(
                    f"'{name}' has other memory than when {self.artifact.name} was bound to it; "
                    "bind it again"
                )
        if self._kernel is None:
            self.artifact.launch(self._accepted, HOST)
        else:
            stream = arrays.launch_stream(self._device, self._accepted)
            self._kernel.launch(self._accepted, self._words, stream)
            autograd.note_writes(self.artifact.name, self._written, self._taken)
