"""An array that a run-time branch or loop has chosen among several.

Tile IR names its views, so each access goes to all of them, and is out of range in all but one.
That costs no memory traffic, and keeps the loads where a pipeline can fetch them early.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.language.functions import elementwise
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.tile import Tile
from tilewright.language.values.view import Access, View

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle


class Choice(NamedTuple):
    """Stands where a tile has its `Type`. What is carried is the chosen argument's number."""

    views: tuple[View, ...]

    @staticmethod
    def between(a: Any, b: Any) -> "Choice | None":
        if not all(isinstance(x, View) and not x.leading for x in (a, b)):
            return None
        views = {_number(x): x for each in (a, b) for x in getattr(each, "views", [each])}
        is_alike = (a.dtype, a.ndim) == (b.dtype, b.ndim)
        return Choice(tuple(views[x] for x in sorted(views))) if is_alike else None

    def chosen_by(self, handle: "Handle") -> "ChosenView":
        first, name = self.views[0], " or ".join(x.name for x in self.views)
        each_axis = zip(*(x.sizes for x in self.views))
        sizes = tuple(x[0] if len(set(x)) == 1 else None for x in each_axis)
        return ChosenView(handle, name, first.dtype, sizes, views=self.views)


def selector_of(view: View) -> "Handle":
    return view.handle if isinstance(view, ChosenView) else conversion.as_tile(_number(view)).handle


def _number(view: View) -> int:
    return view.handle.region.arguments.index(view.handle)


@dataclass(eq=False, repr=False)
class ChosenView(View):
    """Its `handle` is the selector."""

    views: tuple[View, ...] = ()

    def length(self, axis: int) -> Tile | int:
        whole = axis + len(self.leading)
        return self.sizes[axis] or self._pick(lambda view, _: view.size(whole))

    def read(self, access: Access) -> Tile:
        return self._pick(lambda view, holds: view.read(access.only_if(holds)))

    def write(self, access: Access, tile: Tile) -> None:
        for view, holds in self._options():
            view.write(access.only_if(holds), tile)

    def update(self, access: Access, kind: str, tiles: list[Tile]) -> Tile:
        old = self._pick(lambda view, holds: view.update(access.only_if(holds), kind, tiles))
        return replace(old, is_incidental=True)

    def _options(self) -> Iterator[tuple[View, Tile]]:
        return ((x, Tile(self.handle, dtypes.i32) == _number(x)) for x in self.views)

    def _pick(self, value_of: Callable[[View, Tile], Any]) -> Any:
        (_, picked), *rest = ((holds, value_of(view, holds)) for view, holds in self._options())
        for holds, value in rest:
            picked = elementwise.where(holds, value, picked)
        return picked
