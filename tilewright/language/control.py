"""Run-time branches and loops: which variables flow out of them, and with which types."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.language import active, conversion, dtypes, limits, shapes, trees
from tilewright.language.dtypes import Type
from tilewright.language.loops import Range
from tilewright.language.scope import Scope, Unusable
from tilewright.language.tile import RunTimeValue, Tile, describe

if TYPE_CHECKING:
    from tilewright.language.builder import Handle, Region

Variables = dict[str, Any]
Slot = tuple[str, int]  # a variable, and the position of a leaf in its value

_SAME_TYPE = "give it one type and shape with .astype, tw.full or tw.broadcast_to"
_OUTCOME = "the result"  # a name that no variable can have


def truth(value: Any) -> Tile | bool:
    """A condition: a Python bool if it is known now, else a boolean scalar."""
    if not isinstance(value, RunTimeValue):
        return bool(value)
    if not isinstance(value, Tile) or value.shape:
        raise CompileError(
            f"a condition must be a scalar, not {value}; "
            "for tiles, use tw.where and the operators &, | and ~"
        )
    return value.astype(dtypes.boolean)


def choose(condition: Tile | bool, scope: Scope, *sides: Callable[[], Any]) -> Any:
    """The value of the first side if the condition holds, else that of the second."""
    if isinstance(condition, bool):
        return sides[not condition]()
    line = active.builder().places[0].line
    thunks = [lambda side=side: {_OUTCOME: side()} for side in sides]
    outcome = _branch(condition, scope, thunks, line)[_OUTCOME]
    if isinstance(outcome, Unusable):
        raise CompileError(f"{_OUTCOME} {outcome.reason}")
    return outcome


def run_if(condition: Tile, scope: Scope, *sides: Callable[[], Any]) -> None:
    """Build a run-time `if` statement, and merge the variables that its sides leave."""

    def variables_after(side: Callable[[], Any]) -> Variables:
        side()
        return scope.variables

    line = active.builder().places[0].line
    thunks = [lambda side=side: variables_after(side) for side in sides]
    scope.variables = _branch(condition, scope, thunks, line)


def _branch(
    condition: Tile, scope: Scope, sides: Sequence[Callable[..., Variables]], line: int
) -> Variables:
    builder = active.builder()
    before = scope.variables
    regions, outcomes = [builder.new_region() for _ in sides], []
    for region, side in zip(regions, sides):
        scope.variables = dict(before)
        with builder.inside(region), scope.containers_frozen():
            outcomes.append(side())
    scope.variables = before

    first, second = outcomes
    merged, slots = first | second, dict[Slot, Type]()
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
                f"and {describe(second[name])} on the other; {_SAME_TYPE}"
            )
        else:
            slots |= {(name, position): type_ for position, type_ in types.items()}

    for region, outcome in zip(regions, outcomes):
        _yield(region, outcome, slots)
    return _replace(merged, slots, builder.branch(condition.handle, _stored(slots), regions))


def run_loop(bounds: Range, scope: Scope, names: list[str], body: Callable[[Tile], Any]) -> None:
    """Build a run-time loop whose body assigns `names`."""
    builder = active.builder()
    if builder.region.loop_depth == limits.LOOP_DEPTH:
        raise CompileError(f"loops are nested more than {limits.LOOP_DEPTH} deep; merge some")
    operands = [bound.handle for bound in bounds.rising_bounds()]
    loop = _Loop(scope, names, lambda counter: body(bounds.index_at(counter)))
    region = loop.settle()
    _yield(region, scope.variables, loop.slots)
    operands += _handles(loop.before, loop.slots)
    results = builder.loop(operands, _stored(loop.slots), region, dict(bounds.schedule))
    inner = Unusable(
        f"is assigned only inside the run-time loop at line {loop.line}, which may make no trips; "
        "give it a value before the loop"
    )
    after = _replace(loop.before, loop.slots, results)
    scope.variables = dict.fromkeys(scope.variables, inner) | after


class _Loop:
    """Finds what a loop carries, by evaluating its body on a guess until the guess holds.

    The first guess is the run-time values that the body assigns. It is right unless a Python number
    changes, or an assignment turns out to be dead.
    """

    def __init__(self, scope: Scope, names: list[str], body: Callable[[Tile], Any]) -> None:
        self._scope, self._body = scope, body
        self.line = active.builder().places[0].line
        self.before = dict(scope.variables)
        self._names = [name for name in names if name in self.before]
        self.slots = {slot: x.type for slot, x in self._leaves().items() if isinstance(x, Tile)}

    def settle(self) -> "Region":
        """The loop's body, with the scope as that leaves it."""
        # Each leaf can start or stop being carried, and be promoted a few times.
        for _ in range(5 * len(self._leaves()) + len(self._names) + 1):
            region, entering = self._try_trip()
            needed, lost = self._carried(entering, self._scope.variables)
            if needed != self.slots:
                self.slots = needed
            elif lost:
                self.before |= lost
                self.slots = {slot: x for slot, x in needed.items() if slot[0] not in lost}
            else:
                return region
        raise CompileError(f"a variable's type keeps changing round this loop; {_SAME_TYPE}")

    def _leaves(self) -> dict[Slot, Any]:
        return {
            (name, position): leaf
            for name in self._names
            for position, leaf in enumerate(trees.leaves(self.before[name]))
        }

    def _try_trip(self) -> tuple["Region", Variables]:
        try:
            return self._trip()
        except CompileError as error:
            # A number's first value may be to blame, as in a guarded `total / count`.
            numbers = {
                slot: Type((), conversion.dtype_of(leaf))
                for slot, leaf in self._leaves().items()
                if slot not in self.slots and dtypes.as_number(leaf) is not None
            }
            if not numbers:
                raise
            self.slots |= numbers
            with contextlib.suppress(CompileError):
                return self._trip()
            raise error

    def _trip(self) -> tuple["Region", Variables]:
        builder = active.builder()
        region = builder.new_region([Type((), dtypes.i32), *_stored(self.slots)], is_loop=True)
        counter, *carried = region.arguments
        entering = _replace(self.before, self.slots, carried)
        self._scope.variables = dict(entering)
        with builder.inside(region), self._scope.containers_frozen():
            self._body(Tile(counter, dtypes.i32))
        return region, entering

    def _carried(
        self, entering: Variables, leaving: Variables
    ) -> tuple[dict[Slot, Type], Variables]:
        """What the loop must carry, judging by one trip, and the variables that it cannot."""
        slots: dict[Slot, Type] = {}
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
                    f"and {describe(new)} after a trip; {_SAME_TYPE}"
                )
            )
        return slots, lost


