"""Run-time branches and loops: which variables flow out of them, and with which types."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.language import active, limits, remedies, trees
from tilewright.language.evaluator import tracked
from tilewright.language.evaluator.frame import Build, Frame
from tilewright.language.evaluator.scope import Unusable
from tilewright.language.functions.ranges import Range
from tilewright.language.guards import contents
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.chosen_views import Choice, ChosenView, selector_of
from tilewright.language.values.dtypes import Type
from tilewright.language.values.tile import NoResult, RunTimeValue, Tile, describe, is_incidental

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle, Region

Variables = dict[str, Any]
Slot = tuple[str, int]  # a variable, and the position of a leaf in its value
SlotType = Type | Choice

_OUTCOME, _HAS_RETURNED = "the result", "has returned"  # names that no variable can have


def truth(build: Build, value: Any) -> Tile | bool:
    """A condition: a Python bool if it is known now, else a boolean scalar."""
    if not isinstance(value, RunTimeValue):
        return tracked.truth(build, value)
    if isinstance(value, NoResult):
        value.refuse()
    if not isinstance(value, Tile) or value.shape:
        raise CompileError(
            f"a condition must be a scalar, not {value}{remedies.for_condition(value)}"
        )
    return value.astype(dtypes.boolean)


@dataclass(frozen=True)
class Returned:
    """A function's result. With `when`, the function has returned only if that holds."""

    value: Any
    when: Tile | None = None


Side = Callable[[], Returned | None]


def choose(condition: Tile | bool, frame: Frame, *sides: Callable[[], Any]) -> Any:
    """The value of the first side if the condition holds, else that of the second."""
    if isinstance(condition, bool):
        return sides[not condition]()
    outcome = branch(condition, frame, *(lambda side=side: Returned(side()) for side in sides))
    assert outcome is not None
    return outcome.value


def branch(condition: Tile, frame: Frame, *sides: Side) -> Returned | None:
    """Build a run-time `if`, and merge the variables and the results that its sides leave."""
    builder, scope = active.builder(), frame.scope
    before, line = scope.variables, builder.places[0].line
    regions, left, results = [builder.new_region() for _ in sides], [], []
    for region, side in zip(regions, sides):
        scope.variables = dict(before)
        with builder.inside(region), frame.build.changes.region(scope):
            results.append(side())
        left.append(scope.variables)
    scope.variables = before

    goes_on = [x is None or x.when is not None for x in results]
    outcomes = _either([x if alive else None for x, alive in zip(left, goes_on)])
    if any(results):
        values = _either([{_OUTCOME: x.value} if x else None for x in results])
        first, second = (x[_OUTCOME] for x in values)
        if (is_incidental(first) or is_incidental(second)) and _join(first, second) is None:
            values = [{_OUTCOME: NoResult()}] * 2
        for outcome, value, result in zip(outcomes, values, results):
            has_returned = result is not None and (True if result.when is None else result.when)
            outcome |= {**value, _HAS_RETURNED: has_returned}
    merged, slots = _merge(outcomes[0], outcomes[1], line)
    for region, outcome in zip(regions, outcomes):
        _yield(region, outcome, slots)
    merged = _replace(merged, slots, builder.branch(condition.handle, _stored(slots), regions))

    _freeze_aliases(frame, outcomes, merged, line)
    value, when = merged.pop(_OUTCOME, None), merged.pop(_HAS_RETURNED, False)
    if isinstance(value, Unusable):
        raise CompileError(f"{_OUTCOME} {value.reason}")
    scope.variables = merged if any(goes_on) else before
    return None if when is False else Returned(value, None if when is True else when)


@dataclass(frozen=True)
class _Unread:
    """Stands, on a side of a branch that nobody reads, for a tile that the other side made."""

    type: SlotType


def _either(sides: list[Variables | None]) -> list[Variables]:
    """Both sides' values, where a side that is None takes any that fit the other's."""

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Tile | ChosenView) or active.builder().can_use(leaf.handle):
            return leaf
        return _Unread(leaf.type if isinstance(leaf, Tile) else Choice(leaf.views))

    other = next((x for x in sides if x is not None), {})
    return [
        dict(side)
        if side is not None
        else {k: trees.rebuild(x, map(stand_in, trees.leaves(x))) for k, x in other.items()}
        for side in sides
    ]


def _merge(
    first: Variables, second: Variables, line: int
) -> tuple[Variables, dict[Slot, SlotType]]:
    merged, slots = first | second, dict[Slot, SlotType]()
    for name in merged:
        if name not in first or name not in second:
            merged[name] = Unusable(
                f"is assigned on only one side of the run-time branch at line {line}; "
                "give it a value before the branch"
            )
        elif unusable := [x for x in (first[name], second[name]) if isinstance(x, Unusable)]:
            merged[name] = unusable[0]
        elif (types := _join(first[name], second[name])) is None:
            merged[name] = Unusable(
                f"is {describe(first[name])} on one side of the run-time branch at line {line} "
                f"and {describe(second[name])} on the other"
                + remedies.for_mismatch(first[name], second[name])
            )
        else:
            slots |= {(name, position): type_ for position, type_ in types.items()}
    return merged, slots


