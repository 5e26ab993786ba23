"""Binding and replay, on host tensors that a stand-in driver takes for a GPU's."""

import functools
import gc
import inspect
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from op_calls import CALLS
from support.replays import Arena, launches_of, layout_of

import tilewright as tw
from tilewright import ops
from tilewright.jit.kernel import Kernel
from tilewright.runtime import arrays
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.replay import replays

WEIGHT = 1.0


@tw.kernel
def scale(x, out, factor, offsets=(0,), *, SIZE=16):
    out[:SIZE] = x[:SIZE] * factor * WEIGHT + offsets[0]


def warmed(gpu, call):
    for _ in range(2):
        call()
    return launches_of(gpu, call)


def ordinary(gpu, call):
    replays.forget()
    launches, checked, _ = launches_of(gpu, call)
    assert checked
    return launches


def test_a_replay_stays_in_the_callers_context(gpu):
    call = functools.partial(scale, torch.ones(16), torch.ones(16), 2.0)
    warmed(gpu, call)
    gpu.contexts.append(200)
    (launch,), checked, _ = launches_of(gpu, call)
    assert (launch.context, checked) == (200, False)


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"varlen_attention_backward"}))
def test_a_replayed_op_hands_the_driver_what_an_ordinary_call_does(gpu, monkeypatch, name):
    recorded, other = CALLS[name]("cpu", 0), CALLS[name]("cpu", 1)
    monkeypatch.setattr(torch, "empty", (arena := Arena()).empty)
    warmed(gpu, recorded)
    start = arena.used
    replayed, checked, result = launches_of(gpu, other)
    assert replayed and not checked
    replays.forget()
    arena.used = start
    expected, checked, expected_result = launches_of(gpu, other)
    assert checked and replayed == expected
    assert layout_of(result) == layout_of(expected_result)


def test_every_op_has_such_a_call():
    functions = [x for x in ops.__all__ if inspect.isfunction(getattr(ops, x))]
    assert set(functions) <= set(CALLS)


def test_a_kernels_numbers_change_without_a_new_recording(gpu):
    x, out = torch.zeros(16), torch.zeros(16)
    warmed(gpu, lambda: scale(x, out, 1.0, (1,)))
    calls = [functools.partial(scale, x, out, a, (b,)) for a, b in [(0.0, -1), (-0.0, 7), (2.5, 0)]]
    replayed = [launches_of(gpu, call)[:2] for call in calls]
    with pytest.raises(tw.Error, match=r"'offsets\[0\]' is 2147483648, which does not fit in i32"):
        scale(x, out, 1.0, (2**31,))
    assert replayed == [(ordinary(gpu, call), False) for call in calls]


MEMORY = torch.zeros(128)
X, OUT = MEMORY[:16], MEMORY[64:80]


@pytest.mark.parametrize(
    "call",
    [
        lambda: scale(MEMORY[1:17], OUT, 1.0),
        lambda: scale(MEMORY[:32:2], OUT, 1.0),
        lambda: scale(MEMORY[:12], OUT, 1.0),
        lambda: scale(X.view(torch.int32), OUT, 1.0),
        lambda: scale(MEMORY[52:68], OUT, 1.0),
        lambda: scale(MEMORY[76:92], OUT, 1.0),
        lambda: scale(OUT, OUT, 1.0),
        lambda: scale(X, OUT, 1),
        lambda: scale(X, OUT, 1.0, SIZE=32),
        lambda: scale.with_options(stages=2)(X, OUT, 1.0),
        tw.target("sm_80")(lambda: scale(X, OUT, 1.0)),
    ],
)
def test_calls_that_need_other_code_are_told_apart_in_either_order(gpu, call):
    def plain():
        scale(X, OUT, 1.0)

    for first, second in [(plain, call), (call, plain)]:
        expected = ordinary(gpu, second)
        replays.forget()
        assert not warmed(gpu, first)[1]
        assert launches_of(gpu, second)[0] == expected != ordinary(gpu, first)


def test_neighbours_that_only_touch_do_not_overlap(gpu):
    warmed(gpu, lambda: scale(X, OUT, 1.0))
    for x in MEMORY[48:64], MEMORY[80:96]:
        assert not launches_of(gpu, functools.partial(scale, x, OUT, 1.0))[1]


def test_a_changed_global_or_default_is_noticed(gpu, monkeypatch):
    kernel = Kernel(scale.__wrapped__)
    call = functools.partial(kernel, X, OUT, 1.0)
    first = warmed(gpu, call)[0]
    monkeypatch.setitem(globals(), "WEIGHT", 2.0)
    second = warmed(gpu, call)[0]
    kernel.set_defaults("sm_90a", SIZE=32)
    third = launches_of(gpu, call)[0]
    assert len({launch.function for (launch,) in (first, second, third)}) == 3


