"""What `FlopCounterMode` counts for the library's ops.

As for PyTorch's own, only the products count, and a mask takes nothing away.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tilewright.dialect.formats import block_of
from tilewright.ops.pytorch.slots import Slots

Formula = Callable[[Slots, Any], int]  # of the slots and the results

_registered: dict[Any, Callable[..., int]] = {}


def _pairs(slots: Slots) -> int:
    """Of a query and a key, in one head. Arrays with no contents count as evenly filled."""
    q, k = slots["q"], slots.get("k", slots.get("k_pages"))
    offsets = slots.get("cu_seqlens_q", slots.get("qo_indptr"))
    size = k.shape[2 if slots.get("layout") == "HND" else 1]  # of a page or a dense sequence
    if q.is_meta or is_fake(q):
        if offsets is None:
            return q.shape[0] * q.shape[1] * size
        listed = slots.get("block_table", slots.get("kv_indices"))
        keys = k.shape[0] if listed is None else listed.numel() * size
        return q.shape[0] * keys // max(len(offsets) - 1, 1)
    if "kv_lens" in slots:
        keys = slots["kv_lens"]
    elif "kv_indptr" in slots:
        pages = slots["kv_indptr"].diff()
        keys = ((pages - 1) * size + slots["kv_last_page_len"]) * (pages > 0)
    elif offsets is not None:
        keys = slots["cu_seqlens_k"].diff()
    else:
        return q.shape[0] * q.shape[1] * size
    return int((keys.long() * (q.shape[1] if offsets is None else offsets.diff())).sum())


def _attention(key_dots: int, value_dots: int, slots: Slots, results: Any) -> int:
    heads, size = slots["q"].shape[-2:]
    value_size = slots.get("v", slots.get("v_pages")).shape[-1]
    return 2 * heads * _pairs(slots) * (key_dots * size + value_dots * value_size)


def _product(slots: Slots, result: Any) -> int:
    depth = slots["a"].shape[-1] * (2 if "a_zeros" in slots else 1)
    if "a_format" in slots:
        depth = slots["a_scales"].shape[-1] * block_of(slots["a_format"])
    return 2 * result.numel() * depth


FORMULAS: Mapping[str, Formula] = {
    **dict.fromkeys(
        ("attention", "varlen_attention", "paged_attention"), functools.partial(_attention, 1, 1)
    ),
    **dict.fromkeys(
        ("attention_backward", "varlen_attention_backward"), functools.partial(_attention, 3, 2)
    ),
    **dict.fromkeys(("matmul", "scaled_matmul", "moe_matmul"), _product),
    "moe_weight_gradient": lambda slots, _: 2 * slots["dout"].numel() * slots["a"].shape[-1],
}


def register(packet: Any, formula: Formula, named: Callable[..., Slots]) -> None:
    def count(*values: Any, out_val: Any) -> int:
        return formula(named(values), out_val)

    _registered[packet] = flop_counter.register_flop_formula(packet, get_raw=True)(count)


def inform_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the ops exist."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
            counter.flop_registry = _registered | counter.flop_registry
