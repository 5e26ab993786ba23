"""Two steps of a server: prompts are written to a paged cache and attended, then one more token.

`python examples/paged_prefill.py` runs both steps and checks them. `tilewright run
examples/paged_prefill.py --check` runs the kernel that writes to the cache alone.
"""

import sys

import ml_dtypes
import numpy as np

import tilewright as tw

PAGE, HEADS, KV_HEADS, SIZE = 16, 8, 2, 64
BF16 = ml_dtypes.bfloat16


@tw.kernel
def write_to_cache(tokens, slots, pool, *, BM=32, D=SIZE):
    """Token t of (T, Hk, D) goes to row `slots[t]` of a pool seen as (pages * page size, Hk, D)."""
    block, head = tw.grid(tw.cdiv(tokens.shape[0], BM), tokens.shape[1])
    m = block * BM
    # Writes out of range are dropped, so -1 discards the rows after the last token.
    rows = tw.where(m + tw.arange(BM) < tokens.shape[0], slots[m : m + BM], -1)
    pool[rows, head, :D] = tokens[m : m + BM, head, :D]


class PagedCache:
    """Pools of keys and values, and the pages of each sequence."""

    def __init__(self, pages, sequences):
        # Slots that hold no token may hold anything.
        self.k, self.v = np.full((2, pages, PAGE, KV_HEADS, SIZE), np.nan, BF16)
        self.free = np.random.default_rng(0).permutation(pages).tolist()
        self.pages = [[] for _ in range(sequences)]
        self.lengths = np.zeros(sequences, np.int32)

    def append(self, k, v, counts):
        """Add `counts[b]` of the (T, Hk, D) tokens to sequence b."""
        slots = []
        for pages, length, count in zip(self.pages, self.lengths, counts):
            for position in range(length, length + count):
                if position % PAGE == 0:
                    pages.append(self.free.pop())
                slots.append(pages[-1] * PAGE + position % PAGE)
        self.lengths += counts
        for tokens, pool in ((k, self.k), (v, self.v)):
            write_to_cache(tokens, np.int32(slots), pool.reshape(-1, KV_HEADS, SIZE))

    def table(self):
        """kv_indptr, kv_indices and kv_last_page_len."""
        indices = np.concatenate(self.pages).astype(np.int32)
        return offsets(map(len, self.pages)), indices, (self.lengths - 1) % PAGE + 1


def offsets(counts):
    return np.cumsum([0, *counts], dtype=np.int32)


def step(cache, q, k, v, counts):
    """Each new token attends to its sequence so far. Prefill and decode are the same call."""
    cache.append(k, v, counts)
    return tw.ops.paged_attention(q, cache.k, cache.v, offsets(counts), *cache.table(), causal=True)


def reference(q, k, v, dtype):
    """Causal attention over one whole sequence in NumPy, with each step rounded to `dtype`."""

    def rounded(values):
        return values.astype(dtype).astype(np.float64)

    k, v = (rounded(x).repeat(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = rounded(np.einsum("ihd,jhd->hij", rounded(q), k) / np.sqrt(SIZE))
    weights = np.exp(scores) * np.tri(len(q))
    return rounded(np.einsum("hij,jhd->ihd", rounded(weights / weights.sum(-1, keepdims=True)), v))


def random_sequence(length):
    random = np.random.default_rng(length)
    shapes = [(length, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return [random.standard_normal(shape).astype(BF16) for shape in shapes]


@write_to_cache.example
def example():
    slots = np.random.default_rng(0).permutation(4 * PAGE)[:50].astype(np.int32)
    pool = np.zeros((4 * PAGE, KV_HEADS, SIZE), BF16)
    return {"tokens": random_sequence(50)[1], "slots": slots, "pool": pool}


def main():
    """The error may be at most twice that of the plain computation in the working type."""
    sequences = [random_sequence(length) for length in (150, 17, 70)]
    cache = PagedCache(pages=24, sequences=len(sequences))
    exact, plain = ([reference(*x, dtype) for x in sequences] for dtype in (np.float64, BF16))
    wrong = False
    for name, part in (("prefill", slice(None, -1)), ("decode", slice(-1, None))):

        def packed(arrays, part=part):
            return np.concatenate([x[part] for x in arrays])

        counts = [len(q[part]) for q, _, _ in sequences]
        out = step(cache, *map(packed, zip(*sequences)), counts)
        allowed = 2 * np.abs(packed(plain) - packed(exact)).max() + 1e-5
        error = np.abs(out.astype(np.float64) - packed(exact)).max()
        verdict = "right" if error <= allowed else "WRONG"
        print(f"{name} against float64: {verdict} (error {error:.1e}, allowed {allowed:.1e})")
        wrong |= not error <= allowed
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
