"""PyTorch modules, exported by torch-mlir, against PyTorch itself."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

fx = pytest.importorskip("torch_mlir.fx")

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {F32: 2e-5, F16: 4e-3, BF16: 3e-2}


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def linear(inputs, outputs, bias=False):
    return nn.Linear(inputs, outputs, bias)


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def windowed(q, k, v):
    distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    scores = (q @ k.mT / 8).masked_fill((distance < 0) | (distance > 40), -torch.inf)
    return scores.softmax(-1) @ v


def block(norm, qkv, out, other_norm, up, down, x):
    batch, length, width = x.shape
    q, k, v = qkv(norm(x)).view(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + out(mixed.transpose(1, 2).reshape(x.shape))
    return x + down(F.gelu(up(other_norm(x))))


def rotated(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


sdpa = F.scaled_dot_product_attention
HEADS = [(2, 2, 200, 64)] * 3
# By name: a module, its inputs' shapes, their type, and how many kernels it should become.
CASES = {
    "linear_gelu": (lambda: nn.Sequential(nn.Linear(72, 96), nn.GELU()), [(2, 50, 72)], BF16, 1),
    "gated_mlp": (
        lambda: Function(
            lambda g, u, d, x: d(F.silu(g(x)) * u(x)),
            linear(64, 160),
            linear(64, 160),
            linear(160, 64),
        ),
        [(2, 50, 64)],
        BF16,
        2,
    ),
    "layer_norm": (lambda: randomised(nn.LayerNorm(200)), [(2, 50, 200)], F32, 1),
    "attention": (lambda: Function(attention), HEADS, BF16, 1),
    "causal_sdpa": (lambda: Function(functools.partial(sdpa, is_causal=True)), HEADS, BF16, 1),
    "causal_sdpa_f32": (lambda: Function(functools.partial(sdpa, is_causal=True)), HEADS, F32, 1),
    "biased_sdpa": (lambda: Function(sdpa), [*HEADS, (2, 1, 200, 200)], F16, 1),
    "grouped_sdpa": (
        lambda: Function(functools.partial(sdpa, enable_gqa=True)),
        [(1, 4, 70, 32), *[(1, 2, 150, 32)] * 2],
        F16,
        1,
    ),
    "decode": (lambda: Function(attention), [(2, 3, 1, 64), *[(2, 3, 300, 64)] * 2], BF16, 1),
    "window": (lambda: Function(windowed), [(1, 2, 400, 64)] * 3, F16, 1),
    "soft_cap": (
        lambda: Function(lambda q, k, v: ((q @ k.mT / 30).tanh() * 30).softmax(-1) @ v),
        [(150, 40)] * 3,
        F32,
        1,
    ),
    "returned_weights": (
        lambda: Function(lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p)),
        [(2, 70, 32)] * 3,
        F32,
        3,
    ),
    "block": (
        lambda: Function(
            block,
            nn.LayerNorm(64),
            linear(64, 192, True),
            linear(64, 64),
            nn.RMSNorm(64),
            linear(64, 256),
            linear(256, 64, True),
        ),
        [(2, 70, 64)],
        F32,
        7,
    ),
    "one_row": (lambda: nn.Linear(4100, 72), [(1, 4100)], F32, 1),
    "long_k": (
        lambda: Function(lambda a, b: (a @ b / 64).relu()),
        [(40, 4104), (4104, 48)],
        F16,
        2,
    ),
    "log_softmax": (lambda: nn.LogSoftmax(-1), [(70, 1000)], F32, 1),
    "column_softmax": (lambda: nn.Softmax(0), [(300, 200)], F32, 1),
    "group_norm": (lambda: randomised(nn.GroupNorm(4, 16)), [(3, 16, 6, 10)], F32, 3),
    "centred": (
        lambda: Function(lambda x: x - x.mean(0) - x.amax(1, keepdim=True)),
        [(70, 90)],
        F32,
        2,
    ),
    "mean": (lambda: Function(lambda x: x.square().mean()), [(300, 1001)], F32, 2),
    "argmax": (
        lambda: Function(lambda x: (x.round().argmax(1), x.min(0).values)),
        [(50, 300)],
        F32,
        2,
    ),
    "rotary": (lambda: Function(rotated), [(2, 3, 20, 32), (20, 32)], F32, 3),
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(16, 24, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2)),
        [(2, 16, 20, 36)],
        F32,
        4,
    ),
    "embedding": (
        lambda: Function(lambda e, x: e((x.abs() * 9).long()), nn.Embedding(50, 24)),
        [(3, 11)],
        F32,
        1,
    ),
    "flipped": (
        lambda: Function(lambda x: x.flip(1).T.reshape(5, 42)[:, ::2].sigmoid()),
        [(6, 35)],
        F32,
        1,
    ),
}
REQUIRED = "linear_gelu", "gated_mlp", "layer_norm", "attention", "causal_sdpa"
# Most of an export's time goes on decompositions, and these have nothing to decompose.
PLAIN = "long_k log_softmax column_softmax centred argmax rotary convolution embedding flipped"


def linalg_of(module, inputs, is_plain=False, **options):
    table = {} if is_plain else None
    exported = fx.export_and_import(
        module, *inputs, output_type="linalg-on-tensors", decomposition_table=table, **options
    )
    return str(exported)


@functools.cache
def exported(name):
    make, shapes, dtype, _ = CASES[name]
    torch.manual_seed(0)
    module, inputs = make().to(dtype), [torch.randn(shape).to(dtype) for shape in shapes]
    return linalg_of(module, inputs, name in PLAIN.split()), inputs, expected_of(module, inputs)


def expected_of(module, inputs):
    """In f64, and then in the module's own types."""
    with torch.no_grad():
        own = module(*inputs)
        exact = copy.deepcopy(module).double()(*(x.double() for x in inputs))
    pairs = zip(exact, own) if isinstance(own, tuple) else [(exact, own)]
    return [x.to(y.dtype) for x, y in pairs]


