"""The gradients of the ops that have them, in terms of other ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops.flash.gradients import NO_GRADIENT, Gradients
from tilewright.ops.pytorch import templates
from tilewright.ops.pytorch.custom_op import OPS
from tilewright.ops.pytorch.slots import NAMES, Slots
from tilewright.ops.pytorch.tracking import Derivative, refuse_double_backward

_CAPTURES = "score_mod_captures"
LEARNABLE = *Gradients._fields, "alibi_slopes", _CAPTURES


def _once(op: str, results: Sequence[Any], arriving: Sequence[Any]) -> dict[str, Any]:
    """What a backward op takes from a call that gave an output and its LSE."""
    if torch.is_grad_enabled():
        refuse_double_backward(op)
    (out, lse), (dout, dlse) = results, arriving
    dout = torch.zeros_like(out) if dout is None else dout
    return {"out": out, "lse": lse, "dout": dout, "dlse": dlse}


def _attention(op: str, slots: Slots, results: Any, arriving: Any, wanted: Slots) -> Slots:
    captures = templates.paths_in(slots["score_mod"]) if _CAPTURES in wanted else ()
    names = [x for x, need in zip(captures, wanted.get(_CAPTURES, ())) if need]
    names += ["alibi_slopes"] * ("alibi_slopes" in wanted)
    given = {**slots, **_once(op, results, arriving), **NAMES.pack("learned", names)}
    *fixed, learned = OPS[f"{op}_backward"](**given, bias_grad="bias" in wanted)
    found = dict(zip([*Gradients._fields, *names], [*fixed, *learned]))
    found[_CAPTURES] = [found.get(x) for x in captures]
    return {name: x for name, x in found.items() if name in wanted}


def of_attention(op: str) -> Derivative:
    refused = NO_GRADIENT | {"kv_lens": "use varlen_attention"}
    return Derivative(functools.partial(_attention, op), LEARNABLE, refused)


def of_backward(op: str, slots: Sequence[str]) -> Derivative:
    """A backward op may be given the tensors of the forward call, which still require grad."""
    return Derivative(functools.partial(refuse_double_backward, op), tuple(slots))


def _merge(slots: Slots, results: Any, arriving: Any, wanted: Slots) -> Slots:
    shared, names = _once("merge_attention", results, arriving), ("outputs", "lses")
    outputs, lses = (slots[x] or slots[f"{x}_tensor"].unbind() for x in names)
    # A huge LSE has rounded away how many parts tie, so the weights are taken relative to it.
    relative = torch.stack(list(lses)) - shared["lse"].nan_to_num(neginf=0.0)
    shared["lse"] = relative.logsumexp(0)
    pairs = [OPS["merge_attention_backward"](*pair, **shared) for pair in zip(outputs, relative)]
    found: dict[str, Any] = {}
    for name, each in zip(names, zip(*pairs)):
        found |= {name: list(each)} if slots[name] else {f"{name}_tensor": torch.stack(each)}
    return found


def _matmul(slots: Slots, results: Any, arriving: Any, wanted: Slots) -> Slots:
    a, b = slots["a"], slots["b"]
    dout = arriving[0].to(a.dtype)

    def gradient(left: Any, right: Any, like: Any) -> Any:
        """Where `like` was broadcast, its copies' gradients are summed before they are rounded."""
        dtype = like.dtype if like.shape[:-2] == dout.shape[:-2] else torch.float32
        each = OPS["matmul"](left, right, out_dtype=dtype, precision=slots.get("precision"))
        return each.sum_to_size(like.shape).to(like.dtype)

    found = {"a": gradient(dout, b.mT, a)} if "a" in wanted else {}
    if "b" in wanted:
        if b.ndim == 2:  # a layer's weights: one long sum, and no copy for each batch
            a, dout = a.flatten(0, -2), dout.flatten(0, -2)
        found["b"] = gradient(a.mT, dout, b)
    return found | _bias(slots, arriving[0], wanted)


