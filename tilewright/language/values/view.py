"""Arrays in memory: subscripts become loads and stores, or gathers and scatters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.functions import along_axis, constructors, elementwise
from tilewright.language.values import conversion, dtypes, shapes, subscripts
from tilewright.language.values.affine import Affine
from tilewright.language.values.dtypes import DType, Type
from tilewright.language.values.tile import RunTimeValue, Shape, Tile, describe

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle

_FAR_BELOW = -(2**30)  # no tile that starts here reaches an array


@dataclass(frozen=True)
class Access:
    """A subscript, resolved."""

    shape: Shape  # of what is read or written
    starts: list[Tile]  # for each axis of the view: an i32 scalar, or a tile of `shape`
    slices: dict[int, int]  # from each axis of the view with a long slice, to its axis in `shape`
    steps: dict[int, int] = field(default_factory=dict)  # of those slices, where it is not 1

    @property
    def is_block(self) -> bool:
        return not self.steps and not any(start.shape for start in self.starts)

    def indices(self) -> list[Tile]:
        """For each axis of the view, the index of every element."""
        indices = list(self.starts)
        for view_axis, axis in self.slices.items():
            steps = constructors.arange(self.shape[axis])
            steps = steps * self.steps[view_axis] if view_axis in self.steps else steps
            indices[view_axis] += Tile(steps.handle, steps.dtype, self.shape, (axis,))
        return [shapes.broadcast(index, self.shape) for index in indices]

    def only_if(self, condition: Tile) -> "Access":
        """Otherwise every element is out of range."""
        access = Access(self.shape, self.indices(), {}) if 0 in self.steps else self
        first, *others = access.starts
        return replace(access, starts=[elementwise.where(condition, first, _FAR_BELOW), *others])


@dataclass(eq=False, repr=False)
class View(RunTimeValue):
    """An array that was passed to the kernel, or what is left of one after its first indices."""

    handle: "Handle"
    name: str
    dtype: DType
    sizes: tuple[int | None, ...]  # None is known only at run time
    leading: tuple[Tile, ...] = ()  # the indices so far, whose axes are not in `sizes`

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def shape(self) -> tuple[Tile | int, ...]:
        return tuple(self.size(axis) for axis in range(self.ndim))

    @property
    def _loaded(self) -> DType:
        return dtypes.i8 if self.dtype == dtypes.u8 else self.dtype

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return math.prod(self.shape)

    def size(self, axis: Any = None) -> Any:
        return self.shape if axis is None else self.length(range(self.ndim)[axis])

    def length(self, axis: int) -> Tile | int:
        if (size := self.sizes[axis]) is not None:
            return size
        axis += len(self.leading)
        [handle] = active.builder().emit("tile.dim", [self.handle], axis=axis)
        return Tile(handle, dtypes.i32, known_form=Affine.of((self.handle, axis)))

    def __repr__(self) -> str:
        if self.leading:
            given, rank = len(self.leading), len(self.leading) + self.ndim
            return f"the array `{self.name}` with {given} of its {rank} indices"
        return f"the array `{self.name}`"

    def __getitem__(self, key: Any) -> "Tile | View":
        entries = key if isinstance(key, tuple) else (key,)
        rest = self.sizes[len(entries) :]
        if None in rest and all(map(conversion.is_integer, entries)):
            # No tile can hold the other axes, so they wait for the next subscript: `x[i][j]`.
            indices = [self._index(entry, axis) for axis, entry in enumerate(entries)]
            return replace(self, sizes=rest, leading=(*self.leading, *indices))
        tile = self.read(self._resolve(key))
        return conversion.unsigned(tile) if self.dtype == dtypes.u8 else tile

    def __setitem__(self, key: Any, value: Any) -> None:
        access = self._resolve(key)
        self.write(access, self._storable(value, access.shape))

    def write(self, access: Access, tile: Tile) -> None:
        if not access.is_block:
            value, *indices = _each_element([tile, *access.indices()])
            active.builder().emit("tile.scatter", [value, self.handle, *indices])
            return
        operands = [shapes.stored(tile), self.handle, *(start.handle for start in access.starts)]
        active.builder().emit("tile.store", operands, dims=list(access.slices))

    def atomic(self, kind: str, key: Any, *values: Any) -> Tile:
        """`values` are the new ones, and then any that are compared."""
        access = self._resolve(key)
        return self.update(access, kind, [self._storable(x, access.shape) for x in values])

    def update(self, access: Access, kind: str, tiles: list[Tile]) -> Tile:
        tile, compared, *indices = _each_element([tiles[0], tiles[-1], *access.indices()])
        [old] = active.builder().emit(
            "tile.atomic", [tile, compared, self.handle, *indices], kind=kind
        )
        held = shapes.stored_type(Type(access.shape, self.dtype)).shape or (1,)
        return replace(
            shapes.from_whole(old, held, self.dtype).reshape(access.shape), is_incidental=True
        )

    def read(self, access: Access) -> Tile:
        if access.is_block:
            return self._load(access)
        if abs(step := access.steps.get(last := len(access.starts) - 1, 0)) in (1, 2):
            return self._read_every(access, last, step)
        indices, shape, axes = shapes.align(access.indices())
        if not axes:
            return self._load(Access(shape, [Tile(x, dtypes.i32) for x in indices], {}))
        results = [Type(shapes.along(shape, axes), self._loaded)]
        [handle] = active.builder().emit("tile.gather", [self.handle, *indices], results)
        return Tile(handle, self._loaded, shape, axes)

    def _read_every(self, access: Access, view_axis: int, step: int) -> Tile:
        """Whole rows come in wide loads, which is worth reading some elements in vain."""
        axis, starts = access.slices[view_axis], list(access.starts)
        length = access.shape[axis] * abs(step)
        first = starts[view_axis].form.constant % step if step > 0 else length - 1
        starts[view_axis] -= first
        steps = {k: x for k, x in access.steps.items() if k != view_axis}
        shape = along_axis.with_length(access.shape, axis, length)
        starts = [along_axis.take(x, axis, length) if x.shape else x for x in starts]
        rows = self.read(Access(shape, starts, access.slices, steps))
        return along_axis.take(rows, axis, access.shape[axis], start=first, step=step)

    def _load(self, access: Access) -> Tile:
        builder = active.builder()
        type_ = Type(access.shape, self._loaded)
        operands = [self.handle, *(start.handle for start in access.starts)]
        results = [shapes.stored_type(type_)]
        [handle] = builder.emit("tile.load", operands, results, dims=list(access.slices))
        if access.shape:
            return shapes.from_stored(handle, type_)
        recipe = (self.handle, builder.memory_version, *(start.form for start in access.starts))
        return Tile(handle, type_.dtype, known_form=Affine.of(builder.symbol(recipe, handle)))

    def _storable(self, value: Any, shape: Shape) -> Tile:
        if conversion.dtype_of(value) == dtypes.f4e2m1 and self.dtype.kind < dtypes.Kind.FLOAT:
            raise CompileError(
                f"{self} holds {self.dtype}, not {dtypes.f4e2m1}; pack the codes with "
                f"tw.bitcast(x, {self.name}.dtype)"
            )
        if conversion.dtype_of(value).kind > self.dtype.kind:
            raise CompileError(
                f"storing {describe(value)} in {self}, which holds {self.dtype}, would lose "
                f"information; convert it with .astype({self.name}.dtype)"
            )
        if self.dtype == dtypes.u8:
            return shapes.broadcast(conversion.low_bytes(value), shape)
        return shapes.broadcast(conversion.convert(value, self.dtype), shape)

    def _index(self, entry: Any, axis: int) -> Tile:
        """`axis` counts those that have no index yet."""
        index = conversion.as_index(entry, f"an index into `{self.name}`")
        if index.handle.sign:
            return index
        if not isinstance(entry, Tile):
            return self._from_end(entry, axis) if entry < 0 else index
        if not active.builder().wraps_indices:
            return index
        return elementwise.where(index < 0, index + self.size(axis), index)

    def _from_end(self, number: int, axis: int) -> Tile:
        if not active.builder().wraps_indices:
            raise CompileError(
                f"{number} does not count from the end of {self}, since a negative index is out "
                f"of range in a kernel; write `{self.name}.shape[{axis}] - {-number}`, or index "
                "under `with tw.wrapping():`"
            )
        return conversion.as_tile(self.size(axis) + number)

    def _span(self, entry: slice, axis: int) -> subscripts.Span:
        start, stop, step = entry.start, entry.stop, subscripts.step_of(entry)
        # From below 0 to above it is a tile with a halo, which has no meaning in NumPy.
        if step < 0:
            start, stop = (self._from_end(x, axis) if _is_negative(x) else x for x in (start, stop))
            start, stop = (
                self.size(axis) - 1 if start is None else start,
                -1 if stop is None else stop,
            )
        elif _is_negative(start) and (stop is None or _is_negative(stop)):
            first = self._from_end(start, axis)
            start, stop = first, first + ((stop or 0) - start)
        start, stop = 0 if start is None else start, self.size(axis) if stop is None else stop
        what = f"the slice of axis {len(self.leading) + axis} of `{self.name}`"
        return subscripts.run_time_span(start, stop, step, what)

    def _resolve(self, key: Any) -> Access:
        entries = shapes.expand_key(key, self.ndim, self)
        starts = list(self.leading)
        # For each axis that a slice or None makes: its length and the view's axis, if any.
        made: list[tuple[int, int | None]] = []
        steps: dict[int, int] = {}
        for entry in entries:
            axis = len(starts)
            if entry is None:
                made.append((1, None))
            elif isinstance(entry, slice):
                start, length, step = self._span(entry, axis - len(self.leading))
                made.append((length, axis))
                starts.append(conversion.as_tile(start))
                steps |= {axis: step} if step != 1 and length > 1 else {}
            else:
                starts.append(self._index(entry, axis - len(self.leading)))

        gathered = shapes.common_shape(starts) if starts else ()
        # In NumPy a scalar in an earlier subscript, as in `x[b][:N, rows]`, has no say in this.
        earlier = self.leading if any(x.shape for x in self.leading) else ()
        position = subscripts.position_of_gathered_axes([*earlier, *entries])
        trailing = (1,) * (len(made) - position)
        made[position:position] = [(length, None) for length in gathered]
        shape = tuple(length for length, _ in made)
        return Access(
            shape,
            [
                shapes.broadcast(x.reshape(x.shape + trailing), shape) if x.shape else x
                for x in starts
            ],
            {axis: k for k, (length, axis) in enumerate(made) if axis is not None and length > 1},
            steps,
        )


def _each_element(tiles: Sequence[Tile]) -> list["Handle"]:
    """For a scatter or an atomic, which take no scalars."""
    if shapes.long_axes(tiles[0].shape):
        return list(map(shapes.stored, tiles))
    return [shapes.whole(shapes.broadcast(x, (1,))) for x in tiles]


def _is_negative(bound: Any) -> bool:
    return not isinstance(bound, Tile) and conversion.is_integer(bound) and bound < 0
