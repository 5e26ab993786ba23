"""Wrong kernels. Each `# error:` comment is on the line to blame, and quotes the message."""

# ruff: noqa: B007, F821, F841, RUF059

import inspect
import itertools
import math

import numpy as np
import pytest
from language.harness import build, empty, floats

import tilewright as tw
from tilewright.errors import CompileError

WRONG = []


def wrong(function):
    WRONG.append(function)
    return function


@wrong
def endless_loop(x, n):
    while True:  # error: this loop never ends
        x[0, 0] += n


@wrong
def return_in_a_while(x, n):
    while True:
        if x[0, 0] > n:
            return  # error: `return` is not supported inside a run-time loop
        x[0, 0] += 1


@wrong
def try_statement(x, n):
    try:  # error: `try` is not supported
        pass
    finally:
        pass


@wrong
def other_context_manager(x, n):
    with np.errstate():  # error: `with` takes only tw.schedule
        pass


@wrong
def attribute_assignment(x, n):
    x.shape = 1  # error: assigning to an attribute


@wrong
def whole_array_updated(x, n):
    row = x[n]
    row += 1  # error: is changed only through a subscript


@wrong
def row_read_after_a_store(x, n):
    doubled = x[n] * 2
    x[n, 0] = 0
    x[0, 0] = doubled.sum()  # error: was written since this row was computed


@wrong
def text_of_either_value(x, n):
    a, b = x[0, 0], x[0, 1]
    print(f"{a}" if n else f"{b}")  # error: on one side of the run-time branch


@wrong
def return_in_loop(x, n):
    for i in range(n):
        return  # error: `return` is not supported inside a run-time loop


@wrong
def kernel_result(x, n):
    return n  # error: a kernel cannot return a scalar of i32


@wrong
def type_changes(x, n):
    acc = tw.zeros(4, tw.f16)
    for i in range(n):
        acc = acc + x[i, :4]  # error: `acc` is a (4,) tile of f16 before the run-time loop


@wrong
def shape_changes(x, n):
    acc = tw.zeros(4)
    for i in range(n):
        acc = x[i, :8]
    x[0, :4] = acc  # error: and a (8,) tile of f32 after an iteration


@wrong
def one_sided(x, n):
    if n > 0:
        y = 1
    x[0, 0] = y  # error: `y` is assigned on only one side


@wrong
def sides_differ(x, n):
    y = n
    if n > 0:
        y = x[0, 0]
    x[0, 0] = y  # error: `y` is a scalar of f32 on one side


@wrong
def loop_local(x, n):
    for i in range(n):
        y = i
    x[0, 0] = y  # error: `y` is assigned only inside the run-time loop


@wrong
def index_after_loop(x, n):
    for i in range(n):
        pass
    x[0, 0] = i  # error: `i` is the index of the run-time loop


@wrong
def list_changed_in_loop(x, n):
    sums = [0]
    for i in range(n):
        sums[0] += 1  # error: `sums` is changed in place


ESCAPED = []


@wrong
def value_escapes(x, n):
    for i in range(n):
        ESCAPED.append(i)  # error: a list from outside is changed in place
    x[0, 0] = ESCAPED[-1]


@wrong
def view_escapes(x, n):
    row = None
    for i in (0, 1):
        if n > i:
            if n > 4:
                return
            row = x[n + 1]
        else:
            return
    row[0] = 1  # error: outside the run-time loop, branch or kernel


@wrong
def unassigned(x, n):
    x[0, 0] = later  # error: `later` is used before it is assigned
    later = 1


@wrong
def unpacking(x, n):
    a, b, c = x.shape  # error: cannot unpack 2 values into 3 names


@wrong
def failed_assertion(x, n, *, D=3):
    assert D % 2 == 0, f"D is {D}"  # error: assertion failed: D is 3


@wrong
def run_time_assertion(x, n):
    assert n > 0  # error: use tw.assume


