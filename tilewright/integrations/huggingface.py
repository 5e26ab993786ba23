"""Attention and its masks for Hugging Face transformers.

A model asks for a mask once in each forward pass, and hands it to every layer's attention.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from tilewright import ops
from tilewright.errors import LaunchError
from tilewright.integrations import packed_documents
from tilewright.language.guards import captures
from tilewright.ops.dispatch import needs_dispatcher
from tilewright.ops.flash import entry_points
from tilewright.ops.views import permuted
from tilewright.runtime.arrays import describe
from tilewright.runtime.replay.replays import replayed

NAME = "tilewright"
# Arguments that would change the result, and what they ask for.
_REFUSED = {
    "output_attentions": "the attention weights",
    "head_mask": "a mask on the attention weights",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "read_index": "continuous batching",
}
# The makers of transformers' mask functions that a window stands for.
_WINDOWS = {
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
}
_PADDING = -1  # the group of a key that no query sees

Window = tuple[int | None, int | None]


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)
    packed_documents.watch_positions(NAME)


class _NotATensor(LaunchError, AttributeError):
    """Also an AttributeError, so that `hasattr` works on a `Mask`."""


@dataclass(frozen=True)
class Mask:
    """What a dense mask of this shape would say, in memory that is linear in the lengths."""

    shape: tuple[int, ...]
    diagonal: int | None = None
    window: Window = (None, None)
    # A query sees the keys of its own group. With a last axis of one, (B, S, 1), their alignment,
    # and so the kernel, is the same at every length.
    groups: tuple[Any, Any] | None = None
    bias: Any = None

    ndim = 4  # `generate` passes it to models as a mask that is already prepared

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensor(
            "this model computes with its attention mask, or has attention of its own, so it "
            f"cannot take attn_implementation='{NAME}'; use 'sdpa' or 'eager'"
        )

    __getattr__ = __getitem__ = __torch_function__


def mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **hints: Any,
) -> Any:
    """A `Mask` if one can describe the pattern, else the dense mask that eager attention takes."""
    if isinstance(attention_mask, Mask):
        return attention_mask

    window, documents = _pattern(mask_function, hints)
    present = asking = None
    if attention_mask is not None:
        present = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if q_length > 1:
            queries = torch.arange(q_length, device=present.device) + q_offset
            asking = present[:, queries.clamp(max=present.shape[1] - 1)]
        present = present[:, kv_offset : kv_offset + kv_length]
    if (found := packed_documents.take_documents(batch_size, q_length, asking)) is not None:
        if not is_tracing(found) and q_offset:
            raise LaunchError(
                f"position_ids start again within a row, but the cache holds {int(q_offset)} "
                "tokens of unknown documents; packed sequences need an empty cache"
            )
        in_chunks, documents = _has_chunks(hints) and not hints.get("use_vmap"), found
        mask_function = packed_documents.kept_apart(
            mask_function, found, asking, q_offset, in_chunks
        )

    def dense() -> Any:
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        always = {**hints, "allow_is_bidirectional_skip": False}
        return masking_utils.eager_mask(*sizes, mask_function, attention_mask, **always)

    if window is None or (torch.is_tensor(q_offset) and is_tracing(q_offset)):
        return dense()
    shape = batch_size, 1, q_length, kv_length
    diagonal = (int(q_offset) if torch.is_tensor(q_offset) else q_offset) - kv_offset
    is_last = diagonal == kv_length - q_length  # the last query is at the last key
    if present is not None and not is_tracing(present) and present.all():
        present = None
    if present is not None and q_length == 1:
        # One row of a bias is cheaper than finding the visible tiles.
        if is_last and window[0] is None and documents is None:
            seen = present.bool()[:, None, None].to(hints.get("dtype", torch.float32))
            return Mask(shape, bias=seen.log())
        return Mask(shape, bias=_as_bias(dense()))
    groups = _groups(documents, present, shape, diagonal)
    # An op's numbers are in the key of its recordings, so one that grows is best left out.
    return Mask(shape, None if is_last else diagonal, window, groups)


def _groups(documents: Any, present: Any, shape: tuple[int, ...], diagonal: int) -> Any:
    """From the queries' documents and the keys that are not padding. Either may be None."""
    if documents is None and present is None:
        return None
    if documents is None:
        documents = present.new_zeros((shape[0], shape[2]), dtype=torch.int32)
    keys = torch.arange(shape[3], device=documents.device)
    of_keys = packed_documents.of_tokens(documents, slice(None), keys - diagonal)
    of_keys = of_keys if present is None else torch.where(present, of_keys, _PADDING)
    return documents.int()[..., None], of_keys.int()[..., None]


