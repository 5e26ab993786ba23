"""A tape with each address as an offset from an argument or an allocation, ready to run again."""

import array
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.runtime import arrays, autograd, elements, specialise
from tilewright.runtime.arrays import Array
from tilewright.runtime.grids import Grid
from tilewright.runtime.replay.sizes import value_of
from tilewright.runtime.replay.tape import Formulas, Launch, Tape
from tilewright.runtime.signature import Parameter, first_words

MISSED = object()  # in the place of a result: nothing was launched


class Unplannable(Exception):
    """The call depended on something that its key does not cover."""


class _Step(NamedTuple):
    launch: Callable[[Sequence[Any], bytes, int], None]
    device: arrays.Device
    views: Sequence[Any]  # for their shapes and strides; they keep nothing alive
    words: array.array
    moves: Sequence[tuple[int, int, int]]  # a word, the array that it points into, and how far
    scalars: Sequence[tuple[int, Parameter]]
    grid: Grid


# Two arguments of a launch that writes one of them, the open range of distances at which they
# overlap, and whether they did. Which code is right depends on that.
_Hazard = tuple[int, int, int, int, bool]


class Plan:
    """Arrays are numbered: the call's tensors, then what it allocates. It holds none of them."""

    def __init__(
        self, tape: Tape, tensors: Sequence[Any], functions: Sequence[Any], result: Any
    ) -> None:
        torch = sys.modules["torch"]
        self._shapes: Sequence[Any] = [x.shape for x in tape.allocations]
        self._kinds = [(x.dtype, x.device) for x in tape.allocations]
        self._empty, self._tensor_type, self.has_returned = torch.empty, torch.Tensor, False
        self._steps: list[_Step] = []
        self._hazards: Collection[_Hazard] = ()
        self._writes: list[tuple[str, list[int]]] = []  # a kernel, and the arguments that it writes
        for launch in tape.launches:
            self._add(launch, [*tensors, *tape.allocations], len(tensors))
        if len({step.device for step in self._steps}) > 1:
            raise Unplannable
        self._formulas = _formulas(tape, functions)
        self._result = _builder(result, [*tensors, *tape.allocations])
        bases = {base for step in self._steps for _, base, _ in step.moves if base < len(tensors)}
        used = {x.data_ptr() for x in [*tape.models, *(tensors[base] for base in bases)]}
        if not used.issuperset(x.data_ptr() for x in tensors):
            raise Unplannable  # a compile-time argument holds one, and may have read it

    def resized(
        self, shapes: Sequence[Any], changes: Sequence[Any], hazards: Collection[_Hazard]
    ) -> "Plan":
        """A copy with other allocations, and for each launch some other words and views."""
        other = object.__new__(Plan)
        vars(other).update(vars(self))
        other._shapes, other._hazards, other._steps = shapes, hazards, []
        for step, (new_words, new_views) in zip(self._steps, changes):
            words, views = step.words[:], list(step.views)
            for word, value in new_words:
                words[word] = value
            for i, shape, strides in new_views:
                views[i] = Array(0, shape, strides, views[i].element, step.device, False, None)
            step.grid.check(words)
            other._steps.append(_Step(step.launch, step.device, views, words, *step[4:]))
        return other

    def last_scalars(self, captured: Sequence[list[Any]]) -> dict[int, Sequence[Any]] | None:
        """By launch, from each function's numbers. None if some launch needs other code."""
        found = {}
        for launch, positions, formulas in self._formulas:
            if (scalars := formulas([x for k in positions for x in captured[k]])) is None:
                return None
            if scalars:
                found[launch] = scalars
        return found

    def run(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        numbers: Sequence[Any],
        last_scalars: Mapping[int, Sequence[Any]],
    ) -> Any:
        """`numbers` take the places of each launch's first scalars."""
        for i, j, low, high, overlapped in self._hazards:
            if (low < addresses[i] - addresses[j] < high) != overlapped:
                return MISSED
        made = list(tensors)
        for shape, (dtype, place) in zip(self._shapes, self._kinds):
            made.append(fresh := self._empty(size=shape, dtype=dtype, device=place))
            if type(fresh) is not self._tensor_type:  # a mode of PyTorch's has stepped in
                return MISSED
            addresses.append(fresh.data_ptr())
        stream = arrays.current_stream(self._steps[0].device) if self._steps else 0
        for k, (launch, _, views, recorded, moves, scalars, grid) in enumerate(self._steps):
            words = recorded[:]
            for word, base, offset in moves:
                words[word] = addresses[base] + offset
            if numbers or k in last_scalars:
                for number, (word, parameter) in zip(numbers, scalars):
                    words[word] = scalar_word(number, parameter)
                for scalar, (word, _) in zip(last_scalars.get(k, ())[::-1], scalars[::-1]):
                    words[word] = int.from_bytes(scalar.tobytes(), sys.byteorder)
                grid.check(words)
            launch(views, words.tobytes(), stream)
        for kernel, written in self._writes:
            autograd.note_writes(kernel, [tensors[i] for i in written], tensors)
        return self._result(made)

    def _add(self, launch: Launch, known: Sequence[Any], arguments: int) -> None:
        values, starts = launch.accepted, first_words(launch.accepted)
        bases = bases_of(launch, known)
        origins = {i: known[base].data_ptr() for i, base in bases.items()}
        moves = [(starts[i], base, values[i].address - origins[i]) for i, base in bases.items()]
        scalars = [(at, x) for at, x in zip(starts, launch.parameters) if x.shape is None]
        views = [x.disowned() if type(x) is Array else x for x in values]
        words = array.array("Q", launch.words)
        step = _Step(launch.kernel.launch, launch.device, views, words, moves, scalars, launch.grid)
        self._steps.append(step)
        written = [x for i, x in bases.items() if x < arguments and launch.parameters[i].written]
        if written:
            self._writes.append((launch.grid.kernel, written))
        self._hazards = {*self._hazards, *hazards_of(launch, values, bases, known, arguments)}


