"""The tables of AMD's chips."""

from dataclasses import replace

from tilewright.dialect.formats import FNUZ, MX, OCP
from tilewright.dialect.targets.matrix import (
    BYTES,
    mfma,
)
from tilewright.dialect.targets.target import AsyncCopy, IssueCosts, Sync, Target
from tilewright.dialect.targets.timing import CDNA


def _lane_sets(*sets: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """From the first lane of each four, in the lower half of a warp."""
    return tuple(
        tuple(half + first + i for first in firsts for i in range(4))
        for half in (0, 32)
        for firsts in sets
    )


_F32_MFMA = mfma(32, 2, ("f32",)), mfma(16, 4, ("f32",))
_I8_MFMA = mfma(32, 16, BYTES), mfma(16, 32, BYTES)

GFX942 = Target(
    name="gfx942",
    back_end="rocdl",
    multiprocessors=304,
    lanes=64,
    group_warps=4,
    max_warps=16,
    block_registers=4 * 64 * 512,
    thread_registers=512,
    shared_bytes=64 * 1024,
    shared_alignment=256,
    shared_granule=512,
    banks=32,
    matrix=(
        mfma(32, 8),
        mfma(16, 16),
        mfma(32, 16, FNUZ),
        mfma(16, 32, FNUZ),
        *_F32_MFMA,
        *_I8_MFMA,
    ),
    fp8=FNUZ,
    accumulator_registers=160,
    sync=Sync.LOAD_COUNTER | Sync.PHASE,
    async_copy=AsyncCopy(4, scatters=False),
    buffer_accesses=True,
    unaligned_loads=True,
    scalar_loads=True,
    wide_read_lanes=_lane_sets((0, 20), (4, 16), (8, 28), (12, 24)),
    timing=CDNA,
    issue_costs=IssueCosts(matrix=8, vector=4, transcendental=8),
    rounds_to_bf16=False,
    converts_bytes=True,
    dies=8,
)

GFX950 = replace(
    GFX942,
    name="gfx950",
    multiprocessors=256,
    shared_bytes=160 * 1024,
    shared_granule=1280,
    banks=64,
    timing=replace(CDNA, shared_bytes=256),
    matrix=(
        *(mfma(side, area // side) for area in (512, 256) for side in (32, 16)),
        *(mfma(side, area // side, OCP) for area in (2048, 512) for side in (32, 16)),
        *(mfma(side, 2048 // side, tuple(MX)) for side in (32, 16)),
        *_F32_MFMA,
        *(mfma(32, 32, BYTES), mfma(16, 64, BYTES), *_I8_MFMA),
    ),
    accumulator_registers=192,
    converts_mx=True,
    fp8=OCP,
    async_copy=AsyncCopy(16, scatters=False),
    transposing_reads=True,
    wide_read_lanes=_lane_sets((0, 12, 20, 24), (4, 8, 16, 28)),
    swaps_halves=True,
    rounds_to_bf16=True,
)
