"""Python means the same in a kernel, or is refused at its line. Python itself gives the answers."""

import collections
import dataclasses
import functools
import gc
import heapq
import itertools
import json
import operator
import os
import random
import runpy
import sys
import time

import numpy as np
import pytest
import torch
from language import python_programs
from language.harness import build, empty, ops_named, run

import tilewright as tw
from tilewright.dialect import interpreter

CASES = [(0, 1, True), (3, -1, False), (5, 2, True), (7, -3, False)]


def differs_from_python(path):
    """None if the function is refused."""
    kernel = runpy.run_path(str(path))["kernel"]
    x = np.int32([4, -2, 0, 7, -9, 1, 12, 3])
    try:
        module = build(kernel, x, x, *CASES[0])
    except tw.Error as error:
        assert error.place.file == str(path)
        return None
    for scalars in CASES:
        expected, actual = np.zeros((2, 8), np.int32)
        kernel(x, expected, *scalars)
        interpreter.run(module, [x, actual, *scalars])
        if actual.tolist() != expected.tolist():
            return True
    return False


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.costly)]
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_generated_functions(tmp_path, seeds):
    outcomes = {}
    for seed in seeds:
        (path := tmp_path / f"seed_{seed}.py").write_text(python_programs.source(seed))
        outcomes[seed] = differs_from_python(path)
    assert [seed for seed, differs in outcomes.items() if differs] == []
    # Even seeds draw only what the manual promises.
    assert [seed for seed, differs in outcomes.items() if differs is None and seed % 2 == 0] == []
    assert sum(differs is False for seed, differs in outcomes.items() if seed % 2) > len(seeds) / 10


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (lambda t: t.dtype == np.float32 == t.dtype, True),
        (lambda t: t.dtype == np.dtype("float32") == t.dtype, True),
        (lambda t: t.dtype == torch.float32 and t.dtype is torch.float32, True),
        (lambda t: t.dtype == "float32", True),
        (lambda t: t.dtype != np.float32 or t.dtype in (torch.float16, np.int32, float), False),
        (lambda t: t.dtype in {torch.float16, torch.float32}, True),
        (lambda t: {np.float16: False, np.float32: True}[t.dtype], True),
        (lambda t: {torch.float32: True}.get(t.dtype, False), True),
        (lambda t: (t.dtype, 4) in {(torch.float32, 4)} and {t.dtype} <= {np.float32}, True),
        (lambda t: "float" in str(t.dtype) and t.dtype.name in {"float32"}, True),
        (lambda t: t.dtype.name == "f32" != "float16" != t.dtype.name, True),
        (lambda t: np.finfo(t.dtype).min == torch.finfo(t.dtype).min < -3e38, True),
        (lambda t: isinstance(t, int | float | tuple) or t is None or t is True, False),
        (lambda t: isinstance(t, np.ndarray | torch.Tensor) and hasattr(t, "shape"), True),
        (lambda t: getattr(t, "scales", None) is None, True),
    ],
)
def test_questions_with_a_sure_answer(test, expected):
    def kernel(x, out):
        out[0] = test(x[:4])

    assert run(kernel, empty(4), empty(1))[0] == expected


def is_true(flag):
    yield flag is True


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (lambda x, n: (n > 0) is True, "`is` cannot compare"),
        (lambda x, n: x[0] is not x[1], "`is` cannot compare"),
        (lambda x, n: operator.is_(n, 1), "`is` cannot compare"),
        (lambda x, n: next(is_true(n > 0)), "`is` cannot compare"),
        (lambda x, n: eval_made(n > 0), "may use `is`"),
        (lambda x, n: behind_a_decorator(n), "has no Python type"),
        (lambda x, n: functools.singledispatch(abs)(n), "has no Python type"),
        (lambda x, n: Checked(n), "may use `isinstance`"),
        (lambda x, n: matches(Box(n)), "`match` does not take"),
        (lambda x, n: Forgiving(x), "has no attribute `nbytes`"),
        (lambda x, n: isinstance(n, int), "has no Python type"),
        (lambda x, n: list(map(isinstance, [x], [np.ndarray])), "has no Python type"),
        (lambda x, n: type(n) is int, "has no Python type"),
        (lambda x, n: hasattr(x, "is_cuda"), "has no attribute `is_cuda`"),
        (lambda x, n: x.size == 0, "`.size` is a method"),
        (lambda x, n: x.dtype.kind == "f", "has no attribute `kind`"),
        (lambda x, n: np.isscalar(n), "`isscalar` does not take run-time values"),
        (lambda x, n: torch.is_tensor(x), "`is_tensor` does not take run-time values"),
        (lambda x, n: json.dumps(n), "`dumps` does not take run-time values"),
        (lambda x, n: id(n), "`id` does not take run-time values"),
        (lambda x, n: {1: 2}.get(n), "needs a key at compile time"),
        (lambda x, n: len({n, n + 0}), "needs a key at compile time"),
        (lambda x, n: (n, n) in {(3, 3)}, "needs a key at compile time"),
        (lambda x, n: x[:4] in (1, 2), "`in` takes scalars"),
        (lambda x, n: str(n) == "3", "can only be printed"),
        (lambda x, n: {"k3": 1}.get(f"k{n}"), "can only be printed"),
        (lambda x, n: "{}".format(n), "can only be printed"),  # noqa: UP032
        (lambda x, n: "%s" % n, "can only be printed"),  # noqa: UP031
        (lambda x, n: "n" in locals(), "`locals` is not supported"),
        (lambda x, n: x[-1], r"write `x.shape\[0\] - 1`"),
        (lambda x, n: x[-3:-1], r"write `x.shape\[0\] - 3`"),
        (lambda x, n: tw.atomic_add(x, -2, 1), r"write `x.shape\[0\] - 2`"),
        (lambda x, n: (tw.atomic_add(x, 0, 1) if n else None) is None, "on only one side"),
    ],
)
def test_questions_with_no_sure_answer(expression, text):
    def kernel(x, n):
        expression(x, n)

    with pytest.raises(tw.Error, match=text) as caught:
        build(kernel, empty(4), 3)
    assert caught.value.place.file == __file__


