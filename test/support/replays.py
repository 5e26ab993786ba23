"""For comparing what two calls hand to a stand-in driver."""

from unittest import mock

import torch

from tilewright import ops
from tilewright.runtime.artifact import Artifact


class Arena:
    """Stands in for `torch.empty`, so that two calls can be given the same addresses."""

    def __init__(self):
        self.memory, self.used = torch.zeros(1 << 22, dtype=torch.uint8), 0

    def empty(self, size, dtype, device):
        start, length = self.used, torch.Size(size).numel() * dtype.itemsize
        self.used += -(-length // 256) * 256
        return self.memory[start : start + length].view(dtype).view(size)


def launches_of(gpu, call):
    """What the driver is handed, and whether any kernel went through its checks for that."""
    gpu.launches.clear()
    with mock.patch.object(Artifact, "pack", autospec=True, side_effect=Artifact.pack) as pack:
        result = call()
    return list(gpu.launches), pack.called, result


def layout_of(result):
    if torch.is_tensor(result):
        return result.data_ptr(), result.shape, result.stride(), result.dtype
    if isinstance(result, ops.MXTensor | ops.Int4Tensor):
        return [x if isinstance(x, str) else layout_of(x) for x in vars(result).values()]
    return result and (type(result), [layout_of(x) for x in result])
