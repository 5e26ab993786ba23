"""From a Python kernel's call to the variant that serves it, which is built once."""

import ast
import copy
import functools
import hashlib
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.dialect.targets import back_end_of, lineage
from tilewright.driver import targets, user_code
from tilewright.driver.variant import Variant
from tilewright.errors import CompileError, LaunchError
from tilewright.jit import annotations, choices, constants, spaces, structures
from tilewright.jit.structures import Call
from tilewright.language.definition import KernelDefinition
from tilewright.language.evaluator import source
from tilewright.language.guards import varying
from tilewright.language.guards.objects import Relearned
from tilewright.language.guards.reads import Guards, Reads
from tilewright.language.guards.varying import Formulas, NeedsValue
from tilewright.runtime import arguments, forks, specialise
from tilewright.runtime.arrays import HOST
from tilewright.runtime.replay import tape
from tilewright.runtime.signature import Parameter

_MAX_VARIANTS = 512
_MAX_BUILDS = 4  # of one variant, for attributes and globals that go back and forth
_MAX_TRIALS = 8  # of numbers, to find one that must be known at compile time

Example = Callable[[], Mapping[str, Any]]


class _Build(NamedTuple):
    guards: Guards
    variant: Variant
    formulas: Formulas


@dataclass
class Family:
    """What a kernel shares with its copies that have other options."""

    variants: dict[Hashable, tuple[_Build, ...]] = field(default_factory=dict)  # the newest first
    building: threading.RLock = field(default_factory=forks.lock)
    example: Example | None = None
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # by target
    space: spaces.Space = field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    # For each structure of arguments: the first numbers captured, and which have since changed.
    numbers: dict[Hashable, tuple[tuple[Any, ...], set[int]]] = field(default_factory=dict)

    def changing(self, call: Call) -> set[int]:
        """The positions of the captured numbers that calls like this one do not agree on."""
        now = varying.exactly(call.numbers)
        if len(self.numbers) >= _MAX_VARIANTS:
            del self.numbers[next(iter(self.numbers))]
        first, changed = self.numbers.setdefault(call.structure, (now, set()))
        changed.update(k for k, (a, b) in enumerate(zip(first, now)) if a != b)
        return set(changed)

    def add(self, key: Hashable, build: _Build) -> None:
        for each, builds in list(self.variants.items()):
            if kept := tuple(x for x in builds if x.guards.may_hold_again()):
                self.variants[each] = kept
            else:
                del self.variants[each]
        if len(self.variants) >= _MAX_VARIANTS:
            del self.variants[next(iter(self.variants))]
        self.variants[key] = (build, *self.variants.get(key, ()))[:_MAX_BUILDS]