def _types_round_loop(before: Any, entering: Any, leaving: Any) -> dict[int, Type] | None:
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


def _join(a: Any, b: Any) -> dict[int, Type] | None:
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
        type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)
    )


def _common_type(a: Any, b: Any) -> Type | None:
    if any(not isinstance(x, Tile) and dtypes.as_number(x) is None for x in (a, b)):
        return None
    types = {x.type for x in (a, b) if isinstance(x, Tile)}
    if len(types) > 1:
        return None
    return Type(types.pop().shape if types else (), conversion.common_dtype([a, b]))


def _stored(slots: dict[Slot, Type]) -> list[Type]:
    return [shapes.stored_type(type_) for type_ in slots.values()]


def _handles(variables: Variables, slots: dict[Slot, Type]) -> list["Handle"]:
    leaves = {name: trees.leaves(variables[name]) for name in dict(slots.keys())}
    return [
        shapes.stored(shapes.broadcast(conversion.convert(leaves[name][position], dtype), shape))
        for (name, position), (shape, dtype) in slots.items()
    ]


def _yield(region: "Region", variables: Variables, slots: dict[Slot, Type]) -> None:
    builder = active.builder()
    with builder.inside(region):
        builder.emit("scf.yield", _handles(variables, slots), [])


def _replace(variables: Variables, slots: dict[Slot, Type], handles: list["Handle"]) -> Variables:
    """The variables with these SSA values in their slots."""
    leaves = {name: trees.leaves(variables[name]) for name in dict(slots.keys())}
    for ((name, position), type_), handle in zip(slots.items(), handles):
        leaves[name][position] = shapes.from_stored(handle, type_)
    return variables | {name: trees.rebuild(variables[name], iter(x)) for name, x in leaves.items()}
