"""Checks the arguments of attention's backward pass, and launches its programs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.dialect.formats import FP8
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.dispatch import determinism
from tilewright.ops.flash.backward import Inputs, bias_gradient, key_gradients, query_gradient
from tilewright.ops.flash.backward_tiles import Plan, choose_plan
from tilewright.ops.flash.batches import Batch, Ragged
from tilewright.ops.flash.distances import Distances
from tilewright.ops.flash.dropout import Dropout
from tilewright.ops.flash.fresh_arrays import (
    clear_rows,
    fresh_like,
    rounded_like,
    with_axes,
    zeroed,
)
from tilewright.ops.flash.learned import add_learned, learned_arrays
from tilewright.ops.flash.options import Options, variant_of
from tilewright.ops.flash.row_terms import finish_sums, row_terms, sink_gradient
from tilewright.ops.flash.tile_lists import list_query_tiles, list_tiles
from tilewright.ops.flash.tiles import precision_on
from tilewright.ops.flash.variant import Mask, Variant
from tilewright.ops.operands import array_of, target_of
from tilewright.ops.results import copy
from tilewright.ops.views import permuted, reshaped, with_unit_axis
from tilewright.runtime.arrays import MAX_SIZE, Array, describe, empty

NO_GRADIENT = {
    "q_scale": "multiply q by it first",
    "k_scale": "multiply k by it first",
    "v_scale": "multiply v by it first",
}
# Its programs nearly always end at once, which many small blocks do soonest.
_split_huge_rows = query_gradient.with_options(roles=False, stages=1, overlap=False)
# The modulo scheduler's best, since a recipe would keep five dots in flight, and spill.
_all_gradients = key_gradients.with_options(candidate=1)


class Gradients(NamedTuple):
    """Each has the shape and type of its input. The last two may be None."""

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any


class Results(NamedTuple):
    """What the forward call returned, and the gradients that arrive through it."""

    out: Any
    lse: Any
    dout: Any
    dlse: Any


def check_differentiable(op: str, options: Options, **arrays: Array) -> None:
    for name, remedy in NO_GRADIENT.items():
        if getattr(options, name) is not None:
            raise LaunchError(f"{op} cannot give gradients with {name}; {remedy}")
    for name, x in arrays.items():
        if x.element in FP8:
            raise LaunchError(
                f"{op} cannot give gradients in fp8, and {name} is {x.element}; "
                "convert it to bf16 or f16"
            )


def gradients(
    op: str,
    arrays: tuple[Array, Array, Array],
    results: Results,
    batch: Batch,
    options: Options,
    bias_grad: bool,
    learned: Sequence[str] | None,
) -> Any:
    """`arrays` are q, k and v, which have been checked, with the caller's axes."""
    named = dict(zip("qkv", arrays))
    check_differentiable(op, options, **named)
    given = _described(results, arrays[0], arrays[2].shape[-1])
    target = target_of(**named, **given)
    q, k, v = (_with_entries(x, batch) for x in arrays)
    variant = variant_of(options, q, k, batch)
    wanted = *arrays, options.bias if bias_grad else None, options.sinks
    fresh = Gradients(*(None if x is None else fresh_like(x, q) for x in wanted))
    originals = learned_arrays(op, () if learned is None else learned, options)
    shapes = {name: with_axes(x).shape for name, x in originals.items()}
    shapes["alibi_slopes"] = batch.size(), q.shape[2]  # as the kernels see them
    sums = {name: zeroed(empty(q, shapes[name], "f32")) for name in originals}

    if batch.size() and q.shape[1] and q.shape[2]:
        views = {name: _with_entries(x, batch) for name, x in given.items()}
        into = {name: with_axes(x) for name, x in sums.items() if 0 not in x.shape}
        precision = precision_on(target, q, v, options.precision)
        keys = 0 if options.deterministic or determinism().is_on else _seen(batch, variant.mask)
        plan = choose_plan(target, q.element, q.shape[3], v.shape[3], variant, precision, keys)
        _launch(fresh, into, (q, k, v), views, batch, variant, plan, target)
    else:
        for x in fresh:
            if x is not None:
                zeroed(x)
    if learned is None:
        return fresh
    return fresh, tuple(rounded_like(sums[name], originals[name], q) for name in learned)


