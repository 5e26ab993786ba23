"""A compiled kernel never outlives what it read, and is not built again for anything else."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import importlib
import itertools
import operator
import os
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.language.definition import KernelDefinition

FACTOR = 2.0


@pytest.fixture
def builds(monkeypatch):
    seen, build = [], KernelDefinition.build
    monkeypatch.setattr(KernelDefinition, "build", lambda *x: (build(*x), seen.append(1))[0])
    with tw.simulate("interpreter"):
        yield seen


def result(kernel, *more, **constants):
    kernel(out := np.zeros(1, np.float32), *more, **constants)
    return out[0]


class Plain:
    scale = 2.0

    def __getitem__(self, key):
        return getattr(self, key)

    def __call__(self):
        return self.scale

    def __mul__(self, other):
        return self.scale * other

    def __float__(self):
        return self.scale

    def __iter__(self):
        yield self.scale

    @property
    def through(self):
        return self.scale

    @classmethod
    def of_class(cls):
        return cls.scale


class Derived(Plain):
    def inherited(self):
        return super().through


class Slotted:
    __slots__ = ("scale",)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclasses.dataclass(unsafe_hash=True)
class Record:
    scale: float = dataclasses.field(default=2.0, compare=False)


class Mode(enum.IntEnum):
    FAST = 1


class Layer(torch.nn.Module):
    def forward(self):
        return self.scale


class Caller(torch.nn.Module):
    def forward(self, holder):
        return holder.scale


CALLERS = torch.nn.Sequential(Caller())


def with_any_statement(holder):
    while True:
        try:
            return holder.absent
        except AttributeError:
            found = [x.scale for x in [holder]]
            break
    return found.pop()


@pytest.mark.parametrize(
    ("make", "read"),
    [
        *((make, lambda x: x.scale) for make in (Plain, Slotted, Record, Layer, threading.local)),
        (argparse.Namespace, lambda x: x.scale),
        (lambda: types.ModuleType("settings"), lambda x: x.scale),
        (lambda: lambda: None, lambda x: x.scale),
        (lambda: type("Own", (Plain,), {}), lambda x: x.of_class()),
        (lambda: type("Own", (Plain,), {}), lambda x: x().scale),
        (Plain, lambda x: getattr(x, "sca" + "le")),
        (Plain, lambda x: vars(x)["scale"]),
        (Plain, lambda x: x.__dict__.get("scale")),
        (Plain, operator.attrgetter("scale")),
        (Plain, lambda x: x["scale"]),
        (Plain, lambda x: x()),
        (Plain, lambda x: x * 1),
        (Plain, lambda x: x * tw.full((), 1.0)),
        (Plain, lambda x: weakref.ref(x)().scale),
        (Plain, torch.no_grad()(lambda x: x.scale)),
        (Plain, lambda x: CALLERS(x)),
        (lambda: Mode.FAST, lambda x: x.scale * x.value),
        (Plain, lambda x: float(x)),
        (Plain, lambda x: sum(x)),
        (Plain, lambda x: max(k for k in x)),
        (Plain, lambda x: x.through),
        (Plain, lambda x: copy.copy(x).scale),
        (Plain, lambda x: Forwarding(x).scale),
        (Plain, lambda x: float("{0.scale}".format(x))),  # noqa: UP030, UP032
        (Plain, lambda x: next(map(operator.methodcaller("__call__"), [x]))),
        (Plain, with_any_statement),
        (Plain, eval("lambda x: x.scale")),
        (Derived, lambda x: x.inherited()),
        (Record, lambda x: dataclasses.asdict(x)["scale"]),
        (Record, lambda x: dataclasses.replace(x).scale),
        (Layer, lambda x: x()),
    ],
)
@pytest.mark.parametrize("route", ["closure", "constant", "captured", "inlined"])
def test_a_changed_attribute(make, read, route, builds):
    holder = make()

    def inlined(one, given):
        return one * read(given)

    @tw.kernel
    def kernel(out, function, *, given=None):
        if route == "inlined":
            out[0] = inlined(out[0] + 1, holder)
        else:
            out[0] = function() if function else read(given if route == "constant" else holder)

    function = (lambda: read(holder)) if route == "captured" else None
    constants = {"given": holder} if route == "constant" and type(holder).__hash__ else {}
    if route == "constant" and not constants:
        constants = {"given": functools.partial(lambda: holder)}
        read = functools.partial(lambda inner, given: inner(given()), read)
    for holder.scale in 2.0, 3.0, 3.0:
        assert result(kernel, function, **constants) == holder.scale
    assert len(builds) == 2


def setting(index):
    return lambda x, value: operator.setitem(x, index, value)


VARIABLE = contextvars.ContextVar("variable")


@pytest.mark.parametrize(
    ("make", "read", "write"),
    [
        (lambda: [0, 0], lambda x: x[1], setting(1)),
        (lambda: [0, 0], lambda x: x[1:][0], setting(1)),
        (lambda: [0, 0], lambda x: (lambda a, b: b)(*x), setting(1)),
        (lambda: [0, 0], lambda x: sum(a * b for a, b in zip(x, x)) ** 0.5, setting(1)),
        (lambda: [0, 0], lambda x: ([] + x)[1], setting(1)),  # noqa: RUF005
        (lambda: ([0],), lambda x: sum(x[0]), lambda x, value: setting(0)(x[0], value)),
        (dict, lambda x: (lambda key: key)(**x), setting("key")),
        (dict, lambda x: max(x.values()), setting("key")),
        (list, len, lambda x, value: setting(slice(None))(x, [0] * value)),
        (set, lambda x: 2 if 2 in x else 3, lambda x, value: (x.clear(), x.add(value))),
        (lambda: collections.deque([0], 1), lambda x: x[0], collections.deque.append),
        (lambda: bytearray(1), sum, setting(0)),
        (lambda: np.zeros(2), lambda x: x[1], setting(1)),
        (lambda: np.zeros((2, 2)), lambda x: x.T[1][0], setting((0, 1))),
        (lambda: np.zeros((), np.float32), lambda x: x * tw.full((), 1.0), setting(())),
        (lambda: np.zeros(1, "f4,i4"), lambda x: x[0]["f1"], lambda x, value: x["f1"].fill(value)),
        (lambda: np.zeros(2), lambda x: x.sum(), setting(1)),
        (lambda: np.zeros(2), lambda x: (x + 0).tolist()[1], setting(1)),
        (lambda: torch.zeros(()), lambda x: x.item(), lambda x, value: x.data.fill_(value)),
        (lambda: torch.zeros(2), lambda x: float(torch.max(x)), setting(1)),
        (lambda: VARIABLE, lambda x: x.get(), lambda x, value: x.set(value)),
        (lambda: os.environ, lambda x: int(x["SCALE"]), lambda x, k: x.update(SCALE=str(k))),
        (
            lambda: os.environ,
            lambda x: int(os.getenv("SCALE")),
            lambda x, k: x.update(SCALE=str(k)),
        ),
    ],
)
def test_changed_contents(make, read, write, builds, monkeypatch):
    monkeypatch.setenv("SCALE", "")
    held = make()

    @tw.kernel
    def kernel(out):
        out[0] = read(held)

    for value in 2, 3, 3:
        write(held, value)
        assert result(kernel) == value
    assert len(builds) == 2


def by_name():
    return FACTOR


def by_globals():
    return globals()["FACTOR"]


def by_import():
    from settings import FACTOR

    return FACTOR


def by_generator():
    def inner():
        yield FACTOR

    return next(inner())


def by_pattern():
    settings = sys.modules["settings"]
    match 2.0:
        case settings.FACTOR:
            return 2.0
    return 3.0


@dataclasses.dataclass
class ByFactory:
    value: float = dataclasses.field(default_factory=lambda: FACTOR)


class ByConstructor:
    def __init__(self):
        self.value = FACTOR


@pytest.mark.parametrize(
    "read",
    [
        by_name,
        by_globals,
        by_import,
        by_generator,
        by_pattern,
        lambda: ByFactory().value,
        lambda: ByConstructor().value,
        eval("lambda: FACTOR"),
    ],
)
def test_a_changed_global(read, builds, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))

    @tw.kernel
    def kernel(out):
        out[0] = read()

    for settings.FACTOR in 2.0, 3.0, 3.0:
        monkeypatch.setitem(globals(), "FACTOR", settings.FACTOR)
        assert result(kernel) == settings.FACTOR
    assert len(builds) == 2


def test_nothing_else_builds_again_and_helpers_run_only_in_builds(builds):
    holder, log, table = Plain(), [], np.zeros(2)
    holder.steps, holder.on = 0, False

    def helper():
        log.append("built")
        holder.steps += 1
        return holder.unread if holder.on else holder.scale + table[0]

    @tw.kernel
    def kernel(out):
        out[0] = helper()

    for step, holder.scale in enumerate([2.0, 3.0, 2.0, 3.0, 2.0]):
        holder.unread = table[1] = step
        assert result(kernel) == holder.scale
    assert len(builds) == len(log) == holder.steps == 2


def test_a_default_and_a_propertys_closure(builds):
    holder = Plain()

    @dataclasses.dataclass
    class Local:
        held: object = holder
        through = property(lambda self: holder.other)

    @tw.kernel
    def kernel(out):
        out[0] = Local().held.scale + Local().through

    for holder.scale, holder.other in (1, 10), (2, 10), (2, 20):
        assert result(kernel) == holder.scale + holder.other


def test_a_models_metadata_is_read_without_its_weights_and_a_replaced_model_is_freed(builds):
    gc.freeze()  # so that the collection below is quick
    holder = types.SimpleNamespace(model=torch.nn.Sequential(torch.nn.Linear(3, 5)))

    @tw.kernel
    def kernel(out):
        weight = next(x for x in holder.model.parameters() if x.is_floating_point())
        out[0] = weight.stride(0) * weight.data.T.shape[1]

    assert result(kernel) == 15
    holder.model[0].weight.data.add_(1)
    assert result(kernel) == 15 and len(builds) == 1
    first, holder.model = weakref.ref(holder.model), torch.nn.Linear(2, 4)
    assert result(kernel) == 8
    gc.collect()
    assert first() is None


def test_equal_constants_with_other_attributes(builds):
    class Named:
        __hash__, __eq__ = lambda self: 0, lambda self, other: True

    @tw.kernel
    def kernel(out, *, given):
        out[0] = given.scale

    for scale in 2, 3:
        (given := Named()).scale = scale
        assert result(kernel, given=given) == scale


def test_what_differs_at_each_call_is_built_each_time_and_says_so(builds):
    counter = itertools.count(1)

    @tw.kernel
    def kernel(out):
        out[0] = next(counter)

    with pytest.warns(match=r"built again at every call, because `next` at .*test_guards.py"):
        assert [result(kernel) for _ in range(3)] == [1, 2, 3]


def test_a_helpers_file_is_edited_or_reloaded(tmp_path, monkeypatch, builds):
    def write(text):
        (tmp_path / "edited.py").write_text(f"def f(t):\n    return t * {text}\n")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("2")
    module = importlib.import_module("edited")
    monkeypatch.delitem(sys.modules, "edited")
    write("7")

    @tw.kernel
    def kernel(out):
        out[0] = module.f(out[0] + 1)

    assert result(kernel) == 2
    with pytest.raises(tw.Error, match="reload the file if it has changed"):
        result(tw.kernel(module.f))
    module.f.__code__ = importlib.import_module("edited").f.__code__  # as a notebook reloads
    assert result(kernel) == 7


def fill_function(out, *, value=1):
    out[0] = value


@tw.kernel
def fill(out):
    out[0] = 4


def test_kernels_are_pickled_as_functions_are(builds):
    assert pickle.loads(pickle.dumps(fill)) is fill
    again = pickle.loads(pickle.dumps(fill.with_options(stages=3)))
    assert again.specialiser.options == {"stages": 3} and result(again) == 4
    (unnamed := tw.kernel(fill_function)).set_defaults("cpu", value=5)
    assert result(pickle.loads(pickle.dumps(unnamed))) == 5
