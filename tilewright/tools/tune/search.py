"""One call's search: build, compile, check and time each configuration, and save the best."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from tilewright.dialect import inspect
from tilewright.driver import user_code
from tilewright.driver.variant import Variant
from tilewright.errors import Error, LaunchError
from tilewright.jit import choices, coverage, spaces
from tilewright.jit.specialiser import Specialiser
from tilewright.runtime import arguments
from tilewright.runtime.arrays import HOST, Array, Device
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import gpus, outputs, staging
from tilewright.tools import check
from tilewright.tools.tune import timing, workers
from tilewright.tools.tune.report import Report, Trial

INTERPRETER = "interpreter"
_LEAST_GAIN = 0.02  # less than this is noise, and the defaults stay

Reference = Callable[..., Any] | str | None


@dataclass
class _Candidate:
    trial: Trial
    variant: Variant
    artifact: Artifact


class Search:
    def __init__(
        self, kernel: Specialiser, positional: Sequence[Any], named: Mapping[str, Any], target: str
    ) -> None:
        self._kernel, self._positional, self._named = kernel, positional, named
        self._call, self._fixed = kernel.flatten(positional, named)
        self._device = arguments.device_of(self._call.names, self._call.values)
        self._target = target
        self._gpu = None if target == "cpu" else _gpu_for(target, self._device)
        self._default = kernel.exact_variant(self._call, self._fixed, target)
        self.key = kernel.choice_key(self._default, self._call)

    def run(self, space: spaces.Space, reference: Reference) -> Report:
        kernel, name = self._kernel, self.key.kernel
        constants = kernel.completed(self._fixed, self._target)
        given = {*self._fixed, *kernel.options}
        trials = list(
            map(Trial, spaces.configurations(name, space, constants, given, self._target))
        )
        self._default.signature.accept(self._call.values)
        choices.check_writable()
        if candidates := self._compiled(trials):
            self._measure(candidates, reference)

        timed = [trial for trial in trials if trial.seconds is not None]
        if not timed:
            reasons = "".join(f"\n  {trial.label}: {trial.dropped}" for trial in trials)
            raise Error(f"no configuration of {name} can be used on {self._target}:{reasons}")
        best = min(timed, key=lambda x: (x.seconds or 0) * (1 if x.values else 1 - _LEAST_GAIN))
        [variant] = [each.variant for each in candidates if each.trial is best]
        limit = coverage.limit_of(self._default.program, variant.program)
        exact = self.key._replace(sizes=choices.exact_sizes(self._call.values))
        choices.save(exact if limit else self.key, best.values, replacing=exact)
        device, path = self.key.device, choices.path()
        return Report(name, self._target, device, tuple(trials), best, path, limit)

    def _compiled(self, trials: Sequence[Trial]) -> list[_Candidate]:
        """Those that fit the chip, one for each distinct binary."""
        built = []
        for trial in trials:
            with _dropping(trial):
                kernel, fixed = self._kernel.configured(self._fixed, trial.values)
                built.append((trial, kernel.exact_variant(self._call, fixed, self._target)))
        with self._progress("compiling", len(built)) as bar:
            results = workers.compile_all([variant for _, variant in built], bar.update)

        by_binary: dict[bytes, _Candidate] = {}
        for (trial, variant), result in zip(built, results):
            if isinstance(result, str):
                trial.dropped = result
            elif first := by_binary.get(result.code.binary):
                trial.dropped = f"the same code as {first.trial.label}"
            elif result.spill_bytes and trial.values:  # the defaults stay, spills and all
                trial.dropped = f"spills {result.spill_bytes} bytes of registers"
            else:
                by_binary[result.code.binary] = _Candidate(trial, variant, result)
        return list(by_binary.values())

    def _measure(self, candidates: Sequence[_Candidate], reference: Reference) -> None:
        names, variants = self._call.names, [each.variant for each in candidates]
        written = {x.name for each in variants for x in each.program.parameters if x.written}
        updated = written & set().union(*map(_read_views, variants))

        def among(values: Sequence[Any], wanted: set[str]) -> dict[str, Array]:
            return {name: x for name, x in zip(names, values) if name in wanted}

        callers = among(self._call.values, written)
        with outputs.preserved(callers):
            outputs.blank(callers, written - updated)
            start = outputs.read(callers)
            expected = None if reference is None else self._expected(reference, callers)
            with self._placed() as values:
                passed = self._checked(candidates, values, among(values, written), start, expected)
                reset = functools.partial(outputs.write, among(values, updated), start)
                with self._progress("timing", timing.ROUNDS * len(passed)) as bar:
                    launches = [launch for _, launch in passed]
                    times = timing.median_seconds(launches, values, reset, bar.update)
        for (trial, _), seconds in zip(passed, times):
            trial.seconds = seconds

    def _expected(self, reference: Reference, written: Mapping[str, Array]) -> outputs.Contents:
        if not callable(reference):
            if self._device != HOST:
                raise Error(f"the interpreter takes host arrays, and these are on {self._device}")
            accepted = self._default.signature.accept(self._call.values)
            return outputs.read(written) | check.expected_outputs(self._default.program, accepted)
        with outputs.preserved(written) as before:
            with user_code.blaming("the reference"):
                reference(*self._positional, **self._named)
            after = outputs.read(written)
        if all(x.tobytes() == before[name].tobytes() for name, x in after.items()):
            raise Error(
                f"the reference changed none of {', '.join(written)}; it must write its results "
                f"as {self.key.kernel} does, not return them"
            )
        return after

    def _checked(
        self,
        candidates: Sequence[_Candidate],
        values: Sequence[Any],
        written: Mapping[str, Array],
        start: outputs.Contents,
        expected: outputs.Contents | None,
    ) -> list[tuple[Trial, timing.Launch]]:
        """Those whose results are right. Without `expected`, the first that runs says what is."""
        passed: list[tuple[Trial, timing.Launch]] = []
        source, tolerance = "the reference's", check.tolerance_of(self._default.program)
        for candidate in candidates:
            trial, launch = candidate.trial, None
            outputs.write(written, start)
            with _dropping(trial):
                launch = candidate.artifact.bind(*values)
            if launch is None:
                continue
            launch()
            actual = outputs.read(written)
            if expected is None:
                expected, source = actual, f"those of {trial.label}"
            with _dropping(trial):
                for name in written:
                    check.compare(name, actual[name], expected[name], tolerance, source)
                passed.append((trial, launch))
        return passed

    def _placed(self) -> contextlib.AbstractContextManager[Sequence[Any]]:
        """The arguments where the target can reach them."""
        if self._gpu is None or self._device != HOST:
            return contextlib.nullcontext(self._call.values)
        return staging.staged(self._gpu, self._default.program.parameters, self._call.values)

    def _progress(self, doing: str, total: int) -> tqdm:
        """It shows only on a terminal."""
        return tqdm(desc=f"{doing} {self.key.kernel}", total=total, disable=None, leave=False)


def _gpu_for(target: str, device: Device) -> gpus.Gpu:
    try:
        return gpus.running(target, device)
    except LaunchError as error:
        raise Error(
            f"tuning for {target} needs a GPU that runs it, since a simulated target cannot be "
            "timed; tune where there is one, or for the cpu target"
        ) from error


def _read_views(variant: Variant) -> set[str]:
    """The names of the views whose contents the program may read, perhaps under another name."""
    module = variant.program.module()
    (function,) = inspect.functions(module)
    return {
        parameter.name
        for parameter, argument in zip(variant.program.parameters, inspect.body(function).arguments)
        if parameter.alias is not None or inspect.is_read(argument)
    }


@contextlib.contextmanager
def _dropping(trial: Trial) -> Iterator[None]:
    try:
        yield
    except Error as error:
        trial.dropped = error.message
