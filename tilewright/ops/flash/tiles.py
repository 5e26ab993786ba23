"""How attention covers its work with programs. Every choice follows from shapes alone."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import tilewright as tw
from tilewright.dialect.formats import FP8
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.views import is_start_of
from tilewright.runtime.arrays import MAX_SIZE, Array
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.replay.sizes import cached_choice

if TYPE_CHECKING:
    from tilewright.ops.flash.batches import Batch
    from tilewright.ops.flash.variant import Variant

_FP8_VALUES_QUERIES = 512  # from here on, a copy of V costs little beside the dots
_WIDEST_FP8_DOT = 192  # past it, an fp8 dot's second accumulator would spill
_SUM_COLUMNS = 8  # the fewest by which a dot can be wider
_MFMA_RUN = 8  # four columns in a lane, and four in the lane 32 above
_PACKED_QUERIES = 512  # a paged batch with a shorter mean is likely to hold decode steps too
_TALL_CPU_QUERIES = 2048  # from here on, a taller tile saves more than it wastes at the edges
_MERGE_TILES = 4  # of keys, which take as long as a merge's launch
_SPLIT_ROWS = 32  # whose results take as long to store and merge as a tile of keys does
_ROOMY_SHARED_BYTES = 192 * 1024  # Q and two slots each of K and V, for 64 rows of f32
_WIDE_SHARED_BYTES = 160 * 1024  # two slots of 32 of the widest keys and values
_WIDEST_TF32 = {"tf32": 256, "tf32x3": 128}
_TWO_GROUPS_SPEED = 0.85  # an estimate, beside three warpgroups at a small head size
_SAMPLED_TILES = 32
MANY_REGISTERS = 512  # of a thread
WIDE = 256  # past this head size, shared memory decides the tiles


class Tiles(NamedTuple):
    """What the attention program is compiled for."""

    BM: int
    BN: int
    D: int
    DV: int
    G: int = 1  # heads packed into a tile: row r is token r // G of head r % G
    PAGE: int = 0  # keys in a page, if there are pages
    fp8_values: bool = False  # V is interleaved for an fp8 dot
    SUMS: int = 0  # columns after V's; the first is all ones, so the dot also gives row sums
    precision: str = "exact"  # of dots of f32
    RUN: int = 0  # keys that lanes share out among them, where registers cannot hold their numbers
    PARTS: int = 1  # of the values' columns, each with a dot of its own
    widens: bool = False  # fp8 queries become f16 before the loop, and so the keys do too

    def dot(self, a: Any, b: Any, acc: Any = None) -> Any:
        return tw.dot(a, b, acc, precision=self.precision)


def choose_tiles(
    target: Target | None,
    q: Array,
    k: Array,
    v: Array,
    batch: "Batch",
    variant: "Variant",
    precision: str,
) -> Tiles:
    """Starts from the largest tile for the head size, and cuts it to the queries and options."""
    d, dv = (padded_head(x.shape[3], q.element) for x in (q, v))
    widest, precision = max(d, dv), precision_on(target, q, v, precision)
    if target and precision != "exact":
        rows, keys = _tf32_tiles(target, widest, precision)
    elif target and widest > WIDE:
        rows, keys = _wide_tiles(target, q.element, is_start_of(v, k))
    else:
        rows, keys = _full_tiles(target, q.element, widest)
    page = batch.page_size()
    packs_heads = batch.mean_lengths()[0] <= (_PACKED_QUERIES if page else rows // 2)
    group = q.shape[2] // k.shape[2] if packs_heads else 1
    run = _MFMA_RUN if target and target.issue_costs else 0
    tiles = Tiles(rows, keys, d, dv, group, page, precision=precision, RUN=run)
    tiles = _for_options(target, _for_queries(target, tiles, k, batch, variant), k, variant)
    has_mma_sync = target and not (target.asynchronous_mma or target.issue_costs)
    if target and has_mma_sync and q.element != "f32":
        tiles = _for_mma_sync(target, tiles, q, k)
    if max(q.shape[1], batch.size()) * group + tiles.BM > MAX_SIZE:
        raise LaunchError(
            f"q has {q.shape[1]} tokens in {batch.size()} sequences, with {group} heads for each "
            "head of k: too many rows to number in 32 bits; pass fewer at a time"
        )
    if target and target.asynchronous_mma and q.element in FP8 and widest <= WIDE:
        return _with_fp8_values(target, tiles, batch, variant)
    if target and tiles.BN % 64 == dv % 64 == 0 and _is_transposed(target, k, batch, group):
        return tiles._replace(BM=min(tiles.BM, max(1 << (group - 1).bit_length(), 8)))
    return tiles


def padded_head(size: int, element: str) -> int:
    """Heads are padded by the zeros out of range."""
    least = 32 if element in FP8 else 16
    return least if size <= least else tw.cdiv(size, 32) * 32


def _for_queries(
    target: Target | None, tiles: Tiles, k: Array, batch: "Batch", variant: "Variant"
) -> Tiles:
    """Fits the height to a sequence's queries, and to the blocks on a multiprocessor."""
    (rows, keys, d, dv), mask, queries = tiles[:4], variant.mask, batch.mean_lengths()[0]
    has_long_rows = mask.left is None and not mask.is_irregular()
    if target is None and queries >= _TALL_CPU_QUERIES and has_long_rows and max(d, dv) <= 128:
        rows *= 2  # K and V are fetched half as often, and the tiles still fit 1 MiB of L2
    if target and target.buffer_accesses and _prefers_two_blocks(target, k, variant):
        rows = min(rows, 128)
    has_32_rows = target is None or any(x.fragment.shape[0] == 32 for x in target.matrix)
    has_16_rows = target is not None and any(x.fragment.shape == (16, 16) for x in target.matrix)
    short_rows = (16,) * has_16_rows + (32,) * has_32_rows + (64, 128)
    rows = min([rows, *(x for x in short_rows if queries * tiles.G <= x)])
    if rows == 192 and tiles.G == 1 and (batch.is_dense() or mask.left is not None):
        rows, keys = _least_wasteful((*batch.mean_lengths(), *mask[:3]), rows, keys)
    has_rings = target and target.transposing_reads and not tiles.PAGE and k.element not in FP8
    if has_rings and rows == 128 and 192 < dv <= d <= 256:
        keys *= 2  # registers allow only one block, which may as well take the LDS of two
    return tiles._replace(BM=rows, BN=keys)


