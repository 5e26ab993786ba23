"""Decides whether a call goes through PyTorch's dispatcher, or straight to its kernels.

PyTorch is never imported here: whoever holds a tensor has imported it already.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from sys import modules
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar, cast

from tilewright.errors import LaunchError
from tilewright.jit.structures import captured_by
from tilewright.ops import jax_arrays, mods
from tilewright.runtime.replay.tape import RELIED_ON

Function = TypeVar("Function", bound=Callable[..., Any])

_SEQUENCES = list, tuple
_FUNCTIONS = FunctionType, MethodType, functools.partial
_SIMPLE = frozenset({type(None), bool, int, float, str})


def routed(plain: Function) -> Function:
    """A library op, from its implementation on any kind of array."""
    name = plain.__name__

    @functools.wraps(plain)
    def op(*positional: Any, **named: Any) -> Any:
        if needs_dispatcher(positional, named):
            # Dynamo runs an import for real, so the ops are registered even in mid-trace.
            from tilewright.ops.pytorch.library import OPS

            return OPS[name].call(positional, named)
        if "jax" in modules:
            with jax_arrays.lent():
                return plain(*positional, **named)
        return plain(*positional, **named)

    return cast(Function, op)


def is_traced() -> bool:
    """Whether PyTorch is recording calls, so that its tensors may have no memory."""
    torch = modules.get("torch")
    return torch is not None and bool(
        torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack()
    )


class Determinism(NamedTuple):
    """The state of `torch.use_deterministic_algorithms`. A recorded call holds only for one."""

    is_on: bool = False
    only_warns: bool = False  # of an op that has no deterministic form

    def hold(self) -> bool:
        return self == _determinism()


def _determinism() -> Determinism:
    torch = modules.get("torch")
    if torch is None or not torch.are_deterministic_algorithms_enabled():
        return Determinism()
    return Determinism(True, torch.is_deterministic_algorithms_warn_only_enabled())


def determinism() -> Determinism:
    state = _determinism()
    if (relied_on := RELIED_ON.get()) is not None:
        relied_on.append(state)
    return state


def holds_dtensor(values: Iterable[Any]) -> bool:
    module = modules.get("torch.distributed.tensor")
    return module is not None and module.DTensor in map(type, values)


def needs_dispatcher(positional: Iterable[Any], named: dict[str, Any]) -> bool:
    """Whether tracing, autocast or autograd must see a call. Every call pays for this."""
    torch = modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    state = torch._C
    any_will_do = (
        state._len_torch_dispatch_stack()
        or state._is_any_autocast_enabled()
        or state._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
    values = [*positional, *named.values()]
    if holds_dtensor(values):
        return True
    if not any_will_do and not state.is_grad_enabled():
        return False
    if "score_mod" in named or "mask_mod" in named:
        values[len(values) - len(named) :] = [
            mods.arrays_of(x, name, name == "score_mod" and state.is_grad_enabled())
            if name in mods.NAMES and callable(x)
            else x
            for name, x in named.items()
        ]
    return _holds_tensor(values, torch.Tensor, any_will_do)


def _holds_tensor(values: Iterable[Any], tensor: Any, any_will_do: bool) -> bool:
    """Whether there is one that requires grad, unless any will do."""
    for value in values:
        kind = type(value)
        if kind is tensor or (kind not in _SIMPLE and isinstance(value, tensor)):
            if any_will_do or value.requires_grad:
                return True
        elif kind not in _SIMPLE and _holds_tensor(_parts(value), tensor, any_will_do):
            return True
    return False


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _FUNCTIONS):
        with contextlib.suppress(LaunchError):  # the op will raise it, with the right name
            return captured_by(value)[1]
    return vars(value).values() if hasattr(value, "dequantize") and hasattr(value, "scales") else ()
