"""Copies of a tensor that lie in memory as few tensors do."""

import torch


def spread(x, axis=0):
    """The last index along `axis` lies more than 2^32 elements into the copy's memory."""
    part = torch.empty_like(x.select(axis, 0))
    step = (2**32 // (x.shape[axis] - 1) // 1024 + 1) * 1024
    assert step >= part.numel()
    strides = (*part.stride()[:axis], step, *part.stride()[axis:])
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
