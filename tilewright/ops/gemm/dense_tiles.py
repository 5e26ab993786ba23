"""Chooses a plain matmul's tile, and how to split K, by a model of its time."""

import math
from typing import NamedTuple

import tilewright as tw
from tilewright.dialect.targets import Sync, Target
from tilewright.ops.gemm.split_k import LEAST_SPLIT
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.host import worker_count
from tilewright.runtime.replay.sizes import cached_choice

_LINE_BYTES = 128  # a step along K takes this much of each row
_PANEL = 64  # elements; an operand that is contiguous across K comes in whole swizzled panels
# Measured on one core with 1 MiB of L2, which holds the largest with its operands.
_CPU = {(256, 512): 1.0, (128, 256): 0.93, (16, 256): 0.4}

# In microseconds, from timings on an H200 with a cold L2. Most were fitted to a thousand of them.
_STEP = 64 / 4.2e6  # for each element of a tile, while the matrix unit has the chip's power
_THROTTLING = 0.19  # what a step takes more if every multiprocessor multiplies
_LINE = 0.93e-3  # that a multiprocessor fetches
_ABSENT_LINE = 3 * _LINE  # which TMA fills with zeros, past the last row; set by hand
_RESULT, _TRANSPOSED_RESULT = 0.7e-4, 1.4e-4  # for each element of a tile
_PROGRAM = 0.3
_BYTE = 1 / 3.2e6  # of the operands, between an H100's memory and an H200's
_SECOND_LAUNCH, _PARTIAL_SUM = 2.2, 1.4e-6
_CLUSTER_SUM = 1.0
_CLUSTERED_SHARE = 0.75  # of the multiprocessors, beyond which clusters are placed badly


class Tile(NamedTuple):
    rows: int
    columns: int
    transposed: bool = False  # so that `wgmma` takes any multiple of 8 rows
    share: float = 1.0  # of the matrix unit's peak, apart from waits for `wgmma`'s operands

    @property
    def lines(self) -> int:
        """Along K. A small tile takes several at once, since it spends little time on each."""
        return {80: 4, 96: 2, 112: 2, 128: 2}.get(self.rows + self.columns, 1)


_USUAL = [Tile(128, 256), Tile(128, 128, share=0.8), Tile(64, 128, share=0.5)]
_FOR_WGMMA = [Tile(128, columns) for columns in (256, 128, 96)]
_FOR_WGMMA += [Tile(64, columns) for columns in (128, 96, 64)]
_FOR_WGMMA += [Tile(rows, 64, True) for rows in (16, 32, 48)]
_FOR_16_BITS = [Tile(64, 192), Tile(192, 192)]
_FOR_16_BITS += [Tile(128, columns) for columns in (160, 192, 224)]
_FOR_16_BITS += [Tile(rows, 256, True) for rows in range(72, 192, 8) if rows != 128]
_FOR_16_BITS += [Tile(rows, 256, True, 1.02) for rows in (192, 200, 208)]  # they draw less power
_FOR_16_BITS += [Tile(rows, 128, True) for rows in (80, 96, 112, 144, 160, 176, 192, 208)]
_FOR_16_BITS += [Tile(rows, 192, True) for rows in (72, 88, 104, 120)]
# These tiles serve a weight at any number of rows. Any other is one more compile in mid-service, so
# it must save a share of the time, or enough microseconds. It need save less where the rows are a
# round number, as static shapes and servers' buckets are.
_COMMON = (16, 64), (64, 64), (64, 96), (80, 128), (128, 128), (128, 160), (104, 256), (128, 256)
_WORTHWHILE, _WORTHWHILE_IF_ROUND = (0.25, 45), (0.04, 20)  # a share, and microseconds
_ROUND_ROWS = 64
_ALIKE_ROWS = 256  # from which a few rows more make no difference


