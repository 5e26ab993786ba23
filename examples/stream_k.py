"""A stream-K matmul. Try `tilewright run examples/stream_k.py --check`.

Too few output tiles would leave multiprocessors idle. So the steps along K of all tiles are laid
end to end, and each program takes an equal share. Where several programs share a tile, the last to
finish adds up their parts, always in the same order. Nobody waits.
"""

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def stream_k(a, w, out, parts, arrivals, *, BM=128, BN=128, BK=64):
    """out = a @ w.T, with a program for each entry of `arrivals`, which starts and ends as zeros.

    `arrivals` is (teams, members), with about a program for each multiprocessor, and `parts` is
    (teams, members, 2, BM, BN) of f32. A team's members take neighbouring rows and keep in step,
    so that `w` comes from memory once for all of them.
    """
    teams, members = arrivals.shape
    member, team = tw.grid(members, teams)
    columns, steps = tw.cdiv(w.shape[0], BN), max(tw.cdiv(a.shape[1], BK), 1)
    tiles = max(tw.cdiv(a.shape[0], members * BM) * columns, 1)
    # Teams that divide each tile alike trade parts only once, which is worth a few idle ones.
    working = teams - teams % tiles if teams % tiles * 10 < teams else teams
    work = tiles * steps
    share = tw.cdiv(work, working)
    start, stop = team * share, min((team + 1) * share, work)

    for tile in range(start // steps, tw.cdiv(stop, steps)):
        m, n, begin = (tile // columns * members + member) * BM, tile % columns * BN, tile * steps
        acc = tw.zeros((BM, BN), tw.f32)
        for k in range(max(start - begin, 0) * BK, min(stop - begin, steps) * BK, BK):
            acc = tw.dot(a[m : m + BM, k : k + BK], w[n : n + BN, k : k + BK].T, acc)

        first, last = begin // share, (begin + steps - 1) // share
        if first < last:
            # A team shares at most two tiles: one that it begins, and one that it joins.
            parts[team, member, int(team == first), :BM, :BN] = acc
            if tw.atomic_add(arrivals, (first, member), 1) < last - first:
                continue
            arrivals[first, member] = 0
            acc = parts[first, member, 1, :BM, :BN]
            for other in range(first + 1, last + 1):
                acc += parts[other, member, 0, :BM, :BN]
        out[m : m + BM, n : n + BN] = acc.astype(out.dtype)


@stream_k.example
def example():
    random = np.random.default_rng(0)
    a, w = random.standard_normal((2, 200, 1000)).astype(ml_dtypes.bfloat16)
    parts, arrivals = np.empty((3, 2, 2, 128, 128), np.float32), np.zeros((3, 2), np.int32)
    out = np.zeros((200, 200), a.dtype)
    return {"a": a, "w": w, "out": out, "parts": parts, "arrivals": arrivals}
