"""A hash overflows on purpose, so no pass may take it to be positive for its terms' sake."""

import numpy as np
import torch

import tilewright as tw

GOLDEN = 1640531527
STARTS = (np.arange(8) * GOLDEN).astype(np.int32) >> 27  # from -16 to 15
X = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


@tw.kernel
def hashed_rows(x, sliced, bounded, stop):
    for i in range(8):
        start = i * GOLDEN >> 27
        rows = start + tw.arange(32)
        sliced[i, :32, :64] = x[start : start + 32, :64]
        bounded[i, :32, :64] = x[tw.where(rows < stop, rows, -1), :64]


def check_rows(device):
    sliced, bounded = torch.ones(2, 8, 32, 64, device=device)
    hashed_rows(torch.tensor(X, device=device), sliced, bounded, 20)
    rows = STARTS[:, None] + np.arange(32)
    for actual, stop in ((sliced, 64), (bounded, 20)):
        is_inside = (rows >= 0) & (rows < stop)
        np.testing.assert_array_equal(actual.cpu(), X[rows] * is_inside[..., None])


def test_a_tile_starts_before_its_array(device):
    check_rows(device)


def test_a_tile_starts_before_its_buffer_resource():
    with tw.simulate("gfx942"):
        check_rows("cpu")


def test_a_negative_index_counts_from_the_end():
    @tw.kernel
    def kernel(x, out):
        i = tw.grid(8)
        start, line = i * GOLDEN >> 27, x[1, :64]
        out[0, i], out[1, i] = line[start], line[i * GOLDEN]
        with tw.wrapping():
            out[2, i] = x[1, start]

    kernel(X, out := np.ones((3, 8), np.float32))
    np.testing.assert_array_equal(out, [X[1, STARTS], [64, 0, 0, 0, 0, 0, 0, 0], X[1, STARTS]])
