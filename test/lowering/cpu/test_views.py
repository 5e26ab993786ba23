"""Loads, stores, gathers, scatters and atomics."""

import mmap

import numpy as np
import pytest
from support.cpu_harness import DTYPES, Kernel, fenced_page, random, tensor, words

from tilewright.runtime.devices.cpu import CpuKernel

LAYOUTS = {
    "rows": lambda page: page.reshape(32, -1),
    "columns": lambda page: page.reshape(-1, 32).T,
    "reversed": lambda page: page.reshape(32, -1)[::-1, ::-1],
    "sparse": lambda page: page.reshape(32, -1)[::3, 1::2],
}
CORNERS = [(0, 0), (-3, -5), (25, 20), (3, -40), (2**31 - 1, 0), (0, 2**31 - 3), (-(2**31),) * 2]


def window(array, corner, shape):
    """Pairs of a position in the tile and in the array, for elements in range."""
    for position in np.ndindex(*shape):
        place = tuple(x + y for x, y in zip(position, corner))
        if all(0 <= x < size for x, size in zip(place, array.shape)):
            yield position, place


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("element", ["f32", "bf16", "i1", "i64"])
def test_out_of_range_reads_zero_and_writes_nothing(layout, element):
    page, shape = fenced_page(DTYPES[element]), (19, 35)
    view = LAYOUTS[layout](page)
    seen, new = np.zeros(shape, page.dtype), random(shape, element, seed=1)
    k = Kernel(view=view, seen=seen, new=new, i=np.int32(0), j=np.int32(0))
    old = k.load("view", shape, ["%i", "%j"])
    k.store(k.load("new"), "view", ["%i", "%j"])
    k.store(old, "seen")
    kernel = CpuKernel(k.compile())
    for corner in [*CORNERS, tuple(size - 2 for size in view.shape)]:
        page[:] = random(page.shape, element)
        expected_page, expected_seen = page.copy(), np.zeros_like(seen)
        for position, place in window(view, corner, shape):
            expected_seen[position] = view[place]
            LAYOUTS[layout](expected_page)[place] = new[position]
        kernel.launch(words(view, seen, new, *np.int32(corner)))
        assert (seen == expected_seen).all() and (page == expected_page).all()


@pytest.mark.parametrize("dims", [[1, 3], [3, 1], [0, 2], [3, 0, 2], [2, 3, 1, 0], [2]])
def test_dims_choose_and_order_axes(dims):
    x = random((3, 21, 5, 18), "f16")
    others = [axis for axis in range(4) if axis not in dims]
    offsets = [2 * (axis in others) for axis in range(4)]
    expected = x.transpose(others + dims)[(2,) * len(others)]
    tile, back = np.zeros(expected.shape, x.dtype), np.zeros_like(x)
    k = Kernel(x=x, tile=tile, back=back)
    k.store(k.load("x", tile.shape, offsets, dims), "tile")
    k.store(k.load("tile"), "back", offsets, dims)
    k.run()
    assert (tile == expected).all()
    assert (back.transpose(others + dims)[(2,) * len(others)] == expected).all()
    assert np.count_nonzero(back) == np.count_nonzero(expected)


