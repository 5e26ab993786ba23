"""Where a matrix descriptor says that an operand lies in shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.formats import Type, factors
from tilewright.emulators.ptx.races import Access, Trace
from tilewright.emulators.ptx.tensor_maps import swizzled
from tilewright.emulators.ptx.warp import Block, Warp

_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}  # by the top three bits


class Descriptor(NamedTuple):
    """All in bytes."""

    start: int
    leading: int
    stride: int
    span: int  # of the swizzle

    @staticmethod
    def of(word: int, version: int) -> "Descriptor":
        """Version 0 is wgmma's, and 1 is tcgen05's."""
        if word >> 46 & 127 != version or word >> 61 not in _SWIZZLES:
            raise Fault(f"unknown operand: descriptor {word:#x} has a version, base offset or mode")
        start, leading, stride = ((word >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        return Descriptor(start, leading, stride, _SWIZZLES[word >> 61])

    def operand(
        self, warp: Warp, block: Block, access: Access, kind: Type, lines: range, transposed: bool
    ) -> tuple[np.ndarray, Trace | None]:
        """These lines along M or N, each of 32 bytes along K."""
        if transposed and (kind.bits not in (8, 16) or kind.name == "padded fp4"):
            raise Fault(f"unknown operand: a transposed matrix of {kind.name} is not modelled")
        chunks = chunks_of(self, lines, kind.bits // 8 if transposed else 0)
        values = factors(block.shared.peek(chunks, 16), kind)
        trace = block.shared.touch(warp, access, chunks, 8 if "padded" in kind.name else 16)
        if transposed:
            return values.reshape(256 // kind.bits, -1).T[: len(lines)], trace
        return values.reshape(len(lines), -1), trace


@functools.lru_cache(maxsize=4096)
def chunks_of(descriptor: Descriptor, lines: range, transposed_width: int = 0) -> np.ndarray:
    """Addresses of 16-byte chunks: two for each line, or if transposed, a row for each K."""
    start, leading, stride, span = descriptor
    if width := transposed_width:
        k, byte = np.ix_(range(32 // width), range(lines.start * width, lines.stop * width, 16))
        if span:
            offsets = byte % span + byte // span * leading + k % 8 * span + k // 8 * stride
        else:
            offsets = byte // 16 * stride + k % 8 * 16 + k // 8 * leading
    else:
        line, chunk = np.ix_(lines, range(2))
        offsets = line // 8 * stride + line % 8 * (span or 16) + chunk * (16 if span else leading)
    return swizzled(start + offsets.ravel(), span)