eval_made = eval("lambda flag: flag is True")


@torch.no_grad()
def behind_a_decorator(n):
    return isinstance(n, int)


@dataclasses.dataclass
class Box:
    value: object


@dataclasses.dataclass
class Checked(Box):
    def __post_init__(self):
        self.is_int = isinstance(self.value, int)


def matches(box):
    match box:
        case Box(int()):
            return True


class Forgiving:
    def __init__(self, array):
        try:
            self.size = array.nbytes
        except Exception:
            self.size = 1


class Tally:
    total = 0

    def add(self):
        self.total += 1


def nonlocal_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


CALLS = 0


def global_counter():
    global CALLS
    CALLS += 1


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: collections.deque([1]), lambda x: x.append(2)),
        (lambda: collections.deque([1, 2]), lambda x: x.rotate()),
        (lambda: collections.defaultdict(int), lambda x: x["new"]),
        (lambda: collections.OrderedDict(a=1, b=2), lambda x: x.move_to_end("a")),
        (lambda: ({"inner": [1]},), lambda x: x[0]["inner"].pop()),
        (lambda: bytearray(2), lambda x: x.extend(b"a")),
        (lambda: np.zeros(4), lambda x: x[1:].fill(1)),
        (lambda: np.zeros(4), lambda x: np.add(x, 1, out=x)),
        (lambda: torch.zeros(4), lambda x: x.add_(1)),
        (lambda: [2, 1], lambda x: operator.setitem(x, 0, 5)),
        (lambda: iter([1, 2]), lambda x: next(x)),
        (lambda: itertools.count(), lambda x: [k for k, _ in zip(x, "a")]),
        (lambda: (k for k in (1, 2)), lambda x: sum(x)),
        (lambda: random.Random(0), lambda x: x.random()),
        (lambda: np.random.default_rng(0), lambda x: x.integers(9)),
        (lambda: torch.Generator(), lambda x: torch.rand(1, generator=x)),
        (lambda: [2], lambda x: heapq.heappush(x, 1)),
        (Tally, lambda x: x.add()),
        (Tally, lambda x: setattr(x, "total", 1)),
        (nonlocal_counter, lambda x: x()),
    ],
)
def test_an_object_changes_only_where_it_was_made(make, change):
    def in_loop(n, out, *, given=None):
        held, count = make() if given is None else given[0], 0
        for _ in range(n):
            change(held)
            count += n  # so the body is built twice, and the second time may change nothing

    def in_branch(n, out):
        held = make()
        out[0] = n and (change(held), 1)[1]

    def made_inside(n, out):
        for i in range(n):
            change(make())
            out[0] += i

    for kernel, constants in (in_loop, {}), (in_loop, {"given": (make(),)}), (in_branch, {}):
        with pytest.raises(tw.Error, match=r"is changed in place|may give another value"):
            build(kernel, 3, empty(1), **constants)
    assert run(made_inside, 3, empty(1))[0] == 3


@pytest.mark.parametrize("call", [global_counter, lambda: time.time(), lambda: random.random()])
def test_what_python_would_do_in_each_iteration_is_refused(call):
    def kernel(n, out):
        for _ in range(n):
            out[0] += call() or 0

    with pytest.raises(tw.Error, match="Python runs only once"):
        build(kernel, 3, empty(1))


def replace_and_change(items, n):
    if n:
        items = [2]
    items[0] = 5


def test_lists_that_a_branch_may_have_aliased_cannot_change():
    def aliased(n, out):
        first, second = [1], [2]
        chosen = first if n else second
        chosen[0] = 5
        out[0] = first[0]

    def chosen_twice(n, out):
        first = chosen = [1]
        for limit in 3, 4:
            if n > limit:
                chosen = [limit]
        chosen[0] = 5
        out[0] = first[0]

    def equal_at_first(n, out):
        first = [1]
        chosen = [1] if n else first
        chosen[0] = 5
        out[0] = first[0]

    def held_by_an_object(n, out):
        chosen = [1]
        box = Box(chosen)
        for i in range(n):
            chosen = [i]
        chosen[0] = 5
        out[0] = box.value[0]

    def held_by_the_caller(n, out):
        first = [1]
        replace_and_change(first, n)
        out[0] = first[0]

    def unaliased(n, out):
        sums = [0, 0]
        for i in range(n):
            sums = [s + i for s in sums]
        sums[0] += 1
        log = [0] if n else [0]  # noqa: RUF034
        log.append(sums[0])
        out[0] = log[1]

    for kernel in aliased, chosen_twice, equal_at_first, held_by_an_object, held_by_the_caller:
        with pytest.raises(tw.Error, match="which lists are the same"):
            build(kernel, 3, empty(1))
    assert run(unaliased, 3, empty(1))[0] == 4