def _bias(slots: Slots, dout: Any, wanted: Slots) -> dict[str, Any]:
    if "bias" not in wanted:
        return {}
    return {"bias": dout.float().sum_to_size(slots["bias"].shape).to(slots["bias"].dtype)}


def _values(name: str, slots: Slots, dtype: Any) -> Any:
    """An operand as floats. A gradient sums across its blocks, so their scales cannot wait."""
    if slots[name].is_floating_point():
        return slots[name].to(dtype)
    own = {f"x{slot[1:]}": x for slot, x in slots.items() if slot.partition("_")[0] == name}
    return OPS["dequantize_mx"](**own, dtype=dtype)


def meeting_type(*operands: Any) -> Any:
    """The result type of a matmul whose operands are float arrays or quantised ones' bytes."""
    floats = {x.dtype for x in operands if x.element_size() > 1} or {torch.bfloat16}
    return floats.pop() if len(floats) == 1 else torch.float32


def _scaled_matmul(slots: Slots, results: Any, arriving: Any, wanted: Slots) -> Slots:
    dtype = meeting_type(slots["a"], slots["b"])
    dout, found = arriving[0].to(dtype), _bias(slots, arriving[0], wanted)
    for name, other, left in (("a", "b", dout), ("b", "a", dout.mT)):
        if name in wanted:
            found[name] = OPS["matmul"](
                left, _values(other, slots, dtype), out_dtype=slots[name].dtype
            )
    return found


def _moe_matmul(slots: Slots, results: Any, arriving: Any, wanted: Slots) -> Slots:
    ids, weights, bias = slots["topk_ids"], slots.get("topk_weights"), slots.get("bias")
    dtype, (experts, n) = meeting_type(slots["a"], slots["w"]), slots["w"].shape[:2]
    # Whatever lies in the rows of id -1 has no effect, even NaN.
    dout, a, found = arriving[0].to(dtype).contiguous(), _values("a", slots, dtype), {}
    if weights is not None:
        present = (ids >= 0) & (ids < experts)
        factors = torch.where(present, weights, 0).float()[..., None]
    if "a" in wanted or "topk_weights" in wanted:
        back = OPS["moe_matmul"](dout, _values("w", slots, dtype).mT, ids)
    if "a" in wanted:
        each = back if weights is None else back * factors
        found["a"] = (each if a.ndim == 3 else each.sum(1)).to(slots["a"].dtype)
    if "topk_weights" in wanted:
        sums = (back.float() * (a if a.ndim == 3 else a[:, None])).sum(-1)
        if bias is not None and experts:
            sums = sums + (dout.float() * bias.expand(experts, n)[ids * present]).sum(-1)
        found["topk_weights"] = torch.where(present, sums, 0).to(slots["topk_weights"].dtype)
    if "w" in wanted or "bias" in wanted:
        weighted = dout if weights is None else (dout * factors).to(dtype)
    if "w" in wanted:
        found["w"] = OPS["moe_weight_gradient"](weighted, a, ids, experts, slots["w"].dtype)
    if "bias" in wanted:
        sums = OPS["moe_weight_gradient"](
            weighted, a.new_ones(ids.shape[0], 8), ids, experts, torch.float32
        )
        found |= _bias(slots, sums[..., 0], wanted)
    return found


MERGE = Derivative(_merge, ("outputs", "outputs_tensor", "lses", "lses_tensor"))
_REFUSED = {
    "epilogue": "apply it to the result",
    "a_scale": "multiply the result by it",
    "b_scale": "multiply the result by it",
}
MATMUL = Derivative(_matmul, ("a", "b", "bias"), _REFUSED)
SCALED_MATMUL = Derivative(_scaled_matmul, ("a", "b", "bias"), _REFUSED)
MOE_MATMUL = Derivative(_moe_matmul, ("a", "w", "topk_weights", "bias"), _REFUSED)
