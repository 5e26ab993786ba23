"""Attention: one tile program, `forward.flash_attention`, with hooks for batches and variants."""

from tilewright.ops.flash.dropout import dropout_mask
from tilewright.ops.flash.entry_points import (
    attention,
    attention_backward,
    paged_attention,
    varlen_attention,
    varlen_attention_backward,
)
from tilewright.ops.flash.merge import merge_attention

__all__ = [
    "attention",
    "attention_backward",
    "dropout_mask",
    "merge_attention",
    "paged_attention",
    "varlen_attention",
    "varlen_attention_backward",
]
