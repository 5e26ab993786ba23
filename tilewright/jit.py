"""`@tilewright.kernel`: a function that is compiled for the arguments it is called with."""

import ast
import copy
import functools
import hashlib
import inspect
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilewright import annotations, constants, structures, targets
from tilewright.errors import CompileError, LaunchError, Place
from tilewright.language import source
from tilewright.language.definition import KernelDefinition
from tilewright.runtime import arguments, hip, replay, simulation, specialise
from tilewright.runtime.arrays import HOST
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.bound import Bound
from tilewright.runtime.signature import Parameter
from tilewright.structures import Call
from tilewright.tuning import choices, spaces

if TYPE_CHECKING:
    from tilewright.passes.pipeline import Options
    from tilewright.stages import Program

_MAX_VARIANTS = 512

Example = Callable[[], Mapping[str, Any]]
Interceptor = Callable[["Kernel", Sequence[Any], Mapping[str, Any]], None]

# Is given each kernel's call to carry out, so that tuning can reach the kernels inside a function.
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("tilewright_interceptor", default=None)


class Variant:
    """A kernel built for one target, set of parameters and constants, and compiled on demand."""

    def __init__(self, program: "Program", target: str, options: "Options") -> None:
        self.program, self.target, self.options = program, target, options
        self.signature = arguments.Signature(program.parameters)

    @functools.cached_property
    def artifact(self) -> Artifact:
        return self.program.compile(self.target, self.options)

    @functools.cached_property
    def unlinked(self) -> Artifact:
        if self.target not in hip.TARGETS:
            return self.artifact
        return self.program.compile(self.target, self.options, link=False)

    @functools.cached_property
    def final_ir(self) -> str:
        return self.program.final_ir(self.target, self.options)

    @functools.cached_property
    def digest(self) -> str:
        """Covers the IR without its locations, so it is the same wherever the file lies."""
        return hashlib.sha256(str(self.program.module()).encode()).hexdigest()

    def simulate(self, simulator: simulation.Simulator, accepted: Sequence[Any]) -> None:
        """Compiles no further than the simulator reads, so it needs no assembler or linker."""
        if simulator.begin(self.program, accepted):
            return
        if self.target in hip.TARGETS:
            self.unlinked._simulate(simulator, accepted)
        else:
            simulator.run(self.final_ir, self.program.parameters, accepted)


@dataclass
class _Family:
    """What a kernel shares with its copies that have other options."""

    variants: dict[Hashable, Variant] = field(default_factory=dict)
    building: threading.RLock = field(default_factory=threading.RLock)
    example: Example | None = None
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # by target
    replays: replay.Replays = field(default_factory=lambda: replay.Replays(is_kernel=True))
    space: spaces.Space = field(default_factory=dict)
    reference: Callable[..., Any] | None = None


