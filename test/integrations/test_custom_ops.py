"""The library's ops under opcheck, torch.compile, autocast and CUDA graphs.

Most of the attention here is shaped as in ops/flash/test_backward.py, whose kernels it shares.
"""

import dataclasses
import functools
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from accuracy import FLOOR, check_matmul, errors, normal
from torch.nn.attention.flex_attention import and_masks, or_masks
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.ops.flash.options import Options

BF16, F32 = torch.bfloat16, torch.float32
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("place", ["cpu", GPU])
seldom_on_the_cpu = pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.costly), GPU]
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, place, **settings):
    backend = "inductor" if place == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, **{"fullgraph": True} | settings)


def qkv(place, queries=70, keys=150, dtype=BF16, grad=True):
    shapes = (2, queries, 4, 32), (2, keys, 2, 32), (2, keys, 2, 32)
    made = (normal(*x, dtype=dtype, device=place, seed=n) for n, x in enumerate(shapes))
    return [x.requires_grad_(grad) for x in made]


def ints(place, *values):
    return torch.tensor(values, dtype=torch.int32, device=place)


def call_of(name, place):
    """A function that calls one op, and its tensors. Those that can have gradients want them."""
    ops, new = tw.ops, functools.partial(normal, dtype=BF16, device=place)
    q, k, v = qkv(place, grad=name in ("attention", "varlen_attention"))
    ragged = [x.detach().flatten(0, 1).requires_grad_(x.requires_grad) for x in (q, k, v)]
    offsets = ints(place, 0, 50, 140), ints(place, 0, 200, 300)
    lse = normal(2, 4, 70, dtype=F32, device=place) + 5
    match name:
        case "attention":
            return lambda *x: ops.attention(*x, causal=True, return_lse=True), (q, k, v)
        case "varlen_attention":
            return lambda *x: ops.varlen_attention(*x, causal=True), (*ragged, *offsets)
        case "paged_attention":
            tables = offsets[0], ints(place, 0, 1, 2), ints(place, 1, 0), ints(place, 150, 90)
            return lambda *x: ops.paged_attention(*x, layout="NHD"), (ragged[0], k, v, *tables)
        case "append_to_pages":

            def appended(k, v, slots):
                pages = [x.new_zeros(3, 16, 2, 32) for x in (k, v)]
                ops.append_to_pages(k, v, *pages, slots)
                return pages

            return appended, (k[0, :3], v[0, :3], ints(place, 40, -1, 2))
        case "attention_backward":
            return lambda *x: ops.attention_backward(*x, causal=True), (-q, q, k, v, q / 2, lse)
        case "varlen_attention_backward":
            arrays = -ragged[0], *ragged, ragged[0] / 2, torch.cat(list(lse), 1), *offsets
            return lambda *x: ops.varlen_attention_backward(*x, causal=True), arrays
        case "merge_attention":
            parts = [x.requires_grad_() for x in (q, -q, lse, lse.flip(-1))]
            return lambda *x: ops.merge_attention(x[:2], x[2:]), parts
        case "dropout_mask":
            rate = {"dropout_p": 0.5, "seed": 2**63 + 5}
            return lambda x: ops.dropout_mask(x, (2, 4, x.shape[1], 9), **rate), (q,)
        case "matmul":
            return ops.matmul, (new(3, 24, 64).requires_grad_(), new(64, 40).requires_grad_())
        case "quantize_mx":
            return lambda x: ops.quantize_mx(x, "mxfp4").dequantize(), (new(40, 64),)
        case "quantize_int4":
            return lambda x: ops.quantize_int4(x, 32).dequantize(), (new(40, 64),)
    w = ops.quantize_mx(new(3, 40, 64), "mxfp4")
    if name == "scaled_matmul":
        arrays = new(24, 64).requires_grad_(), w.data[0], w.scales[0]
        return lambda a, *b: ops.scaled_matmul(a, ops.MXTensor(*b, "mxfp4")), arrays
    ids = ints(place, [0, 2], [1, -1], [2, 0])
    arrays = new(3, 64).requires_grad_(), ids
    return lambda a, ids: ops.moe_matmul(a, w, ids, out_dtype=tw.f32), arrays


