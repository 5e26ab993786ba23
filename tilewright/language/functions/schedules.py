"""Schedules written by hand."""

from typing import Any

from tilewright.dialect import instruction_groups
from tilewright.dialect.targets import MAX_CLUSTER
from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.values.tile import constant_int, describe

# The settings that only one kind of op takes.
_ONLY_ON = {"wait": "tile.dot", "role": "tile.load", "depth": "tile.load"}
_READS = "tile.load", "tile.gather"


class Schedule:
    """While entered, its settings go on each op that makes a tile. Inner settings win."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._seen: set[str] = set()
        self._outer: Schedule | None = None

    def __enter__(self) -> None:
        builder = active.builder()
        if not builder.region.loop_depth:
            raise CompileError("tw.schedule orders a loop's body; use it inside a loop over range")
        self._seen.clear()
        self._outer, builder.schedule = builder.schedule, self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        active.builder().schedule = self._outer
        for key, op in _ONLY_ON.items():
            if failure is None and key in self._settings and op not in self._seen:
                kind = op.removeprefix("tile.")
                raise CompileError(f"`{key}` applies to a tile's {kind}, but this block has none")

    def settings_for(self, op: str) -> dict[str, Any]:
        op = "tile.dot" if op == "tile.scaled_dot" else op
        self._seen.add(op)
        inherited = self._outer.settings_for(op) if self._outer else {}
        own = {k: x for k, x in self._settings.items() if _ONLY_ON.get(k, op) == op}
        return inherited | {k: x for k, x in own.items() if k != "once" or op in _READS}


def schedule(
    *,
    stage: int | None = None,
    order: int | None = None,
    wait: tuple[int, int] | None = None,
    role: str | None = None,
    depth: int | None = None,
    once: bool = False,
) -> Schedule:
    """In a `with` statement, place the block's tile ops in their loop's pipeline.

    `stage` and `order` apply to every op; `wait=(stage, order)` says where a dot is waited for;
    `role` ("load" or "math") and `depth` (the slots in its ring) apply to loads.
    `once` says that no other program reads what the block loads, so caches need not keep it.
    """
    settings: dict[str, Any] = {}
    for key, value, least in (("stage", stage, 0), ("order", order, 0), ("depth", depth, 1)):
        if value is not None:
            settings[key] = _at_least(least, value, f"`{key}`")
    if wait is not None:
        if not isinstance(wait, tuple | list) or len(wait) != 2:
            raise CompileError(f"`wait` must be a pair (stage, order), not {describe(wait)}")
        settings["wait"] = [_at_least(0, x, "each part of `wait`") for x in wait]
    if role is not None:
        if not isinstance(role, str) or role not in ("load", "math"):
            raise CompileError(f'`role` must be "load" or "math", not {describe(role)}')
        settings["role"] = role
    if not isinstance(once, bool):
        raise CompileError(f"`once` must be True or False, not {describe(once)}")
    return Schedule(settings | ({"once": True} if once else {}))


def of_loop(stagger: Any, phases: Any, groups: Any, split: Any) -> tuple[tuple[str, Any], ...]:
    """The checked settings of `tw.range`."""
    if stagger is not None and not (
        isinstance(stagger, str) and stagger in ("none", "turns", "skew")
    ):
        raise CompileError(f'`stagger` must be "none", "turns" or "skew", not {describe(stagger)}')
    if phases is not None:
        if not isinstance(phases, tuple | list):
            raise CompileError(f"`phases` must be a tuple of orders, not {describe(phases)}")
        phases = tuple(_at_least(0, x, "each of `phases`") for x in phases)
    if groups is not None:
        groups = tuple(groups) if isinstance(groups, tuple | list) else (groups,)
        for each in groups:
            if not isinstance(each, str) or not instruction_groups.is_valid(each):
                raise CompileError(
                    f"`groups` takes {instruction_groups.FORM}; not {describe(each)}"
                )
    if not 1 <= (blocks := constant_int(split, "`split`")) <= MAX_CLUSTER:
        raise CompileError(f"`split` must be from 1 to {MAX_CLUSTER} blocks, not {blocks}")
    split = blocks if blocks > 1 else None
    return ("stagger", stagger), ("phases", phases), ("groups", groups), ("split", split)


def _at_least(least: int, value: Any, what: str) -> int:
    number = constant_int(value, what)
    if not least <= number < 2**31:
        raise CompileError(f"{what} must be at least {least} and fit in 32 bits, not {number}")
    return number
