"""What a compiled kernel takes, and what a launcher must know about it.

Arguments travel as 64-bit words, in the order of the parameters. A view is its address, then its
sizes, then its strides in elements, static ones included. A scalar fills the low bytes of a word.

A CPU kernel is `void entry(const int64_t *words, void *scratch, int32_t worker, int32_t workers)`.
A CUDA kernel takes each tensor map (128 bytes, by value) and then each word as a parameter.
An AMD kernel takes each word and then one more, the number of blocks launched. It has no tensor
maps, and its LDS is static in the code object, so a launch asks for no dynamic bytes.
Every kernel walks its own grid, so any number of workers or blocks from 1 is right.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.runtime.elements import WIDTHS

# Steps, each a name, its width in bits and its operands. A "constant" has its value and a "word"
# its place among the arguments. The `arith` ops, and last the "grid", refer to earlier steps.
Formula = tuple[tuple[str, int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Parameter:
    """A scalar if `shape` is None. In `shape` and `strides`, None is known only at run time."""

    name: str
    element: str  # as MLIR spells it: "bf16", "i32"; or "u32", or "u8" for a view
    shape: tuple[int | None, ...] | None = None
    strides: tuple[int | None, ...] | None = None
    aligned: bool = False  # the promise of `tile.aligned`
    alias: int | None = None  # views with the same number may overlap
    written: bool = False


# The two digits of a 64-bit offset in bytes, as axes of a tensor map.
DIGIT_SIZE = 2**30
DIGIT_STRIDES = 2**4, 2**34


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that the launcher builds over a view.

    A bounded (`clipped`) one lets a copy stop at any row. Its axes are the view's columns, just one
    box of rows, and the two digits of a byte offset. The kernel chooses the offset so that the box
    ends at the last wanted row; it may be negative, as addresses wrap. Starting the map before the
    view would be simpler, but a load that is wholly out of range faults if nothing is mapped there.
    """

    parameter: int
    axes: tuple[int, ...]  # of the view, the one with unit stride first
    box: tuple[int, ...]  # elements copied along each of the map's axes
    swizzle: int  # bytes: 32, 64 or 128, or 0 for none
    clipped: bool = False

    def extents(
        self, shape: Sequence[int], strides: Sequence[int], element: str
    ) -> tuple[list[int], list[int]]:
        """The sizes of its axes over a view, and the strides in bytes of all but the first."""
        sizes = [shape[axis] for axis in self.axes]
        steps = [strides[axis] * WIDTHS[element] for axis in self.axes[1:]]
        if self.clipped:
            sizes[1:] = self.box[1], DIGIT_SIZE, DIGIT_SIZE
            steps += DIGIT_STRIDES
        return sizes, steps

    def driver_names(self, element: str) -> tuple[str, str]:
        """CUDA's constants for its data type and its swizzle."""
        # A copy only moves bits. Only additions need to know that they are floats.
        floats = {"f32": "FLOAT32", "f16": "FLOAT16", "bf16": "BFLOAT16"}
        kind = floats.get(element, f"UINT{8 * WIDTHS[element]}")
        swizzle = f"{self.swizzle}B" if self.swizzle else "NONE"
        return f"CU_TENSOR_MAP_DATA_TYPE_{kind}", f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"


@dataclass(frozen=True)
class Code:
    """What lowering hands to the runtime."""

    entry: str
    binary: bytes  # a cubin, an AMD code object, or an object file for the host
    threads: int = 1  # in a block
    scratch_bytes: int = 0  # a block's shared memory, or a worker's scratch, aligned to 64
    tensor_maps: tuple[TensorMap, ...] = ()
    registers: int | None = None  # of the role that has most
    spill_bytes: int | None = None
    remarks: tuple[str, ...] = ()
    assembly: str = ""  # AMD's, or PTX
    # (parameter, axis, most): the longest stride, in elements, that 32-bit offsets in a tile allow.
    # Rows along such an axis must not overlap.
    stride_limits: tuple[tuple[int, int, int], ...] = ()
    remark_places: tuple[tuple[int, str, int, int], ...] = ()  # (which remark, file, line, column)
    scalar_spills: int | None = None  # AMD's scalar registers that wait in lanes of vector ones
    grid: Formula = ()  # empty unless the extents follow from the words by plain arithmetic
    # It waits for the previous kernel before it touches memory, and so may be launched early.
    dependent_launch: bool = False
    cluster: int = 1  # blocks that work together if they are launched as a cluster
    is_split: bool = False  # a whole cluster then runs each program
    has_dots: bool = True  # if not, blocks gain little by staying, and the GPU balances short ones

    @property
    def portable_ptx(self) -> str:
        """For the drivers of later GPUs. Code with one chip's own features has none."""
        return "" if re.search(r"\n\.target sm_\d+[af]", self.assembly) else self.assembly


def first_words(values: Sequence[Any]) -> list[int]:
    """Where each parameter or accepted argument starts among the words, and then their number."""
    return list(itertools.accumulate((1 + 2 * len(x.shape or ()) for x in values), initial=0))


def with_block_count(words: bytes, blocks: int) -> bytes:
    """The whole argument segment of an AMD kernel."""
    return words + blocks.to_bytes(8, "little")
