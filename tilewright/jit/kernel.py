"""`@tilewright.kernel`: a function that is compiled for the arguments it is called with."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from tilewright.driver import targets
from tilewright.errors import CompileError, LaunchError
from tilewright.jit import choices, spaces
from tilewright.jit.specialiser import Example, Specialiser
from tilewright.jit.structures import Call
from tilewright.language.guards.varying import Formulas
from tilewright.runtime import arguments, autograd, simulation
from tilewright.runtime.arrays import HOST
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.bound import Bound
from tilewright.runtime.replay import replays, tape

Interceptor = Callable[[Specialiser, Sequence[Any], Mapping[str, Any]], None]

# Is given each kernel's call to carry out, so that tuning can reach the kernels inside a function.
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("tilewright_interceptor", default=None)


class Kernel:
    """A tile program. Call it like its function; where the arrays are decides the target."""

    def __init__(self, function: Any) -> None:
        self.specialiser = Specialiser(function)
        # Copies with other options share these.
        self._replays = replays.Replays(is_kernel=True, constants=self.specialiser.constants)
        # The defaults that may change in place, with their positions.
        self._mutable_defaults = [
            (self.specialiser.names.index(name), name, value)
            for name, value in self.specialiser.defaults.items()
            if not isinstance(value, int | float | str | None)
        ]
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<kernel {self.specialiser.name}>"

    def __getitem__(self, _: object) -> NoReturn:
        raise LaunchError(
            f"call {self.specialiser.name} with no grid; it sets its own with tw.grid"
        )

    def __deepcopy__(self, _: object) -> "Kernel":
        """As for a function, so that a model may hold one."""
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, as a function is. So a process that unpickles it imports its module."""
        function = self.__wrapped__  # type: ignore[attr-defined]
        named: Any = sys.modules.get(function.__module__)
        for part in function.__qualname__.split("."):
            named = getattr(named, part, None)
        if named is self:
            return function.__qualname__
        family, options = self.specialiser.family, self.specialiser.options
        if isinstance(named, Kernel) and named.specialiser.family is family:
            return functools.partial(Kernel.with_options, named, **options), ()
        source = (
            named
            if isinstance(named, Kernel) and vars(named)["__wrapped__"] is function
            else function
        )
        return _remade, (source, options, family.defaults)

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        for position, name, value in self._mutable_defaults:
            if position >= len(positional):
                named.setdefault(name, value)  # so that it is in a replay's key
        try:
            self._replays.call(self._call, positional, named, self.specialiser.options_key)
        except CompileError as error:
            # It quotes the user's line, which pages of the compiler's own would bury.
            error.__traceback__ = None if error.place else error.__traceback__
            raise

    def _call(self, /, *positional: Any, **named: Any) -> None:
        if interceptor := INTERCEPTOR.get():
            return interceptor(self.specialiser, positional, named)
        call, fixed = self.specialiser.flatten(positional, named)
        if type(running := tape.RUNNING.get()) is tape.Rehearsal:
            running.calls[len(running.calls)] = self._noted(call, fixed)
            return None
        device = arguments.device_of(call.names, call.values)
        call.formulas = {}
        variant = self.specialiser.variant_for(call, fixed, targets.target_on(device))
        formulas = call.formulas[variant]
        added = formulas(call.numbers) if call.captured.numbers else ()
        accepted = variant.signature.accept([*call.values, *added])
        if device == HOST and (simulator := simulation.ACTIVE.get()):
            variant.simulate(simulator, accepted)
            touched = autograd.tensors_of(variant.signature.parameters, accepted)
            autograd.note_writes(self.specialiser.name, *touched)
        else:
            variant.artifact.launch(accepted, device)
            _note_captures(call, formulas)
            if running and (self.specialiser.name, variant.target) not in choices.saved():
                running.calls[len(running.launches) - 1] = self._noted(
                    call, fixed, variant.artifact
                )

    def _noted(self, call: Call, fixed: dict[str, Any], artifact: Any = None) -> tape.KernelCall:
        identity = self._replays, self.specialiser.options_key, call.structure, fixed
        return tape.KernelCall(identity, call.values, artifact)

    def bind(self, /, *positional: Any, **named: Any) -> Bound:
        """Compile for these arguments and check them once, for launching many times."""
        call, fixed = self.specialiser.flatten(positional, named)
        device = arguments.device_of(call.names, call.values)
        target = targets.target_on(device)
        artifact = self.specialiser.variant_for(call, fixed, target, for_any_size=True).artifact
        structure, formulas = call.structure, Formulas(call.numbers)

        def launch_on(*positional: Any, **named: Any) -> None:
            other, constants = self.specialiser.flatten(positional, named)
            if constants or other.structure != structure or formulas(other.numbers) is None:
                what = (
                    ", ".join(constants) or "the structure of its arguments, or a captured number,"
                )
                raise LaunchError(
                    f"{artifact.name} is bound, so {what} cannot be given anew; bind it again"
                )
            artifact.check_and_launch(*other.values)
            _note_captures(other, formulas)

        return Bound(artifact, call.values, launch_on)

    def compile(self, /, *positional: Any, target: str | None = None, **named: Any) -> Artifact:
        """Compile for arguments like these, without launching."""
        return self.specialiser.variant_on(positional, named, target).artifact

    def with_options(self, /, **options: Any) -> "Kernel":
        """This kernel with options for the GPU passes, such as `stages=3`."""
        other = object.__new__(Kernel)
        vars(other).update(vars(self))
        other.specialiser = self.specialiser.with_options(options)
        return other

    def set_defaults(self, *for_targets: str, **values: Any) -> None:
        """Give compile-time parameters other defaults on these targets, such as tile sizes."""
        for key in values.keys() - self.specialiser.constants.keys():
            problem = f"{self.specialiser.name} has no compile-time parameter '{key}'"
            raise CompileError(problem, self.specialiser.place)
        for target in map(targets.chosen, for_targets):
            self.specialiser.family.defaults.setdefault(target, {}).update(values)
        replays.forget()

    def example(self, function: Example) -> Example:
        """Register a function that returns arguments and constants by name, for compiling or
        running with none given."""
        self.specialiser.family.example = function
        return function

    def set_space(self, /, **values: Sequence[Any]) -> None:
        """List the values that tuning tries for compile-time parameters and options."""
        self.specialiser.family.space = spaces.checked(values)

    def reference(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Register a function that takes the kernel's arguments and writes what it should, for
        tuning to compare with."""
        if not callable(function):
            raise CompileError(f"a reference is a function, not a {type(function).__name__}")
        self.specialiser.family.reference = function
        return function


def _note_captures(call: Call, formulas: Formulas) -> None:
    """Tell a recording how the last launch depends on the numbers that functions captured."""
    if call.captured.functions and (running := tape.RUNNING.get()):
        functions = list(call.captured.functions.values())
        running.captures[len(running.launches) - 1] = functions, formulas


def _remade(source: Any, options: Mapping[str, Any], defaults: dict[str, Any]) -> Kernel:
    """A kernel that has no name of its own, from its function or another kernel of that."""
    made = Kernel(vars(source)["__wrapped__"] if isinstance(source, Kernel) else source)
    made.specialiser.family.defaults = defaults
    return made.with_options(**options)


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a tile program of a function.

    Its positional parameters are arrays and scalars, or structures and functions that hold them.
    Its keyword-only ones are compile-time.
    """
    return Kernel(function)