def with_gradients(function, arrays):
    """The results, and the gradients of the arrays that want them."""
    results = [x for x in tree_leaves(function(*arrays)) if x is not None]
    if wanting := [x for x in arrays if x.requires_grad]:
        incoming = [normal(*x.shape, dtype=x.dtype, device=x.device, seed=9) for x in results]
        results += torch.autograd.grad(results, wanting, incoming)
    return results


def assert_same(found, expected):
    assert len(found) == len(expected)
    for x, y in zip(found, expected):
        torch.testing.assert_close(x, y, rtol=0, atol=0)


class Recorded(torch.utils._python_dispatch.TorchDispatchMode):
    """The custom ops that are called within it, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        if op.namespace == "tilewright":
            self.calls.append((op, arguments))
        return op(*arguments, **named or {})


NAMES = [name for name in tw.ops.__all__ if not name.endswith("Tensor")]
# The ragged ops have kernels of their own to compile, and the dense ones' rows in the table.
each_op = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.costly] * ("varlen" in x)) for x in NAMES]
)


@each_op
@everywhere
def test_opcheck(name, place):
    function, arrays = call_of(name, place)
    with Recorded() as recorded:
        function(*arrays)
    assert recorded.calls[0][0] is getattr(torch.ops.tilewright, name).default
    for op, arguments in recorded.calls:
        # Its remaining check traces the op with dynamic shapes, as the next test does.
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(op, arguments, test_utils=checks)


@each_op
@everywhere
@pytest.mark.costly(
    "merge_attention",
    "dropout_mask",
    "quantize_int4",
    "paged_attention",
    "moe_matmul",
    "append_to_pages",
)
def test_a_compiled_op_gives_the_eager_results_and_gradients(name, place):
    function, arrays = call_of(name, place)
    found = with_gradients(compiled(function, place, dynamic=True), arrays)
    assert_same(found, with_gradients(function, arrays))


@pytest.mark.gpu
@each_op
def test_a_graph_replays_an_op_on_new_inputs(name):
    function, arrays = call_of(name, "cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        arrays = [x.detach().clone().requires_grad_(x.requires_grad) for x in arrays]
        wanting = [x for x in arrays if x.requires_grad]

        def step():
            results = [x for x in tree_leaves(function(*arrays)) if x is not None]
            incoming = [x.detach() for x in results]
            return incoming + list(
                torch.autograd.grad(results, wanting, incoming) if wanting else []
            )

        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        found = step()
    arrays[0].detach().mul_(0.5)
    graph.replay()
    torch.cuda.synchronize()
    assert_same(found, step())


@pytest.mark.gpu
def test_inductors_own_cuda_graphs():
    function, _ = call_of("attention", "cuda")
    fast = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        arrays = [(x * (1 + step)).requires_grad_() for x in qkv("cuda", grad=False)]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(with_gradients(fast, arrays), with_gradients(function, arrays))


@everywhere
def test_one_graph_serves_other_lengths(place):
    def function(q, k, v):
        return tw.ops.attention(q, k, v, window=(None, k.shape[1] - q.shape[1]), scale=0.3)

    fast = compiled(function, place, dynamic=True)
    fast(*qkv(place, grad=False))
    with torch.compiler.set_stance("fail_on_recompile"):
        arrays = qkv(place, 90, 101, grad=False)
        assert torch.equal(fast(*arrays), function(*arrays))


def test_the_table_has_every_option():
    from tilewright.integrations.pytorch import OPS

    options = {x.name for x in dataclasses.fields(Options)}
    assert options == OPS["attention"].kinds.keys() - {"q", "k", "v", "kv_lens"}


FIRST_USE = """
import sys
import tilewright as tw
from tilewright import *
assert "torch" not in sys.modules
import torch
a = torch.eye(8, dtype=torch.bfloat16, requires_grad=True)
square = torch.compile(lambda a: tw.ops.matmul(a, a), fullgraph=True, backend="aot_eager")
square(a).sum().backward()
assert (a.grad == 2).all()
"""


@pytest.mark.costly
def test_ops_may_first_be_touched_in_a_compiled_function():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_a_plain_call_bypasses_the_dispatcher():
    from tilewright.integrations.pytorch import OPS

    with mock.patch.object(OPS["attention"], "call") as dispatched:
        tw.ops.attention(*qkv("cpu", grad=False), causal=True)
        with torch.no_grad():
            tw.ops.attention(*qkv("cpu"), causal=True)
        assert not dispatched.called
        tw.ops.attention(*qkv("cpu"), causal=True)
        assert dispatched.called


@everywhere
@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_the_shortcut_gives_the_long_ways_gradients(place, is_counted, used):
    from tilewright.integrations.pytorch import OPS

    def gradients():
        arrays = qkv(place)
        results = tw.ops.attention(*arrays, causal=True, deterministic=True, return_lse=True)
        sums = [results[k].sum() for k in used]
        watcher = FlopCounterMode(display=False) if is_counted else nullcontext()
        with watcher, torch.autocast(place, torch.float16):
            found = torch.autograd.grad(sums, arrays)
        assert not is_counted or watcher.get_total_flops()
        return results[0].grad_fn.name(), [*results, *found]

    name, found = gradients()
    with mock.patch.object(OPS["attention"], "shortcut", None):
        other_name, expected = gradients()
    assert name != other_name
    assert_same(found, expected)


@everywhere
@pytest.mark.parametrize("compiling", [False, True])
def test_autocast_lowers_the_operands(place, compiling):
    def function(q, k, v):
        with torch.autocast(place, BF16):
            return tw.ops.attention(q, k, v, causal=True)

    arrays = [x.detach().float().requires_grad_() for x in qkv(place)]
    found = with_gradients(compiled(function, place) if compiling else function, arrays)
    out, *gradients = with_gradients(lambda *x: tw.ops.attention(*x, causal=True), qkv(place))
    assert_same(found, [out, *(x.float() for x in gradients)])


@everywhere
@pytest.mark.parametrize("compiling", [False, True])
def test_autocast_leaves_a_call_with_an_out_of_another_type(place, compiling):
    def function(a, out):
        with torch.autocast(place, BF16):
            return tw.ops.matmul(a, a, out=out)

    a = normal(8, 8, dtype=F32, device=place)
    out = (compiled(function, place) if compiling else function)(a, torch.empty_like(a))
    torch.testing.assert_close(out, (a.double() @ a.double()).float())


def test_an_integer_result_may_be_named_in_a_graph():
    with torch._subclasses.FakeTensorMode():
        a = torch.ones(8, 8, dtype=torch.int8)
        assert tw.ops.matmul(a, a, out_dtype=tw.i32).dtype == torch.int32


def assert_gradients_accurate(function, reference, arrays):
    """The accuracy rule, with its factor for gradients."""
    found, plain = with_gradients(function, arrays), with_gradients(reference, arrays)
    wide = [x.detach().double().requires_grad_() for x in arrays]
    results = tree_leaves(reference(*wide))
    incoming = [
        normal(*x.shape, dtype=y.dtype, device=x.device, seed=9).double()
        for x, y in zip(results, found)
    ]
    exact = [*results, *torch.autograd.grad(results, wide, incoming)]
    for x, y, z in zip(found, plain, exact, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert errors(x, z).max() <= 3 * errors(y, z).max() + FLOOR


@everywhere
@pytest.mark.parametrize("shapes", [((3, 24, 64), (64, 40)), ((24, 64), (3, 64, 40))])
def test_matmuls_gradients(place, shapes):
    def reference(a, b):
        wide = torch.promote_types(a.dtype, F32)
        return (a.to(wide)[..., None] * b.to(wide)[..., None, :, :]).sum(-2).to(a.dtype)

    arrays = [normal(*x, dtype=BF16, device=place).requires_grad_() for x in shapes]
    assert_gradients_accurate(tw.ops.matmul, reference, arrays)


@everywhere
def test_merges_gradients(place):
    def reference(outputs, lses):
        weights = lses.softmax(0).mT[..., None].to(outputs.dtype)
        return (outputs * weights).sum(0), lses.logsumexp(0)

    outputs = normal(3, 20, 4, 136, dtype=F32, device=place)
    lses = normal(3, 4, 20, dtype=F32, device=place)
    lses[1, :, ::3] = -torch.inf
    arrays = outputs.requires_grad_(), lses.requires_grad_()
    assert_gradients_accurate(tw.ops.merge_attention, reference, arrays)

    outputs.detach()[1, ::3] = torch.nan  # in the rows that count for nothing
    lses.detach()[:, :, 0] = -torch.inf
    for gradient in with_gradients(tw.ops.merge_attention, arrays)[2:]:
        assert gradient.isfinite().all()


def test_a_matmul_that_needs_gradients_may_be_changed_in_place():
    function, (a, b) = call_of("matmul", "cpu")
    function(a, b).relu_().sum().backward()
    assert a.grad.any()


def in_documents(document, reach):
    def mask_mod(b, h, i, j):
        return (document[i] == document[j]) & (i - j < reach)

    return mask_mod


def same_document(document, b, h, i, j):
    return document[i] == document[j]


@seldom_on_the_cpu
def test_a_graph_sees_what_a_mask_captures(place):
    def function(q, k, v, mask_mod):
        return tw.ops.attention(q, k, v, mask_mod=mask_mod)

    fast, arrays = compiled(function, place), qkv(place, 150)
    for length, reach in (40, 30), (25, 30), (25, 7):
        mask_mod = in_documents(torch.arange(150, device=place) // length, reach)
        found, expected = (functools.partial(f, mask_mod=mask_mod) for f in (fast, function))
        assert_same(with_gradients(found, arrays), with_gradients(expected, arrays))


@everywhere
def test_a_mask_may_read_what_the_graph_computes(place, interpreted):
    def function(q, k, v, positions):
        return tw.ops.attention(q, k, v, mask_mod=functools.partial(same_document, positions // 40))

    fast, arrays = compiled(function, place), qkv(place, 150, grad=False)
    for start in 0, 13:
        positions = torch.arange(150, device=place) + start
        assert torch.equal(fast(*arrays, positions), function(*arrays, positions))


@everywhere
def test_masks_joined_by_flex_attentions_helpers(place, interpreted):
    q, k, v = (normal(1, 40, 1, 16, dtype=F32, device=place, seed=i) for i in range(3))
    index = torch.arange(40, device=place)
    own = and_masks(lambda b, h, i, j: i >= j, functools.partial(same_document, index // 9))
    mask_mod = or_masks(own, lambda b, h, i, j: j < 2)
    seen = mask_mod(index[0], index[0], index[:, None], index)
    scores = (q[0, :, 0].double() @ k[0, :, 0].double().T / 4).masked_fill(~seen, -torch.inf)
    exact = scores.softmax(-1) @ v[0, :, 0].double()

    def function(q, k, v):
        return tw.ops.attention(q, k, v, mask_mod=mask_mod)

    for each in function, compiled(function, place):
        assert errors(each(q, k, v)[0, :, 0], exact).max() < FLOOR


def scaled_by(factor):
    return lambda x: x * factor


@everywhere
def test_a_graph_follows_its_epilogue(place, interpreted):
    a, b = (x.detach() for x in call_of("matmul", place)[1])
    fast = compiled(lambda a, b, f: tw.ops.matmul(a, b, epilogue=f), place)
    for factor in 2, 3:
        check_matmul(fast(a, b, scaled_by(factor)).cpu(), a.cpu(), b.cpu(), scaled_by(factor))
    inside = compiled(lambda a, b: tw.ops.matmul(a, b, epilogue=lambda x: tw.maximum(x, 0)), place)
    check_matmul(inside(a, b).cpu(), a.cpu(), b.cpu(), torch.relu)


def test_a_closure_made_in_compiled_code_leaves_the_graph(interpreted):
    a, b = (x.detach() for x in call_of("matmul", "cpu")[1])

    def function(a, b, factor):
        return tw.ops.matmul(a, b, epilogue=scaled_by(factor))

    with pytest.raises(torch._dynamo.exc.Unsupported, match="'epilogue' is made inside"):
        compiled(function, "cpu")(a, b, 2)
    check_matmul(compiled(function, "cpu", fullgraph=False)(a, b, 2), a, b, scaled_by(2))


def test_other_arrays_may_stand_beside_tensors():
    function, (*arrays, lengths) = call_of("paged_attention", "cpu")
    backwards = np.ascontiguousarray(lengths.numpy()[::-1])[::-1]
    with torch.autocast("cpu", BF16):
        assert torch.equal(function(*arrays, backwards), function(*arrays, lengths))


def test_other_arrays_beside_tensors_are_written_in_place(interpreted):
    x, (out, page) = torch.ones(4, 4), np.zeros((2, 4, 4), np.float32)
    with torch.autocast("cpu", BF16):
        assert tw.ops.matmul(x, x, out=out) is out
        tw.ops.append_to_pages(x[:1, None], None, page[None, :, None], None, ints("cpu", 2))
        with pytest.raises(tw.Error, match="cannot write 'out'"):
            tw.ops.matmul(x, x, out=out[::-1])
    assert (out == 4).all() and page.sum(1).tolist() == [0, 0, 4, 0]


A, IDS = torch.ones(32, 32, requires_grad=True), torch.zeros(32, 1, dtype=torch.int32)
Q = A[None, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.ops.scaled_matmul(A, A, epilogue=abs), "cannot give gradients with epilogue"),
        (lambda: tw.ops.moe_matmul(A, A[None], IDS, epilogue=abs), "gradients with epilogue"),
        (lambda: tw.ops.quantize_mx(A, "mxfp4"), "x requires grad, but quantize_mx has no"),
        (lambda: tw.ops.matmul(A, A, epilogue=abs), "cannot give gradients with epilogue"),
        (lambda: tw.ops.matmul(A, A, b_scale=A[0]), "cannot give gradients with b_scale"),
        (lambda: tw.ops.matmul(A, A, out_dtype=torch.float8_e5m2), "in fp8, and out_dtype is"),
        (lambda: tw.ops.matmul(A, A[1:]), r"matmul got a \(32, 32\) and b \(31, 32\)"),
        (lambda: torch.func.grad(tw.ops.matmul)(A, A), "torch.func cannot differentiate matmul"),
        (
            lambda: tw.ops.matmul(torch.nested.as_nested_tensor([A], layout=torch.jagged), A),
            "'a' is a nested tensor",
        ),
        (lambda: tw.ops.attention(Q, Q, None), "'v' is a NoneType"),
        (lambda: tw.ops.attention(Q, Q, Q, casual=True), "attention has no option 'casual'"),
        (lambda: tw.ops.attention(Q, Q, Q, causal="yes"), "causal is a str; it must be True or"),
        (lambda: tw.ops.attention(Q, Q, Q, window=(1.5, 0)), "part of window is a float"),
        (lambda: tw.ops.attention(Q, Q, Q, seed=2**64), "seed is 18446744073709551616"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(call, message):
    with pytest.raises(tw.Error, match=message):
        call()


def test_tangents_are_refused():
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(tw.Error, match="b has a tangent, but matmul"):
        tw.ops.matmul(A.detach(), forward_ad.make_dual(A.detach(), A.detach()))
