"""Turns `tile-opt`'s `--PASS="key=value ..."` arguments into passes, and lists the passes."""

import dataclasses
import difflib
import inspect
import re
import textwrap
import typing
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.passes.base import Pass

_PIPELINE = "pipeline"
_BOOLEANS = {"true": True, "1": True, "": True, "false": False, "0": False}


def from_request(request: str) -> list["Pass"]:
    """The passes that one command-line argument asks for."""
    from tilewright.passes import pipeline

    name, _, text = request.removeprefix("--").partition("=")
    settings = dict(word.partition("=")[::2] for word in text.split())
    if name == _PIPELINE:
        return _whole_pipeline(settings)
    if name not in pipeline.PASSES:
        close = difflib.get_close_matches(name, [*pipeline.PASSES, _PIPELINE], 1)
        hint = f"did you mean --{close[0]}?" if close else "--help lists them"
        raise Error(f"--{name} is not an option or a pass; {hint}")
    return [_configure(pipeline.PASSES[name], name, settings)]


def describe() -> str:
    from tilewright.passes import pipeline

    whole = "Every pass for target=NAME, in the compiler's order."
    entries: list[tuple[str, str, Any]] = [(_PIPELINE, whole, pipeline.Options)]
    entries += [(name, _summary(record), record) for name, record in pipeline.PASSES.items()]
    lines = ["passes, with their options' defaults:"]
    for name, summary, record in entries:
        lines += textwrap.wrap(f"  --{name:<22}{summary}", 100, subsequent_indent=" " * 26)
        defaults = " ".join(map(_default, _options_of(record)))
        lines += textwrap.wrap(defaults, 100, initial_indent=" " * 28, subsequent_indent=" " * 28)
    return "\n".join(lines)


def _options_of(record: Any) -> list[dataclasses.Field]:
    """The fields that have a spelling as text."""
    return [field for field in dataclasses.fields(record) if field.repr]


def _summary(record: type) -> str:
    # A dataclass with no docstring is given its signature as one.
    documented = record.__doc__ and not record.__doc__.startswith(f"{record.__name__}(")
    doc = record.__doc__ if documented else inspect.getmodule(record).__doc__
    return (doc or "").strip().partition("\n")[0]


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


def _value(text: str, hint: Any, subject: str) -> bool | int | str:
    kinds = typing.get_args(hint) or (hint,)
    if bool in kinds:
        if text not in _BOOLEANS:
            raise Error(f"{subject} must be true or false, not '{text}'")
        return _BOOLEANS[text]
    if int in kinds:
        if not re.fullmatch(r"-?[0-9]{1,9}", text):
            raise Error(f"{subject} must be an integer of up to 9 digits, not '{text}'")
        return int(text)
    return text
