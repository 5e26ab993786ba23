"""Python objects that compile-time code changes, where the change could not mean what it says.

A run-time loop or branch is evaluated once however often it runs, so nothing in it may change an
object from before it. A helper that is tried as plain Python and then inlined runs twice, so what
the first run changed is put back.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.evaluator.scope import Scope
from tilewright.language.guards import contents
from tilewright.language.guards.reads import Reads


class _Section:
    """A stretch of a build, and the objects that existed when it began."""

    def __init__(self, reads: Reads, roots: Sequence[Any], scopes: Sequence[Scope] = ()) -> None:
        self._reads, self._roots, self._scopes = reads, roots, scopes

    @functools.cached_property
    def _older(self) -> dict[int, Any]:
        found = contents.reachable(
            self._roots,
            lambda x: not self._reads.is_outside(x) and not any(x is s for s in self._scopes),
        )
        return {id(x): x for x in map(contents.owner_of_memory, found)}

    def predates(self, value: Any) -> bool:
        owner = contents.owner_of_memory(value)
        is_outside = self._reads.is_outside(value) or self._reads.is_outside(owner)
        return is_outside or id(owner) in self._older


class _Region(_Section):
    def __init__(self, reads: Reads, scope: Scope) -> None:
        scopes = scope.chain()
        super().__init__(reads, [x for each in scopes for x in each.held], scopes)
        self.variables = {k: x for each in scopes[::-1] for k, x in each.variables.items()}

    def refusal(self, value: Any) -> CompileError:
        names = [f"`{name}`" for name, held in self.variables.items() if held is value]
        subject = names[0] if names else f"a {type(value).__name__} from outside"
        return CompileError(
            f"{subject} is changed in place inside a run-time loop or branch, where Python runs "
            "only once; assign a new value to a variable instead, change it beforehand, or use "
            "tw.unroll"
        )


class Changes:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._region: _Region | None = None
        self._trial: _Section | None = None
        self._undo: dict[int, tuple[contents.Snapshot, Callable[[], Any] | None]] = {}
        self._lost: Any = None  # an object whose change cannot be seen, or undone
        self._frozen: dict[int, tuple[Any, int]] = {}
        self.is_spoiled = False  # by a change that was refused too late, so nothing may be retried

    @property
    def in_region(self) -> bool:
        return self._region is not None

    @contextlib.contextmanager
    def region(self, scope: Scope) -> Iterator[None]:
        """The body of a run-time loop, or a side of a run-time branch."""
        outer, self._region = self._region, _Region(self._reads, scope)
        try:
            yield
        finally:
            self._region = outer

    @contextlib.contextmanager
    def trial(self, reached: Sequence[Any]) -> Iterator[None]:
        """Run plain Python. If it needs the builder, undo its changes and carry on below."""
        self._trial, self._undo, self._lost = _Section(self._reads, reached), {}, None
        try:
            with active.paused():
                yield
        except active.NeedsBuilder:
            self._roll_back()
        finally:
            self._trial = None

    def freeze(self, values: Iterable[Any], line: int) -> None:
        """Refuse any later change to these, which the loop or branch at `line` may have aliased."""
        self._frozen |= {id(x): (x, line) for x in values}

    def is_frozen(self, value: Any) -> bool:
        return id(value) in self._frozen

    def announce(self, value: Any, *, is_hidden: bool = False) -> None:
        """Call this before changing an object, which may keep its state where nobody sees it."""
        if refusal := self._refusal(value):
            raise refusal
        if is_hidden and self._trial and self._trial.predates(value):
            self._lost = value
        self._save([value])

    @contextlib.contextmanager
    def watching(self, values: Sequence[Any]) -> Iterator[None]:
        """Around code that may or may not change these objects."""
        self._save(values)
        before = [(contents.Snapshot(x), error) for x in values if (error := self._refusal(x))]
        yield
        for snapshot, refusal in before:
            if snapshot.changed():
                self.is_spoiled = True
                raise refusal

    def _refusal(self, value: Any) -> CompileError | None:
        if self._region and self._region.predates(value):
            return self._region.refusal(value)
        if self.is_frozen(value):
            return CompileError(
                f"only at run time is it known which {type(value).__name__}s are the same after "
                f"line {self._frozen[id(value)][1]}, so this one cannot be changed in place; "
                "assign a new one"
            )
        return None

    def _save(self, values: Iterable[Any]) -> None:
        for value in values if self._trial else ():
            if self._trial and id(value) not in self._undo and self._trial.predates(value):
                self._undo[id(value)] = contents.Snapshot(value), _restorer(value)

    def _roll_back(self) -> None:
        changed = [(x, restore) for x, restore in self._undo.values() if x.changed()]
        for _, restore in changed[::-1]:
            if restore:
                restore()
        for lost in [self._lost, *(x.value for x, _ in changed if x.changed())]:
            if lost is not None:
                raise CompileError(
                    f"this helper changes a {type(lost).__name__} and then builds run-time "
                    "values; do the two in separate helpers"
                )


def _restorer(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, dict):
        return functools.partial(_restore_entries, value, dict(value))
    if isinstance(value, list | set | collections.deque | bytearray):
        return functools.partial(_restore_items, value, list(value))
    if isinstance(value, np.ndarray):
        return functools.partial(np.copyto, value, value.copy())
    if isinstance(value, CellType) and contents.parts(value):
        return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    return None


def _restore_entries(value: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key in value.keys() - entries.keys():
        del value[key]
    dict.update(value, entries)


def _restore_items(value: Any, items: list[Any]) -> None:
    value.clear()
    (value.update if isinstance(value, set) else value.extend)(items)