def run_loop(bounds: Range, frame: Frame, names: list[str], body: Callable[[Tile], Any]) -> None:
    """Build a run-time loop whose body assigns `names`."""
    builder, scope = active.builder(), frame.scope
    if builder.region.loop_depth == limits.LOOP_DEPTH:
        raise CompileError(f"loops are nested more than {limits.LOOP_DEPTH} deep; merge some")
    rising, index_at = bounds.counter()
    operands = [bound.handle for bound in rising]

    def iterate(counter: Tile) -> None:
        counter.handle.sign = operands[0].sign
        with frame.build.changes.region(scope):
            body(index_at(counter))

    loop = _Loop(frame, names, iterate)
    region = loop.settle()
    _yield(region, scope.variables, loop.slots)
    operands += _handles(loop.before, loop.slots)
    results = builder.loop(operands, _stored(loop.slots), region, dict(bounds.schedule))
    inner = Unusable(
        f"is assigned only inside the run-time loop at line {loop.line}, which may never run; "
        "give it a value before the loop"
    )
    after = _replace(loop.before, loop.slots, results)
    _freeze_aliases(frame, [loop.before, scope.variables], after, loop.line)
    scope.variables = dict.fromkeys(scope.variables, inner) | after


def stop_if(condition: Tile | bool) -> None:
    """Make this iteration of the run-time loop its last."""
    active.builder().emit("tile.stop", [conversion.as_tile(condition).handle])


class _Loop:
    """Finds what a loop carries, by evaluating its body on a guess until the guess holds.

    The first guess is the run-time values that the body assigns. It is right unless a Python number
    changes, or an assignment turns out to be dead.
    """

    def __init__(self, frame: Frame, names: list[str], body: Callable[[Tile], Any]) -> None:
        self._scope, self._changes, self._body = frame.scope, frame.build.changes, body
        self.line = active.builder().places[0].line
        self.before = dict(frame.scope.variables)
        self._names = [name for name in names if name in self.before]
        self.slots: dict[Slot, SlotType] = {
            slot: x.type for slot, x in self._leaves().items() if isinstance(x, Tile)
        }

    def settle(self) -> "Region":
        """The loop's body, with the scope as that leaves it."""
        # Each leaf can start or stop being carried, and be promoted a few times.
        for _ in range(5 * len(self._leaves()) + len(self._names) + 1):
            region, entering = self._try_iteration()
            needed, lost = self._carried(entering, self._scope.variables)
            if needed != self.slots:
                self.slots = needed
            elif lost:
                self.before |= lost
                self.slots = {slot: x for slot, x in needed.items() if slot[0] not in lost}
            else:
                return region
        raise CompileError(
            "a variable's type keeps changing round this loop; start it with tw.full"
        )

    def _leaves(self) -> dict[Slot, Any]:
        return {
            (name, position): leaf
            for name in self._names
            for position, leaf in enumerate(trees.leaves(self.before[name]))
        }

    def _try_iteration(self) -> tuple["Region", Variables]:
        try:
            return self._iteration()
        except CompileError as error:
            # A number's first value may be to blame, as in a guarded `total / count`.
            numbers = {
                slot: Type((), conversion.dtype_of(leaf))
                for slot, leaf in self._leaves().items()
                if slot not in self.slots and dtypes.as_number(leaf) is not None
            }
            if not numbers or self._changes.is_spoiled:
                raise
            self.slots |= numbers
            with contextlib.suppress(CompileError):
                return self._iteration()
            raise error

    def _iteration(self) -> tuple["Region", Variables]:
        builder = active.builder()
        region = builder.new_region([Type((), dtypes.i32), *_stored(self.slots)], is_loop=True)
        counter, *carried = region.arguments
        entering = _replace(self.before, self.slots, carried)
        self._scope.variables = dict(entering)
        with builder.inside(region):
            self._body(Tile(counter, dtypes.i32))
        return region, entering

    def _carried(
        self, entering: Variables, leaving: Variables
    ) -> tuple[dict[Slot, SlotType], Variables]:
        """What the loop must carry, judging by one iteration, and the variables that it cannot."""
        slots: dict[Slot, SlotType] = {}
        lost: Variables = {}
        for name in self._names:
            first, new = self.before[name], leaving[name]
            if isinstance(first, Unusable):
                continue
            if (types := _types_round_loop(first, entering[name], new)) is not None:
                slots |= {(name, position): type_ for position, type_ in types.items()}
                continue
            # It stays as guessed for now, since it may come right once the others have.
            slots |= {slot: type_ for slot, type_ in self.slots.items() if slot[0] == name}
            lost[name] = (
                new
                if isinstance(new, Unusable)
                else Unusable(
                    f"is {describe(first)} before the run-time loop at line {self.line} "
                    f"and {describe(new)} after an iteration" + remedies.for_mismatch(first, new)
                )
            )
        return slots, lost