def _for_options(target: Target | None, tiles: Tiles, k: Array, variant: "Variant") -> Tiles:
    """Leaves registers for a bias, dropout or an irregular mask."""
    rows, keys, d, dv = tiles[:4]
    is_roomy = target and target.asynchronous_mma and keys == 128 and max(d, dv) <= 64
    if is_roomy and variant.scoring.bias is None and variant.dropout and k.element not in FP8:
        rows = min(rows, 128)  # the generator keeps two warpgroups as busy as three
    elif _has_second_tile(target, tiles, variant):
        keys = min(keys, 64)
    if target and target.tensor_columns and variant.mask.is_irregular():
        # A thread has a whole row, and so all that the mask reads of its keys.
        rows, keys = min(rows, 128), min(keys, 32)
    if target and target.tensor_columns and k.element in FP8 and tiles.PAGE:
        keys = min(keys, 32)  # threads also decode the keys and values
    return tiles._replace(BM=rows, BN=keys)


def _has_second_tile(target: Target | None, tiles: Tiles, variant: "Variant") -> bool:
    """Whether dropout or a bias takes as many registers as the scores do."""
    if (bias := variant.scoring.bias) is None or variant.dropout:
        return variant.dropout is not None
    is_one_row = len(bias.shape) == 3 and tiles.G == 1 and tiles.BM <= 128
    return not (is_one_row and target and target.asynchronous_mma)


