"""Triton kernels that calibrate the PTX emulator, and a launcher that runs them in it."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell

from tilewright.emulators import ptx

spec = importlib.util.spec_from_file_location(
    "triton_peers", Path(__file__).parents[2] / "benchmarks" / "triton_peers.py"
)
peers = sys.modules["triton_peers"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(peers)

# By NumPy's names: Triton's, and PTX's.
_TYPES = {
    "bfloat16": ("bf16", "bf16"),
    "float16": ("fp16", "f16"),
    "float32": ("fp32", "f32"),
    "float8_e4m3fn": ("fp8e4nv", "u8"),
    "float8_e5m2": ("fp8e5", "u8"),
    "int8": ("i8", "u8"),
    "uint8": ("u8", "u8"),
    "int32": ("i32", "s32"),
    "uint32": ("u32", "u32"),
    "int64": ("i64", "s64"),
}


class Tiled(NamedTuple):
    """An array that a kernel takes as a tensor descriptor."""

    array: np.ndarray
    block: tuple[int, ...]
    halved: int | None = None  # for Gluon: the axis that a pair of blocks divides


def _type(value):
    if isinstance(value, Tiled):
        text = f"{_TYPES[value.array.dtype.name][0]}{list(value.block)}"
        if value.halved is not None:
            halves = [[1 - value.halved, value.halved]]
            text += f",{gl.NVMMASharedLayout(128, 8 * value.array.itemsize, cga_layout=halves)!r}"
        return f"tensordesc<{text}>"
    if isinstance(value, np.ndarray):
        return "*" + _TYPES[value.dtype.name][0]
    return "fp32" if isinstance(value, float) else "i32"


@functools.cache
@mock.patch.object(CUDABackend, "make_cubin", lambda *_: b"")  # only the PTX is run
def _compiled(kernel, chip, types, aligned, constants, warps, stages, cluster):
    signature = dict(zip(kernel.arg_names, types)) | {name: "constexpr" for name, _ in constants}
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    code = triton.compile(
        (GluonASTSource if kernel.is_gluon() else ASTSource)(
            kernel, signature, dict(constants), hints
        ),
        target=GPUTarget("cuda", chip, 32),
        options={
            "num_warps": warps,
            "num_stages": stages,
            "num_ctas": cluster,
            "enable_fp_fusion": True,
        },
    )
    about = code.metadata
    return code.asm["ptx"], 32 * about.num_warps, about.shared, about.tensordesc_meta or ()


def _parameters(value, layouts):
    if isinstance(value, np.ndarray):
        return [np.int64(value.ctypes.data)]
    if not isinstance(value, Tiled):
        return [np.float32(value) if isinstance(value, float) else np.int32(value)]
    array, layout = value.array, next(layouts)
    encoded = ptx.tensor_map(
        array.ctypes.data,
        _TYPES[array.dtype.name][1],
        array.shape[::-1],
        array.strides[-2::-1],
        layout["block_size"][::-1],
        (0, 32, 64, 128)[layout["swizzle"]],
    )
    strides = np.int64(array.strides) // array.itemsize
    return [np.frombuffer(encoded, np.uint8), *np.int32(array.shape), *strides]


def launch(kernel, chip, blocks, *values, warps=4, stages=2, cluster=1, seed=0, **constants):
    """Compile with the hints that Triton's launcher would derive, run, and return the PTX."""
    aligned = [
        index
        for index, x in enumerate(values)
        if isinstance(x, np.ndarray) or (isinstance(x, int) and x % 16 == 0)
    ]
    types = tuple(map(_type, values))
    settings = types, tuple(aligned), tuple(constants.items()), warps, stages, cluster
    text, threads, shared, layouts = _compiled(kernel, chip, *settings)
    layouts = iter(layouts)
    parameters = [part.tobytes() for value in values for part in _parameters(value, layouts)]
    arrays = [x.array if isinstance(x, Tiled) else x for x in values]
    ptx.run(
        text,
        arguments=[*parameters, bytes(8), bytes(8)],  # and two null pointers to scratch
        buffers=[x for x in arrays if isinstance(x, np.ndarray)],
        blocks=blocks,
        threads=threads,
        dynamic_shared=shared,
        cluster=cluster,
        seed=seed,
    )
    return text


@triton.jit
def tiled_matmul(a, b, out, K, TRANSPOSED: tl.constexpr, ROLES: tl.constexpr, ADDS: tl.constexpr):
    """out = a @ b, by TMA. Bit 0 of TRANSPOSED says that a is transposed, and bit 1 that b is."""
    BM: tl.constexpr = out.block_shape[0]
    BN: tl.constexpr = out.block_shape[1]
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.int32 if a.dtype == tl.int8 else tl.float32)
    for k in tl.range(0, K, a.block_shape[1 - TRANSPOSED % 2], warp_specialize=ROLES):
        x = a.load([k, m]).T if TRANSPOSED % 2 else a.load([m, k])
        y = b.load([n, k]).T if TRANSPOSED // 2 else b.load([k, n])
        acc = tl.dot(x, y, acc, out_dtype=acc.dtype)
    if ADDS:
        out.atomic_add([m, n], acc.to(out.dtype))
    else:
        out.store([m, n], acc.to(out.dtype))


@triton.jit
def one_product(a, b, out, N: tl.constexpr):
    rows, columns = tl.arange(0, N)[:, None] * N, tl.arange(0, N)[None, :]
    x, y = tl.load(a + rows + columns), tl.load(b + rows + columns)
    tl.store(out + rows + columns, tl.dot(x, y, out_dtype=out.dtype.element_ty))


