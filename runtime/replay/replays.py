"""Repeating a call's allocations and launches without the Python that chose them.

The first call with a key only marks it as seen, so a seed or a length that never returns costs no
recording and evicts no plan. The second is recorded, and later ones are replayed. While the newest
plan has been replayed, as each new length is by a model's later layers, the first is recorded.
Calls whose keys differ only in sizes are a family. Once its sizes keep changing, a recording is
made resizable, and gives the plans for new ones.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from tilewright.errors import Error
from tilewright.runtime.arrays import HOST, describe
from tilewright.runtime.devices import gpus
from tilewright.runtime.replay import resizing
from tilewright.runtime.replay.call_keys import Unkeyable, walk
from tilewright.runtime.replay.plans import MISSED, Plan, Unplannable
from tilewright.runtime.replay.tape import PINNED, RELIED_ON, RUNNING, Condition, Tape, conditions
from tilewright.runtime.variables import setting

_MAX_PLANS = 256  # of one function
_MAX_SEEN = 4096
_MAX_CHOICES = 16  # plans with one key, for captured numbers that need different code
_MAX_RESIZABLE = 48  # plans of one family
# A rehearsal costs as much as a dozen ordinary calls, so a family earns its next by being called.
_REHEARSAL, _FOR_A_MISS, _FOR_A_HIT, _MOST_CREDIT = 64, 1, 8, 1024
_CHANGES_BEFORE_REHEARSAL = 2

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Recorded = tuple[Plan, tuple[Condition, ...]]

_generation = 0


def forget() -> None:
    """Outdate every plan, because a call may now choose other kernels."""
    global _generation
    _generation += 1


def replayed(function: Callable[_P, _R], mods: Collection[str] = ()) -> Callable[_P, _R]:
    """Make repeated calls on PyTorch's GPU tensors cheap.

    The function must act on its arrays only by launching kernels, get new ones only from
    `arrays.empty`, and decide nothing from an address but its alignment. Autograd belongs outside.
    Of its keyword arguments, it may only pass the `mods` on, as kernels' positional arguments.
    """
    replays = Replays(mods=mods)

    @functools.wraps(function)
    def call(*positional: _P.args, **named: _P.kwargs) -> _R:
        return replays.call(function, positional, named)

    return call


class _Family:
    """What is known of the calls that differ only in their tensors' shapes and strides."""

    def __init__(self, sizes: list[int]) -> None:
        self.plans: tuple[tuple[resizing.Resizable, tuple[Condition, ...]], ...] = ()
        self.changing: frozenset[int] = frozenset()  # places among the sizes
        self._sizes, self._changes, self._credit = sizes, 0, _MOST_CREDIT

    def plans_at(self, sizes: list[int]) -> Iterator[_Recorded]:
        for k, (resizable, relied_on) in enumerate(plans := self.plans):
            if plan := resizable.at(sizes):
                self._credit = min(self._credit + _FOR_A_HIT, _MOST_CREDIT)
                if k:
                    self.plans = plans[k], *plans[:k], *plans[k + 1 :]
                yield plan, relied_on

    def wants_rehearsal(self, sizes: list[int]) -> bool:
        """Of a call that none of the plans serves."""
        if sizes == self._sizes:
            return False
        self.changing |= {k for k, (a, b) in enumerate(zip(sizes, self._sizes)) if a != b}
        self._sizes, self._changes = sizes, self._changes + 1
        self._credit += _FOR_A_MISS
        if self._changes < _CHANGES_BEFORE_REHEARSAL or self._credit < _REHEARSAL:
            return False
        self._credit -= _REHEARSAL
        return True