def test_repeated_unaligned_and_empty_views():
    unaligned = np.zeros(4 * 40 + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = np.arange(40)
    repeated = np.broadcast_to(unaligned, (3, 40))
    out = np.ones((3, 40), np.float32)
    k = Kernel(repeated=repeated, empty=fenced_page(np.float32).reshape(1, -1)[:, :0], out=out)
    k.store(k.arith("addf", k.load("repeated"), k.load("empty", (3, 40))), "out")
    k.run()
    assert (out == np.arange(40)).all()


def test_scalar_accesses():
    page = fenced_page(np.int32)
    page[:] = 7
    out = np.ones(3, np.int32)
    k = Kernel(page=page, out=out)
    for number, place in enumerate([-1, 5, len(page)]):
        k.store(k.load("page", (), [place], []), "out", [number], [])
        k.store(k.op("tile.dim", "%out", to="i32", axis=0), "page", [place], [])
    k.run()
    assert out.tolist() == [0, 7, 0] and page[4:7].tolist() == [7, 3, 7]


def test_offsets_past_32_bits():
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    pitch = 2**30 + 64
    untouched = np.frombuffer(mmap.mmap(-1, 4 * pitch + 64, flags), np.int8)
    view = np.lib.stride_tricks.as_strided(untouched, (5, 20), (pitch, 1))
    x, loaded, gathered = random((5, 20), "i8"), *np.zeros((2, 5, 20), np.int8)
    k = Kernel(x=x, view=view, loaded=loaded, gathered=gathered)
    k.store(k.load("x"), "view")
    k.store(k.load("view"), "loaded")
    indices = [k.op("tile.iota", to=tensor(x.shape, "i32"), axis=axis) for axis in (0, 1)]
    k.store(k.op("tile.gather", "%view", *indices, to=tensor(x.shape, "i8")), "gathered")
    k.run()
    assert (view == x).all() and (loaded == x).all() and (gathered == x).all()


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_gather_and_scatter(element, any_processor):
    view = fenced_page(DTYPES[element]).reshape(32, -1)
    view[:] = random(view.shape, element)
    columns = view.shape[1] + 8
    places = np.random.default_rng(0).permutation(40 * columns)[: 11 * 23].reshape(11, 23)
    i, j = (x.astype(np.int32) - 4 for x in np.divmod(places, columns))
    new, seen = random(i.shape, element, seed=1), np.ones(i.shape, view.dtype)
    padded = np.pad(view, 4)
    k = Kernel(view=view, i=i, j=j, new=new, seen=seen)
    indices = k.load("i"), k.load("j")
    k.store(k.op("tile.gather", "%view", *indices, to=tensor(i.shape, element)), "seen")
    k.op("tile.scatter", k.load("new"), "%view", *indices)
    k.run()
    assert (seen == padded[i + 4, j + 4]).all()
    padded[i + 4, j + 4] = new
    assert (view == padded[4:-4, 4:-4]).all()


@pytest.mark.parametrize(("element", "stride"), [("bf16", 1), ("f32", 2)])
def test_gather_and_scatter_of_whole_rows(element, stride):
    view = fenced_page(DTYPES[element]).reshape(32, -1)[:, ::stride]
    rows, shape = np.int32([31, -1, 0, 7, 32]), (5, 37)
    new, seen = random(shape, element, seed=1), np.ones(shape, view.dtype)
    k = Kernel(view=view, rows=rows, start=np.int32(0), new=new, seen=seen)
    line, both = tensor([37], "i32"), tensor(shape, "i32")
    starts = k.op("tile.broadcast", "%start", to=line, dims=[])
    columns = k.arith("addi", starts, k.op("tile.iota", to=line, axis=0))
    i = k.op("tile.broadcast", k.load("rows"), to=both, dims=[0])
    j = k.op("tile.broadcast", columns, to=both, dims=[1])
    k.store(k.op("tile.gather", "%view", i, j, to=tensor(shape, element)), "seen")
    k.op("tile.scatter", k.load("new"), "%view", i, j)
    kernel = CpuKernel(k.compile())
    for start in (0, -5, 11, view.shape[1] - 3, 2**31 - 9, -(2**31)):
        view[:] = random(view.shape, element)
        padded = np.pad(view, 1)
        places = np.ix_(rows + 1, np.clip(start + np.arange(37), -1, view.shape[1]) + 1)
        kernel.launch(words(view, rows, np.int32(start), new, seen))
        assert (seen == padded[places]).all()
        padded[places] = new
        assert (view == padded[1:-1, 1:-1]).all()


@pytest.mark.parametrize("element", ["f32", "i32"])
def test_atomic_add_loses_nothing(element):
    index, totals = random((7, 5), "i32"), np.zeros(6, DTYPES[element])
    k = Kernel(index=index, totals=totals, ones=np.ones((7, 5), totals.dtype))
    k.op("tile.program_id", 50_000, to=["i32"])
    k.op("tile.atomic_add", k.load("ones"), "%totals", k.load("index"))
    k.run()
    assert totals.tolist() == [50_000 * (index == number).sum() for number in range(6)]
