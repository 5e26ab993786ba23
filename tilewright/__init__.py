"""Tilewright: a tile compiler that derives GPU pipelines from short programs.

Names are imported on first use, so that a process that only loads artifacts pays for nothing else.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error as Error
from tilewright.runtime import forks as _forks  # noqa: F401  it watches the imports below

if TYPE_CHECKING:
    from tilewright.driver.targets import target as target
    from tilewright.emulators.simulator import simulate as simulate
    from tilewright.integrations import register_with_transformers as register_with_transformers
    from tilewright.integrations import torch_op as torch_op
    from tilewright.jit.compiler import compile as compile
    from tilewright.jit.kernel import kernel as kernel
    from tilewright.language import *  # noqa: F403
    from tilewright.language.functions.atomics import *  # noqa: F403
    from tilewright.language.functions.elementwise import *  # noqa: F403
    from tilewright.runtime.chain import load as load
    from tilewright.tools.explain.report import explain as explain
    from tilewright.tools.export import export as export
    from tilewright.tools.precompile import placeholder as placeholder
    from tilewright.tools.precompile import precompile as precompile
    from tilewright.tools.tune.tuner import tune as tune

__version__ = "0.1.0"

_HOMES = {
    "compile": "tilewright.jit.compiler",
    "explain": "tilewright.tools.explain.report",
    "export": "tilewright.tools.export",
    "kernel": "tilewright.jit.kernel",
    "placeholder": "tilewright.tools.precompile",
    "precompile": "tilewright.tools.precompile",
    "load": "tilewright.runtime.chain",
    "register_with_transformers": "tilewright.integrations",
    "simulate": "tilewright.emulators.simulator",
    "target": "tilewright.driver.targets",
    "torch_op": "tilewright.integrations",
    "tune": "tilewright.tools.tune.tuner",
}
_MODULES = "backend", "ops"
_TRITONS = {
    "jit": "use tw.kernel",
    "program_id": "tw.grid gives the program's coordinates",
    "store": "assign to a slice of the array, as in `out[m : m + M] = tile`",
    "constexpr": "keyword-only parameters are compile-time",
    "static_range": "use tw.unroll(range(...))",
    "ones": "use tw.full",
    "zeros_like": "use tw.zeros(x.shape, x.dtype)",
    "float32": "write tw.f32, tw.bf16, tw.i32 and so on",
    "rand": "use tw.random",
}


def __getattr__(name: str) -> Any:
    value: Any
    if name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name]), name)
    elif name in _MODULES:
        value = importlib.import_module(f"tilewright.{name}")
    elif name == "__all__":
        value = __dir__()
    elif name in _language().__all__:
        value = getattr(_language(), name)
    else:
        remedy = _TRITONS.get(name, "docs/reference/language.md lists what a kernel may call")
        raise AttributeError(f"module 'tilewright' has no attribute '{name}'; {remedy}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return ["Error", *_MODULES, *_HOMES, *_language().__all__]


def _language() -> Any:
    return importlib.import_module("tilewright.language")