def _with_fp8_values(target: Target, tiles: Tiles, batch: "Batch", variant: "Variant") -> Tiles:
    """The second dot is in fp8 too, where that repays a copy of V."""
    if not batch.is_uniform() or batch.mean_lengths()[0] < _FP8_VALUES_QUERIES:
        return tiles
    if tiles.DV > _WIDEST_FP8_DOT:
        keys = tiles.BN if _has_second_tile(target, tiles, variant) else 128
        rows = 64 if target.tensor_columns else tiles.BM  # or a thread would hold a whole row
        return tiles._replace(BM=rows, BN=keys, fp8_values=True, PARTS=2)
    has_sums = variant.dropout is None and tiles.DV <= 128
    return tiles._replace(fp8_values=True, SUMS=_SUM_COLUMNS * has_sums)


def _is_transposed(target: Target, k: Array, batch: "Batch", group: int) -> bool:
    """Whether a decode step gets only the rows that it has. `wgmma` then takes keys as its rows."""
    is_step = batch.mean_lengths()[0] == 1 and group <= 32
    fits = WIDTHS[k.element] == 2 and not target.tensor_columns
    return target.asynchronous_mma and is_step and fits


@cached_choice
def _least_wasteful(window: tuple[Any, ...], rows: int, keys: int) -> tuple[int, int]:
    """This tile for three warpgroups, or one for two that fits the window much better."""
    covered: Any = functools.partial(_covered_scores, *window)
    is_better = covered(128, 128) < _TWO_GROUPS_SPEED * covered(rows, keys)
    return (128, 128) if is_better else (rows, keys)


def _covered_scores(
    queries: int,
    keys: int,
    diagonal: int | None,
    left: int | None,
    right: int | None,
    BM: int,
    BN: int,
) -> float:
    """In the tiles that a sequence's window touches, estimated from a sample of its row tiles."""
    starts, total = range(0, queries, BM), 0
    sample = starts[:: tw.cdiv(len(starts), _SAMPLED_TILES) or 1]
    shift = keys - queries if diagonal is None else diagonal
    for m in sample:
        first = 0 if left is None else max(m + shift - left, 0) // BN
        end = keys if right is None else min(min(m + BM, queries) + shift + right, keys)
        total += max(tw.cdiv(end, BN) - first, 0)
    return total * BM * BN * len(starts) / max(len(sample), 1)


def precision_on(target: Target | None, q: Array, v: Array, asked: str) -> str:
    """The exact kernels serve where matrix units cannot, or the operands would not fit."""
    has_tf32 = target is not None and any("tf32" in x.elements for x in target.matrix)
    fits = max(q.shape[3], v.shape[3]) <= _WIDEST_TF32.get(asked, 0)
    return asked if q.element == "f32" and has_tf32 and fits else "exact"


def _tf32_tiles(target: Target, widest: int, precision: str) -> tuple[int, int]:
    if precision == "tf32x3":  # both parts of Q stay in registers
        return 64 if target.asynchronous_mma or widest <= 64 else 16, 16
    if widest > 128:
        return 64 if target.asynchronous_mma else 32, 16
    return (128, 64 if widest <= 64 else 32) if target.asynchronous_mma else (64, 32)


def _prefers_two_blocks(target: Target, k: Array, variant: "Variant") -> bool:
    """Two warpgroups that cannot be skewed wait at the same barriers, and two blocks do not."""
    is_heavy = variant.scoring.softcap is not None or variant.dropout is not None
    if k.element in FP8 or not target.transposing_reads or is_heavy:
        return True
    if 64 < k.shape[3] <= 96:  # eight warps' copies do not divide such a tile
        return True
    if (bias := variant.scoring.bias) is None:
        return False
    # Beside a skew, a bias needs a ring.
    *_, pitch, step = bias.strides
    is_matrix = len(bias.shape) == 4 and WIDTHS[bias.element] == 2 and step == 1 and pitch != 0
    return not is_matrix or any(x % 8 for x in (pitch, bias.shape[-1]))