class Replays:
    """The plans of one function. Threads may share it: at worst they record a key twice.

    A function that `is_kernel` makes one launch, whose first scalars are the numbers among its
    positional arguments. Those may change from call to call, and so may the numbers that its
    positional arguments or its `mods` capture. All other numbers are in the key. Its `constants`
    name its compile-time arguments.
    """

    def __init__(
        self,
        *,
        is_kernel: bool = False,
        mods: Collection[str] = (),
        constants: Collection[str] = (),
    ) -> None:
        self._is_kernel, self._mods, self._constants = is_kernel, frozenset(mods), constants
        self._plans: dict[Hashable, tuple[_Recorded, ...]] = {}  # none if it cannot be replayed
        self._seen: set[int] = set()
        self._newest: Plan | None = None
        self._families: dict[Hashable, _Family] = {}

    def call(
        self,
        function: Callable[..., Any],
        positional: Sequence[Any],
        named: Mapping[str, Any],
        state: Hashable = None,
    ) -> Any:
        """Call the function or replay it. `state` is whatever else decides what it does."""
        if RUNNING.get():  # an outer recording must see every launch
            return function(*positional, **named)
        parts: list[Hashable] = [_generation, gpus.CHOSEN_TARGET.get(), PINNED.get(), state]
        try:
            tensors, addresses, numbers, functions = self._taken_apart(positional, named, parts)
        except (Unkeyable, RuntimeError):
            tensors = []
        if not tensors:
            return function(*positional, **named)

        key = tuple(parts)
        recorded = self._plans.get(key)
        captured = [x for _, x in functions] if functions else None
        family = last_scalars = None
        for found in recorded or ():
            if not captured or (last_scalars := found[0].last_scalars(captured)) is not None:
                break
        else:
            if recorded == ():
                return function(*positional, **named)
            family = self._family(key, len(tensors), sizes := resizing.sizes_of(tensors))
            for found in family.plans_at(sizes):
                if not captured or (last_scalars := found[0].last_scalars(captured)) is not None:
                    if self._will_return(key):
                        self._keep(key, found)
                    break
            else:
                rehearses = family.wants_rehearsal(sizes)
                if not (rehearses or recorded or self._will_return(key)):
                    return function(*positional, **named)
                mods = [x for x, _ in functions]
                call = resizing.Recording(function, positional, named, tensors, mods, Tape())
                return self._record(key, call, numbers or (), family if rehearses else None)

        plan, relied_on = found
        plan.has_returned = family is None
        for condition in relied_on:
            if not condition.hold():
                self._plans.pop(key, None)
                if family:
                    family.plans = tuple(x for x in family.plans if condition not in x[1])
                return function(*positional, **named)
        if relied_on and (outer := RELIED_ON.get()) is not None:
            outer += relied_on
        result = plan.run(tensors, addresses, numbers or (), last_scalars or {})
        return function(*positional, **named) if result is MISSED else result

    def _taken_apart(
        self, positional: Sequence[Any], named: Mapping[str, Any], key: list[Hashable]
    ) -> tuple[list[Any], list[int], list[Any] | None, list[tuple[Any, list[Any]]]]:
        """Completes the key. Gives the tensors, their addresses, the numbers and the functions."""
        tensors: list[Any] = []
        addresses: list[int] = []
        functions: list[tuple[Any, list[Any]]] = []
        numbers: list[Any] | None = [] if self._is_kernel else None
        walk(positional, key, tensors, addresses, numbers, functions if self._is_kernel else None)
        if named:
            key.append(tuple(named))
        if self._mods.isdisjoint(named):
            walk(named.values(), key, tensors, addresses, None)
        else:
            for name, value in named.items():
                own = functions if name in self._mods else None
                walk([value], key, tensors, addresses, None, own)
        # A recording cannot tell apart arguments that start at one address, or are one tensor.
        if len(set(addresses)) < len(addresses):
            identities = list(map(id, tensors))
            key.append((*map(addresses.index, addresses), *map(identities.index, identities)))
        for x in tensors:
            key += x.shape, x.is_contiguous() or x.stride()  # which is three times as slow
        return tensors, addresses, numbers, functions

    def _family(self, key: tuple[Any, ...], tensors: int, sizes: list[int]) -> _Family:
        """A key ends with each tensor's shape and strides."""
        name = key[: -2 * tensors], *map(len, key[-2 * tensors :: 2])
        if (family := self._families.get(name)) is None:
            if len(self._families) >= _MAX_PLANS:
                useful = [x for x in list(self._families.items()) if x[1].plans]
                self._families = dict(useful[-_MAX_PLANS // 2 :])
            family = self._families[name] = _Family(sizes)
        return family

    def _will_return(self, key: Hashable) -> bool:
        if (self._newest and self._newest.has_returned) or (digest := hash(key)) in self._seen:
            return True
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen.add(digest)
        return False

    def _record(
        self,
        key: Hashable,
        call: resizing.Recording,
        numbers: Sequence[Any],
        family: _Family | None,
    ) -> Any:
        """With a `family`, the recording is also rehearsed for it."""
        with setting(RUNNING, call.tape), conditions() as read:
            result = call.function(*call.positional, **call.named)
        relied_on = tuple(dict.fromkeys(read))
        # A build may read what a compile-time tensor holds, which is in no key.
        held: list[Any] = []
        walk([x for name, x in call.named.items() if name in self._constants], [], held, [], None)
        has_integers = not all(isinstance(x, float) for x in numbers)
        is_repeatable = not held and (call.tape.holds_for_any_integer or not has_integers)
        plan = _planned(call.tape, call.tensors, call.mods, result) if is_repeatable else None
        self._keep(key, (plan, relied_on) if plan else None)
        if plan and family and (resizable := resizing.resizable(plan, call, family.changing)):
            family.plans = ((resizable, relied_on), *family.plans)[:_MAX_RESIZABLE]
        return result

    def _keep(self, key: Hashable, new: _Recorded | None) -> None:
        if len(self._plans) >= _MAX_PLANS:
            for old in list(self._plans)[: _MAX_PLANS // 2]:
                self._plans.pop(old, None)
        self._newest = new[0] if new else None
        known = self._plans.get(key, ())
        self._plans[key] = (new, *known)[:_MAX_CHOICES] if new else known


def _planned(
    tape: Tape, tensors: Sequence[Any], functions: Sequence[Any], result: Any
) -> Plan | None:
    try:
        # On the host, an op may check what its arrays hold, and a kernel may be simulated.
        if any(describe(x, lift_scalar=True).device == HOST for x in tensors):
            return None
        return Plan(tape, tensors, functions, result)
    except (Error, Unplannable):
        return None
