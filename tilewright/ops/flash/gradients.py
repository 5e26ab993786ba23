"""Checks the arguments of attention's backward pass, and launches its programs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dialect.formats import FP8
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.dispatch import wants_determinism
from tilewright.ops.flash.backward import Inputs, bias_gradient, key_gradients, query_gradient
from tilewright.ops.flash.backward_tiles import Plan, choose_plan
from tilewright.ops.flash.batches import Batch, Ragged
from tilewright.ops.flash.distances import Distances
from tilewright.ops.flash.learned import add_learned, learned_arrays
from tilewright.ops.flash.options import Options, variant_of
from tilewright.ops.flash.row_terms import finish_sums, row_terms, sink_gradient
from tilewright.ops.flash.tile_lists import list_query_tiles, list_tiles
from tilewright.ops.flash.tiles import precision_on
from tilewright.ops.flash.variant import Mask, Variant
from tilewright.ops.operands import array_of, target_of
from tilewright.ops.views import reshaped, with_unit_axis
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
    fresh = Gradients(*(None if x is None else _like(x, q) for x in wanted))
    originals = learned_arrays(op, () if learned is None else learned, options)
    shapes = {name: _with_axes(x).shape for name, x in originals.items()}
    shapes["alibi_slopes"] = batch.size(), q.shape[2]  # as the kernels see them
    sums = {name: _zeroed(empty(q, shapes[name], "f32")) for name in originals}

    if batch.size() and q.shape[1] and q.shape[2]:
        views = {name: _with_entries(x, batch) for name, x in given.items()}
        into = {name: _with_axes(x) for name, x in sums.items() if 0 not in x.shape}
        precision = precision_on(target, q, v, options.precision)
        keys = 0 if options.deterministic or wants_determinism() else _seen(batch, variant.mask)
        plan = choose_plan(target, q.element, q.shape[3], v.shape[3], variant, precision, keys)
        _launch(fresh, into, (q, k, v), views, batch, variant, plan, target)
    else:
        for x in fresh:
            if x is not None:
                _zeroed(x)
    if learned is None:
        return fresh
    return fresh, tuple(_rounded(sums[name], originals[name], q) for name in learned)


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
    # With a last axis of one, their alignment, and so the kernel, is the same at every length.
    lse, dlse = (with_unit_axis(given[x], 3) if x in given else None for x in ("lse", "dlse"))
    assert lse is not None
    out = given["out"]
    if variant.dropout is not None and variant.scoring.sinks is None and batch.keys == 1:
        # A lone key's dP cancels its delta, but for the rounding of `out`. Zeros cancel exactly.
        out, v = (describe(_zeroed(empty(q, x.shape, x.element))) for x in (out, v))
    terms = row_terms(out, given["dout"], lse, dlse, batch, plan)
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
        dbias = reshaped(_with_axes(fresh.bias), *shape)
        bias_gradient(dbias, inputs, batch, variant, plan=plan, SUMMED=summed)
    if fresh.sinks is not None:
        dsinks = _with_axes(fresh.sinks)
        sink_gradient(dsinks, variant.scoring.sinks, terms, batch, slots=plan.by_queries())
    if learned and k.shape[1]:
        add_learned(learned, inputs, batch, variant, plan, target)


def _distances(into: dict[str, Array], q: Array, batch: Batch, plan: Plan) -> Distances:
    """`into` has an f32 array for each name, shaped as the kernel sees the learned one."""
    paths, keys = {f"variant.scoring.{name}": x for name, x in into.items()}, plan.dkv.BM
    heads, width = q.shape[2], Distances.width(batch, keys)
    if not plan.adds_dq or "alibi_slopes" in into or heads * width > MAX_SIZE:
        return Distances(paths, None)
    sums = _zeroed(empty(q, (heads * width, keys), "f32"))
    return Distances(paths, reshaped(sums, heads, keys, width))


@tw.kernel
def clear_rows(x: Any, indptr: Any, *, ROWS: int = 32, WIDTH: int = 64) -> None:
    """Zero the rows of (rows, heads, size) that belong to no sequence."""
    m = tw.grid(tw.cdiv(x.shape[0], ROWS)) * ROWS
    start, stop = (0, 0) if indptr is None else (indptr[0], indptr[indptr.shape[0] - 1])
    if m < start or min(m + ROWS, x.shape[0]) > stop:
        rows = m + tw.arange(ROWS)
        unused = tw.where((rows < start) | (rows >= stop), rows, -1)
        for h in range(x.shape[1]):
            for d in range(0, x.shape[2], WIDTH):
                x[unused, h, d : d + WIDTH] = 0.0


@tw.kernel
def sum_to_shape(x: Any, out: Any, *, ROWS: int = 8, WIDTH: int = 128) -> None:
    """Both are (rows, 1, size), but `out` may have a length of 1 where `x` has not."""
    column, row = tw.grid(tw.cdiv(out.shape[2], WIDTH), tw.cdiv(out.shape[0], ROWS))
    total = tw.zeros((ROWS, WIDTH), tw.f32)
    for m in range(row * ROWS, x.shape[0], out.shape[0]):
        for d in range(column * WIDTH, x.shape[2], out.shape[2]):
            total += x[m : m + ROWS, 0, d : d + WIDTH]
    out[row * ROWS : (row + 1) * ROWS, 0, column * WIDTH : (column + 1) * WIDTH] = total


def _as_rows(fresh: Any) -> Array:
    return reshaped(_with_axes(fresh), math.prod(fresh.shape[:-1]), 1, math.prod(fresh.shape[-1:]))


def _zeroed(fresh: Any) -> Any:
    if 0 not in fresh.shape:
        clear_rows(_as_rows(fresh), None)
    return fresh


def _rounded(sums: Any, original: Any, q: Array) -> Any:
    """The gradient with its array's type and shape."""
    if _with_axes(original).element == "f32" and sums.shape == original.shape:
        return sums
    if 0 in sums.shape:
        return _zeroed(_like(original, q))
    sum_to_shape(_as_rows(sums), _as_rows(fresh := _like(original, q)))
    return fresh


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


def _with_axes(x: Any) -> Array:
    return describe(x, lift_scalar=True)


def _like(x: Any, q: Array) -> Any:
    """A fresh array of q's kind, with the shape and type of `x`."""
    array = _with_axes(x)
    return empty(q, () if getattr(x, "ndim", 1) == 0 else array.shape, array.element)