def takes_turns(target: Target | None, tiles: Tiles, variant: "Variant") -> bool:
    """Ping-pong only adds waits where the dots are short beside the other work: dropout's
    generator, or the softmax of small heads if there are just two warpgroups."""
    is_small = tiles.BM == tiles.BN == 128 and max(tiles.D, tiles.DV) <= 64 and not tiles.fp8_values
    return not (target and target.asynchronous_mma and (is_small or variant.dropout is not None))


def choose_splits(target: Target | None, groups: int, batch: "Batch", tiles: Tiles) -> int:
    """Into how many parts to cut each row's keys, so that the programs fill the chip."""
    queries, keys = batch.mean_lengths()
    programs = batch.size() * groups * tw.cdiv(queries * tiles.G, tiles.BM)
    room = (target.multiprocessors if target else 1) // programs
    count, least = keys // tiles.BN, min(tw.cdiv(min(queries * tiles.G, tiles.BM), _SPLIT_ROWS), 4)
    splits = max(1, min(room, count // least))
    return splits if count - tw.cdiv(count, splits) >= _MERGE_TILES else 1


def _wide_tiles(target: Target, element: str, is_one_load: bool) -> tuple[int, int]:
    """Two slots of keys and values must fit beside Q, and the accumulator in registers."""
    if element == "f32":
        return 16, 16
    if target.asynchronous_mma:
        return 64, 64 if is_one_load and not target.tensor_columns else 32
    is_roomy = target.shared_bytes >= _WIDE_SHARED_BYTES
    if target.thread_registers >= MANY_REGISTERS:
        return 64, 32 if is_roomy else 16
    return 32 if is_roomy else 16, 16


def _full_tiles(target: Target | None, element: str, widest: int) -> tuple[int, int]:
    """Wider heads leave room for fewer keys."""
    if target is None:
        rows, keys = 128, 128
    elif element == "f32" and target.shared_bytes >= _ROOMY_SHARED_BYTES:
        rows, keys = 64, 64 if widest <= 128 else 32
    elif element == "f32":  # 64 KiB of shared memory holds Q, K and V
        rows = keys = 32 if widest <= 128 else 16
    elif target.tensor_columns:  # a thread holds a whole row of the scores and of the result
        rows, keys = 256 if widest <= 128 else 128, 32 if 128 < widest <= 192 else 64
    elif target.asynchronous_mma and widest == 96 and element not in FP8:
        rows, keys = 192, 96
    elif target.asynchronous_mma:
        rows = 192 if widest <= 64 else 128  # small heads leave registers for a third warpgroup
        keys = 128 if widest <= 128 else 96 if widest <= 192 else 64
    elif target.thread_registers >= MANY_REGISTERS:
        rows, keys = 256 if widest <= 128 else 128, 64 if widest <= 128 else 32
    else:  # four warps, so that two blocks share a multiprocessor
        # K and V take registers too, unless a copy engine brings them as the dots read them.
        is_copied = (target.bulk_copy or target.async_copy) and element not in FP8
        rows = 128 if is_copied and widest <= 128 else 64
        keys = 64 if widest <= (128 if is_copied else 64) else 32
        keys = keys if is_copied or widest <= 128 else 16
    return rows, keys


def _for_mma_sync(target: Target, tiles: Tiles, q: Array, k: Array) -> Tiles:
    """Leaves the math warps registers to decode fp8, to gather pages, and for Volta's operands."""
    rows, keys, d, dv = tiles[:4]
    gathers = bool(tiles.PAGE) and "load" not in target.roles
    if k.element in FP8 and q.element not in FP8:
        rows, keys = min(rows, 64), 32 if max(d, dv) <= 64 else 16
    for _ in range(gathers + (not target.ldmatrix)):
        rows, keys = (64, keys) if rows > 64 else (rows, max(keys // 2, 16))
    return tiles._replace(BM=rows, BN=keys, widens=q.element in FP8 and not target.converts_fp8)