@wrong
def endless_unrolling(x, n):
    for i in itertools.count():  # error: cannot unroll more than 1024 items
        pass


@wrong
def endless_recursion(x, n):
    def deeper(y):
        return deeper(y)  # error: more than 32 calls deep

    deeper(n)


@wrong
def deep_loops(x, n):
    for i in range(n):  # error: loops are nested more than 10 deep
        deep_loops(x, n)


@wrong
def too_many_steps(x, n):
    [0 for a in range(999) for b in range(999)]  # error: more than 100000 steps


@wrong
def second_grid(x, n):
    tw.grid(n)
    tw.grid(n)  # error: call tw.grid once


@wrong
def wait_without_dot(x, n):
    for i in range(n):
        with tw.schedule(wait=(0, 1)):  # error: `wait` applies to a tile's dot
            x[i, :4]


@wrong
def schedule_outside_loop(x, n):
    with tw.schedule(stage=1):  # error: inside a loop
        pass


def blamed_line(function):
    lines, first = inspect.getsourcelines(function)
    [(k, line)] = [(k, line) for k, line in enumerate(lines) if "# error: " in line]
    return first + k, line.partition("# error: ")[2].strip()


def error_of(kernel, **constants):
    with pytest.raises(CompileError) as caught:
        build(kernel, floats(8, 8), 3, **constants)
    assert caught.value.place.file == __file__
    return caught.value