class Specialiser:
    """The side of a `Kernel` that the rest of the package uses. Users do not."""

    def __init__(self, function: Any) -> None:
        self.definition, self._function = KernelDefinition(function), function
        self.name, self.place = self.definition.name, self.definition.place
        self.names, self.constants = self.definition.runtime_names, self.definition.constants
        declared = [inspect.signature(function).parameters[name] for name in self.names]
        self.defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self._elements = [annotations.element_of(p.annotation) for p in declared]
        self.options: dict[str, Any] = {}
        self.options_key: Hashable = ()
        self.family = Family()

    def with_options(self, options: Mapping[str, Any]) -> "Specialiser":
        from tilewright.driver.stages import options_from

        other = copy.copy(self)
        other.options = {**self.options, **options}
        other.options_key = repr(options_from(other.options)) if other.options else ()
        return other

    def example_arguments(self) -> dict[str, Any]:
        name = self.name
        if self.family.example is None:
            raise CompileError(
                f"{name} has no example; give its arguments, or return them from a function "
                f"under @{name}.example",
                self.place,
            )
        with user_code.blaming_for_exceptions(f"the example of {name}"):
            example = self.family.example()
        if not isinstance(example, Mapping):
            raise CompileError(
                f"the example of {name} must return a dict of arguments, "
                f"not a {type(example).__name__}",
                self.place,
            )
        return dict(example)

    def variant_on(
        self, positional: Sequence[Any], named: Mapping[str, Any], target: str | None
    ) -> Variant:
        """For `target`, else for where the arrays are, else for the default target."""
        call, fixed = self.flatten(positional, named)
        device = arguments.device_of(call.names, call.values)
        if target is None and device != HOST:
            target = targets.target_on(device)
        return self.variant_for(call, fixed, targets.chosen(target), for_any_size=True)

    def flatten(
        self, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Call, dict[str, Any]]:
        """The flattened positional arguments, and the compile-time ones that are given."""
        name, rest = self.name, dict(named)
        fixed = {key: rest.pop(key) for key in self.constants if key in rest}
        for key in rest:
            if key not in self.names:
                known = ", ".join([*self.names, *self.constants])
                raise LaunchError(f"{name} has no parameter '{key}'; it has {known}")
        for key in self.names[len(positional) :]:
            if key in self.defaults:
                rest.setdefault(key, self.defaults[key])
        given = arguments.in_order(name, self.names, positional, rest)
        return structures.flatten(self.names, given, self._elements), fixed

    def variant_for(
        self, call: Call, fixed: dict[str, Any], target: str, *, for_any_size: bool = False
    ) -> Variant:
        """With the choice that tuning has saved for such a call, if there is one.

        Code that is `for_any_size` takes no choice that is known to be right only at this one.
        """
        chosen, variant = self, self.exact_variant(call, fixed, target)
        has_choices = (self.name, target) in choices.saved()
        if has_choices and (tuned := self._tuned(call, fixed, variant, for_any_size)):
            chosen, fixed, variant = tuned
        if back_end_of(target) == "rocdl":
            limits = specialise.out_of_reach(variant.unlinked.code, call.values)
            if far := {position for position, *_ in limits}:
                variant = chosen.exact_variant(call, fixed, target, unaligned=far)
        return variant

    def _tuned(
        self, call: Call, fixed: dict[str, Any], default: Variant, for_any_size: bool
    ) -> tuple["Specialiser", dict[str, Any], Variant] | None:
        from tilewright.jit import coverage

        saved = choices.saved().get((self.name, default.target), {})
        key = self.choice_key(default, call)
        exact = key._replace(sizes=choices.exact_sizes(call.values))
        key = exact if exact in saved and not for_any_size else key
        # The rest of a choice need not fit the chip beside the caller's own value.
        if not (values := saved.get(key)) or not values.keys().isdisjoint(fixed):
            return None
        try:
            other, all_fixed = self.configured(fixed, values)
            tuned = other.exact_variant(call, all_fixed, default.target)
            _ = tuned.unlinked  # a later compiler may refuse what an earlier one took
        except CompileError as error:
            choices.give_up(key, values, f"no longer compiles ({error.message})")
            return None
        if key is not exact and (limit := coverage.limit_of(default.program, tuned.program)):
            choices.give_up(key, values, f"may be wrong at this size ({limit})")
            return None
        if key is exact and (recording := tape.RUNNING.get()):
            recording.holds_for_any_integer = False
        return other, all_fixed, tuned

    def choice_key(self, untuned: Variant, call: Call) -> choices.Key:
        options = [x for x in sorted(self.options.items()) if x[0] != "line_info"]
        text = f"{self._source} {options} {untuned.digest}"
        device = arguments.device_of(call.names, call.values)
        return choices.Key(
            self.name,
            untuned.target,
            choices.device_name(untuned.target, device),
            hashlib.sha256(text.encode()).hexdigest()[:32],
            choices.size_classes(call.values),
        )

    @functools.cached_property
    def _source(self) -> str:
        """Without comments. The IR lacks the branches that only other constants take."""
        node = source.file_of(self._function).find(self._function.__code__)
        return ast.unparse(node) if node else ""

    def configured(
        self, fixed: dict[str, Any], values: choices.Values
    ) -> tuple["Specialiser", dict[str, Any]]:
        """A copy with the options among `values`, and `fixed` with the constants among them."""
        options = dict(values)
        own = {key: options.pop(key) for key in self.constants if key in options}
        return self.with_options(options) if options else self, fixed | own

    def completed(self, fixed: dict[str, Any], target: str) -> dict[str, Any]:
        given = (self.family.defaults.get(name, {}) for name in lineage(target))
        fixed = {**functools.reduce(dict.__or__, given, dict(self.constants)), **fixed}
        for key, value in fixed.items():
            if value is inspect.Parameter.empty:
                name = self.name
                raise LaunchError(f"{name} needs the compile-time argument '{key}', by keyword")
        return fixed

    def exact_variant(
        self, call: Call, fixed: dict[str, Any], target: str, unaligned: Collection[int] = ()
    ) -> Variant:
        """Whatever tuning has saved, this takes only the defaults and what is given."""
        while True:
            try:
                return self._exact_variant(call, fixed, target, unaligned)
            except Relearned:
                call.flatten_again(self.names, self._elements)

    def _exact_variant(
        self, call: Call, fixed: dict[str, Any], target: str, unaligned: Collection[int]
    ) -> Variant:
        fixed, values = self.completed(fixed, target), call.values
        # CPU code gains nothing from alignment, so there one variant serves every length.
        align = [target != "cpu"] * len(values)
        for position in unaligned:
            align[position] = False
        parameters = tuple(map(specialise.parameter_for, call.names, values, call.elements, align))
        variant = self._variant(call, parameters, fixed, target)
        # Only a built kernel says which views it writes, and only their overlaps matter.
        if pairs := specialise.overlaps(variant.signature.hazards, values):
            return self._variant(call, specialise.with_aliases(parameters, pairs), fixed, target)
        return variant

    def _variant(
        self, call: Call, parameters: tuple[Parameter, ...], fixed: dict[str, Any], target: str
    ) -> Variant:
        pinned = tape.PINNED.get()
        key = target, self.options_key, parameters, call.structure, constants.key_of(fixed), pinned
        if (found := self._current(key, call)) is None:
            with self.family.building:
                if (found := self._current(key, call)) is None:
                    found = self._add(key, call, parameters, fixed, target)
        if found.guards and (relied := tape.RELIED_ON.get()) is not None:
            relied.append(found.guards)
        if call.formulas is not None:
            call.formulas[found.variant] = found.formulas
        return found.variant

    def _current(self, key: Hashable, call: Call) -> _Build | None:
        """One with the captured numbers compiled in, or else one that takes some as parameters."""
        builds, numbers = self.family.variants, call.captured.numbers
        for build in builds.get((key, varying.exactly(numbers.values()) if numbers else ()), ()):
            if build.guards.hold():
                return build
        for build in builds.get((key, None), ()) if call.formulas is not None else ():
            if build.formulas(call.numbers) is not None and build.guards.hold():
                return build
        return None

    def _add(
        self,
        key: Hashable,
        call: Call,
        parameters: Sequence[Parameter],
        fixed: dict[str, Any],
        target: str,
    ) -> _Build:
        """With as many of the changing numbers as the kernel can do without while it is built."""
        may_vary = call.formulas is not None and call.captured.numbers
        changing = self.family.changing(call) if may_vary else set()
        others: list[set[int]] = []  # to try after an error
        while True:
            formulas = Formulas(call.numbers, changing)
            own = key, None if changing else varying.exactly(call.numbers)
            earlier, reads = self.family.variants.get(own, ()), Reads(tape.PINNED.get())
            try:
                variant = self._build(call, parameters, fixed, target, reads, formulas, earlier)
            except NeedsValue as need:
                changing -= need.positions
            except CompileError:
                if not changing:
                    reads.objects.use()  # in case a blank object was to blame
                    raise
                # Any of them may be to blame, as `n` is in `x[n * i : n * i + n]`.
                others = others or [
                    set(),
                    *(changing - {k} for k in sorted(changing)[:_MAX_TRIALS]),
                ]
                changing = others.pop()
            else:
                break
        self.family.add(own, build := _Build(reads.guards(), variant, formulas))
        return build

    def _build(
        self,
        call: Call,
        parameters: Sequence[Parameter],
        fixed: dict[str, Any],
        target: str,
        reads: Reads,
        formulas: Formulas,
        earlier: Sequence[_Build],
    ) -> Variant:
        from tilewright.dialect.context import new_context
        from tilewright.dialect.verifier import verify
        from tilewright.driver.stages import Program, options_from

        arrange = functools.partial(call.rebuilt, self.names, reads, formulas.stand_ins)
        module = self.definition.build(parameters, fixed, new_context(), arrange, reads)
        verify(module)
        if reads.volatile and earlier:
            warnings.warn(
                f"{self.name} is built again at every call, because {reads.volatile} may give "
                "another value each time; call that outside the kernel, and pass the result",
                stacklevel=2,
            )
        program = Program(module)
        same = (x.variant for x in earlier if x.variant.program.text == program.text)
        return next(same, None) or Variant(program, target, options_from(self.options))