def check(compiled, inputs, expected, device="cpu"):
    results = [
        torch.full_like(x, -7, memory_format=torch.contiguous_format).to(device) for x in expected
    ]
    compiled(*(x.to(device) for x in inputs), *results)
    for result, wanted in zip(results, expected):
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        torch.testing.assert_close(result.cpu(), wanted, rtol=tolerance, atol=tolerance)


def kernels_of(compiled):
    return getattr(compiled, "kernels", [compiled])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.costly("block", "_f32", "returned", "biased", "grouped", "soft_cap", "group_norm")
def test_on_the_cpu(name):
    text, inputs, expected = exported(name)
    compiled = tw.compile(text, "cpu")
    check(compiled, inputs, expected)
    if name not in ("long_k", "mean"):  # how far a sum is spread depends on the chip
        assert len(kernels_of(compiled)) == CASES[name][3]


def test_what_f32_would_round_or_overflow():
    def hard(n, x, y, large, scales):
        return n // 7, n // (n % 5 - 9), (x + y).argmax(1), (large / scales) @ large.permute(1, 0)

    torch.manual_seed(0)
    inputs = [torch.randint(-(2**40), 2**40, (50,))]
    inputs += [torch.randn(50, 40).to(BF16) / 50, torch.ones(50, 40, dtype=BF16)]
    inputs += [torch.rand(5, 7) * 1e30, torch.full((5, 1), 1e30)]
    text = linalg_of(Function(hard), inputs, is_plain=True)
    check(compiled := tw.compile(text, "cpu"), inputs, hard(*inputs))
    assert not compiled.remarks


