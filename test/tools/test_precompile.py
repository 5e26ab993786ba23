"""After `precompile`, a stream of calls of any size in its ranges compiles nothing."""

import random
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver import stages
from tilewright.jit.kernel import Kernel
from tilewright.tools import precompile

WEIGHTS = (6144, 4096), (4096, 14336)
BATCHES = {"sequences": range(1, 257), "tokens": range(1, 8193), "pages": range(1, 65537)}


def linear(rows):
    for n, k in WEIGHTS:
        tw.ops.matmul(tw.placeholder((rows, k), tw.bf16), tw.placeholder((n, k), tw.bf16).T)


def paged(sequences, tokens, pages):
    q, cache = (tw.placeholder(x, "bf16") for x in ((tokens, 32, 128), (65536, 16, 8, 128)))
    lengths = sequences + 1, sequences + 1, pages, sequences
    indices = (tw.placeholder((n,), np.int32) for n in lengths)
    tw.ops.paged_attention(q, cache, cache, *indices, causal=True)


def varying_rows():
    draw = random.Random(0)
    return [round(2 ** draw.uniform(0, 12)) for _ in range(60)]


def continuous_batching(steps):
    """Requests arrive in bursts, are prefilled in chunks, and decode until they end."""
    draw, running = random.Random(0), []
    for step in range(steps):
        while not running or (draw.random() < (0.6, 0.02)[step // 250 % 2] and len(running) < 256):
            prompt = round(2 ** draw.uniform(2, 12))
            running.append([0, prompt, prompt + draw.randrange(1, 200)])
        tokens = 0
        for request in running:
            done, prompt, _ = request
            new = max(min(prompt - done, 4096 - tokens), 1)
            request[0], tokens = done + new, tokens + new
        yield len(running), tokens, sum(tw.cdiv(done, 16) for done, *_ in running)
        running = [request for request in running if request[0] < request[2]]


@pytest.fixture
def needed(monkeypatch):
    """Gives the variants that `precompile` would compile."""
    monkeypatch.setattr(precompile, "_compiled", set)
    return lambda *given, **named: tw.precompile(*given, "sm_90a", multiprocessors=132, **named)


def test_products_of_varying_rows_need_few_kernels(needed):
    assert len(needed(linear, {"rows": varying_rows()})) <= 8


# Attention's rows, packed heads and division of the keys; and the rows that a merge takes at once.
ROUTES = {
    *((8, 4, keys) for keys in ("whole", "split", "shares")),  # decode steps
    *((rows, 4, keys) for rows in (64, 128) for keys in ("whole", "shares")),  # mixed steps
    (128, 1, "whole"),  # long prompts
    *(("merge_shares", 1), ("merge_shares", 8), ("merge_parts", 1)),
}


def route_of(kernel, *arguments, tiles=None, TILE=None, **_):
    if tiles is None:
        return kernel.__name__, TILE[0]
    *_, splits, shares = arguments
    return tiles.BM, tiles.G, "shares" if shares else "split" if splits else "whole"


@pytest.mark.costly("20000")
@pytest.mark.parametrize(("calls", "steps"), [(600, 300), (20000, 1500)])
def test_a_sample_finds_all_that_continuous_batching_needs(needed, calls, steps):
    with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as call:
        stream = needed(lambda sizes: paged(*sizes), {"sizes": list(continuous_batching(steps))})
    routes = {route_of(*x.args, **x.kwargs) for x in call.call_args_list}
    assert routes <= ROUTES and len(stream) == len(routes) > 4  # no size adds a kernel of its own
    assert stream <= needed(paged, BATCHES, calls=calls)


def test_experts_are_sorted_by_one_kernel_at_any_number_of_tokens(needed):
    def layer(tokens):
        a, w = tw.placeholder((tokens, 64), "bf16"), tw.placeholder((8, 64, 64), "bf16")
        tw.ops.moe_matmul(a, w, tw.placeholder((tokens, 4), "i32"))

    names = sorted(x.program.name for x in needed(layer, {"tokens": range(1, 65)}))
    assert names == ["moe_gemm", "place_assignments"]


@tw.kernel
def increment(x, y, *, SIZE):
    y[:SIZE] = x[:SIZE] + 1


def test_a_users_kernel_is_compiled_and_not_run(monkeypatch):
    def call(size):
        increment(*(tw.placeholder((8,), "f32") for _ in "xy"), SIZE=size)

    assert [x.name for x in tw.precompile(call, {"size": [4, 8]}, "cpu")] == ["increment"] * 2
    monkeypatch.setattr(stages.Program, "compile", None)
    increment(np.ones(8, np.float32), y := np.zeros(8, np.float32), SIZE=4)
    assert y.tolist() == [2] * 4 + [0] * 4


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tw.placeholder((3,), "f32"), "make it in the function that precompile calls"),
        (lambda: tw.precompile(3), "takes a function"),
        (lambda: tw.precompile(linear, {"rows": 7}), "must be a range or a list"),
        (lambda: tw.precompile(linear, {"rows": [1]}, calls=0), "must be a positive integer"),
        (lambda: tw.precompile(linear, {"rows": [-1]}), "for rows=-1: a placeholder's shape"),
        (lambda: tw.precompile(linear, {"m": [1]}), "unexpected keyword argument 'm'"),
        (lambda: tw.precompile(lambda: tw.placeholder((1,), "f64")), "dtype is 'f64'"),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(tw.Error, match=message):
        attempt()


def test_a_placeholder_that_escapes_is_refused():
    kept = []
    tw.precompile(lambda: kept.append(tw.placeholder((8, 8), "f32")), target="cpu")
    with pytest.raises(tw.Error, match="serves only within precompile"):
        tw.ops.matmul(*kept * 2)


def test_the_other_ops_take_placeholders(needed):
    def calls():
        q, ids = tw.placeholder((2, 100, 4, 64), "bf16"), tw.placeholder((9, 2), "i32")
        a, experts = tw.placeholder((9, 256), "bf16"), tw.placeholder((4, 64, 256), "bf16")
        tw.ops.attention_backward(q, q, q, q, *tw.ops.attention(q, q, q, return_lse=True))
        tw.ops.scaled_matmul(a, tw.ops.quantize_mx(a, "mxfp4"))
        tw.ops.moe_matmul(a, tw.ops.quantize_mx(experts, "mxfp4"), ids)

    assert {"flash_attention", "moe_gemm"} < {x.program.name for x in needed(calls, {})}


@pytest.mark.gpu
def test_real_calls_compile_nothing_afterwards(monkeypatch):
    import torch

    tw.precompile(linear, {"rows": range(1, 4097)})
    tw.precompile(paged, BATCHES)
    monkeypatch.setattr(stages.Program, "compile", None)

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device="cuda")

    for n, k in WEIGHTS:
        for rows in varying_rows():
            tw.ops.matmul(zeros(rows, k), zeros(n, k).T)
    cache = zeros(64, 16, 8, 128)
    for sequences, tokens, pages in continuous_batching(1500):
        lengths = sequences + 1, sequences + 1, pages, sequences
        indices = (zeros(n, dtype=torch.int32) for n in lengths)
        tw.ops.paged_attention(zeros(tokens, 32, 128), cache, cache, *indices, causal=True)
    torch.cuda.synchronize()