def scalar_word(number: Any, parameter: Parameter) -> int:
    scalar = elements.scalar(number, parameter.element, parameter.name)
    return int.from_bytes(scalar.tobytes(), sys.byteorder)


def bases_of(launch: Launch, known: Sequence[Any]) -> dict[int, int]:
    return {i: _base(x, known) for i, x in enumerate(launch.accepted) if type(x) is Array}


def hazards_of(
    launch: Launch,
    values: Sequence[Any],
    bases: Mapping[int, int],
    known: Sequence[Any],
    arguments: int,
) -> Iterator[_Hazard]:
    """Only arguments can overlap, and two views of one allocation."""
    for i, j in _pairs_with_a_writer(launch.parameters):
        if max(bases[i], bases[j]) < arguments or bases[i] == bases[j]:
            origin, other_origin = (known[bases[x]].data_ptr() for x in (i, j))
            start, stop = (end - origin for end in values[i].byte_range())
            other_start, other_stop = (end - other_origin for end in values[j].byte_range())
            low, high = other_start - stop, other_stop - start
            overlapped = value_of(low) < origin - other_origin < value_of(high)
            pair = (0, 0) if bases[i] == bases[j] else (bases[i], bases[j])  # 0 apart in any call
            yield *pair, low, high, overlapped


def _formulas(tape: Tape, functions: Sequence[Any]) -> list[tuple[int, list[int], Formulas]]:
    """Each launch that takes functions, their places among the call's, and its formulas."""
    if not functions:  # then the key has all that the launches' own capture
        return []
    places = {id(function): k for k, function in enumerate(functions)}
    found = [
        (launch, [places.get(id(x), -1) for x in own], formulas)
        for launch, (own, formulas) in tape.captures.items()
    ]
    if {k for _, own, _ in found for k in own} != set(range(len(functions))):
        raise Unplannable
    if any(len(set(own)) < len(own) for _, own, _ in found):
        raise Unplannable  # another call may have two functions there
    return found


@functools.lru_cache(maxsize=256)
def _pairs_with_a_writer(parameters: Sequence[Parameter]) -> list[tuple[int, int]]:
    return specialise.hazards([dataclasses.replace(x, alias=None) for x in parameters])


def _base(view: Array, known: Sequence[Any]) -> int:
    """The array that a view was taken from. One with no axes may have been reshaped first."""
    for base, tensor in enumerate(known):
        if tensor is view.owner:
            return base
    for base, tensor in enumerate(known):
        if not tensor.ndim and tensor.data_ptr() == view.address:
            return base
    raise Unplannable


def _builder(result: Any, known: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """A function that makes the same result from another call's arrays."""
    for position, tensor in enumerate(known):
        if tensor is result:
            return operator.itemgetter(position)
    if result is None or type(result) is str:
        return lambda _: result
    kind = type(result)
    parts = [_builder(part, known) for part in _fields(result)]
    if kind is tuple:
        return lambda made: tuple([part(made) for part in parts])
    return lambda made: kind(*[part(made) for part in parts])


def _fields(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple):
        return iter(result)
    if dataclasses.is_dataclass(result):
        return (getattr(result, field.name) for field in dataclasses.fields(result))
    raise Unplannable