def test_what_an_ordinary_call_refuses_stays_refused(gpu):
    warmed(gpu, lambda: scale(X, OUT, 1.0))
    for x, problem in [(X._neg_view(), "negated"), (X.to_sparse(), "sparse")]:
        with pytest.raises(tw.Error, match=problem):
            scale(x, OUT, 1.0)


def test_a_repeated_argument_is_not_taken_for_distinct_ones(gpu, monkeypatch):
    a, b = torch.zeros(2, 16, 16, dtype=torch.float16)
    out = torch.zeros_like(a)
    monkeypatch.setattr(torch, "empty", lambda **_: out)
    assert not warmed(gpu, lambda: ops.matmul(a, a))[1]
    assert launches_of(gpu, lambda: ops.matmul(a, b))[0] == ordinary(gpu, lambda: ops.matmul(a, b))


def test_what_a_function_captures_is_never_stale(gpu):
    @replays.replayed
    def op(x, out, function):
        scale._call(x, out, float(function()))

    limit, settings = [1], types.SimpleNamespace(limit=1)
    for function, is_replayed in [(lambda: limit[0], True), (lambda: settings.limit, False)]:
        call = functools.partial(op, X, OUT, function)
        before, checked, _ = warmed(gpu, call)
        assert checked != is_replayed
        limit[0] += 1
        settings.limit += 1
        assert before != launches_of(gpu, call)[0] == ordinary(gpu, call)


class Window:
    def __init__(self, offset, mode=0):
        self.offset, self.mode, self.table = offset, mode, torch.zeros(16, dtype=torch.int32)

    def __call__(self, b, h, i, j):
        return (j <= i + 2 * self.offset) & (self.table[j] < (i if self.mode > 2 else i**self.mode))


def test_what_a_mod_captures_changes_without_a_new_recording(gpu, monkeypatch):
    monkeypatch.setattr(torch, "empty", (arena := Arena()).empty)
    q = torch.zeros(1, 16, 1, 16, dtype=torch.float16)

    def attend(mod):
        arena.used = 0
        return ops.attention(q, q, q, mask_mod=mod)

    for mode in 0, 2, 3:
        for offset in range(4):
            attend(Window(offset, mode))
    calls = [functools.partial(attend, Window(*x)) for x in [(77, 0), (-5, 2), (9, 8)]]
    for call in calls:
        call()
    calls += [functools.partial(attend, Window(*x)) for x in [(78, 0), (6, 2), (10, 3)]]
    replayed = [launches_of(gpu, call)[:2] for call in calls]
    assert replayed == [(ordinary(gpu, call), False) for call in calls]


def test_a_tensor_that_is_read_at_compile_time_is_not_taken_for_its_like(gpu):
    @replays.replayed
    def op(x, out, size):
        scale(x, out, 1.0, SIZE=int(size))

    first, second = (
        functools.partial(op, X, OUT, size) for size in torch.tensor([16, 0, 0, 0, 32])[::4]
    )
    assert warmed(gpu, first)[0] != launches_of(gpu, second)[0]


def test_defaults_that_change_in_place_are_never_stale(gpu):
    offsets, factor = [1], [1.0]

    @tw.kernel
    def shift(x, out, bias=X, held=offsets, mod=lambda t: t * factor[0]):
        out[:16] = mod(x[:16]) + bias[:16] + held[0]

    for change in lambda: offsets.insert(0, offsets.pop() + 1), lambda: factor.insert(0, 3.0):
        call = functools.partial(shift, MEMORY[16:32], OUT)
        before, checked, _ = warmed(gpu, call)
        change()
        assert not checked and before != launches_of(gpu, call)[0] == ordinary(gpu, call)
    warmed(gpu, lambda: shift(X, OUT))  # where the argument is the default too
    assert launches_of(gpu, call)[0] == ordinary(gpu, call)


def test_an_argument_may_be_read_at_compile_time_too(gpu):
    @tw.kernel
    def shift(x, out, *, first):
        out[:16] = x[:16] + first[0].item()

    first, second = (
        functools.partial(shift, x, OUT, first=x) for x in (torch.ones(16), torch.zeros(16))
    )
    assert warmed(gpu, first)[0][0].function != launches_of(gpu, second)[0][0].function


def test_a_tensor_is_not_taken_for_another_with_its_memory(gpu):
    a, b = torch.zeros(2, 16, 16, dtype=torch.float16)
    warmed(gpu, lambda: ops.matmul(a, b, out=a))
    assert ops.matmul(a, b, out=(other := a.detach())) is other


def test_seeds_evict_no_plan_and_memory_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(replays, "_MAX_PLANS", 4)
    monkeypatch.setattr(replays, "_MAX_SEEN", 16)
    own = replays.Replays()

    def op(seed):
        own.call(scale, (X, OUT, 1.0, (seed,)), {})

    warmed(gpu, lambda: op(0))
    for seed in range(1, 40):
        assert launches_of(gpu, functools.partial(op, seed))[0][0].words[-1] == seed
    assert not launches_of(gpu, lambda: op(0))[1]
    for seed in range(40):
        warmed(gpu, functools.partial(op, seed))
    assert len(own._plans) <= 4 and len(own._seen) <= 16


