"""Attention in PyTorch's autograd. PyTorch is never imported: whoever holds a tensor has it."""

import contextvars
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.ops.flash.gradients import check_differentiable
from tilewright.ops.flash.options import options_of
from tilewright.runtime.arrays import describe
from tilewright.structures import captured_arrays

_DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"
_FUNCTIONS = "score_mod", "mask_mod"


def wanting_gradients(**arguments: Any) -> list[str]:
    """The names of the tensors, given or captured, whose gradients autograd would ask for."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return []
    everything = arguments | _captured(arguments)
    return [name for name, x in everything.items() if getattr(x, "requires_grad", False)]


def record(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    arrays: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Any:
    """Call `forward` with these keyword arguments, as a step that autograd can go back through."""
    torch, op = sys.modules["torch"], forward.__name__
    checked = options_of(op, options)
    check_differentiable(op, checked, **{x: describe(arrays[x], x) for x in "qkv"})
    arguments = {**arrays, **options, "return_lse": True}
    for name in wanting_gradients(**arguments):
        if name not in _DIFFERENTIABLE:
            raise LaunchError(f"{name} requires grad, but {op} has no gradient for it; detach it")
        if not torch.is_tensor(arrays["q"]):
            raise LaunchError(
                f"{name} requires grad, but q is a {type(arrays['q']).__name__}; pass q as a tensor"
            )
    # The caller may advance the seed in place before the backward pass.
    seed = checked.seed
    arguments["seed"] = seed.clone() if torch.is_tensor(seed) else copy.copy(seed)
    inputs = [arguments.get(name) for name in _DIFFERENTIABLE]
    out, lse = _function().apply(forward, backward, arguments, *inputs)
    return (out, lse) if checked.return_lse else out


def _captured(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        path: array.owner
        for name in _FUNCTIONS
        if callable(arguments.get(name))
        for path, array in captured_arrays(arguments[name], name).items()
    }


@functools.cache
def _function() -> Any:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type("Attention", (sys.modules["torch"].autograd.Function,), methods)


def _forward(ctx: Any, forward: Any, backward: Any, arguments: dict[str, Any], *_: Any) -> Any:
    is_tensor = sys.modules["torch"].is_tensor
    out, lse = forward(**arguments)
    tensors = {name: x for name, x in arguments.items() if is_tensor(x)} | {"out": out, "lse": lse}
    settings = {name: x for name, x in arguments.items() if name not in tensors}
    # Autograd's own thread would not see the caller's `target` or `simulate` block.
    ctx.run = functools.partial(contextvars.copy_context().run, backward, **settings)
    ctx.names = list(tensors)
    # Saving what a mask captures makes autograd notice if it is changed in place.
    ctx.save_for_backward(*tensors.values(), *filter(is_tensor, _captured(arguments).values()))
    ctx.set_materialize_grads(False)
    return out, lse


def _backward(ctx: Any, dout: Any, dlse: Any) -> Sequence[Any]:
    torch = sys.modules["torch"]
    if torch.is_grad_enabled():
        raise LaunchError(
            "attention has no double backward; differentiate it without create_graph=True"
        )
    saved = dict(zip(ctx.names, ctx.saved_tensors))
    if dout is None:
        dout = torch.zeros_like(saved["out"])
    elif 0 in dout.stride():  # as from `sum`; the kernels would copy it element by element
        dout = dout.contiguous()
    needed = dict(zip(_DIFFERENTIABLE, ctx.needs_input_grad[3:]))
    gradients = ctx.run(dout=dout, dlse=dlse, bias_grad=needed["bias"], **saved)
    return None, None, None, *(getattr(gradients, x) if needed[x] else None for x in needed)