def _has_chunks(hints: Mapping[str, Any]) -> bool:
    size = hints.get("local_size")
    return size is not None and size == getattr(hints.get("config"), "attention_chunk_size", None)


def _pattern(function: Callable[..., Any], hints: Mapping[str, Any]) -> tuple[Window | None, Any]:
    """The window that a mask function is, if it is one, and the documents packed in each row."""
    size, documents = hints.get("local_size"), None
    is_causal = hints.get("allow_is_causal_skip", True)
    within, packed = packed_documents.take_packing(function)
    # These hints are off if the pattern has more to it, or if the model needs the dense mask.
    if is_causal or hints.get("allow_is_bidirectional_skip"):
        if size is None:
            is_window = function is (
                masking_utils.causal_mask_function
                if is_causal
                else masking_utils.bidirectional_mask_function
            )
        else:
            is_window = not _has_chunks(hints)
    elif hints.get("use_vmap"):
        is_window = False  # the user's own functions are unknown
    elif torch.compiler.is_dynamo_compiling():
        # Only causal masks are packed. With a size and no overlay, it is a window or chunks.
        is_plain = within is masking_utils.causal_mask_function
        is_window = is_plain if size is None else packed is not None and not _has_chunks(hints)
        is_causal, documents = True, packed
    else:
        terms = _terms(function)
        documents = terms.pop("packed_sequence_mask_function", {}).get("packed_sequence_mask")
        is_window = documents is not None and terms.keys() <= _WINDOWS
        is_causal = "causal_mask_function" in terms
    return (_window(size, is_causal) if is_window else None), documents


def _window(size: int | None, is_causal: bool) -> Window:
    """A causal window's size counts the query, and a bidirectional one's is its reach."""
    return (None if size is None else size - 1, 0) if is_causal else (size, size)


def _terms(function: Any) -> dict[str, dict[str, Any]]:
    """The mask functions that are joined by `and`: what each captures, by its maker's name."""
    maker, captured = function.__qualname__.partition(".")[0], captures.of(function)
    if maker == "and_masks":
        return {name: x for part in captured["mask_functions"] for name, x in _terms(part).items()}
    if maker == "remap_positions_for_packed_sequence":  # which keeps distances in a document
        return _terms(captured["mask_function"])
    return {maker: captured}


def _as_bias(dense: Any) -> Any:
    """A boolean or additive mask. Gradients need -inf where that has its type's least number."""
    if dense.dtype == torch.bool:
        return torch.where(dense, 0.0, -math.inf)
    if not dense.is_floating_point():
        raise LaunchError(f"the attention mask is {dense.dtype}; it must be boolean or additive")
    return dense.masked_fill(dense == torch.finfo(dense.dtype).min, -math.inf)


