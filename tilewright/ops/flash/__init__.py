"""Attention: one tile program, `forward.flash_attention`, with hooks for batches and variants."""

from tilewright.ops.flash.dropout import dropout_mask
from tilewright.ops.flash.entry_points import attention, paged_attention, varlen_attention
from tilewright.ops.flash.merge import merge_attention

__all__ = ["attention", "dropout_mask", "merge_attention", "paged_attention", "varlen_attention"]