@triton.jit
def _rows(data, WIDTH: tl.constexpr):
    return tl.load(data + tl.arange(0, 128)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def scaled_product(
    a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr
):
    """out = a @ b.T, for 128 rows of 256 elements in the formats A and B."""
    x, y = _rows(a, 128 if A == "e2m1" else 256), _rows(b, 128 if B == "e2m1" else 256)
    acc = tl.dot_scaled(x, _rows(a_scales, 256 // BLOCK), A, y.T, _rows(b_scales, 256 // BLOCK), B)
    tl.store(out + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], acc)


@triton.jit
def tiled_scaled_product(a, b, out, a_scales, b_scales, steps):
    """With scales in chunks of 512 bytes, as tensor memory holds them."""
    acc = tl.zeros((128, 128), tl.float32)
    for k in range(steps):
        s = a_scales.load([0, 0, k, 0, 0]).reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4)
        t = b_scales.load([0, 0, k, 0, 0]).reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4)
        s, t = s.reshape(128, 4), t.reshape(128, 4)
        acc = tl.dot_scaled(a.load([0, k * 128]), s, "e4m3", b.load([0, k * 128]).T, t, "e4m3", acc)
    out.store([0, 0], acc)


@gluon.jit
def paired_matmul(
    a, b, out, steps, a_scales, b_scales, TRANSPOSED: gl.constexpr, FP4: gl.constexpr
):
    """out = a @ b for 256 x 128, by a pair of blocks. With FP4, in one step of NVFP4."""
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 128), 1, ((1, 0),), two_ctas=True)
    acc = blackwell.allocate_tensor_memory(gl.float32, [256, 128], layout)
    x = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    y = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    if FP4:
        s, t = _in_tensor_memory(a_scales, 256, 1), _in_tensor_memory(b_scales, 128, 0)
    full = blackwell.mbarrier.allocate_mbarrier(two_ctas=True)
    done = blackwell.mbarrier.allocate_mbarrier()
    blackwell.mbarrier.init(full, 1)
    blackwell.mbarrier.init(done, 1)
    for step in range(steps):
        k = step * a.block_shape[1]
        blackwell.mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        blackwell.tma.async_load(a, [0, k], full, x)
        blackwell.tma.async_load(b, [0, k] if TRANSPOSED else [k, 0], full, y)
        blackwell.mbarrier.wait(full, step % 2)
        right = y.permute((1, 0)) if TRANSPOSED else y
        if FP4:
            blackwell.tcgen05_mma_scaled(x, right, acc, s, t, "e2m1", "e2m1", use_acc=step > 0)
        else:
            blackwell.tcgen05_mma(x, right, acc, use_acc=step > 0)
        blackwell.tcgen05_commit(done)
        blackwell.mbarrier.wait(done, step % 2)
    sums = acc.load()
    gl.store(out + _offsets(256, 128, sums.type.layout), sums)


@gluon.jit
def _offsets(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, M, gl.SliceLayout(1, layout))
    return rows[:, None] * N + gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _in_tensor_memory(scales, LINES: gl.constexpr, HALVED: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(cga_layout=[[HALVED, 0]])
    tile = blackwell.allocate_tensor_memory(gl.float8e4nv, [LINES, 16], layout)
    tile.store(gl.load(scales + _offsets(LINES, 16, tile.get_reg_layout())))
    return tile


@triton.jit
def across_lanes(x, picks, out, N: tl.constexpr):
    i = tl.arange(0, N)
    values, indices = tl.load(x + i), tl.load(picks + i)
    tl.store(out + i, tl.cumsum(values, 0))
    tl.store(out + N + i, tl.sort(values))
    tl.store(out + 2 * N + i, tl.gather(values, indices, 0))
    tl.store(out + 3 * N + i, tl.histogram(indices, N))
    tl.store(out + 4 * N + i, tl.argmax(values, 0) + tl.min(values, 0) + tl.xor_sum(values, 0))


@triton.jit
def integer_functions(a, b, out, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(a + i), tl.load(b + i)
    results = (
        x * y + x, x // y, x % y, x // 7, x % 10, x >> (y & 7), x << (y & 7), (x >> 3) & 15,
        tl.abs(x), tl.maximum(x, y), tl.where(x < y, ~x, x ^ y), x.to(tl.int8), x.to(tl.uint16),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row])


@triton.jit
def float_functions(a, b, out, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(a + i), tl.load(b + i)
    results = (
        tl.exp(x), tl.log(tl.abs(x)), tl.sigmoid(x), tl.erf(x), tl.sqrt_rn(tl.abs(x)), x / y,
        tl.floor(x), x.to(tl.int32), x.to(tl.float16),
        x.to(tl.bfloat16, fp_downcast_rounding="rtz"), x.to(tl.bfloat16) * y.to(tl.bfloat16),
        tl.minimum(x, y),
    )  # fmt: skip
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row].to(tl.float32))


@triton.jit
def scatter(values, places, out, N: tl.constexpr, KIND: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    if KIND == "add":
        tl.atomic_add(out + tl.load(places + i), tl.load(values + i))
    elif KIND == "max":
        tl.atomic_max(out + tl.load(places + i), tl.load(values + i))
    else:
        tl.atomic_add(out + tl.arange(0, N), tl.load(values + i), sem="relaxed")


@triton.jit
def locked_sum(values, lock, out, N: tl.constexpr, SEMANTICS: tl.constexpr):
    """As in Triton's tutorial on layer normalisation."""
    i = tl.arange(0, N)
    while tl.atomic_cas(lock, 0, 1, sem=SEMANTICS) == 1:
        pass
    tl.store(out + i, tl.load(out + i) + tl.load(values + tl.program_id(0) * N + i))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=SEMANTICS)
