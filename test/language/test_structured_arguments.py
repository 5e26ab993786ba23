"""Tuples, lists, dicts and functions as positional arguments."""

import functools
import gc
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tilewright.jit.structures import captured_by
from tilewright.language.definition import KernelDefinition
from tilewright.runtime.arrays import Device, describe

N = 8
ROWS, COLUMNS = np.arange(N)[:, None], np.arange(N)
TABLE = None  # tests bind arrays to it


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tabulate_function(out, function):
    i, j = tw.arange(N)[:, None], tw.arange(N)[None, :]
    out[:N, :N] = function(tw.grid(1), i, j)


@pytest.fixture
def tabulate():
    kernel = tw.kernel(tabulate_function)

    def table_of(function):
        out = np.zeros((N, N), np.float32)
        kernel(out, function)
        return out

    return table_of


@pytest.fixture
def builds(monkeypatch):
    """The names of the parameters of each build."""
    seen, build = [], KernelDefinition.build

    def recording(self, parameters, *rest):
        seen.append([parameter.name for parameter in parameters])
        return build(self, parameters, *rest)

    monkeypatch.setattr(KernelDefinition, "build", recording)
    return seen


class Line(NamedTuple):
    x: np.ndarray
    slope: "float | None"
    offset: tw.i64 = 0
    bias: np.ndarray | None = None

    @property
    def steepness(self):
        return self.slope if self.slope > 0 else -self.slope  # a run-time branch

    def at(self, i):
        y = self.x[i] * self.steepness + (self.offset >> 32)
        return y if self.bias is None else y + self.bias[i]


@tw.kernel
def combine(lines, options):
    total = sum(line.at(tw.arange(N)) for line in lines)
    options["out"][:N] = -total if options["sign"] == "minus" else total


def test_numbers_are_run_time_and_the_structure_is_not(builds):
    x, bias, out = floats(N), floats(N, seed=1), np.zeros(N, np.float32)
    for slope, offset in [(2, 0), (-0.5, 3 << 32)]:
        combine([Line(x, slope, offset), Line(x, 1, bias=bias)], {"out": out, "sign": "plus"})
        np.testing.assert_allclose(out, x * abs(slope) + (offset >> 32) + x + bias, atol=1e-6)
    first, second = ([f"lines[{k}].{name}" for name in Line._fields] for k in (0, 1))
    assert builds == [[*first[:3], *second, "options['out']"]]

    combine([Line(x, 2), Line(x, 1, bias=bias)], {"out": out, "sign": "minus"})
    np.testing.assert_allclose(out, -3 * x - bias, atol=1e-6)
    assert len(builds) == 2


def test_an_artifact_takes_the_flat_parameters_and_a_kernel_allows_overlap():
    x, out = floats(N), np.zeros(N, np.float32)
    combine.compile([Line(x, 1)], {"out": out, "sign": "plus"}, target="cpu")(x, 4.0, 0, out)
    np.testing.assert_array_equal(out, 4 * x)
    combine([Line(out, 2)], {"out": out, "sign": "plus"})
    np.testing.assert_array_equal(out, 8 * x)


def test_an_array_whose_class_has_no_dlpack_methods():
    x, out = floats(N), np.zeros(N, np.float32)
    wrapper = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    combine([Line(wrapper, 2)], {"out": out, "sign": "plus"})
    np.testing.assert_array_equal(out, 2 * x)


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "lines, message",
    [
        ([Line({1}, 1)], r"'lines\[0\].x' is a set"),
        ([Line(np.zeros(N), 1)], r"'lines\[0\].x' has type float64"),
        ([Line(floats(N), 1, 0.5)], r"'lines\[0\].offset' takes an integer"),
        (holding_itself(), "nested more than 32 deep"),
        ([None] * 5000, "the 5000 in 'lines'.* more than 4096"),
        ([1] * 200, "200 arrays and numbers.* at most 128"),
    ],
)
def test_bad_structures(lines, message):
    with pytest.raises(tw.Error, match=message):
        combine(lines, {"out": floats(N), "sign": "plus"})


def documents(doc, scale, distance):
    return lambda b, i, j: ((doc[b][i] == doc[b, j]) & (i - j < distance)) * scale