def _types_round_loop(before: Any, entering: Any, leaving: Any) -> dict[int, SlotType] | None:
    if isinstance(leaving, Unusable) or trees.structure(before) != trees.structure(leaving):
        return None
    types = {}
    for position, (first, old, new) in enumerate(
        zip(*map(trees.leaves, (before, entering, leaving)))
    ):
        if isinstance(first, Tile) and (new is old or new is first):
            continue
        if _same(first, old) and _same(old, new):
            continue
        # A number gives way to the type that it gets inside; a run-time value does not.
        type_ = _common_type(first if isinstance(new, Tile) else old, new)
        if type_ is None or (isinstance(first, Tile) and type_ != first.type):
            return None
        types[position] = type_
    return types


def _join(a: Any, b: Any) -> dict[int, SlotType] | None:
    """The types of the leaves that differ; None if no run-time value could stand for both."""
    if a is b:
        return {}
    if trees.structure(a) != trees.structure(b):
        return None
    types = {}
    for position, (x, y) in enumerate(zip(trees.leaves(a), trees.leaves(b))):
        if not _same(x, y):
            if (type_ := _common_type(x, y)) is None:
                return None
            types[position] = type_
    return types


def _same(a: Any, b: Any) -> bool:
    # `repr` tells 0.0 from -0.0, and equates NaNs.
    return a is b or (
        type(a) is type(b) and (type(a) is str or isinstance(a, int | float)) and repr(a) == repr(b)
    )


def _common_type(a: Any, b: Any) -> SlotType | None:
    if unread := [x for x in (a, b) if isinstance(x, _Unread)]:
        return unread[0].type
    if any(not isinstance(x, Tile) and dtypes.as_number(x) is None for x in (a, b)):
        return Choice.between(a, b)
    types = {x.type for x in (a, b) if isinstance(x, Tile)}
    if len(types) > 1:
        return None
    return Type(types.pop().shape if types else (), conversion.common_dtype([a, b]))


def _freeze_aliases(frame: Frame, sides: list[Variables], merged: Variables, line: int) -> None:
    """A merged list stands for one of the originals, which Python would have chosen. So if an
    original still has another name, a change to either would not show in the other."""
    groups = [
        group
        for name, value in merged.items()
        if sides[0].get(name) is not sides[1].get(name)
        for group in zip(*map(trees.containers, (value, *(each.get(name) for each in sides))))
        if group[1] is not group[2]
    ]
    if not groups:
        return
    changes, reads = frame.build.changes, frame.build.reads
    replaced = None if _OUTCOME in merged else frame.scope
    roots = [merged, frame.scope.parent, frame.scope, *frame.build.scopes]
    holders = contents.reachable(roots, lambda x: x is not replaced and not reads.is_outside(x))
    uses = Counter(id(x) for holder in holders for x in contents.parts(holder))
    for new, *originals in groups:
        uses.update(id(x) for x in originals if x is not new)
    for group in groups:
        if any(uses[id(x)] > 1 or reads.is_outside(x) or changes.is_frozen(x) for x in group[1:]):
            changes.freeze(group, line)


def _stored(slots: dict[Slot, SlotType]) -> list[Type]:
    selector = Type((), dtypes.i32)
    return [shapes.stored_type(x) if isinstance(x, Type) else selector for x in slots.values()]


def _handles(variables: Variables, slots: dict[Slot, SlotType]) -> list["Handle"]:
    leaves = {name: trees.leaves(variables[name]) for name in dict(slots.keys())}
    return [_handle(leaves[name][position], type_) for (name, position), type_ in slots.items()]


def _handle(value: Any, type_: SlotType) -> "Handle":
    if isinstance(type_, Choice):
        return selector_of(type_.views[0] if isinstance(value, _Unread) else value)
    tile = conversion.convert(0 if isinstance(value, _Unread) else value, type_.dtype)
    return shapes.stored(shapes.broadcast(tile, type_.shape))


def _yield(region: "Region", variables: Variables, slots: dict[Slot, SlotType]) -> None:
    builder = active.builder()
    with builder.inside(region):
        builder.emit("scf.yield", _handles(variables, slots))


def _replace(
    variables: Variables, slots: dict[Slot, SlotType], handles: list["Handle"]
) -> Variables:
    """The variables with these SSA values in their slots."""
    leaves = {name: trees.leaves(variables[name]) for name in dict(slots.keys())}
    for ((name, position), type_), handle in zip(slots.items(), handles):
        leaves[name][position] = (
            shapes.from_stored(handle, type_)
            if isinstance(type_, Type)
            else type_.chosen_by(handle)
        )
    return variables | {name: trees.rebuild(variables[name], iter(x)) for name, x in leaves.items()}