class _Model(NamedTuple):
    """The time that one matmul takes with each tile and number of splits."""

    target: Target
    element: str
    shape: tuple[int, ...]
    k: int
    along_k: tuple[bool, bool]
    alignments: tuple[int, ...]

    def count(self, tile: Tile) -> int:
        *batches, m, n = self.shape
        return math.prod(batches) * tw.cdiv(m, tile.rows) * tw.cdiv(n, tile.columns)

    def rounds(self, programs: int) -> int:
        return tw.cdiv(programs, self.target.multiprocessors)

    def is_clustered(self, tile: Tile, splits: int) -> bool:
        """Whether the parts of K are added inside the launch."""
        has_room = self.count(tile) * splits <= _CLUSTERED_SHARE * self.target.multiprocessors
        return self.target.clusters and splits in (2, 4, 8) and tile.columns == _PANEL and has_room

    def time(self, tile: Tile, splits: int) -> float:
        (*batches, m, n), depth = self.shape, self.k * WIDTHS[self.element]
        programs, area = self.count(tile) * splits, tile.rows * tile.columns
        rounds = self.rounds(programs)
        throttling = _THROTTLING * programs / (rounds * self.target.multiprocessors)
        step = area * _STEP / tile.share * (1 + throttling)
        if self.target.asynchronous_mma:
            # An unaligned row straddles two lines.
            of_a, of_b = (2 - min(x / _LINE_BYTES, 1) for x in self.alignments)
            absent = max(tile.rows - m, 0)
            present = (tile.rows - absent) * of_a + tile.columns * of_b
            step = _overlapped(step, present * _LINE + absent * _ABSENT_LINE, 4.3)
        steps = tw.cdiv(depth, _LINE_BYTES * tile.lines * splits) * tile.lines
        storing = area * (_TRANSPOSED_RESULT if tile.transposed else _RESULT)
        reading = math.prod(batches) * (m + n) * depth * _BYTE
        adding = _SECOND_LAUNCH + splits * m * n * _PARTIAL_SUM if splits > 1 else 0
        adding = _CLUSTER_SUM if self.is_clustered(tile, splits) else adding
        return _overlapped(rounds * (steps * step + storing + _PROGRAM), reading, 2.4) + adding

    def best(self, may_split: bool) -> tuple[Tile, int]:
        """The quickest choice, after a penalty for those that would need a rare kernel."""
        target, element, shape = self[:3]
        has_many = _has_wgmma(target) and WIDTHS[element] == 2 and len(shape) == 2
        common = _COMMON if self.along_k[1] else [(x, y + -y % _PANEL) for x, y in _COMMON]
        share, enough = _WORTHWHILE if shape[-2] % _ROUND_ROWS else _WORTHWHILE_IF_ROUND

        def cost(choice: tuple[Tile, int]) -> float:
            own, (tile, splits) = self.time(*choice), choice
            is_rare = has_many and (splits > 1 or tile[:2] not in common)
            return own + min(share * own, enough) * is_rare

        def most_splits(tile: Tile) -> int:
            # Split-K stores f32 partial results, which is slow from a large transposed accumulator.
            if not may_split or (tile.transposed and tile.columns > 64):
                return 1
            room = 3 * target.multiprocessors // self.count(tile)
            return max(min(self.k // LEAST_SPLIT, room), 1)

        tiles = _tiles(target, element, self.along_k)
        return min(((x, n + 1) for x in tiles for n in range(most_splits(x))), key=cost)


@cached_choice
def choose_tiles(
    target: Target | None,
    element: str,
    shape: tuple[int, ...],
    k: int,
    may_split: bool,
    along_k: tuple[bool, bool] = (False, False),
    alignments: tuple[int, ...] = (_LINE_BYTES, _LINE_BYTES),
) -> tuple[dict[str, int], int]:
    """The constants of the kernel for a result of this shape, and the number of splits that a
    second launch adds.

    `along_k` says which operands are contiguous along K, and `alignments` are those of their rows,
    in bytes.
    """
    if target is None:
        rows, columns = min(_CPU, key=lambda tile: _cpu_time(tile, shape))
        return {"BM": rows, "BN": columns, "BK": 64}, 1
    if not target.multiplies(element):  # FMAs, or operands that are widened in registers
        return {"BM": 128, "BN": 128, "BK": 32}, 1

    *batches, m, n = shape
    if m > _ALIKE_ROWS and m % _ROUND_ROWS and (alike := (m - 1) | 7) != m:
        # Tiles have multiples of 8 rows, so one rating serves eight heights.
        return choose_tiles(
            target, element, (*batches, alike, n), k, may_split, along_k, alignments
        )
    if may_split and min(alignments) < _LINE_BYTES:
        # The order of the sums follows from the shapes, so that strides change no bit.
        usual, splits = choose_tiles(target, element, shape, k, may_split, along_k)
        if splits > 1 or "cluster" in usual:
            return usual, splits
        may_split = False
    model = _Model(target, element, shape, k, along_k, alignments)
    tile, splits = model.best(may_split)
    if model.is_clustered(tile, splits):
        return _constants(target, element, tile) | {"cluster": splits}, 1
    if target.paired_dots and tile.columns == 256 and splits == 1 and min(alignments) >= 16:
        pair = Tile(256, 256)  # which two blocks divide, if that adds no round
        if model.rounds(2 * model.count(pair)) == model.rounds(model.count(tile)):
            tile = pair
    return _constants(target, element, tile), splits


def ping_pongs(target: Target) -> bool:
    """Whether two warpgroups can alternate on a 256x256 tile, with its operands in two slots."""
    return Sync.PHASE in target.sync and target.shared_bytes >= 2 * 2 * 256 * _LINE_BYTES


def needs_tma(target: Target, tiles: dict[str, int]) -> bool:
    """Whether the load role lends its registers to two warpgroups, and so would spill if its
    threads copied the operands. Beside `wgmma`, timings decide when a copy repays."""
    is_large = tiles["BM"] * tiles["BN"] >= 128 * (256 if target.tensor_columns else 128)
    return is_large and "load" in target.roles and not _has_wgmma(target)


def _overlapped(first: float, second: float, quality: float) -> float:
    """The time of two things that run together, but not perfectly."""
    return (first**quality + second**quality) ** (1 / quality)


def _has_wgmma(target: Target) -> bool:
    return target.asynchronous_mma and not target.tensor_columns


def _tiles(target: Target, element: str, along_k: tuple[bool, bool]) -> list[Tile]:
    if _has_wgmma(target):
        tiles = _FOR_WGMMA + _FOR_16_BITS * (WIDTHS[element] == 2)
        return [x for x in tiles if all(y or size % _PANEL == 0 for y, size in zip(along_k, x))]
    rows = target.accumulator_registers * target.group_warps * target.lanes // 256
    if ping_pongs(target):
        rows = 256
    if rows <= 128:
        return _USUAL
    # The registers hold a taller tile. These follow counts of instructions, and are not timings.
    return [Tile(rows, 256), Tile(128, 256, share=0.9), Tile(64, 128, share=0.5)]


def _constants(target: Target, element: str, tile: Tile) -> dict[str, int]:
    constants = {"BM": tile.rows, "BN": tile.columns}
    constants["BK"] = tile.lines * _LINE_BYTES // WIDTHS[element]
    if not (target.bulk_copy or target.async_copy):  # the next tiles wait in registers
        constants["BK"] //= 2 if target.ldmatrix else 4  # Volta's lanes hold whole lines too
    if target.bulk_copy:
        constants["flush"] = True  # for the sake of absent lines
    if tile.transposed:
        constants["transposed"] = True
    if any(element in x.elements and not x.sums_in_f32 for x in target.matrix):
        # Each such dot has an accumulator of its own, which registers limit to 128 columns.
        constants["parts"] = tw.cdiv(tile.columns, 128)
    return constants


def _cpu_time(tile: tuple[int, int], shape: tuple[int, ...]) -> float:
    count = math.prod(shape[:-2]) * math.prod(map(tw.cdiv, shape[-2:], tile))
    return tw.cdiv(count, worker_count()) * math.prod(tile) / _CPU[tile]