def test_no_tensor_is_kept_alive(gpu):
    a = torch.zeros(16, 16, dtype=torch.float16)
    references = [weakref.ref(a), *(weakref.ref(ops.matmul(a, a)) for _ in range(3))]
    del a
    gc.collect()
    assert [x() for x in references] == [None] * 4


def test_host_arrays_are_checked_at_every_call():
    q, offsets = torch.zeros(0, 1, 16), torch.zeros(2, dtype=torch.int32)
    for _ in range(3):
        ops.varlen_attention(q, q, q, offsets, offsets)
    offsets[1] = 5
    with pytest.raises(tw.Error, match="cu_seqlens_q runs from 0 to 5"):
        ops.varlen_attention(q, q, q, offsets, offsets)


def test_threads_replay_their_own_arguments(gpu):
    rows = torch.zeros(200, 16)
    warmed(gpu, lambda: scale(X, OUT, 1.0, (0,)))
    gpu.launches.clear()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: scale(rows[n], OUT, 1.0, (n,)), range(200)))
    seen = sorted((x.words[-1], x.words[0], x.words[2]) for x in gpu.launches)
    assert seen == [(n, row.data_ptr(), row.data_ptr()) for n, row in enumerate(rows)]


def test_a_bound_kernel_launches_as_a_call_does_on_the_current_stream(gpu, monkeypatch):
    bound = scale.bind(X, OUT, 1.0, SIZE=32)
    assert not gpu.launches
    other = MEMORY[16:32], MEMORY[96:112], 3.0
    for stream in (5, 6):
        monkeypatch.setattr(arrays, "current_stream", lambda device, stream=stream: stream)
        moved, again = warmed(gpu, lambda: bound(*other)), launches_of(gpu, bound)
        assert moved[:2] == (ordinary(gpu, lambda: scale(*other, SIZE=32)), False)
        assert again[:2] == (ordinary(gpu, lambda: scale(X, OUT, 1.0, SIZE=32)), False)
        assert again[0][0].stream == stream


def test_a_bound_kernel_refuses_what_it_was_not_compiled_for(gpu):
    out = torch.zeros(16)
    bound = scale.bind(X, out, 1.0)
    warmed(gpu, lambda: bound(X, OUT, 1.0))
    for call, problem in [
        (lambda: bound(MEMORY[1:17], OUT, 1.0), "'x' was promised to be aligned"),
        (lambda: bound(MEMORY[52:68], OUT, 1.0), "'out' is written and overlaps 'x' over 16 bytes"),
        (lambda: bound(X.half(), OUT, 1.0), "'x' holds f16"),
        (lambda: bound(X, OUT, 1.0, SIZE=8), "is bound, so SIZE cannot"),
        (lambda: bound(X, OUT, 1.0, (0, 0)), "the structure of its arguments"),
    ]:
        with pytest.raises(tw.Error, match=problem):
            call()
    out.untyped_storage().resize_(0)
    with pytest.raises(tw.Error, match="'out' has other memory"):
        bound()


def test_kernels_and_artifacts_bind_host_arrays():
    x, out = np.arange(16, dtype=np.float32), np.zeros(16, np.float32)
    bound = scale.bind(x, out, 2.0)
    x += 1
    bound()
    assert out.tolist() == list(range(2, 34, 2))
    bound.artifact.bind(x, out, 3.0, 1)()
    assert out.tolist() == list(range(4, 52, 3))
    bound(x, out, -1.0)
    assert out.tolist() == list(range(-1, -17, -1))


@tw.kernel
def rows_and_columns(out, rows, columns):
    i, j = tw.grid(rows, columns)
    out[i + j] = 1.0


def test_a_replay_refuses_numbers_that_make_its_grid_too_large(gpu):
    out = torch.zeros(16)
    assert not warmed(gpu, lambda: rows_and_columns(out, 3, 5))[1]
    gpu.launches.clear()
    with mock.patch.object(Artifact, "pack") as pack, pytest.raises(tw.Error, match="programs"):
        rows_and_columns(out, 2**16, 2**16)
    assert not pack.called and not gpu.launches


@pytest.mark.parametrize("route", ["replayed", "bound"])
def test_a_launch_that_skips_the_checks_still_tells_autograd(gpu, route):
    x, out = torch.zeros(16), torch.zeros(16)
    call = scale.bind(x, out, 1.0) if route == "bound" else functools.partial(scale, x, out, 1.0)
    warmed(gpu, call)
    before = out._version
    assert not launches_of(gpu, call)[1]
    assert (x._version, out._version) == (0, before + 1)
    x.requires_grad_()
    assert not launches_of(gpu, call)[1]
    with pytest.raises(tw.Error, match="needs the gradient of the kernel scale"):
        out.sum().backward()