def _same_group(of_queries: Any, of_keys: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return of_queries[b, i, 0] == of_keys[b, j, 0]


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Any, None]:
    """The arrays are (B, H, S, D), and the result is (B, S, H, D)."""
    for name, meaning in _REFUSED.items():
        if name in given and given[name] is not None and given[name] is not False:
            raise LaunchError(
                f"'{name}' asks for {meaning}, which attn_implementation='{NAME}' does not give; "
                "use 'eager'"
            )
    batch, _, queries, _ = query.shape
    shape = batch, 1, queries, key.shape[2]
    described = _described(attention_mask, shape, module, given)
    groups, bias = _with_sequences(described.groups, given, shape), described.bias
    if (position_bias := given.get("position_bias")) is not None:
        bias = position_bias if bias is None else position_bias + bias

    options: dict[str, Any] = {"scale": scaling}
    if (softcap := given.get("softcap")) is not None:
        options["softcap"] = softcap
    if (sinks := given.get("s_aux", given.get("sinks"))) is not None:
        options["sinks"] = sinks
    if bias is not None:
        options["bias"] = bias.to(query.device)
    if given.get("deterministic"):
        options["deterministic"] = True
    if described.window != (None, None):
        options["window"], options["diagonal"] = described.window, described.diagonal
    if groups is not None:
        here = (x.to(query.device).expand(batch, -1, 1) for x in groups)
        options["mask_mod"] = functools.partial(_same_group, *here)
    if dropout:
        # From PyTorch's generator, so that checkpointing and a graph's replay both do right.
        options.update(dropout_p=dropout, seed=torch.randint(2**62, (1,), device=query.device))
    arrays = query, key, value
    if queries == 1 and query.is_cuda and not needs_dispatcher(arrays, options):
        return _decode(*arrays, **options), None
    return ops.attention(*[x.transpose(1, 2) for x in arrays], **options), None


@replayed
def _decode(*arrays: Any, **options: Any) -> Any:
    """Generation waits for the host, so the transposes are left to the recording."""
    q, k, v = (permuted(describe(x), 0, 2, 1, 3) for x in arrays)
    return entry_points.attention(q, k, v, **options)


def _described(given: Any, shape: tuple[int, ...], module: Any, hints: Mapping[str, Any]) -> Mask:
    """Any mask that a layer may be given, as a `Mask`."""
    if isinstance(given, Mask):
        is_open = given.groups is None and given.window == (None, None)
        if not is_open and given.shape[2:] != shape[2:]:
            raise LaunchError(
                f"the attention mask is for {given.shape[2]} queries and {given.shape[3]} keys, "
                f"but this layer has {shape[2]} and {shape[3]}; use attn_implementation='eager'"
            )
        return given
    if given is None:  # the layer's own settings decide, as they do for FlashAttention
        is_causal, size = hints.get("is_causal"), hints.get("sliding_window")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if size is None or isinstance(size, int):
            size = (None, None) if size is None else (size - 1, size - 1)
        return Mask(shape, window=(size[0], 0 if is_causal else size[1]))
    if not torch.is_tensor(given) or given.ndim != 4:
        found = tuple(given.shape) if torch.is_tensor(given) else type(given).__name__
        raise LaunchError(f"a layer's attention mask is {found}; it must be (B, 1 or H, Sq, Sk)")
    return Mask(shape, bias=_as_bias(given))


def _with_sequences(groups: Any, given: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """Groups that also keep apart the sequences that a collator has given by offsets or numbers."""
    batch, _, queries, keys = shape
    if given.get("cu_seq_lens_q") is not None:
        of_q, of_k = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        if batch != 1 or queries != keys:
            raise LaunchError(
                "cu_seq_lens_q needs one row of tokens and an empty cache, but there are "
                f"{batch} rows, {queries} queries and {keys} keys"
            )
        tokens = torch.arange(queries, dtype=of_q.dtype, device=of_q.device)[None, :, None]
        queries_in, keys_in = (
            torch.searchsorted(x, tokens, right=True, out_int32=True) for x in (of_q, of_k)
        )
    elif (numbers := given.get("seq_idx")) is not None and queries > 1:
        if numbers.shape[1:] != (queries,) or queries != keys:
            raise LaunchError(
                "seq_idx needs a number for each token and an empty cache, but it is "
                f"{tuple(numbers.shape)}, and there are {queries} queries and {keys} keys"
            )
        changes = torch.diff(numbers, prepend=numbers[:, :1]) != 0
        queries_in = keys_in = changes.cumsum(1, dtype=torch.int32)[..., None]
    else:
        return groups
    if groups is None:
        return queries_in, keys_in
    # More than any sequence's number, so padding stays negative.
    count = torch.maximum(queries_in.amax(), keys_in.amax()) + 1
    return groups[0] * count + queries_in, groups[1] * count + keys_in
