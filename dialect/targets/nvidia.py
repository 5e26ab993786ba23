"""The tables of NVIDIA's chips."""

from dataclasses import replace

from tilewright.dialect.formats import MX, NVFP4, OCP
from tilewright.dialect.targets.matrix import (
    BYTES,
    HALVES,
    MMA_M8N8K4,
    WGMMA,
    WGMMA_FP8,
    WGMMA_I8,
    WGMMA_TF32,
    mma_sync,
    tcgen05,
)
from tilewright.dialect.targets.target import AsyncCopy, BulkCopy, Sync, Target

SM_90A = Target(
    name="sm_90a",
    back_end="nvvm",
    multiprocessors=132,
    lanes=32,
    group_warps=4,
    max_warps=32,
    block_registers=65536,
    thread_registers=255,
    shared_bytes=227 * 1024,
    shared_alignment=1024,
    banks=32,
    matrix=(WGMMA, WGMMA_FP8, WGMMA_TF32, WGMMA_I8),
    sync=Sync.MBARRIER | Sync.NAMED_BARRIER,
    roles=("math", "load"),
    dependent_launch=True,
    clusters=True,
    bulk_copy=BulkCopy(max_rank=5, max_box=256),
    async_copy=AsyncCopy(16, scatters=True),
    adds_vectors_atomically=True,
    stmatrix=True,  # and no `ldmatrix`, since `wgmma` reads shared memory itself
    integer_max3=True,
    reduces_integers=True,
    multiplies_bf16=True,
    fp8=OCP,
)

SM_80 = replace(
    SM_90A,
    name="sm_80",
    multiprocessors=108,
    shared_bytes=163 * 1024,
    matrix=(mma_sync(16), mma_sync(8, ("tf32",)), mma_sync(32, BYTES)),
    sync=Sync.COMMIT_GROUP,
    roles=("math",),
    dependent_launch=False,
    clusters=False,
    bulk_copy=None,
    adds_bf16_atomically=False,
    adds_vectors_atomically=False,
    ldmatrix=True,
    stmatrix=False,
    integer_max3=False,
    converts_fp8=False,
)

SM_86 = replace(SM_80, name="sm_86", multiprocessors=82, shared_bytes=99 * 1024)

SM_75 = replace(
    SM_80,
    name="sm_75",
    reduces_integers=False,
    multiprocessors=40,
    shared_bytes=64 * 1024,
    matrix=(mma_sync(8, ("f16",)), mma_sync(16, BYTES)),
    sync=Sync.NONE,
    async_copy=None,
    rounds_to_bf16=False,
    multiplies_bf16=False,
)

SM_70 = replace(
    SM_75,
    name="sm_70",
    multiprocessors=80,
    shared_bytes=96 * 1024,
    matrix=(MMA_M8N8K4,),
    ldmatrix=False,
    defaults_from="sm_75",
)

# Blackwell has no `wgmma`. Its families' own code, marked "f", is needed to lend registers.
SM_100F = replace(
    SM_90A,
    name="sm_100f",
    clusters=False,  # until a card has run them
    multiprocessors=148,
    matrix=SM_80.matrix,
    ldmatrix=True,
    defaults_from="sm_80",
)
SM_120F = replace(
    SM_100F, name="sm_120f", multiprocessors=170, shared_bytes=99 * 1024, defaults_from="sm_86"
)
SM_120A = replace(
    SM_120F,
    name="sm_120a",
    matrix=(
        *SM_80.matrix,
        mma_sync(32, OCP),
        *(mma_sync(64, (x,)) for x in ("mxfp4", NVFP4)),
        mma_sync(32, tuple(MX)),
    ),
    ldmatrix_bits=(8, 16, 32),
    defaults_from="sm_120f",
)
SM_100A = replace(
    SM_90A,
    name="sm_100a",
    multiprocessors=148,
    matrix=(
        *(tcgen05(rows, x) for rows in (128, 64) for x in (HALVES, OCP, ("tf32",), BYTES)),
        *(tcgen05(128, x) for x in (("mxfp8_e4m3", "mxfp8_e5m2"), ("mxfp4",), (NVFP4,))),
    ),
    tensor_columns=512,
    paired_dots=True,
    defaults_from="sm_90a",
)