BESIDE_ANOTHER_LLVM = """
import dataclasses, sys
import numpy as np, torch_mlir.ir, tilewright as tw
from tilewright.lowering.cpu import host

total = np.zeros(1, np.int64)
summed = tw.compile(sys.argv[1], "cpu")
for _ in range(2):  # the second finds the first's sums in its scratch
    summed(np.ones((5, 1000), np.int64), total)
print(total[0])
older = dataclasses.replace(host.detect(), name="x86-64", features="")
host.detect = lambda: older
try:
    tw.compile("func.func @f(%x: f32) -> f32 { %y = math.floor %x : f32 return %y : f32 }", "cpu")
except tw.Error as error:
    print(error.message)
"""
SUM = """func.func @f(%x: memref<5x1000xi64>, %r: memref<i64>) {
  linalg.reduce { arith.addi } ins(%x : memref<5x1000xi64>) outs(%r : memref<i64>)
    dimensions = [0, 1]
  return }"""


def test_torch_mlirs_own_llvm_may_be_loaded_first(tmp_path):
    """Our LLVM then has the wrong names for library calls, such as `getc` for `memset`."""
    command = [sys.executable, "-c", BESIDE_ANOTHER_LLVM, SUM]
    environment = os.environ | {"TILEWRIGHT_CACHE": str(tmp_path)}
    total, refusal = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert total == "10000" and "import tilewright.backend before" in refusal


@pytest.mark.parametrize(
    "target",
    [
        "sm_90a",
        pytest.param("gfx950", marks=pytest.mark.costly),
        pytest.param("sm_80", marks=pytest.mark.costly),
    ],
)
@pytest.mark.parametrize(
    "name", [x if x in REQUIRED else pytest.param(x, marks=pytest.mark.costly) for x in CASES]
)
@pytest.mark.costly("causal_sdpa")
def test_simulated(name, target):
    text, inputs, expected = exported(name)
    compiled = tw.compile(text, target, link=False)
    with tw.simulate(target):
        check(compiled, inputs, expected)
    assert len(kernels_of(compiled)) == CASES[name][3]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    text, inputs, expected = exported(name)
    check(tw.compile(text), inputs, expected, "cuda")


@pytest.mark.parametrize("name", ["linear_gelu", "layer_norm", "causal_sdpa"])
@pytest.mark.costly("layer_norm", "linear_gelu")
def test_sizes_known_at_launch(name):
    make, shapes, dtype, _ = CASES[name]
    if name == "linear_gelu":  # torch-mlir mistakes the second of two such axes for 1
        shapes = [shape[1:] for shape in shapes]
    module, inputs = make().to(dtype), [torch.randn(shape).to(dtype) for shape in shapes]
    axes = {
        0: torch.export.Dim("batch", max=100),
        len(shapes[0]) - 2: torch.export.Dim("length", max=10000),
    }
    dynamic = ((axes,) * 3,) if len(shapes) == 3 else (axes,)
    text = linalg_of(module, inputs, dynamic_shapes=dynamic)
    compiled = tw.compile(text, "cpu")
    assert len({x.name for x in compiled.kernels}) == 1
    for batch, length in [(1, 3), (3, 131)]:
        inputs = [
            torch.randn((batch, *shape[1:-2], length, shape[-1])[-len(shape) :]).to(dtype)
            for shape in shapes
        ]
        check(compiled, inputs, expected_of(module, inputs))


@pytest.mark.parametrize("function", [attention, functools.partial(sdpa, is_causal=True)])
@pytest.mark.costly("function1")
def test_long_attention_is_one_pipelined_loop(function):
    inputs = [torch.empty(1, 16, 4096, 128, dtype=BF16) for _ in range(3)]
    text = linalg_of(Function(function), inputs)
    artifact = tw.compile(text, "sm_90a")
    assert [x.shape for x in artifact.parameters] == [(1, 16, 4096, 128)] * 4
    assert (artifact.spill_bytes, artifact.remarks) == (0, ())
    assert "wgmma" in artifact.code.assembly and len(artifact.code.tensor_maps) == 4