class Kernel:
    """A tile program. Call it like its function; where the arrays are decides the target."""

    def __init__(self, function: Any) -> None:
        self._definition, self._function = KernelDefinition(function), function
        self._names = tuple(self._definition.runtime_names)
        declared = [inspect.signature(function).parameters[name] for name in self._names]
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self._elements = [annotations.element_of(p.annotation) for p in declared]
        self._place = Place(function.__code__.co_filename, function.__code__.co_firstlineno)
        self._options: dict[str, Any] = {}
        self._options_key: Hashable = ()
        self._family = _Family()
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<kernel {self._definition.name}>"

    def __deepcopy__(self, _: object) -> "Kernel":
        """As for a function, so that a model may hold one."""
        return self

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        self._family.replays.call(self._call, positional, named, self._state)

    def _state(self) -> Hashable:
        return self._options_key, self._definition.dependencies()

    def _call(self, /, *positional: Any, **named: Any) -> None:
        if interceptor := INTERCEPTOR.get():
            return interceptor(self, positional, named)
        call, fixed = self._bind(positional, named)
        device = arguments.device_of(call.names, call.values)
        variant = self._variant_for(call, fixed, targets.target_on(device))
        accepted = variant.signature.accept(call.values)
        if device == HOST and (simulator := simulation.ACTIVE.get()):
            variant.simulate(simulator, accepted)
        else:
            variant.artifact._launch(accepted, device)

    def bind(self, /, *positional: Any, **named: Any) -> Bound:
        """Compile for these arguments and check them once, for launching many times."""
        call, fixed = self._bind(positional, named)
        device = arguments.device_of(call.names, call.values)
        artifact = self._variant_for(call, fixed, targets.target_on(device)).artifact
        structure = call.structure

        def launch_on(*positional: Any, **named: Any) -> None:
            other, constants = self._bind(positional, named)
            if constants or other.structure != structure:
                what = ", ".join(constants) or "the structure of its arguments"
                raise LaunchError(
                    f"{artifact.name} is bound, so {what} cannot be given anew; bind it again"
                )
            artifact._call(*other.values)

        return Bound(artifact, call.values, launch_on)

    def compile(self, /, *positional: Any, target: str | None = None, **named: Any) -> Artifact:
        """Compile for arguments like these, without launching."""
        return self._specialised(positional, named, target).artifact

    def with_options(self, /, **options: Any) -> "Kernel":
        """This kernel with options for the GPU passes, such as `stages=3`."""
        from tilewright.stages import options_from

        other = copy.copy(self)
        other._options = self._options | options
        other._options_key = repr(options_from(other._options)) if other._options else ()
        return other

    def set_defaults(self, *for_targets: str, **values: Any) -> None:
        """Give compile-time parameters other defaults on these targets, such as tile sizes."""
        for key in values.keys() - self._definition.constants.keys():
            problem = f"{self._definition.name} has no compile-time parameter '{key}'"
            raise CompileError(problem, self._place)
        for target in map(targets.chosen, for_targets):
            self._family.defaults.setdefault(target, {}).update(values)
        replay.forget()

    def example(self, function: Example) -> Example:
        """Register a function that returns arguments and constants by name, for compiling or
        running with none given."""
        self._family.example = function
        return function

    def set_space(self, /, **values: Sequence[Any]) -> None:
        """List the values that tuning tries for compile-time parameters and options."""
        self._family.space = spaces.checked(values)

    def reference(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Register a function that takes the kernel's arguments and writes what it should, for
        tuning to compare with."""
        if not callable(function):
            raise CompileError(f"a reference is a function, not a {type(function).__name__}")
        self._family.reference = function
        return function

    def _example_arguments(self) -> dict[str, Any]:
        name = self._definition.name
        if self._family.example is None:
            raise CompileError(
                f"{name} has no example; give its arguments, or return them from a function "
                f"under @{name}.example",
                self._place,
            )
        example = self._family.example()
        if not isinstance(example, Mapping):
            raise CompileError(
                f"the example of {name} must return a dict of arguments, "
                f"not a {type(example).__name__}",
                self._place,
            )
        return dict(example)

    def _specialised(
        self, positional: Sequence[Any], named: Mapping[str, Any], target: str | None
    ) -> Variant:
        call, fixed = self._bind(positional, named)
        device = arguments.device_of(call.names, call.values)
        if target is None and device != HOST:
            target = targets.target_on(device)
        return self._variant_for(call, fixed, targets.chosen(target))

    def _bind(
        self, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Call, dict[str, Any]]:
        """The flattened positional arguments, and the compile-time ones that are given."""
        name, rest = self._definition.name, dict(named)
        fixed = {key: rest.pop(key) for key in self._definition.constants if key in rest}
        for key in rest:
            if key not in self._names:
                known = ", ".join([*self._names, *self._definition.constants])
                raise LaunchError(f"{name} has no parameter '{key}'; it has {known}")
        for key in self._names[len(positional) :]:
            if key in self._defaults:
                rest.setdefault(key, self._defaults[key])
        given = arguments.in_order(name, self._names, positional, rest)
        return structures.flatten(self._names, given, self._elements), fixed

    def _variant_for(self, call: Call, fixed: dict[str, Any], target: str) -> Variant:
        """With the choice that tuning has saved for such a call, if there is one."""
        kernel, variant = self, self._exact_variant(call, fixed, target)
        if saved := choices.saved().get((self._definition.name, target)):
            values = saved.get(key := self._choice_key(variant, call))
            # The rest of a choice need not fit the chip beside the caller's own value.
            if values and values.keys().isdisjoint(fixed):
                try:
                    chosen, all_fixed = self._configured(fixed, values)
                    tuned = chosen._exact_variant(call, all_fixed, target)
                    _ = tuned.unlinked  # a later compiler may refuse what an earlier one took
                    kernel, fixed, variant = chosen, all_fixed, tuned
                except CompileError as error:
                    choices.give_up(key, values, error)
        if target in hip.TARGETS:
            limits = specialise.out_of_reach(variant.unlinked.code, call.values)
            if far := {position for position, *_ in limits}:
                variant = kernel._exact_variant(call, fixed, target, unaligned=far)
        return variant

    def _choice_key(self, untuned: Variant, call: Call) -> choices.Key:
        options = [x for x in sorted(self._options.items()) if x[0] != "line_info"]
        text = f"{self._source} {options} {untuned.digest}"
        device = arguments.device_of(call.names, call.values)
        return choices.Key(
            self._definition.name,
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

    def _configured(
        self, fixed: dict[str, Any], values: choices.Values
    ) -> tuple["Kernel", dict[str, Any]]:
        """The kernel with the options among `values`, and `fixed` with the constants among them."""
        options = dict(values)
        own = {key: options.pop(key) for key in self._definition.constants if key in options}
        return self.with_options(**options) if options else self, fixed | own

    def _completed(self, fixed: dict[str, Any], target: str) -> dict[str, Any]:
        fixed = {**self._definition.constants, **self._family.defaults.get(target, {}), **fixed}
        for key, value in fixed.items():
            if value is inspect.Parameter.empty:
                name = self._definition.name
                raise LaunchError(f"{name} needs the compile-time argument '{key}', by keyword")
        return fixed

    def _exact_variant(
        self, call: Call, fixed: dict[str, Any], target: str, unaligned: Collection[int] = ()
    ) -> Variant:
        """Whatever tuning has saved, this takes only the defaults and what is given."""
        fixed, values = self._completed(fixed, target), call.values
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
        variants, dependencies = self._family.variants, self._definition.dependencies
        key = target, self._options_key, parameters, call.structure, constants.key_of(fixed)
        if variant := variants.get((key, dependencies())):
            return variant
        with self._family.building:
            if variant := variants.get((key, dependencies())):
                return variant
            variant = self._build(call, parameters, fixed, target)
            if len(variants) >= _MAX_VARIANTS:
                del variants[next(iter(variants))]
            # Asked again, because building is what finds the dependencies.
            variants[key, dependencies()] = variant
            return variant

    def _build(
        self, call: Call, parameters: Sequence[Parameter], fixed: dict[str, Any], target: str
    ) -> Variant:
        from tilewright.dialect.context import new_context
        from tilewright.dialect.verifier import verify
        from tilewright.stages import Program, options_from

        arrange = functools.partial(call.rebuilt, self._names)
        module = self._definition.build(parameters, fixed, new_context(), arrange)
        verify(module)
        return Variant(Program(module), target, options_from(self._options))


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a tile program of a function.

    Its positional parameters are arrays and scalars, or structures and functions that hold them.
    Its keyword-only ones are compile-time.
    """
    return Kernel(function)
