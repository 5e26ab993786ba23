"""Arrays that functions reach through objects, and captured numbers that change."""

import argparse
import collections
import dataclasses
import functools
import gc
import math
import types
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.driver.variant import Variant

N = 8
INDEX = np.arange(N, dtype=np.int32)


def tabulate(out, function):
    out[:N] = function(tw.arange(N))


@pytest.fixture
def table_of(monkeypatch):
    """Its `variants` are those that were made, and would each have been compiled."""
    kernel, make = tw.kernel(tabulate), Variant.__init__

    def table_of(function):
        with tw.simulate("interpreter"):
            kernel(out := np.zeros(N, np.float32), function)
        return out

    table_of.variants, table_of.kernel = [], kernel
    monkeypatch.setattr(Variant, "__init__", lambda *x: table_of.variants.append(x[0]) or make(*x))
    return table_of


class Plain:
    def at(self, i):
        return self.held[i]

    __call__ = at
    through = property(lambda self: self.held)


class Slotted:
    __slots__ = ("held",)


class Derived(Plain):
    def at(self, i):
        return super(Derived, self).at(i)  # noqa: UP008


class Layer(torch.nn.Module):
    def forward(self, i):
        return self.held[i]


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


def holding(make, name="held"):
    def made(value):
        setattr(holder := make(), name, value)
        return holder

    return made


def buffered(value):
    (layer := Layer()).register_buffer("held", torch.as_tensor(value))
    return layer


def by_attribute(holder):
    return lambda i: holder.held[i]


@pytest.mark.parametrize(
    ("make", "function_of"),
    [
        *(
            (holding(x), by_attribute)
            for x in (Plain, Slotted, types.SimpleNamespace, argparse.Namespace)
        ),
        (holding(Plain), lambda x: x),
        (holding(Plain), lambda x: x.at),
        (holding(Plain), lambda x: functools.partial(Plain.at, x)),
        (holding(Plain), lambda x: lambda i: x.through[i] * (x.held.shape[0] - N + 1)),
        (holding(Plain), lambda x: lambda i: getattr(x, "he" + "ld")[i]),
        (lambda x: Frozen({"all": [holding(Plain)(x)]}), lambda x: lambda i: x.inner["all"][0](i)),
        (lambda x: Frozen([x[None], None]), lambda x: lambda i: x.inner[0][0][i]),
        (lambda x: Frozen(lambda i: x[i]), lambda x: lambda i: x.inner(i)),
        (buffered, lambda x: x),
    ],
)
def test_each_new_object_shares_the_code_and_is_freed(table_of, make, function_of):
    gc.freeze()  # so that the collection below is quick
    for seed in range(3):
        table = np.random.default_rng(seed).standard_normal(N, np.float32)
        function = function_of(make(table))
        for _ in range(2):
            table += 1
            assert np.array_equal(table_of(function), table)
    assert len(table_of.variants) == 1
    alive = weakref.ref(table)
    del table, function
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "make", [Derived, lambda: types.ModuleType("tables"), lambda: type("Tables", (), {})]
)
def test_an_array_is_replaced_in_an_object_that_counts_by_identity(table_of, make):
    holder = make()
    function = holder.at if make is Derived else lambda i: holder.held[i]
    for holder.held in INDEX * 2, INDEX[::-1].copy():
        assert np.array_equal(table_of(function), holder.held)
    assert len(table_of.variants) == 1


def test_pytorchs_containers(table_of):
    layers, tables = torch.nn.ModuleList([buffered(INDEX)]), torch.nn.ParameterList([torch.ones(N)])
    with torch.no_grad():
        assert np.array_equal(table_of(lambda i: layers[0](i) + tables[0][i]), INDEX + 1)


def test_arrays_that_only_python_reads_stay_compile_time(table_of):
    holder = types.SimpleNamespace(
        steps=np.array([3.0]), table=torch.arange(N), gain=torch.ones(())
    )
    for holder.steps[0] in 3, 2:
        holder.gain += 1
        table = table_of(lambda i: holder.table[i] ** int(holder.steps[0]) * holder.gain)
        assert np.array_equal(table, INDEX ** holder.steps[0] * holder.gain.item())


def test_an_object_that_is_a_key_or_is_compared_is_told_from_its_like(table_of):
    first, second = Plain(), Plain()
    widths, queue = {first: 1, second: 2}, collections.deque([first])
    for holder in first, second, first:
        assert table_of(lambda i, x=holder: widths[x])[0] == widths[holder]
        assert table_of(lambda i, x=holder: x is queue[0])[0] == (holder is first)
        assert table_of(lambda i, x=holder: id(x) % 1000)[0] == id(holder) % 1000


