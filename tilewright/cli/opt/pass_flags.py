"""Turns `tile-opt`'s `--PASS="key=value ..."` arguments into passes, and lists the passes."""

import dataclasses
import difflib
import inspect
import re
import shlex
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli.opt import pipeline_syntax
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.driver.extensions import Action
    from tilewright.passes.base import Pass

Plugins = Mapping[str, Any]  # by name, dataclasses of options whose `_action` gives the pass

_PIPELINE = "pipeline"
_BOOLEANS = {"true": True, "1": True, "": True, "false": False, "0": False}


def own_passes() -> dict[str, Any]:
    from tilewright.cli.opt.running import Lower, MakeBinary
    from tilewright.passes import pipeline

    return {**pipeline.PASSES, Lower.name: Lower, MakeBinary.name: MakeBinary}


def from_request(request: str, plugins: Plugins) -> list["Action"]:
    """The passes that one command-line argument asks for."""
    name, _, text = request.removeprefix("--").partition("=")
    leaves = pipeline_syntax.leaves(text) if name == "pass-pipeline" else [((), name, text)]
    return [each for leaf in leaves for each in _passes(*leaf, plugins)]


def _passes(anchors: Sequence[str], name: str, text: str, plugins: Plugins) -> list["Action"]:
    from tilewright.driver.upstream import UpstreamPass

    known = {**own_passes(), _PIPELINE: None, **plugins}
    if name in known:
        if list(anchors) not in ([], ["func.func"], ["any"]):
            raise Error(f"{name} runs on a module's kernels, not on each {anchors[-1]}")
        settings = dict(word.partition("=")[::2] for word in _words(text))
        if name == _PIPELINE:
            return list(_whole_pipeline(settings))
        configured = _configure(known[name], name, settings)
        return [configured._action() if name in plugins else configured]

    nested = "".join(f"{x}(" for x in anchors) + name + (f"{{{text}}}" if text else "")
    action = UpstreamPass(name, nested + ")" * len(anchors))
    try:
        action.check()
    except Error as error:
        if "does not refer to a registered pass" not in error.message:
            raise
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean --{close[0]}?" if close else "--help lists them"
        raise Error(f"--{name} is not an option or a pass; {hint}") from None
    return [action]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise Error(f"cannot read the options '{text}': {error}") from None


def describe(plugins: Plugins) -> str:
    from tilewright.passes import pipeline

    whole = "Every pass for target=NAME, in the compiler's order."
    entries: list[tuple[str, str, Any]] = [(_PIPELINE, whole, pipeline.Options)]
    entries += [(name, _summary(x), x) for name, x in {**own_passes(), **plugins}.items()]
    lines = ["passes, with their options' defaults:"]
    for name, summary, record in entries:
        lines += textwrap.wrap(f"  --{name:<21} {summary}", 100, subsequent_indent=" " * 26)
        defaults = " ".join(map(_default, _options_of(record)))
        lines += textwrap.wrap(defaults, 100, initial_indent=" " * 28, subsequent_indent=" " * 28)
    lines += [
        "",
        "MLIR's own passes, such as --canonicalize, are there too. --pass-pipeline, or -p, takes",
        "any of these in MLIR's syntax: 'builtin.module(simplify,cse,pipeline{target=sm_90a})'.",
    ]
    return "\n".join(lines)


def _options_of(record: Any) -> list[dataclasses.Field]:
    """The fields that have a spelling as text."""
    return [field for field in dataclasses.fields(record) if field.repr]


def _summary(record: type) -> str:
    """Each of the compiler's passes has a file, which says in a line what it does."""
    # A dataclass with no docstring is given its signature as one.
    documented = record.__doc__ and not record.__doc__.startswith(f"{record.__name__}(")
    is_own = record.__module__.startswith("tilewright.passes.")
    doc = record.__doc__ if documented and not is_own else inspect.getmodule(record).__doc__
    return " ".join((doc or "").strip().partition("\n\n")[0].split())


def _default(field: dataclasses.Field) -> str:
    unset = {dataclasses.MISSING: "(required)", None: "(chosen)"}
    return f"{_spelling(field.name)}={unset.get(field.default, str(field.default).lower())}"


def _spelling(field_name: str) -> str:
    return field_name.replace("_", "-")


def _whole_pipeline(settings: dict[str, str]) -> list["Pass"]:
    from tilewright.dialect import targets
    from tilewright.passes import pipeline

    target, choices = settings.pop("target", None), ["cpu", *targets.GPU_TARGETS]
    if target not in choices:
        raise Error(f"--{_PIPELINE} needs target=NAME, where NAME is {' or '.join(choices)}")
    options = _configure(pipeline.Options, _PIPELINE, settings)
    if target == "cpu" and settings:
        raise Error(f"--{_PIPELINE}: target=cpu takes no other options")
    return [each for passes in pipeline.by_stage(target, options).values() for each in passes]


def _configure(record: Any, name: str, settings: dict[str, str]) -> Any:
    """Build a dataclass from the text of its fields."""
    fields = {_spelling(field.name): field for field in _options_of(record)}
    hints = typing.get_type_hints(record)
    values = {}
    for key, text in settings.items():
        if (field := fields.get(_spelling(key))) is None:
            known = f"its options are {', '.join(fields)}" if fields else "it takes none"
            raise Error(f"--{name} has no option '{key}'; {known}")
        values[field.name] = _value(text, hints[field.name], f"--{name}: {key}")
    for key, field in fields.items():
        if field.name not in values and field.default is dataclasses.MISSING:
            raise Error(f'--{name} needs an option, as in --{name}="{key}=..."')
    return record(**values)


def _value(text: str, hint: Any, subject: str) -> bool | int | float | str:
    kinds = typing.get_args(hint) or (hint,)
    if bool in kinds:
        if text not in _BOOLEANS:
            raise Error(f"{subject} must be true or false, not '{text}'")
        return _BOOLEANS[text]
    if int in kinds:
        if not re.fullmatch(r"-?[0-9]{1,9}", text):
            raise Error(f"{subject} must be an integer of up to 9 digits, not '{text}'")
        return int(text)
    if float in kinds:
        try:
            return float(text)
        except ValueError:
            raise Error(f"{subject} must be a number, not '{text}'") from None
    return text
