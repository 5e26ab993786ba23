"""Attention's gradients for eager calls whose only tensors are positional, as in most training.

Such a call has nothing to take apart, and so needs no slots, which cost more than its launches.
"""

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tilewright.errors import LaunchError
from tilewright.ops.pytorch import tracking

_OPTIONS = frozenset(
    (
        *("scale", "causal", "window", "diagonal", "softcap", "softcap_kind"),
        *("dropout_p", "seed", "precision", "deterministic", "return_lse"),
    )
)
_IMMUTABLE = frozenset({bool, int, float, str, tuple})


class Shortcut(NamedTuple):
    """Two custom ops. The first takes `arrays` tensors, of which q, k and v have gradients."""

    forward: Any
    backward: Any
    arrays: int

    def call(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """The op's result, or None if the call must go the long way."""
        if len(positional) != self.arrays or forward_ad._current_level >= 0:
            return None
        options = {}
        for name, x in named.items():
            if name in _OPTIONS and type(x) in _IMMUTABLE:
                options[name] = x
            elif x is not None or name not in self.forward.kinds:
                return None
        if tracking.is_watched(positional):
            return None
        q, k, v = positional[:3]
        dtype = q.dtype
        if not (dtype is k.dtype is v.dtype and dtype.itemsize > 1):
            return None
        if torch._C._is_any_autocast_enabled() and dtype != torch.get_autocast_dtype(q.device.type):
            return None
        try:
            return _Attention.apply((self, options), *positional)
        except LaunchError:  # which the long way words as it does in a graph
            return None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Shortcut, dict[str, Any]], *arrays: Any) -> Any:
        shortcut, options = call
        returns_lse = options.pop("return_lse", False)
        results = shortcut.forward.plain(*arrays, return_lse=True, **options)
        ctx.save_for_backward(*arrays, *results)
        ctx.set_materialize_grads(False)
        # Autograd's own thread would not see the caller's `target` or `simulate` block.
        ctx.call = shortcut.backward, options, contextvars.copy_context()
        return results if returns_lse else results[0]

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any = None) -> Any:
        op, options, context = ctx.call
        q, k, v, *indices, out, lse = ctx.saved_tensors
        if dout is None and dlse is None:
            return (None,) * (4 + len(indices))
        if torch.is_grad_enabled():
            tracking.refuse_double_backward(op.name.removesuffix("_backward"))
        dout = torch.zeros_like(out) if dout is None else tracking.without_repeats(dout)
        arrays = dout, q, k, v, out, lse, *indices
        if dlse is not None:
            options = {**options, "dlse": tracking.without_repeats(dlse)}
        if dlse is not None or torch.compiler.is_compiling() or tracking.is_watched(arrays):
            with torch.autocast(q.device.type, enabled=False):
                found = context.run(op.call, arrays, options)
        else:
            found = context.run(op.plain, *arrays, **options)
        return None, *found[:3], *[None] * len(indices)
