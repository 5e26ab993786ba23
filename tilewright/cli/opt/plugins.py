"""The passes of `tile-opt --load-pass-plugin=FILE.py`.

The file lists them in `PASSES`. Each is a function of a module, as `backend.Pipeline` takes, and
its other parameters are its options.
"""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from tilewright.cli.opt import pass_flags
from tilewright.errors import Error, Place

_TYPES = bool, int, float, str


def load(paths: Sequence[str]) -> pass_flags.Plugins:
    found: dict[str, Any] = {}
    for number, path in enumerate(paths):
        from tilewright.cli import python_files

        module = python_files.executed(path, f"__tilewright_plugin_{number}__")
        functions = getattr(module, "PASSES", None)
        if not isinstance(functions, list | tuple) or not all(map(inspect.isfunction, functions)):
            raise Error("a plugin lists its functions, as in `PASSES = [my_pass]`", Place(path, 1))
        for function in functions:
            name = function.__name__.replace("_", "-").strip("-")
            place = Place(function.__code__.co_filename, function.__code__.co_firstlineno)
            if name in (*found, *pass_flags.own_passes(), "pipeline", "<lambda>"):
                raise Error(f"a pass cannot be called '{name}'; give it a name of its own", place)
            found[name] = _record(name, function, place)
    return found


def _record(name: str, function: Any, place: Place) -> type:
    """A dataclass of the function's options, as each of Tilewright's own passes is."""
    from tilewright.driver.extensions import CheckedPass

    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        raise Error(f"the pass '{name}' must take a module, and then only named options", place)
    fields: list[Any] = []
    for each in parameters[1:]:
        default = dataclasses.MISSING if each.default is each.empty else each.default
        if not isinstance(default, (*_TYPES, type(None), type(dataclasses.MISSING))):
            raise Error(f"the option '{each.name}' must be a bool, int, float or str", place)
        spelled = getattr(each.annotation, "__name__", str(each.annotation)).split(" | ")
        kind = next((x for x in _TYPES if x.__name__ in spelled), type(default))
        fields.append((each.name, kind, dataclasses.field(default=default, kw_only=True)))

    def action(options: Any) -> CheckedPass:
        return CheckedPass(functools.partial(function, **vars(options)), name)

    members = {"_action": action, "__doc__": function.__doc__ or "From a plugin."}
    return dataclasses.make_dataclass(name, fields, namespace=members)
