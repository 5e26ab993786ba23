"""A plan for sizes that no call has had must hand the driver what an ordinary call does."""

import functools
import math
import random

import pytest
import torch
from support.replays import Arena, launches_of, layout_of

import tilewright as tw
from tilewright import ops
from tilewright.jit.structures import arrays_in, captured_by
from tilewright.runtime.arrays import empty
from tilewright.runtime.replay import replays, resizing, tape
from tilewright.runtime.replay.sizes import Hashed, Trace
from tilewright.runtime.variables import setting

MEMORY = torch.empty(1 << 29, dtype=torch.uint8)  # which is never touched
WEIGHT = 1.0


def array(place, *shape, dtype=torch.bfloat16, offset=0):
    return MEMORY[place << 26 :].view(dtype)[offset : offset + math.prod(shape)].view(shape)


@pytest.fixture
def compare(gpu, monkeypatch):
    """Makes a call both ways, and says whether the first was spared the ordinary checks."""
    arena = Arena()
    arena.memory = MEMORY[5 << 26 :]
    monkeypatch.setattr(torch, "empty", arena.empty)
    replays.forget()

    def outcome(call):
        arena.used = 0
        try:
            launches, checked, result = launches_of(gpu, call)
        except tw.Error as error:
            return (str(error), list(gpu.launches)), True
        return (launches, layout_of(result), arena.used), checked

    def both_ways(function, *positional, **named):
        call = functools.partial(function, *positional, **named)
        found, checked = outcome(call)
        with setting(tape.RUNNING, tape.Tape()):
            assert found == outcome(call)[0]
        return not checked

    return both_ways


def decode(n, m):
    k, v = (array(x, 2, 2, n, 64).transpose(1, 2) for x in (1, 2))
    return ops.attention, (array(0, 2, 1, 8, 64), k, v), {"causal": True}


def padded_decode(n, m):
    op, arrays, _ = decode(n, m)
    return op, arrays, {"bias": array(3, 2, 1, 1, n)}


def prefill(n, m):
    arrays = array(0, 1, m, 4, 128), *(array(x, 1, n, 2, 128) for x in (1, 2))
    return ops.attention, arrays, {"return_lse": True, "out": array(3, 1, m, 4, 128)}


def masked(n, m):
    documents = array(3, n, 1, dtype=torch.int32)
    arrays = [array(x, 1, n, 2, 128) for x in range(3)]
    return ops.attention, arrays, {"mask_mod": lambda b, h, i, j: documents[i, 0] < j + m}


def backward(n, m):
    arrays = [array(x, 1, n, 2, 128) for x in (0, 1, 2, 2, 3)]
    return ops.attention_backward, (*arrays, array(4, 1, 2, n, dtype=torch.float32)), {}