def _seen(batch: Batch, mask: Mask) -> int:
    """About how many keys a query sees."""
    queries, keys = batch.mean_lengths()
    if mask.right is None:
        return keys
    earlier = max(keys - queries // 2, keys // 2)
    return min(keys, mask.right + (earlier if mask.left is None else min(earlier, mask.left)))


def _launch(
    fresh: Gradients,
    into: dict[str, Array],
    arrays: tuple[Array, Array, Array],
    given: Mapping[str, Array],
    batch: Batch,
    variant: Variant,
    plan: Plan,
    target: Target | None,
) -> None:
    q, k, v = arrays
    lse, dlse = (with_unit_axis(given[x], 3) if x in given else None for x in ("lse", "dlse"))
    assert lse is not None
    if variant.dropout is not None and _may_leave_one_key(batch, variant):
        v, dropout = _with_gain(v, variant.dropout)
        variant = variant._replace(dropout=dropout)
    terms = row_terms(given["out"], given["dout"], lse, dlse, batch, plan)
    inputs, mask = Inputs(q, k, v, given["dout"], terms), variant.mask
    dq, dk, dv = (reshaped(x, *like.shape) for x, like in zip(fresh, arrays))

    learned, lists = _distances(into, q, batch, plan) if into else None, None
    if plan.adds_dq:
        _split_huge_rows(None, inputs, batch, variant, None, plan=plan)
    else:
        lists = list_tiles(q, batch, mask, plan.dq) if mask.is_irregular() else None
        query_gradient(dq, inputs, batch, variant, lists, plan=plan)
    if k.shape[1]:
        if mask.is_irregular():
            lists = list_query_tiles(q, k.shape[2], batch, mask, plan.dkv)
        group, program = q.shape[2] // k.shape[2], _all_gradients if plan.adds_dq else key_gradients
        for pair in [(dk, None), (None, dv)] if plan.apart else [(dk, dv)]:
            program(*pair, inputs, batch, variant, lists, learned, plan=plan, GROUP=group)
        if isinstance(batch, Ragged):
            for x in fresh.k, fresh.v:
                clear_rows(x, batch.storage.indptr)
    if plan.adds_dq:
        finish_sums(dq, terms, batch, variant.scoring.scale, tiles=plan.by_queries())
    if isinstance(batch, Ragged):
        clear_rows(fresh.q, batch.indptr)
    if fresh.bias is not None and 0 not in fresh.bias.shape:
        shape = (1, 1, 1, 1, *fresh.bias.shape)[-4:]
        summed = tuple(axis for axis in (0, 1) if shape[2 + axis] == 1)
        dbias = reshaped(with_axes(fresh.bias), *shape)
        bias_gradient(dbias, inputs, batch, variant, plan=plan, SUMMED=summed)
    if fresh.sinks is not None:
        dsinks = with_axes(fresh.sinks)
        sink_gradient(dsinks, variant.scoring.sinks, terms, batch, slots=plan.by_queries())
    if learned and k.shape[1]:
        add_learned(learned, inputs, batch, variant, plan, target)


def _may_leave_one_key(batch: Batch, variant: Variant) -> bool:
    """Whether most of a sequence's rows could see a single key."""
    mask, scoring, _ = variant
    hiding = mask.diagonal, mask.left, mask.items, mask.mask_mod, scoring.bias, scoring.score_mod
    return not batch.is_dense() or batch.keys == 1 or any(x is not None for x in hiding)


def _with_gain(v: Array, dropout: Dropout) -> tuple[Array, Dropout]:
    """The values times dropout's gain, less a power of two so that none overflows.

    A row with one key has the output `round(v * gain)`. Its dP cancels its delta, as it must,
    only if it comes from values that are rounded alike.
    """
    fraction, exponent = math.frexp(dropout.gain)
    gained = describe(empty(v, v.shape, v.element))
    if 0 not in v.shape:
        copy(permuted(v, 0, 2, 1, 3), permuted(gained, 0, 2, 1, 3), fraction)
    return gained, dropout._replace(rest_of_gain=2.0**exponent)


def _distances(into: dict[str, Array], q: Array, batch: Batch, plan: Plan) -> Distances:
    """`into` has an f32 array for each name, shaped as the kernel sees the learned one."""
    paths, keys = {f"variant.scoring.{name}": x for name, x in into.items()}, plan.dkv.BM
    heads, width = q.shape[2], Distances.width(batch, keys)
    if not plan.adds_dq or "alibi_slopes" in into or heads * width > MAX_SIZE:
        return Distances(paths, None)
    sums = zeroed(empty(q, (heads * width, keys), "f32"))
    return Distances(paths, reshaped(sums, heads, keys, width))


def _described(results: Results, q: Array, value_size: int) -> dict[str, Array]:
    *entries, tokens, heads, _ = q.shape
    like_out, like_lse = (
        (q.element, (*q.shape[:-1], value_size)),
        ("f32", (*entries, heads, tokens)),
    )
    arrays = {}
    for name, value, (element, shape) in zip(results._fields, results, (like_out, like_lse) * 2):
        if value is not None or name != "dlse":
            arrays[name] = array_of(value, name, [element])
            if arrays[name].shape != shape:
                raise LaunchError(
                    f"{name} has shape {arrays[name].shape}; for q {q.shape} and values of size "
                    f"{value_size} it must be {shape}"
                )
    return arrays


def _with_entries(x: Array, batch: Batch) -> Array:
    return x if batch.is_dense() else with_unit_axis(x, 0)
