"""`tw.vjp`, which differentiates a function of tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.autodiff import reverse_mode, slopes
from tilewright.language.autodiff.adjoints import tile_of
from tilewright.language.autodiff.reverse_mode import Scatter, Sweep
from tilewright.language.evaluator import calls
from tilewright.language.functions import constructors
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile, describe
from tilewright.language.values.view import View

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle, Step

Into = Mapping[str, View]


@dataclass(frozen=True, eq=False, repr=False)
class Pullback:
    _steps: Sequence["Step"]
    _arguments: Sequence[Tile]
    _result: Tile

    def __call__(self, gradient: Any, into: Into | None = None) -> tuple[Tile, ...]:
        found, scatters = self._swept(gradient, into or {})
        for scatter in scatters:
            scatter.add()
        return tuple(
            found[x.handle].reshape(x.shape) if x.handle in found else constructors.zeros(x.shape)
            for x in self._arguments
        )

    def scatters(self, gradient: Any, into: Into) -> list[Scatter]:
        """The arrays' gradients, for the caller to add. Those in loops and branches are added."""
        return self._swept(gradient, into)[1]

    def _swept(self, gradient: Any, into: Into) -> tuple[reverse_mode.Gradients, list[Scatter]]:
        arrays = {_learned(name, array): array for name, array in into.items()}
        seed = shapes.broadcast(conversion.convert(gradient, dtypes.f32), self._result.shape)
        sweep = Sweep(self._steps, [x.handle for x in self._arguments], arrays)
        return sweep.run([(self._result.handle, tile_of(shapes.stored(seed)))]), sweep.scatters


def vjp(function: Callable[..., Any], *arguments: Any) -> tuple[Tile, Pullback]:
    """`function(*arguments)`, and a function from that result's gradient to the arguments'.

    Gradients are f32. `pullback(gradient, into={"table": dtable})` also adds the gradient of the
    kernel's array of that name to `dtable`, atomically.
    """
    builder, build = active.builder(), active.build()
    assert build is not None
    own = [slopes.detached(_whole(x, "an argument")) for x in arguments]
    # A captured array with no axes was loaded when the kernel began.
    scalars = [x for x in builder.body.steps if x.name == "tile.load" and not x.values["dims"]]
    start = len(builder.region.steps)
    result = _whole(calls.call(build, function, own, {}), "the result")
    steps = builder.region.steps[start:]
    for step in reverse_mode.writes(steps):
        raise CompileError("a function that is differentiated cannot write arrays", step.places[0])
    return result, Pullback([*scalars, *steps], own, result)


def _whole(value: Any, what: str) -> Tile:
    tile = conversion.as_tile(value)
    if tile.dtype.kind is not Kind.FLOAT:
        raise CompileError(f"tw.vjp needs floats, but {what} is {tile}; convert it with .astype")
    return shapes.from_stored(shapes.stored(tile), tile.type)


def _learned(name: str, gradient: Any) -> "Handle":
    """The array of this name, once its gradient's array is seen to suit it."""
    known = active.builder().float_arrays()
    if name not in known:
        raise CompileError(f"the kernel has no float array {name!r}; it has {', '.join(known)}")
    handle, rank = known[name]
    is_array = isinstance(gradient, View) and not gradient.leading and gradient.ndim == rank
    if not is_array or gradient.dtype not in (dtypes.f32, dtypes.f16, dtypes.bf16):
        raise CompileError(
            f"the gradient of {name!r} needs a float array of {rank} axes, not {describe(gradient)}"
        )
    return handle