def learned(n, m):
    op, arrays, _ = backward(n, m)
    table = array(4, 8 + m // 8, dtype=torch.float32, offset=1 << 20)
    mod = {"score_mod": lambda x, b, h, i, j: x + table[i - j], "learned": ("score_mod.table",)}
    return op, arrays, mod


def paged(n, m):
    sequences, pages = m // 4 + 1, array(1, 64, 16, 2, 128)
    counts = sequences + 1, sequences + 1, n, sequences
    indices = [array(2, x, dtype=torch.int32, offset=k << 16) for k, x in enumerate(counts)]
    q = array(0, sequences + n % 2 * m, 8, 128)
    return ops.paged_attention, (q, pages, pages, *indices), {"causal": True}


def product(n, m):
    return ops.matmul, (array(0, m, 2048), array(1, 256 << n % 2, 2048).T), {}


def routed(n, m):
    weights = ops.MXTensor(
        *(array(x, 4, 128, k, dtype=torch.uint8) for x, k in [(1, 256), (2, 16)]), "mxfp4"
    )
    return ops.moe_matmul, (array(0, m, 512), weights, array(3, m, 2, dtype=torch.int32)), {}


def quantized(n, m):
    return ops.quantize_mx, (array(0, m, 256), "mxfp4"), {}


COSTLY = padded_decode, prefill, masked, backward, learned, paged, product, routed, quantized


@pytest.mark.parametrize(
    "make", [decode, *(pytest.param(x, marks=pytest.mark.costly) for x in COSTLY)]
)
def test_an_op_at_sizes_that_drift_and_jump(compare, make):
    draw, spared = random.Random(0), []
    for _ in range(12):
        n, m = (round(2 ** draw.uniform(0, bits)) for bits in (12, 9))
        for step in range(12):
            op, positional, named = make(n + step, m + step)
            spared.append(compare(op, *positional, **named))
    assert sum(spared) > len(spared) // (4 if make is learned else 2)


@tw.kernel
def scale(x, out, factor):
    out[:16] = x[:16] * factor


def floats(start, length, step=1):
    return array(0, 4096, dtype=torch.float32)[start : start + length * step : step]


def warm(compare, call):
    assert [compare(call, n) for n in range(16, 36, 4)][-2:] == [True, True]


def test_sizes_that_need_other_code_or_are_refused(compare):
    warm(compare, lambda n: scale(floats(0, n), floats(64, n), 1.0))
    for n in [*range(70), 68, 100, 60]:  # empty, unaligned, touching and overlapping
        compare(scale, floats(0, n), floats(64, n), float(n))
        compare(scale, floats(0, n, 2), floats(64, 16), 1.0)
        compare(scale, floats(0, n), floats(64, 1).expand(n), 1.0)


@tw.kernel
def fill(out, rows, *, SIZE=1):
    i, j = tw.grid(rows, out.shape[0])
    out[i + j] = SIZE * WEIGHT


@pytest.mark.parametrize(
    "body",
    [
        lambda x, n: fill(x, n * 2**23 + n // 128 * 2**30),  # which outgrows the grid, and then i32
        lambda x, n: fill(x, 1000 // (n - 40)),
        lambda x, n: fill(x, 1, SIZE=n // 64 + 1),
        lambda x, n: [fill(x, k) for k in range(n // 64 + 1)] and None,
        lambda x, n: fill(x, (3, 5, 7)[n // 64] + max(n, 50) + (n - 1).bit_length()),
        lambda x, n: fill(empty(x, (n * 4 if isinstance(n, int) else 4,), "f32"), 1),
    ],
)
def test_what_an_op_decides_from_a_size_is_never_stale(compare, body):
    op = replays.replayed(lambda x: body(x, x.shape[0]))
    assert [compare(op, floats(0, n)) for n in (4, 8, 12, 0, 4, 8, 12)][-1]
    for n in 44, 48, 52, 60, 64, 68, 128, 132, 4:
        compare(op, floats(0, n))
    if "1000" in str(body.__code__.co_consts):
        with pytest.raises(ZeroDivisionError):
            op(floats(0, 40))


@pytest.mark.parametrize(
    "size_of",
    [
        lambda x, held: held[0].shape[0],
        lambda x, held: {16: 1, 40: 2}.get(x.shape[0], 3),
        lambda x, held: x.numel(),
        lambda x, held: len(f"{x.shape[0]}"),
        lambda x, held: int(math.sqrt(x.shape[0])),
    ],
)
def test_a_size_that_escapes_the_trace_must_stay_the_same(compare, size_of):
    op = replays.replayed(lambda x, held: fill(x, size_of(x, held)))
    assert not any(compare(op, floats(0, n), [floats(512, n)]) for n in range(16, 120, 8))


@pytest.mark.parametrize(
    "look", [lambda x: captured_by(x)[1], lambda x: arrays_in(x, "")[0].values()]
)
def test_an_op_may_read_the_sizes_of_what_a_mod_captures(compare, look):
    """As attention's backward pass does, to allocate a learned table's gradient."""

    @tw.kernel
    def apply(out, mod):
        out[0] = mod(0)

    def op(x, *, mod):
        (table,) = look(mod)
        apply(empty(x, table.shape, "f32"), mod)

    op = replays.replayed(op, ["mod"])
    for n in range(16, 64, 4):
        compare(op, floats(0, n), mod=functools.partial(lambda x, i: x[i], floats(512, n)))
    table = floats(512, 16)
    assert [compare(op, floats(0, n), mod=lambda i: table[i]) for n in range(16, 40, 4)][-1]


def test_a_changed_global_is_noticed_at_a_new_size(compare, monkeypatch):
    warm(compare, lambda n: fill(floats(0, n), 1))
    monkeypatch.setitem(globals(), "WEIGHT", 2.0)
    assert [compare(fill, floats(0, n), 1) for n in (40, 44, 48)] == [False, False, True]


def test_rehearsals_that_serve_nobody_become_rare(compare, monkeypatch):
    rehearsals = []
    monkeypatch.setattr(resizing, "resizable", lambda *_: rehearsals.append(None))
    for n in range(4, 800, 4):
        fill(floats(0, n), 1)
    assert len(rehearsals) < 20


def test_a_trace_computes_what_python_does():
    def compute(a, b):
        quotient, rest = divmod(a * 7 - 3, b)
        return min(-quotient, 5 - rest) << 2, abs(a - b) / 4, 99 % b | a & 6, tw.cdiv(a, b)

    trace = Trace([9, 4], {0, 1})
    repeat = trace.compiled(compute(*trace.inputs))
    found = {(a, b): repeat([a, b]) for a in range(-20, 20) for b in range(1, 9)}
    assert all(x in (None, compute(*pair)) for pair, x in found.items())
    assert found[15, 3] and not found[-20, 3]
    with pytest.raises(Hashed):
        hash(trace.inputs[0])