def test_a_fresh_closure_is_built_once_more_if_a_number_changes(tabulate, builds):
    for seed, distance, count in [(0, 2, 1), (1, 2, 1), (2, 3, 2), (3, 2, 2), (4, -1, 2)]:
        doc = np.random.default_rng(seed).integers(0, 3, (1 + seed, N))
        scale = np.array(seed + 1, np.float32)
        expected = (doc[0, :, None] == doc[0]) * (distance > ROWS - COLUMNS) * scale
        np.testing.assert_array_equal(tabulate(documents(doc, scale, distance)), expected)
        assert len(builds) == count
        alive = [weakref.ref(doc), weakref.ref(scale)]
        del doc, scale
        gc.collect(0)
        assert [reference() for reference in alive] == [None, None]
    assert builds[0] == ["out", "function.doc", "function.scale"]


def test_captured_arrays_on_each_device(device):
    doc, out = np.arange(N, dtype=np.int32)[None] // 3, np.zeros((N, N), np.float32)
    tw.kernel(tabulate_function)(out, documents(doc, np.array(2, np.float32), N))
    np.testing.assert_array_equal(out, 2 * (ROWS // 3 == COLUMNS // 3))


def power_of_table(j, exponent):
    return TABLE[j] * power_of_table(j, exponent - 1) if exponent else 1


def test_every_way_to_capture(tabulate, builds, monkeypatch):
    for seed in (0, 10):
        p, q, r, s, t, u = (floats(N, seed=seed + k) for k in range(6))
        monkeypatch.setitem(globals(), "TABLE", u)

        def mod(first, b, i, j, held={"rows": [p]}, *, second, third=q, line=Line(t, 2).at):  # noqa: B006, B008
            rows = first[i] + held["rows"][0][i] + line(i)
            return rows + second[j] + third[j] + power_of_table(j, 2)

        function = functools.partial(mod, r, second=s)
        expected = (r + p + 2 * t)[:, None] + s + q + u * u
        np.testing.assert_allclose(tabulate(function), expected, atol=1e-5)
        assert set(map(id, captured_by(function)[1])) == set(map(id, (p, q, r, s, t, u)))
    assert len(builds) == 1


def test_a_changed_attribute_of_a_captured_object_rebuilds(tabulate):
    class Settings:
        step = 1

    for Settings.step in (1, 2):
        table = tabulate(lambda b, i, j: i * Settings.step + j)
        np.testing.assert_array_equal(table, ROWS * Settings.step + COLUMNS)


def test_a_captured_array_on_another_device_is_named(tabulate):
    slopes = describe(floats(N))
    slopes.device = Device("cuda")
    with pytest.raises(tw.Error, match=r"'function.slopes' is on cuda:0"):
        tabulate(lambda b, i, j: slopes[i])


def test_chained_subscripts_load_and_store():
    @tw.kernel
    def copy(x, out):
        plane = x[1]
        out[0][2][:N] = plane[2][:N] + plane[tw.arange(N)][3] + plane.shape[0] + plane.ndim

    x, out = floats(2, N + 1, N), np.zeros((1, 3, N), np.float32)
    copy(x, out)
    np.testing.assert_allclose(out[0, 2], x[1, 2] + x[1, :N, 3] + N + 3, atol=1e-5)


def test_numpy_functions(tabulate):
    bias = floats(1, N, N)

    def mod(b, i, j):
        x = np.float32(2) * bias[b][i, j]
        keep = np.logical_or(np.logical_and(i, np.int32(3) < j), np.logical_not(np.abs(i - j)))
        return np.where(keep, np.tanh(x), np.clip(np.minimum(np.exp(x), 2), 0.5, None))

    np.testing.assert_allclose(tabulate(mod), mod(0, ROWS, COLUMNS), atol=1e-6)
    with pytest.raises(tw.Error, match="`median` does not take run-time values"):
        tabulate(lambda b, i, j: np.median(i))


def test_torch_functions(tabulate):
    torch = pytest.importorskip("torch")
    bias, cap = torch.from_numpy(floats(1, N, N)), torch.tensor(1.5)

    def mod(b, i, j):
        x = cap * torch.tanh(bias[b][i][j] / cap) + (i - j).abs().to(torch.float32)
        keep = torch.logical_and(i >= j, torch.logical_not(j == 2))
        return torch.where(keep, torch.clamp(torch.maximum(x, torch.sigmoid(x)), max=3), -1.0)

    indices = torch.arange(N)
    expected = [[mod(0, i, j).item() for j in indices] for i in indices]
    np.testing.assert_allclose(tabulate(mod), expected, atol=1e-5)