@pytest.mark.parametrize("kernel", WRONG)
def test_statements(kernel):
    line, text = blamed_line(kernel)
    error = error_of(kernel)
    assert text in error.message
    assert error.place.line == line


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (lambda x, n: missing, "`missing` is not defined"),
        (lambda x, n: (y := n), "`:=` is not supported"),
        (lambda x, n: (n, 1 // 0), "ZeroDivisionError"),
        (lambda x, n: x[0, :n], "length of the slice of axis 1 of `x` must be known"),
        (lambda x, n: x[0, :], "length of the slice of axis 1 of `x` must be known"),
        (lambda x, n: x[0, :-1], "at least 1, not -1"),
        (lambda x, n: x[0, :8:n], "step must be a compile-time integer"),
        (lambda x, n: x[0, 0, 0], "the array `x` takes 2, not 3"),
        (lambda x, n: x[0, n / 2], "must be an integer, not a scalar of f32"),
        (lambda x, n: x[0, 2**31], "must fit in 32 bits"),
        (lambda x, n: x + 1, "index it to load a tile"),
        (lambda x, n: tw.load(x[0] + n, mask=True), "tw.load opens a saved artifact"),
        (lambda x, n: x.T, "has no attribute `T`"),
        (lambda x, n: n + "a", "expected a number, a scalar or a tile, not 'a'"),
        (lambda x, n: x[0, :4] + x[0, :3], "(4,) and (3,) do not broadcast"),
        (lambda x, n: x[0, :4][:n], "must be known at compile time"),
        (lambda x, n: x[0, :4][4], "index 4 is outside"),
        (lambda x, n: x[0, :4][3:1], "is empty"),
        (lambda x, n: x[0, :4].reshape(3, -1), "cannot reshape"),
        (lambda x, n: x[0, :4] & 1, "`&` takes integers, not f32"),
        (lambda x, n: 1 if x[0, :4] > 0 else 2, "a condition must be a scalar"),
        (lambda x, n: x[0, :4] if n else n, "the result is a (4,) tile of f32 on one side"),
        (lambda x, n: x[:2, :4] @ x[:2, :4], "not (2, 4) by (2, 4)"),
        (lambda x, n: x[:2, :2] @ tw.zeros((2, 2), tw.f16), "not f32 and f16"),
        (lambda x, n: tw.dot(x[:2, :2], x[:2, :2], n), "accumulator must be a (2, 2) tile of f32"),
        (lambda x, n: tw.online_softmax(x[:2, :4], x[0, :4], 0), "max must be a (2,) tile"),
        (lambda x, n: tw.online_softmax(x[:2, :4], 0, 0, -1), "positive scalar scale, not -1"),
        (lambda x, n: tw.online_softmax(x[:2, :4], 0, 0, axis=2), "has no axis 2"),
        (lambda x, n: n // 0, "by zero"),
        (lambda x, n: n << 32, "by 0 to 31 bits, not 32"),
        (lambda x, n: n + 2**31, "2147483648 does not fit in i32"),
        (lambda x, n: tw.mulhi(n, n.astype(tw.u32)), "cannot mix u32"),
        (lambda x, n: n.astype(tw.u32) + -1, "-1 does not fit in u32"),
        (lambda x, n: tw.random(n, (n, n, n, 2**40)), "1 to 4 words of 32 bits, not 5"),
        (lambda x, n: tw.random(0.5, n), "seed must be an integer"),
        (lambda x, n: tw.bitcast(tw.zeros(3, tw.f4e2m1), tw.u8), "of even length"),
        (lambda x, n: n.cdiv(2), "use tw.cdiv"),
        (lambda x, n: n * np.ones(2), "pass it as a positional argument"),
        (lambda x, n: n.astype(np.float64), "is not an element type"),
        (lambda x, n: math.exp(n), "use tw.exp"),
        (lambda x, n: (1, 2)[n], "known only at run time"),
        (lambda x, n: max(x[0, :4]), "tw.min and tw.max reduce a tile"),
        (lambda x, n: tw.zeros((n, 4)), "must be a compile-time integer"),
        (lambda x, n: tw.zeros((0, 4)), "at least 1"),
        (lambda x, n: tw.zeros((2**20, 2)), "more than 1048576 elements"),
        (lambda x, n: tw.sum(x[0, :4], 1), "has no axis 1"),
        (lambda x, n: tw.bitcast(n, tw.f16), "i32 has 32 bits and f16 has 16"),
        (lambda x, n: tw.atomic_add(x, (0, 0), x[0, :4]), "does not broadcast to the shape ()"),
        (lambda x, n: tw.unroll(range(n)), "cannot be unrolled"),
        (lambda x, n: range(0, n, 0), "step cannot be 0"),
        (lambda x, n: tw.range(n, stagger="askew"), "`stagger` must be"),
        (lambda x, n: tw.range(n, phases=3), "`phases` must be a tuple"),
        (lambda x, n: tw.range(n, groups="mfma:1"), "`groups` takes groups such as"),
        (lambda x, n: tw.schedule(role="copy"), "`role` must be"),
        (lambda x, n: tw.assume(False), "false at compile time"),
        (lambda x, n: (lambda: 0)(n), "too many positional arguments"),
    ],
)
def test_expressions(expression, text):
    def kernel(x, n):
        expression(x, n)

    error = error_of(kernel)
    assert text in error.message
    assert error.place.line == expression.__code__.co_firstlineno
    assert f"called from {__file__}:{kernel.__code__.co_firstlineno + 1}:9" in error.message


def test_a_plain_python_helper_is_blamed_at_its_own_line():
    def halve(size):
        return {2: 1}[size]  # error: KeyError: 3

    def kernel(x, n):
        halve(3)

    line, text = blamed_line(halve)
    error = error_of(kernel)
    assert (error.place.line, error.message[: len(text)]) == (line, text)


def test_floats_are_not_stored_in_integer_arrays():
    def kernel(out):
        out[0] = 0.5

    with pytest.raises(CompileError, match="in the array `out`, which holds i32"):
        build(kernel, empty(1, dtype=np.int32))


def test_a_launch_takes_no_grid():
    with pytest.raises(tw.Error, match=r"sets its own with tw\.grid"):
        tw.kernel(second_grid)[4,]


def test_a_kernel_has_named_parameters():
    assert "cannot take `*arrays`" in error_of(lambda *arrays: None).message


def test_functions_need_a_kernel():
    with pytest.raises(CompileError, match="only inside a @tilewright"):
        tw.arange(4)
