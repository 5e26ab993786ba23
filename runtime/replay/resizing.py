"""Plans for sizes that no call has had, from a plan for other sizes.

A recorded call is rehearsed: it runs again on arrays whose changing sizes are traced, and nothing
is allocated or launched. If that asks for just what the recording holds, the trace gives the
allocations and words of every call that passes its guards.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.runtime import arrays, specialise
from tilewright.runtime.arrays import Array, describe
from tilewright.runtime.replay import call_keys
from tilewright.runtime.replay.plans import Plan, Unplannable, bases_of, hazards_of, scalar_word
from tilewright.runtime.replay.sizes import Hashed, Size, Trace, has_size, value_of
from tilewright.runtime.replay.tape import RUNNING, KernelCall, Launch, Rehearsal, Tape
from tilewright.runtime.signature import first_words
from tilewright.runtime.variables import setting

_Held = tuple[Any, Array, bool]  # a tensor within an argument, its stand-in, and if that is a mod


class Recording(NamedTuple):
    """A call, and what it did."""

    function: Callable[..., Any]
    positional: Sequence[Any]
    named: Mapping[str, Any]
    tensors: Sequence[Any]
    mods: Sequence[Any]  # the functions that it only passes on to kernels
    tape: Tape


def sizes_of(tensors: Sequence[Any]) -> list[int]:
    sizes: list[int] = []
    for x in tensors:
        sizes += x.shape
        sizes += x.stride()
    return sizes


class Resizable(NamedTuple):
    plan: Plan
    changes: Callable[[Sequence[int]], Any]

    def at(self, sizes: Sequence[int]) -> Plan | None:
        try:
            changes = self.changes(sizes)
            return changes and self.plan.resized(*changes)
        except (ArithmeticError, ValueError, Error):  # the ordinary call meets it too, and says why
            return None


def resizable(plan: Plan, recording: Recording, changing: Collection[int]) -> Resizable | None:
    """For calls that differ in as many of the `changing` places of `sizes_of` as can be traced."""
    tape, sizes = recording.tape, sizes_of(recording.tensors)
    if len(tape.calls) < len(tape.launches) or not all(x.data_ptr() for x in recording.tensors):
        return None
    varying = {k for k in changing if sizes[k] > 1}  # most code has a case of its own for 0 and 1
    while varying:
        try:
            trace = Trace(sizes, varying)
            return Resizable(plan, trace.compiled(_rehearsed(recording, trace)))
        except Hashed as hashed:
            if varying.isdisjoint(hashed.sources):
                break
            varying -= hashed.sources
        except Exception:  # the call itself succeeded, so it only needs real tensors or numbers
            break
    return None


def _rehearsed(recording: Recording, trace: Trace) -> tuple[Any, ...]:
    """The operands of `Plan.resized`."""
    tape, tensors = recording.tape, recording.tensors
    given, held = _stand_ins(recording, trace)
    rehearsal = Rehearsal(addresses=[x.data_ptr() for x in tape.allocations])
    with setting(RUNNING, rehearsal):
        count = len(recording.positional)
        recording.function(*given[:count], **dict(zip(recording.named, given[count:])))
    captured = _captured(held, rehearsal)
    made = [(x.element, value_of(x.shape)) for x in rehearsal.allocations]
    _require(made == [(x.element, x.shape) for x in map(describe, tape.allocations)])
    _require(len(rehearsal.calls) == len(tape.launches))

    steps, hazards, known = [], list[Any](), [*tensors, *tape.allocations]
    for k, launch in enumerate(tape.launches):
        call, real = rehearsal.calls[k], tape.calls[k]
        _require(call.identity == real.identity and len(call.values) == len(real.values))
        values = [captured.get(id(x.owner), x) if type(x) is Array else x for x in call.values]
        values = _accepted(values, real, launch)
        bases = bases_of(launch, known)
        hazards += hazards_of(launch, values, bases, known, len(tensors))
        steps.append(_changes(values, launch, trace))
    return tuple(x.shape for x in rehearsal.allocations), tuple(steps), tuple(hazards)


def _stand_ins(recording: Recording, trace: Trace) -> tuple[list[Any], list[_Held]]:
    """The arguments with traced arrays for tensors, and the tensors that lie deeper."""
    inputs, tensors = iter(trace.inputs), iter(recording.tensors)

    def traced(tensor: Any) -> Array:
        _require(tensor is next(tensors, None))
        shape, strides = (tuple(next(inputs) for _ in tensor.shape) for _ in range(2))
        real = describe(tensor, lift_scalar=True)
        return dataclasses.replace(real, shape=shape, strides=strides, owner=None)

    given, held = [], []
    for value in (*recording.positional, *recording.named.values()):
        if arrays.is_tensor(value):
            array = traced(value)
            given.append(array if array.shape else value)
            continue
        is_mod, found = any(value is x for x in recording.mods), list[Any]()
        call_keys.walk([value], [], found, [], [], [] if is_mod else None)
        given.append(value)
        held += [(x, traced(x), is_mod) for x in found]
    _require(next(tensors, None) is None)
    return given, held


def _captured(held: Sequence[_Held], rehearsal: Rehearsal) -> dict[int, Array]:
    """Traced arrays for the tensors that only kernels saw. The others' sizes must not change."""
    captured, owners = {}, [id(x) for x, *_ in held]
    for tensor, array, is_mod in held:
        is_unseen = is_mod and not rehearsal.has_opened_mods and owners.count(id(tensor)) == 1
        if is_unseen and array.shape:
            captured[id(tensor)] = describe(array)
        else:
            _require((array.shape, array.strides) == (tuple(tensor.shape), tensor.stride()))
    return captured


def _accepted(values: Sequence[Any], real: KernelCall, launch: Launch) -> list[Any]:
    """Trace all that chose the launch's code and checked its arguments, but for the grid."""
    # Numbers that functions capture may follow the values.
    plain = [x if type(x) is Array else value_of(x) for x in values]
    accepted = real.artifact.signature.accept(plain)
    for value, mine, theirs, parameter in zip(values, accepted, launch.accepted, launch.parameters):
        if type(value) is Array:
            wanted = specialise.parameter_for("", value, None, True)
            _require((wanted.strides, wanted.aligned) == (parameter.strides, parameter.aligned))
            _require(mine.address == theirs.address)
            _require(value_of((mine.shape, mine.strides)) == (theirs.shape, theirs.strides))
        else:
            _require(mine.tobytes() == theirs.tobytes())
    for each in values, accepted:
        _require(not any(specialise.out_of_reach(real.artifact.code, each)))
    return [x if type(x) is Array else given for x, given in zip(accepted, values)]


def _changes(values: Sequence[Any], launch: Launch, trace: Trace) -> tuple[Any, ...]:
    """The launch's words and views that depend on the sizes, each with its place."""

    def words() -> Iterator[tuple[int, Any]]:
        for start, x, parameter in zip(first_words(launch.accepted), values, launch.parameters):
            if type(x) is Array:
                yield from enumerate((*x.shape, *x.strides), start + 1)
            elif type(x) is Size:
                word = scalar_word(x.value, parameter)
                yield start, trace.step("{}({}, {})", word, scalar_word, x, parameter)

    views = ((i, x.shape, x.strides) for i, x in enumerate(values) if type(x) is Array)
    return tuple(filter(has_size, words())), tuple(filter(has_size, views))


def _require(condition: bool) -> None:
    if not condition:
        raise Unplannable