def test_a_helper_that_is_inlined_after_a_trial_changes_things_once():
    def helper(window, tally, grid):
        window.append(1)
        tally.add()
        grid[0] += 1
        return tw.full((), 10)

    def drawing(generator):
        return generator.random() * tw.full((), 1.0)

    def kernel(out):
        window, tally, grid = collections.deque(), Tally(), np.zeros(1)
        out[0] = helper(window, tally, grid) + len(window) + tally.total + grid[0]

    def with_hidden_state(out):
        out[0] = drawing(random.Random(0))

    assert run(kernel, empty(1))[0] == 13
    with pytest.raises(tw.Error, match="changes a Random and then builds"):
        build(with_hidden_state, empty(1))


def depth(n):
    return 0 if n == 0 else 1 + depth(n - 1)


Key = collections.namedtuple("Key", "n")
cached = functools.cache(lambda key: key.n)
dispatched = functools.singledispatch(lambda value: 2)


@pytest.mark.parametrize(
    "helper",
    [
        lambda: depth(500),
        lambda: cached(Key(2)),
        lambda: dispatched(1),
        lambda: np.random.default_rng(seed=0).integers(99),
        lambda: (random.Random(0).shuffle(items := [1, 2, 3, 4]), items[0])[1],
        lambda: len(os.path.basename("a/bc")),
        lambda: sys.stderr.write(""),
    ],
)
def test_helpers_that_give_the_same_in_each_iteration(helper):
    def kernel(n, out):
        for _ in range(n):
            out[0] += helper()

    assert run(kernel, 3, empty(1))[0] == 3 * helper()


def test_an_atomic_add_may_stand_where_a_result_is_ignored():
    def add_if(out, n):
        if n > 1:
            return tw.atomic_add(out, 0, 1)

    def kernel(n, out):
        add_if(out, n)
        n and tw.atomic_add(out, 0, 2)
        return functools.partial(tw.atomic_add, out, 0)(4)

    assert [run(kernel, n, empty(1))[0] for n in (0, 1, 2)] == [4, 6, 7]


@pytest.mark.parametrize(
    "bounds", [(3, -1, -2), (0, 4, -1), (4, 0, 1), (-(2**31) + 3, -(2**31), -1), (5, 0, -(2**31))]
)
def test_run_time_steps(bounds, device):
    @tw.kernel
    def kernel(out, start, stop, step):
        for i in range(start, stop, step):
            out[0], out[1] = out[0] + 1, i

    out = torch.zeros(2, dtype=torch.int32, device=device)
    kernel(out, *bounds)
    assert out.tolist() == [len(range(*bounds)), [0, *range(*bounds)][-1]]


def test_negative_indices_wrap_where_asked():
    def kernel(x, out, n):
        i = tw.arange(4)
        with tw.wrapping():
            out[0, :4], out[1, :4], out[2, :4] = x[-1][i - n], x[-2, -4:], x[n - 4, i]
        out[3, :4] = x[0, -2:2] + x[n - 4, i]

    x = np.arange(1, 16, dtype=np.float32).reshape(3, 5)
    expected = [x[-1][np.arange(4) - 3], x[-2, -4:], x[-1, :4], [0, 0, 1, 2]]
    np.testing.assert_array_equal(run(kernel, x, empty(4, 4), 3), expected)


def test_guards_do_not_double_the_program(tmp_path):
    guards = "".join(f"    if x[{k}] > 0:\n        if x[{k}] > 9: return\n" for k in range(30))
    (path := tmp_path / "guards.py").write_text(f"def kernel(x, out):\n{guards}    out[0] = 1\n")
    kernel = runpy.run_path(str(path))["kernel"]
    assert len(ops_named(build(kernel, empty(30), empty(1)), "tile.store")) == 1
    for last, expected in (5, 1), (10, 0):
        assert run(kernel, np.float32([1] * 29 + [last]), empty(1))[0] == expected


@pytest.mark.filterwarnings("error")
def test_a_collection_is_no_part_of_a_librarys_call():
    def timed(*_):
        time.perf_counter()

    def kernel(out):
        for i in range(out.shape[0]):
            out[i] = len(json.loads("[[], [], [], []]"))

    thresholds = gc.get_threshold()
    gc.callbacks.append(timed)
    gc.set_threshold(1)
    try:
        assert run(kernel, empty(2)).tolist() == [4, 4] and gc.isenabled()
    finally:
        gc.callbacks.remove(timed)
        gc.set_threshold(*thresholds)
