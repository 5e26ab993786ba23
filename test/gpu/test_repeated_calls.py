"""Binding, replay and tuning on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from op_calls import CALLS

import tilewright as tw
from tilewright import ops
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.replay import replays

pytestmark = pytest.mark.gpu


@tw.kernel
def product(a, b, out, factor, *, BM=64):
    m = tw.grid(tw.cdiv(a.shape[0], BM)) * BM
    acc = tw.zeros((BM, 64), tw.f32)
    for k in range(0, a.shape[1], 64):
        acc = tw.dot(a[m : m + BM, k : k + 64], b[k : k + 64, :64], acc)
    out[m : m + BM, :64] = acc * factor


def operands(seed, factor=1.0):
    """Small whole numbers, whose products are exact."""
    random = torch.Generator().manual_seed(seed)
    a, b = (torch.randint(-4, 5, x, generator=random) for x in ((200, 256), (256, 64)))
    return a.half().cuda(), b.half().cuda(), torch.zeros(200, 64, device="cuda"), factor


def is_right(a, b, out, factor):
    return torch.equal(out.double(), a.double() @ b.double() * factor)


def bytes_of(result):
    if isinstance(result, ops.MXTensor | ops.Int4Tensor):
        result = list(filter(torch.is_tensor, vars(result).values()))
    if torch.is_tensor(result):
        return result.shape, result.dtype, result.cpu().view(torch.uint8).numpy().tobytes()
    return result and [bytes_of(x) for x in result]


def ordinary(call):
    replays.forget()
    return bytes_of(call())


def only_replayed():
    return mock.patch.object(Artifact, "pack", side_effect=AssertionError("not replayed"))


@pytest.mark.parametrize("name", CALLS)
def test_a_replayed_op_gives_an_ordinary_calls_bits_on_new_tensors_and_in_a_graph(name):
    recorded, other = CALLS[name]("cuda", 0), CALLS[name]("cuda", 1)
    expected = ordinary(other)
    kept = [recorded() for _ in range(2)]
    assert bytes_of(kept[1]) != expected
    graph = torch.cuda.CUDAGraph()
    with only_replayed():
        assert bytes_of(other()) == expected
        with torch.cuda.graph(graph):
            captured = other()
    graph.replay()
    assert bytes_of(captured) == expected


def test_a_replayed_op_waits_its_turn_on_a_side_stream():
    a, b, out, _ = operands(0)
    for _ in range(2):
        ops.matmul(a, b, out_dtype=torch.float32)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), only_replayed():
        torch.cuda._sleep(100_000_000)
        a.neg_()
        out = ops.matmul(a, b, out_dtype=torch.float32)
    torch.cuda.synchronize()
    assert is_right(a, b, out, 1.0)


def test_each_seed_gets_its_own_mask():
    like = torch.zeros(1, device="cuda")
    for seed in (1, 1, 1, 2, 3, 3, 3, 1):
        on_gpu, on_host = (
            ops.dropout_mask(x, (1, 1, 32, 32), dropout_p=0.5, seed=seed)
            for x in (like, like.cpu())
        )
        assert torch.equal(on_gpu.cpu(), on_host)


def test_a_bound_kernel_takes_new_tensors_and_scalars_from_any_thread():
    own, others = operands(0), [operands(seed, float(seed)) for seed in range(1, 13)]
    bound = product.bind(*own)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: bound(*arguments), others))
    assert not own[2].any()
    bound()
    assert all(is_right(*arguments) for arguments in (own, *others))


def test_a_bound_kernel_follows_the_current_stream_and_is_captured():
    arguments = operands(0)
    bound = product.bind(*arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        arguments[0].neg_()
        bound()
    torch.cuda.synchronize()
    assert is_right(*arguments)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bound()
    bound(*operands(1))
    arguments[0].neg_()
    graph.replay()
    assert is_right(*arguments)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_kernel_is_tuned_on_the_gpu_and_later_calls_are_right(device):
    a, b, out = (x.to(device) for x in operands(0)[:3])

    def reference(a, b, out, factor):
        out.copy_(a.double() @ b.double() * factor)

    (report,) = tw.tune(
        product,
        product.compile(*operands(0)).target,
        arguments={"a": a, "b": b, "out": out, "factor": 2.0},
        space={"BM": [64, 128], "stages": [None, 2]},
        reference=reference,
    )
    assert report.device == torch.cuda.get_device_name()
    times = [trial.seconds for trial in report.trials if trial.dropped is None]
    assert len(times) >= 2 and min(times) > 0
    assert is_right(a, b, out, 2.0)
    for seed in range(3):
        product(*(arguments := operands(seed)))
        assert is_right(*arguments)


def test_a_library_op_is_tuned():
    call = CALLS["attention"]("cuda", 0)
    expected = ordinary(call)
    (report,) = tw.tune(call, space={"stages": [1, 2]})
    assert report.kernel == "flash_attention" and report.best.seconds > 0
    assert [bytes_of(call()) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("name", ["decode", "masked", "product"])
def test_calls_at_new_sizes_are_right_and_skip_the_checks(name):
    def attended(q, k, v, seen):
        q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, seen, enable_gqa=True).transpose(1, 2)

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    def results(n):
        if name == "product":
            a, b = normal(n // 64 + n % 64, 2048), normal(512, 2048) / 45
            return ops.matmul(a, b.T), a.double() @ b.double().T
        k, v = (normal(2, 2, n, 128).transpose(1, 2) for _ in range(2))
        if name == "decode":
            q = normal(2, 1, 8, 128)
            return ops.attention(q, k, v, causal=True), attended(q, k, v, None)
        q, documents = normal(2, n, 2, 128), torch.arange(n, device="cuda").int()[:, None] // 77
        found = ops.attention(
            q, k, v, mask_mod=lambda b, h, i, j: documents[i, 0] == documents[j, 0]
        )
        return found, attended(q, k, v, documents == documents.T)

    lengths = [*range(1000, 1060), *range(1500, 1100, -7)]
    with mock.patch.object(Artifact, "pack", autospec=True, side_effect=Artifact.pack) as pack:
        for n in lengths:
            found, expected = results(n)
            torch.testing.assert_close(found.double(), expected, rtol=4e-3, atol=4e-3)
    assert pack.call_count < len(lengths) // 2
