"""Layouts against the hardware's own formulas, written out here without the code under test."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.dialect import targets
from tilewright.dialect.layout import Axis, Digit, Layout, Space, shared_access, standard_layouts
from tilewright.dialect.layout import layout_tables as tables
from tilewright.dialect.layout.layout_tables import Threads, Transfer
from tilewright.dialect.targets import matrix
from tilewright.errors import CompileError

WARP, WAVE, WARPGROUP = Threads(1, 32), Threads(1, 64), Threads(4, 32)
MFMA = {
    32: matrix.MatrixInstruction(
        "mfma32", ("f16",), Layout.parse("4r4 2l32 4r1, 32l1"), 8, 32, False
    ),
    16: matrix.MatrixInstruction("mfma16", ("f16",), Layout.parse("4l16 4r1, 16l1"), 16, 16, False),
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def access_width(held, shared, threads, limit):
    return tables.run_length(tables.offsets(shared)[tables.elements(held, threads)], limit)


def assert_holds(layout, threads, registers, formula):
    """`formula` maps arrays of warp, lane and register to a row and a column."""
    row, column = formula(*np.indices((threads.warps, threads.lanes, registers)))
    np.testing.assert_array_equal(tables.elements(layout, threads), row * layout.shape[1] + column)


# NVIDIA


@pytest.mark.parametrize(
    ("m", "n", "warps"),
    [(64, 8, 4), (64, 256, 4), (128, 176, 8), (192, 192, 12), (128, 176, 4), (256, 128, 8)],
)
def test_wgmma_accumulator(m, n, warps):
    def formula(warp, lane, register):
        repeat, i = divmod(register, n // 2)
        row = 16 * (repeat * warps + warp) + lane // 4 + 8 * (i // 2 % 2)
        return row, 8 * (i // 4) + 2 * (lane % 4) + i % 2

    layout = matrix.WGMMA.accumulator(m, n, warps)
    assert layout.shape == (m, n)
    assert_holds(layout, Threads(warps, 32), m * n // (32 * warps), formula)


def test_odd_factors_stay_in_outer_digits():
    assert str(matrix.WGMMA.accumulator(128, 176, 8)) == "8w1 2r2 8l4, 22r4 4l1 2r1"
    assert str(matrix.WGMMA.accumulator(192, 192, 12)) == "12w1 2r2 8l4, 24r4 4l1 2r1"


def test_a_wgmma_accumulator_is_already_the_next_a_operand():
    def formula(warp, lane, register):
        step, e = divmod(register, 8)
        row = 16 * warp + lane // 4 + 8 * np.isin(e, (2, 3, 6, 7))
        return row, 16 * step + 2 * (lane % 4) + e % 2 + 8 * (e >= 4)

    threads, operand = Threads(8, 32), Layout.parse("8w1 2r2 8l4, 11r8 2r4 4l1 2r1")
    assert_holds(operand, threads, 88, formula)
    accumulator = matrix.WGMMA.accumulator(128, 176, 8)
    assert tables.renaming(accumulator, operand, threads) == tuple(range(88))


@pytest.mark.parametrize(
    ("problem", "fits"),
    [
        (("bf16", 128, 176, 128, 8), True),
        (("f16", 192, 192, 16, 12), True),
        (("f32", 64, 64, 64, 4), False),
        (("f16", 64, 64, 64, 8), True),  # in halves
        (("f16", 64, 64, 64, 16), False),
        (("f16", 64, 32, 64, 8), False),
        (("f16", 64, 64, 64, 2), False),
        (("f16", 96, 64, 64, 6), False),
        (("f16", 64, 12, 64, 4), False),
        (("f16", 64, 64, 8, 4), False),
    ],
)
def test_what_wgmma_fits(problem, fits):
    assert matrix.WGMMA.fits(*problem) == fits


def test_looking_up_targets_and_instructions():
    hopper = targets.gpu_target("sm_90a")
    assert hopper.instruction("wgmma").warps == hopper.group_warps == 4
    assert hopper.instruction(matrix.FMA) is None
    with pytest.raises(CompileError, match=r"'sm_9'.*sm_90a"):
        targets.gpu_target("sm_9")


# AMD


def mfma_a_operand(d, k, steps):
    """A `d` x `steps * k` operand, for `steps` instructions that each take `k` of its columns."""
    p = k * d // 64
    return Layout.parse(f"{d}l1, {steps}r{p} {64 // d}l{d} {p}r1")


@pytest.mark.parametrize("d", MFMA)
def test_mfma_accumulator(d):
    def formula(warp, lane, r):
        return r % 4 + 4 * (lane // d) + 8 * (r // 4), lane % d

    assert_holds(MFMA[d].accumulator(d, d, 1), WAVE, d * d // 64, formula)


@pytest.mark.parametrize("d", MFMA)
def test_mfma_accumulator_on_eight_waves(d):
    def formula(wave, lane, register):
        fragment, r = divmod(register, d * d // 64)
        down, across = divmod(fragment, 64 // d)
        row = d * (8 * down + wave) + r % 4 + 4 * (lane // d) + 8 * (r // 4)
        return row, d * across + lane % d

    assert MFMA[d].fits("f16", 256, 64, 128, 8)
    assert_holds(MFMA[d].accumulator(256, 64, 8), Threads(8, 64), 32, formula)


@pytest.mark.parametrize(("d", "k"), [(32, 8), (32, 16), (16, 16), (16, 32), (16, 128)])
def test_mfma_operands(d, k):
    a, p = mfma_a_operand(d, k, 1), k * d // 64
    assert_holds(a, WAVE, p, lambda _, lane, e: (lane % d, p * (lane // d) + e))
    assert_holds(a.select([1, 0]), WAVE, p, lambda _, lane, e: (p * (lane // d) + e, lane % d))


@pytest.mark.parametrize(("d", "k"), [(32, 8), (16, 16)])
def test_an_mfma_accumulator_feeds_the_next_dot_only_if_transposed(d, k):
    accumulator, operand = MFMA[d].accumulator(d, d, 1), mfma_a_operand(d, k, d // k)
    assert tables.transfer(accumulator, operand, WAVE) == Transfer.SHUFFLE
    assert tables.transfer(accumulator.select([1, 0]), operand, WAVE) == Transfer.RENAME


def test_a_wider_mfma_must_also_inherit_the_order_of_k():
    transposed = MFMA[32].accumulator(32, 32, 1).select([1, 0])
    assert tables.transfer(transposed, mfma_a_operand(32, 16, 2), WAVE) == Transfer.SHUFFLE


@pytest.mark.parametrize(
    ("source", "result", "transfer"),
    [
        ("4w1 2r2, 64l1 2r1", "4w1 2r1, 64l1 2r2", Transfer.RENAME),
        ("4r1, 64l1", "4w1, 64l1", Transfer.SHUFFLE),  # the register depends on the wave
        ("4w1, 64l1 2r1", "4w1, 2r1 64l1", Transfer.SHUFFLE),
        ("4w1, 64l1", "4r1, 64l1", Transfer.SHARED),
        ("4w1 2r1, 64l1", "2r1 4w1, 64l1", Transfer.SHARED),
    ],
)
def test_how_far_elements_travel(source, result, transfer):
    assert tables.transfer(Layout.parse(source), Layout.parse(result), Threads(4, 64)) == transfer


# Shared memory


@pytest.mark.parametrize("minor", [0, 1])
@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize(
    ("rows", "row_bytes", "panel_bytes"),
    [(176, 256, 128), (192, 384, 128), (8, 64, 64), (24, 192, 64), (8, 32, 32), (128, 352, 32)],
)
def test_swizzles(rows, row_bytes, panel_bytes, bits, minor):
    size = bits // 8
    row, column = np.indices((rows, row_bytes // size))
    panel, within = divmod(column * size, panel_bytes)
    # The 16-byte chunk is XORed with the number of the 128-byte line, modulo the chunks in a row.
    line = row * panel_bytes // 128
    chunk = (within // 16) ^ (line % (panel_bytes // 16))
    address = (panel * rows + row) * panel_bytes + 16 * chunk + within % 16
    address = address if minor else address.T

    layout = standard_layouts.swizzled(address.shape, minor, bits)
    np.testing.assert_array_equal(tables.offsets(layout) * size, address.ravel())
    assert standard_layouts.panels_of(layout, bits) == (minor, panel_bytes // size)
    assert standard_layouts.panels_of(layout.select([1, 0]), bits) == (
        1 - minor,
        panel_bytes // size,
    )
    assert Layout.parse(str(layout), Space.SHARED) == layout


def test_what_has_no_panels():
    assert standard_layouts.swizzled((64, 24), 1, 16) is None
    assert standard_layouts.swizzled((12, 64), 1, 16) is None
    assert standard_layouts.panels_of(standard_layouts.row_major((64, 64)), 16) is None
    assert standard_layouts.panels_of(standard_layouts.swizzled((64, 64), 1, 16), 32) is None


def test_row_major():
    assert tables.offsets(standard_layouts.row_major((3, 1, 10))).tolist() == list(range(30))


@pytest.mark.parametrize(
    ("held", "threads", "minor", "limit", "width"),
    [
        ("4w1 2r2 8l4, 8r4 4l1 2r1", WARPGROUP, 1, 8, 2),  # wgmma holds pairs along a row
        ("4w1 2r2 8l4, 8r4 4l1 2r1", WARPGROUP, 0, 8, 1),
        ("4r4 2l32 4r1, 32l1", WAVE, 1, 8, 1),  # MFMA holds fours down a column
        ("4r4 2l32 4r1, 32l1", WAVE, 0, 8, 4),
        ("64l1, 64r1", WAVE, 1, 4, 4),
        ("64l1, 64r1", WAVE, 1, 64, 8),  # the swizzle keeps only 16 bytes together
    ],
)
def test_access_width(held, threads, minor, limit, width):
    layout = Layout.parse(held)
    shared = standard_layouts.swizzled(layout.shape, minor, 16)
    assert access_width(layout, shared, threads, limit) == width


def test_an_access_is_aligned():
    assert tables.run_length(np.array([[4, 5, 6, 7]]), 4) == 4
    assert tables.run_length(np.array([[2, 3, 4, 5]]), 4) == 2
    assert tables.run_length(np.array([[0, 1, 2, 3], [5, 6, 7, 8]]), 4) == 1
    assert tables.run_length(np.array([[0, 1, 2, 3, 4, 5]]), 4) == 2


@pytest.mark.parametrize(
    ("held", "threads", "bits", "banks", "plain", "swizzled"),
    [
        # Neighbouring lanes read neighbouring words.
        ("8r1, 32l1", WARP, 32, 32, 1, 1),
        ("8r1, 64l1", WAVE, 32, 32, 1, 1),
        # Two lanes that share a word do not conflict.
        ("8r1, 64l1", WAVE, 16, 32, 1, 1),
        # Each lane reads 16 bytes of its own 128-byte row: 32 banks serve 8 lanes, which all meet.
        ("32l1, 64r1", WARP, 16, 32, 8, 1),
        ("64l1, 64r1", WAVE, 16, 32, 8, 1),
        # 64 banks span two rows and serve 16 lanes, but the swizzle repeats after 8 rows.
        ("64l1, 64r1", WAVE, 16, 64, 8, 2),
        # An accumulator's eight rows of four words.
        ("4w1 2r2 8l4, 8r4 4l1 2r1", WARPGROUP, 16, 32, 8, 1),
        ("4w1 2r2 8l4, 8r4 4l1 2r1", WARPGROUP, 16, 64, 4, 1),
    ],
)
def test_bank_conflicts(held, threads, bits, banks, plain, swizzled):
    layout = Layout.parse(held)
    choices = (
        standard_layouts.row_major(layout.shape),
        standard_layouts.swizzled(layout.shape, 1, bits),
    )
    chip = replace(targets.SM_90A, lanes=threads.lanes, banks=banks)
    cycles = []
    for shared in choices:
        access = shared_access.plan(layout, shared, threads, bits, False)
        passes = -(-threads.lanes * max(1, access.width * bits // 32) // banks)
        least = access.offsets.shape[2] * passes
        cycles.append(shared_access.cycles(access, bits, chip, reads=True) / least)
    assert cycles == [plain, swizzled]


@pytest.mark.parametrize(
    ("text", "space", "message"),
    [
        ("4q1", Space.REGISTERS, "not a digit"),
        ("0r1", Space.REGISTERS, "not a digit"),
        ("4r1, 4r2", Space.REGISTERS, "overlaps"),
        ("4w1, 3w6", Space.REGISTERS, "overlaps"),
        ("4r1, 2r8", Space.REGISTERS, "gap"),
        ("4o1", Space.REGISTERS, "do not belong"),
        ("4l1", Space.SHARED, "do not belong"),
        ("64l1; xor 3 3 3", Space.REGISTERS, "not a shared layout's"),
        ("48o1; xor 3 3 3", Space.SHARED, "past the end"),
    ],
)
def test_malformed_layouts(text, space, message):
    with pytest.raises(ValueError, match=message):
        Layout.parse(text, space)


# Properties, over layouts with odd sizes, copies and digits in any order.


@st.composite
def layouts(draw, space=Space.REGISTERS):
    """A layout and threads that it fits."""
    axes = [Axis.REGISTER, Axis.REGISTER, Axis.LANE, Axis.WARP]
    axes = [Axis.OFFSET] if space is Space.SHARED else axes
    spans, digits = dict.fromkeys(Axis, 1), []
    for axis in draw(st.lists(st.sampled_from(axes), min_size=1, max_size=5)):
        if axis in (Axis.LANE, Axis.WARP) and spans[axis] < 4:
            spans[axis] *= draw(st.sampled_from([1, 2]))
        digits.append(Digit(draw(st.sampled_from([2, 3, 4])), axis, spans[axis]))
        spans[axis] *= digits[-1].size
    dims = [[] for _ in range(draw(st.integers(1, 3)))]
    for digit in draw(st.permutations(digits)):
        dims[draw(st.integers(0, len(dims) - 1))].append(digit)
    return Layout.of(dims, space), Threads(spans[Axis.WARP], spans[Axis.LANE])


any_layouts = st.sampled_from(Space).flatmap(layouts)


def storage(layout, threads, tile):
    """What each register of each thread holds, or each offset of shared memory."""
    assert tile.shape == layout.shape
    if layout.space is Space.SHARED:
        return tile.ravel()[np.argsort(tables.offsets(layout))]
    return tile.ravel()[tables.elements(layout, threads)]


def numbered(layout):
    return np.arange(math.prod(layout.shape)).reshape(layout.shape)


def per_thread(held):
    return [set(registers) for registers in held.reshape(-1, held.shape[-1]).tolist()]


def assert_well_formed(layout, threads):
    """It prints and parses back, and has one place in a thread or in memory for each element."""
    assert Layout.parse(str(layout), layout.space) == layout
    is_shared = layout.space is Space.SHARED
    table = tables.offsets(layout) if is_shared else tables.elements(layout, threads)
    assert set(table.ravel().tolist()) == set(range(math.prod(layout.shape)))
    assert all(len(held) == table.shape[-1] for held in per_thread(table))


@seeded
@given(any_layouts)
def test_printing_and_parsing(case):
    assert_well_formed(*case)


@seeded
@given(any_layouts, st.data())
def test_a_transpose_moves_nothing(case, data):
    layout, threads = case
    dims, tile = data.draw(st.permutations(range(len(layout.shape)))), numbered(layout)
    after = storage(layout.select(dims), threads, tile.transpose(dims))
    np.testing.assert_array_equal(after, storage(layout, threads, tile))


@seeded
@given(layouts().filter(lambda case: len(case[0].shape) > 1), st.data())
def test_a_thread_keeps_the_rows_of_its_own_elements(case, data):
    layout, threads = case
    axis = data.draw(st.integers(0, len(layout.shape) - 1))
    rest = layout.select([dim for dim in range(len(layout.shape)) if dim != axis])
    assert_well_formed(rest, threads)
    rows = numbered(rest)
    repeated = np.broadcast_to(np.expand_dims(rows, axis), layout.shape)
    assert per_thread(storage(rest, threads, rows)) == per_thread(
        storage(layout, threads, repeated)
    )


@seeded
@given(any_layouts, st.data())
def test_a_reshape_moves_nothing(case, data):
    layout, threads = case
    tile = numbered(layout)
    rows = data.draw(st.sampled_from([n for n in range(1, tile.size + 1) if tile.size % n == 0]))
    reshaped = layout.reshape((rows, tile.size // rows))
    if reshaped is None:
        assert tile.size % 3 == 0, "powers of two always cut evenly"
        return
    assert_well_formed(reshaped, threads)
    after = storage(reshaped, threads, tile.reshape(rows, -1))
    np.testing.assert_array_equal(after, storage(layout, threads, tile))
    assert reshaped.reshape(layout.shape) == layout


@seeded
@given(layouts(), st.data())
def test_a_slice_is_one_choice_of_registers_for_all_threads(case, data):
    layout, threads = case
    shape, offsets = list(layout.shape), [0] * len(layout.shape)
    for axis in data.draw(st.sets(st.integers(0, len(shape) - 1), max_size=2)):
        shape[axis] = data.draw(st.integers(1, shape[axis]))
        offsets[axis] = data.draw(st.integers(0, layout.shape[axis] - shape[axis]))
    tile = numbered(layout)
    part = tile[tuple(slice(start, start + size) for start, size in zip(offsets, shape))]
    before = storage(layout, threads, tile)
    inside = np.isin(before, part)
    sliced = layout.slice(offsets, shape)
    if sliced is not None:
        assert_well_formed(sliced, threads)
        assert (inside == inside[0, 0]).all()
        np.testing.assert_array_equal(storage(sliced, threads, part), before[:, :, inside[0, 0]])


@pytest.mark.parametrize(
    ("offsets", "shape", "expected"),
    [
        ((0, 160), (128, 16), "8w1 2r2 8l4, 2r4 4l1 2r1"),
        ((0, 88), (128, 88), "8w1 2r2 8l4, 11r4 4l1 2r1"),
        ((0, 4), (128, 8), None),
        ((64, 0), (64, 176), None),
    ],
)
def test_slices_of_an_accumulator(offsets, shape, expected):
    sliced = matrix.WGMMA.accumulator(128, 176, 8).slice(offsets, shape)
    assert sliced == (expected and Layout.parse(expected))


@seeded
@given(
    st.lists(st.sampled_from([1, 2, 3, 8, 12, 16, 22]), min_size=1, max_size=3),
    st.builds(Threads, st.sampled_from([1, 4, 8, 12]), st.sampled_from([32, 64])),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([None, 4]),
    st.data(),
)
def test_blocked_fits_any_shape(shape, threads, width, minor_lanes, data):
    order = data.draw(st.permutations(range(len(shape))))
    layout = standard_layouts.blocked(shape, threads, order, width, minor_lanes)
    assert layout.shape == tuple(shape)
    assert threads.warps % layout.span(Axis.WARP) == threads.lanes % layout.span(Axis.LANE) == 0
    assert_well_formed(layout, threads)
    memory = standard_layouts.row_major([shape[dim] for dim in reversed(order)])
    run = math.gcd(width, shape[order[0]])
    assert access_width(layout.select(order[::-1]), memory, threads, run) == run


@pytest.mark.parametrize("lanes", [32, 64])
def test_blocked_is_coalesced_and_keeps_rows_within_a_warp(lanes):
    def formula(warp, lane, register):
        row = 32 * warp + lanes // 16 * (register // 8) + lane // 16
        return row, 8 * (lane % 16) + register % 8

    threads = Threads(4, lanes)
    layout = standard_layouts.blocked((128, 128), threads, width=8)
    assert_holds(layout, threads, 128 * 128 // (4 * lanes), formula)