def test_a_helper_reads_what_it_wrote(table_of):
    def remembered(holder):
        holder.twice = 2 * holder.once
        return holder.twice

    holder = Plain()
    for holder.once in 1, 2, 3:
        assert table_of(lambda i: remembered(holder))[0] == 2 * holder.once


def block(k, n):
    return INDEX[k * n : (k + 1) * n]


def halved(n):
    while n > 100:
        n //= 2
    return n


@pytest.mark.parametrize(
    "function",
    [
        lambda n, i: (i + n >= 5) * (n / 7),
        lambda n, i: i * (n * 2**40 // 3**20 % 11) + math.sqrt(abs(n)) + (1 + 1e-12 * n - 1) * 1e12,
        lambda n, i: np.clip(i, min(n, 3), max(n, 4)) + halved(n) + (n is None),
        lambda n, i: (i.astype(np.float16) + n * 0.1).astype(np.float32) if n < 50 else 0,
        lambda n, i: i // (n * n + 1) + (i % (abs(n) + 2) == 0) + (i << abs(n)) + INDEX[abs(n) % N],
    ],
)
@pytest.mark.parametrize("route", ["closure", "partial", "attribute"])
def test_a_number_that_changes_is_a_parameter_with_pythons_arithmetic(table_of, function, route):
    for n in 1, 2, 9, 0, -3, 1:
        holder = types.SimpleNamespace(n=n)
        given = {
            "closure": lambda i: function(n, i),  # noqa: B023
            "partial": functools.partial(function, n),
            "attribute": lambda i: function(holder.n, i),  # noqa: B023
        }[route]
        np.testing.assert_allclose(table_of(given), function(n, INDEX), rtol=1e-6)
    assert [
        len(x.program.parameters) > len(table_of.variants[0].program.parameters)
        for x in table_of.variants
    ] == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda n, i: i**n,
        lambda n, i: i * (1, 5, 25, 125)[n],
        lambda n, i: i + {1: 4, 2: 0, 3: 9}[n],
        lambda n, i: i + len(f"{10**n}") + n.bit_length() + isinstance(n, int),
        lambda n, i: i + int(np.array([n, n]).sum()) + sum([1] * n),
        lambda n, i: i + (tw.sum(tw.arange(n)) if i.dtype is tw.i32 else sum(range(n))),
        lambda n, i: i + (tw.sum(block(i[1], n)) if i.dtype is tw.i32 else INDEX[n : 2 * n].sum()),
    ],
)
def test_a_number_that_the_build_needs_is_compiled_in_and_the_others_are_not(table_of, function):
    for offset, n in enumerate([1, 2, 3] * 3):
        table = table_of(lambda i: function(n, i) + offset)  # noqa: B023
        assert np.array_equal(table, function(n, INDEX) + offset)
    assert len(table_of.variants) == 4


def test_bounds_of_loops_and_slices_change(table_of):
    def function(i):
        total = table[n : n + N] + tw.cdiv(i, n)
        for k in range(n):
            total += k
        return total

    table = np.arange(20, dtype=np.int32)
    for n in range(1, 6):
        assert np.array_equal(table_of(function), table[n : n + N] - -INDEX // n + sum(range(n)))
    assert len(table_of.variants) == 2


def test_a_branch_has_one_build_for_each_side(table_of):
    for x in 0.5, 1.5, 2.5, -1.0, -2.0, 3.0, math.nan, -0.0:
        table = table_of(lambda i: i * x if x > 0 else math.copysign(1, x))  # noqa: B023
        assert np.array_equal(table, INDEX * x if x > 0 else [math.copysign(1, x)] * N)
    assert len(table_of.variants) == 3


def test_errors_are_those_of_a_constant(table_of):
    def function(n):
        return lambda i: i + 1 // (n - 3) + n

    for n in 1, 2:
        table_of(function(n))
    with pytest.raises(tw.Error, match="ZeroDivisionError"):
        table_of(function(3))
    with pytest.raises(tw.Error, match="4294967296 does not fit in i32"):
        table_of(function(2**32))


def test_artifacts_and_bound_launches_have_their_numbers_compiled_in(table_of):
    def function(n):
        return lambda i: i + n

    for n in 1, 2, 3:
        table_of(function(n))
    launch = table_of.kernel.bind(out := np.zeros(N, np.float32), function(4))
    launch(out, function(4))
    assert np.array_equal(out, INDEX + 4) and len(launch.artifact.parameters) == 1
    with pytest.raises(tw.Error, match="captured number"):
        launch(out, function(5))
