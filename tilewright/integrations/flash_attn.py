"""FlashAttention 2's three functions, with its arguments and defaults, on PyTorch's tensors."""

from functools import partial
from numbers import Integral
from typing import Any

import torch

from tilewright import ops
from tilewright.errors import LaunchError
from tilewright.ops.dispatch import is_traced


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`ops.attention`."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["deterministic"] = deterministic
    return _with_dropout(ops.attention, (q, k, v), options, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """`ops.varlen_attention`, or with a table `ops.paged_attention`. Neither needs the maxima."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["deterministic"] = deterministic
    op: Any = ops.varlen_attention
    arrays = [q, k, v, cu_seqlens_q, cu_seqlens_k]
    if block_table is not None:
        op = ops.paged_attention
        options |= {"block_table": block_table, "kv_lens": arrays.pop().diff()}
    return _with_dropout(op, arrays, options, dropout_p, return_attn_probs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write any `k` and `v` after the first `cache_seqlens` keys, and attend to them all."""
    if q.ndim != 4 or k_cache.ndim != 4:
        raise LaunchError(
            f"q is {tuple(q.shape)} and k_cache {tuple(k_cache.shape)}; each needs 4 axes"
        )
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise LaunchError("k and v go together, and need cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise LaunchError("rotary_cos and rotary_sin go together, and need k and v")
    if block_table is not None and cache_batch_idx is not None:
        raise LaunchError("pass block_table or cache_batch_idx, but not both")

    (batch, queries), size = q.shape[:2], k_cache.shape[1]
    _check_rows(batch, 1, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    _check_rows(batch, 2, block_table=block_table)
    _check_rows(batch, 4, k=k, v=v)
    if not isinstance(cache_seqlens, Integral):
        _check_rows(batch, 1, cache_seqlens=cache_seqlens)
    if rotary_cos is not None:
        cos, sin = tuple(rotary_cos.shape), tuple(rotary_sin.shape)
        if cos != sin or len(cos) != 2 or 2 * cos[1] > q.shape[3]:
            rule = f"each must be (positions, at most {q.shape[3] // 2})"
            raise LaunchError(f"rotary_cos is {cos} and rotary_sin {sin}; {rule}")
    count = partial(torch.arange, dtype=torch.int32, device=q.device)
    # A dense cache has one long page for each sequence.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    pages = count(batch)[:, None] if table is None else table
    room = size * pages.shape[1]
    if k is not None and not room:
        raise LaunchError(f"k has no room in {pages.shape[1]} pages of {size} for each sequence")
    lengths = room if cache_seqlens is None else cache_seqlens
    if not torch.is_tensor(lengths):
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)

    if k is not None:
        positions = lengths[:, None] + count(k.shape[1])
        if rotary_cos is not None:
            rotated = partial(_rotated, rotary_cos, rotary_sin, rotary_interleaved)
            is_ordered = causal or max(window_size) >= 0
            q = rotated(q, lengths[:, None] + (count(queries) if is_ordered else 0))
            k = rotated(k, positions)
        slots = _slots(pages, positions, size)
        ops.append_to_pages(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
        lengths = lengths + k.shape[1]
    if cache_leftpad is not None and room:
        # The padding may hold NaN, which a mask would not stop. So each key becomes a page.
        # A length that does not fit stays as it is, for the op to refuse.
        table = _slots(pages, cache_leftpad[:, None] + count(room), size).int()
        k_cache, v_cache = (x.flatten(0, 1)[:, None] for x in (k_cache, v_cache))
        lengths = torch.where(lengths > room, lengths, lengths - cache_leftpad).int()

    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"kv_lens": lengths, "splits": num_splits or None, "return_lse": return_softmax_lse}
    if table is None:
        return ops.attention(q, k_cache[:batch], v_cache[:batch], **options)
    arrays = q.flatten(0, 1), k_cache, v_cache, count(batch + 1) * queries
    results = ops.paged_attention(*arrays, block_table=table, **options)
    if not return_softmax_lse:
        return results.unflatten(0, (batch, queries))
    out, lse = results
    return out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)


def _check_rows(batch: int, axes: int, **arrays: Any) -> None:
    for name, x in arrays.items():
        if x is not None and not (torch.is_tensor(x) and x.ndim == axes and len(x) == batch):
            given = tuple(x.shape) if torch.is_tensor(x) else f"a {type(x).__name__}"
            rule = f"a {axes}-d tensor whose first axis is the batch of {batch}"
            raise LaunchError(f"{name} is {given}; it must be {rule}")


def _options(scale: Any, causal: bool, window: Any, softcap: float, slopes: Any) -> dict[str, Any]:
    return {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap if softcap and softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def _with_dropout(op: Any, arrays: Any, options: dict[str, Any], p: float, probs: bool) -> Any:
    if p and probs:
        raise LaunchError("return_attn_probs is refused with dropout; see ops.dropout_mask")
    if p:
        seed = torch.randint(2**63 - 1, (1,), device=arrays[0].device)
        options = options | {"dropout_p": p, "seed": seed}
    results = op(*arrays, return_lse=probs, **options)
    return (*results, None) if probs else results


def _slots(table: Any, positions: Any, size: int) -> Any:
    """A position outside its row of the table gets -1, and so overwrites no other sequence."""
    places = positions.long() // size
    inside = places.clamp(0, table.shape[1] - 1)
    return torch.where(
        places == inside, table.gather(1, inside).long() * size + positions % size, -1
    )


def _rotated(cos: Any, sin: Any, interleaved: bool, x: Any, positions: Any) -> Any:
    """Rotary embedding of the first columns of (batch, tokens, heads, size)."""
    length, half = cos.shape
    inside = positions.clamp(0, length - 1)  # a GPU's are not checked, and must not stop the device
    if positions.is_cpu and not is_traced() and not torch.equal(inside, positions):
        raise LaunchError(
            f"rotary_cos has {length} positions, but cache_seqlens leads outside them"
        )
    cos, sin = (table[inside].float()[:, :, None] for table in (cos, sin))
    pairs = x[..., : 2 * half].float().unflatten(-1, (half, 2) if interleaved else (2, half))
    a, b = pairs.unbind(axis := -1 if interleaved else -2)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)
