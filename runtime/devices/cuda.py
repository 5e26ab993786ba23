"""Launching a cubin on the caller's stream.

Nothing here synchronises or allocates, so a launch can be captured in a CUDA graph. Code is loaded
as a library, which belongs to no context: a launch runs in that of its stream.
"""

import array
import functools
import threading
from collections.abc import Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.devices import driver
from tilewright.runtime.devices.driver import Gpu, checked
from tilewright.runtime.grids import Grid
from tilewright.runtime.signature import Code, first_words

_WORD = 8
_WAVES = 16  # of blocks. Tiny programs would be slowed by a block's start, if each had its own
_LEAST_DRIVER = 13000  # for the cubins of CUDA 13's ptxas, as `cuDriverGetVersion` numbers it


class CudaKernel:
    """A kernel loaded on one GPU."""

    def __init__(self, code: Code, gpu: Gpu) -> None:
        self._code, self._gpu, self._cu = code, gpu, driver.api()
        self._success = self._cu.CUresult.CUDA_SUCCESS
        self._tensor_map = functools.lru_cache(maxsize=1024)(self._encode)
        self._map_operands = functools.lru_cache(maxsize=256)(self._operands)
        self._map_settings = functools.cache(self._settings)
        self._u64 = functools.lru_cache(maxsize=256)(self._cu.cuuint64_t)
        self._thread = threading.local()
        with gpu.current():
            kernel, function = self._load()
            # The kernel walks its own grid, so it gets as many blocks as can be resident.
            self._blocks = gpu.multiprocessors * self._occupancy(function)
            if code.cluster > 1:
                answer = self._cu.cuOccupancyMaxActiveClusters(
                    function, self._configuration(code.cluster)
                )
                self._blocks = code.cluster * checked(answer, f"size the grid of {code.entry}")
        self._function = self._cu.CUfunction(int(kernel))
        self._grid = Grid(code.entry, code.grid)

    def _load(self) -> tuple[Any, Any]:
        cu, code = self._cu, self._code
        if code.scratch_bytes > self._gpu.shared_bytes:
            raise LaunchError(
                f"{code.entry} needs {code.scratch_bytes} bytes of shared memory, and "
                f"cuda:{self._gpu.ordinal} has {self._gpu.shared_bytes}; compile it for "
                f"{self._gpu.target}"
            )
        try:
            return self._load_image(code.binary)
        except LaunchError as error:
            failure = error
        if code.portable_ptx:  # a cubin runs only within its major version
            try:
                return self._load_image(code.portable_ptx.encode() + b"\0")
            except LaunchError as error:
                failure = error
        if (version := cu.cuDriverGetVersion()[1]) < _LEAST_DRIVER:
            raise LaunchError(
                f"{failure.message}; the driver is for CUDA {version // 1000}, so install release "
                "580 or later, for CUDA 13"
            )
        raise failure

    def _load_image(self, image: bytes) -> tuple[Any, Any]:
        """The kernel, and its function in this context. The driver may refuse it at any step."""
        cu, code, loading = self._cu, self._code, f"load {self._code.entry}"
        library = checked(cu.cuLibraryLoadData(image, [], [], 0, [], [], 0), loading)
        try:
            kernel = checked(cu.cuLibraryGetKernel(library, code.entry.encode()), loading)
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(
                cu.cuKernelSetAttribute(limit, code.scratch_bytes, kernel, self._gpu.handle),
                f"load {code.entry} with {code.scratch_bytes} bytes of shared memory",
            )
            return kernel, checked(cu.cuKernelGetFunction(kernel), loading)
        except LaunchError:
            cu.cuLibraryUnload(library)
            raise

    def _occupancy(self, function: Any) -> int:
        code = self._code
        answer = self._cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            function, code.threads, code.scratch_bytes
        )
        if not (blocks := checked(answer, f"size the grid of {code.entry}")):
            raise LaunchError(
                f"a block of {code.entry} ({code.threads} threads, {code.scratch_bytes} bytes of "
                f"shared memory) does not fit cuda:{self._gpu.ordinal}; use fewer warps or stages"
            )
        return blocks

    def _configuration(self, blocks: int) -> Any:
        cu, code = self._cu, self._code
        config, attributes = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = code.threads, 1, 1
        config.sharedMemBytes = code.scratch_bytes
        if code.dependent_launch:
            attributes.append(early := cu.CUlaunchAttribute())
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if code.cluster > 1:
            attributes.append(cluster := cu.CUlaunchAttribute())
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = code.cluster, 1, 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def launch(self, values: Sequence[Any], words: bytes, stream: int) -> None:
        """Enqueue the kernel for packed words. Of the accepted `values`, no address is read."""
        status, device = self._cu.cuCtxGetDevice()  # `Gpu.is_current`, without its calls
        if status == self._success and int(device) == self._gpu.ordinal:
            self._enqueue(values, words, stream)
        else:
            with self._gpu.current():
                self._enqueue(values, words, stream)

    def _enqueue(self, values: Sequence[Any], words: bytes, stream: int) -> None:
        try:
            block = self._thread.block
        except AttributeError:
            block = self._thread.block = _ParameterBlock(
                self._code, values, len(words), self._configuration(self._blocks)
            )
        if words != block.filled_from:  # the words decide the tensor maps too
            block.filled_from, block.bytes[:] = None, words
            for slot, parameter, word in block.maps:
                view = values[parameter]
                # Held, because the cache may evict it while the block points to it.
                block.held[slot], block.pointers[slot] = self._tensor_map(
                    slot, block.words[word], view.shape, view.strides, view.element
                )
            if (programs := self._grid.check(words)) is not None:  # idle blocks take time too
                size = self._code.cluster
                clusters = programs if self._code.is_split else -(-programs // size)
                most = self._blocks * (1 if self._code.has_dots else _WAVES)
                block.config.gridDimX = min(size * (clusters or 1), most)
            block.filled_from = words
        block.config.hStream = stream
        answer = self._cu.cuLaunchKernelEx(block.config, self._function, block.address, 0)
        if answer[0] != self._success:
            checked(answer, f"launch {self._code.entry}")

    def _encode(
        self, slot: int, address: int, shape: Sequence[int], strides: Sequence[int], element: str
    ) -> tuple[Any, int]:
        """A tensor map, and where it lies."""
        kind, rank, rest = self._map_operands(slot, shape, strides, element)
        answer = self._cu.cuTensorMapEncodeTiled(kind, rank, address, *rest)
        if answer[0] != self._success:
            parameter = self._code.tensor_maps[slot].parameter
            checked(answer, f"map argument {parameter} of shape {shape} for TMA")
        return answer[1], answer[1].getPtr()

    def _operands(
        self, slot: int, shape: Sequence[int], strides: Sequence[int], element: str
    ) -> tuple[Any, int, tuple[Any, ...]]:
        """The arguments of a tensor map that are the same at every address."""
        sizes, steps = self._code.tensor_maps[slot].extents(shape, strides, element)
        kind, rest = self._map_settings(slot, element)
        # The bindings pass an empty list as a null pointer, which the driver refuses.
        return kind, len(sizes), ([*map(self._u64, sizes)], [*map(self._u64, steps or [0])], *rest)

    def _settings(self, slot: int, element: str) -> tuple[Any, tuple[Any, ...]]:
        """Those that are the same for every view."""
        cu, layout = self._cu, self._code.tensor_maps[slot]
        data_type, swizzle = layout.driver_names(element)
        return getattr(cu.CUtensorMapDataType, data_type), (
            [cu.cuuint32_t(size) for size in layout.box],
            [cu.cuuint32_t(1) for _ in layout.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros, not NaN
        )


class _ParameterBlock:
    """One thread's pointers to a kernel's parameters, which the driver copies at each launch."""

    def __init__(self, code: Code, values: Sequence[Any], word_bytes: int, config: Any) -> None:
        self.config = config
        self.words = array.array("Q", bytes(word_bytes))
        self.bytes = memoryview(self.words).cast("B")
        self.filled_from: bytes | None = None
        starts, first = first_words(values), self.words.buffer_info()[0]
        # For each tensor map: its place, its view, and the word that holds the view's address.
        self.maps = [(i, x.parameter, starts[x.parameter]) for i, x in enumerate(code.tensor_maps)]
        self.held: list[Any] = [None] * len(self.maps)
        self.pointers = array.array(
            "Q", [0] * len(self.maps) + list(range(first, first + word_bytes, _WORD))
        )
        self.address = self.pointers.buffer_info()[0]
