"""Launching a cubin on the caller's stream.

Nothing here synchronises or allocates, so a launch can be captured in a CUDA graph.
"""

import array
import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime import driver
from tilewright.runtime.driver import Gpu, checked
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.signature import Code

_WORD = 8


class CudaKernel:
    """A kernel loaded on one GPU."""

    def __init__(self, code: Code, gpu: Gpu) -> None:
        self._code, self._gpu, self._cu = code, gpu, driver.api()
        self._context = int(gpu.context)
        self._tensor_map = functools.lru_cache(maxsize=256)(self._encode)
        self._thread = threading.local()
        with gpu.current():
            self._function = self._load()
            # The kernel walks its own grid, so it gets as many blocks as can be resident.
            self._blocks = gpu.multiprocessors * self._occupancy()

    def _load(self) -> Any:
        cu, code = self._cu, self._code
        if code.scratch_bytes > self._gpu.shared_bytes:
            raise LaunchError(
                f"{code.entry} needs {code.scratch_bytes} bytes of shared memory, and "
                f"cuda:{self._gpu.ordinal} has {self._gpu.shared_bytes}; compile it for "
                f"{self._gpu.target}"
            )
        answer = cu.cuModuleLoadData(code.binary)
        if int(answer[0]) and code.assembly:  # a cubin runs only within its major version
            answer = cu.cuModuleLoadData(code.assembly.encode() + b"\0")
        module = checked(answer, f"load {code.entry}")
        function = checked(
            cu.cuModuleGetFunction(module, code.entry.encode()), f"find {code.entry}"
        )
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(
            cu.cuFuncSetAttribute(function, limit, code.scratch_bytes),
            f"give {code.entry} {code.scratch_bytes} bytes of shared memory",
        )
        return function

    def _occupancy(self) -> int:
        code = self._code
        answer = self._cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            self._function, code.threads, code.scratch_bytes
        )
        if not (blocks := checked(answer, f"size the grid of {code.entry}")):
            raise LaunchError(
                f"a block of {code.entry} ({code.threads} threads, {code.scratch_bytes} bytes of "
                f"shared memory) does not fit cuda:{self._gpu.ordinal}; use fewer warps or stages"
            )
        return blocks

    def launch(self, values: Sequence[Any], words: bytes, stream: int) -> None:
        """Enqueue the kernel for accepted arguments and the words packed from them."""
        _, current = self._cu.cuCtxGetCurrent()
        if current is not None and int(current) == self._context:
            self._enqueue(values, words, stream)
        else:
            with self._gpu.current():
                self._enqueue(values, words, stream)

    def _enqueue(self, values: Sequence[Any], words: bytes, stream: int) -> None:
        code = self._code
        block = getattr(self._thread, "block", None)
        if block is None:
            block = self._thread.block = _ParameterBlock(len(code.tensor_maps), len(words))
        block.words.raw = words
        held = []  # another thread may evict a map from the cache before the driver has read it
        for slot, layout in enumerate(code.tensor_maps):
            view = values[layout.parameter]
            encoded = self._tensor_map(slot, view.address, view.shape, view.strides, view.element)
            held.append(encoded)
            block.pointers[slot] = encoded.getPtr()
        answer = self._cu.cuLaunchKernel(
            self._function,
            *(self._blocks, 1, 1),
            *(code.threads, 1, 1),
            code.scratch_bytes,
            stream,
            block.address,
            0,
        )
        checked(answer, f"launch {code.entry}")

    def _encode(
        self, slot: int, address: int, shape: Sequence[int], strides: Sequence[int], element: str
    ) -> Any:
        cu, width = self._cu, WIDTHS[element]
        layout = self._code.tensor_maps[slot]
        sizes = [shape[axis] for axis in layout.axes]
        if layout.clipped:
            sizes[1:3] = layout.box[1], sizes[2] + 1
            address -= layout.box[1] * strides[layout.axes[1]] * width
        kind = "FLOAT" if element == "f32" else "UINT"  # only TMA's additions tell the two apart
        answer = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}{8 * width}"),
            len(layout.axes),
            address,
            [cu.cuuint64_t(size) for size in sizes],
            # The bindings pass an empty list as a null pointer, which the driver refuses.
            [cu.cuuint64_t(strides[axis] * width) for axis in layout.axes[1:]]
            or [cu.cuuint64_t(0)],
            [cu.cuuint32_t(size) for size in layout.box],
            [cu.cuuint32_t(1) for _ in layout.axes],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.swizzle}B"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros, not NaN
        )
        return checked(answer, f"map argument {layout.parameter} of shape {shape} for TMA")


class _ParameterBlock:
    """One thread's pointers to a kernel's parameters, which the driver copies at each launch."""

    def __init__(self, tensor_maps: int, word_bytes: int) -> None:
        self.words = ctypes.create_string_buffer(word_bytes)
        start = ctypes.addressof(self.words)
        self.pointers = array.array(
            "Q", [0] * tensor_maps + list(range(start, start + word_bytes, _WORD))
        )
        self.address = self.pointers.buffer_info()[0]
