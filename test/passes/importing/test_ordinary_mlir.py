"""Tile ops among functions, calls and upstream types, and a caller's pass before the verifier."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

import tilewright as tw
from tilewright import backend
from tilewright.cli.main import main

TESTS = Path(__file__).parents[2]
FILL = (TESTS / "lit/passes/importing/convert-upstream.mlir").read_text()
LAYERS = (TESTS / "stress/robustness/seeds/layers.linalg").read_text()
VIEW = "memref<?xf32>"
FUNCTIONS = f"""
func.func private @squared(%x: tensor<8xf32>) -> tensor<8xf32> {{
  %y = arith.mulf %x, %x : tensor<8xf32>
  return %y : tensor<8xf32>
}}
func.func @square(%from: {VIEW}, %to: {VIEW}) {{
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %n = memref.dim %from, %c0 : {VIEW}
  %count = arith.ceildivsi %n, %c8 : index
  %program = "tile.program_id"(%count) : (index) -> index
  %at = arith.muli %program, %c8 : index
  %x = "tile.load"(%from, %at) {{dims = [0]}} : ({VIEW}, index) -> tensor<8xf32>
  %y = call @squared(%x) : (tensor<8xf32>) -> tensor<8xf32>
  "tile.store"(%y, %to, %at) {{dims = [0]}} : (tensor<8xf32>, {VIEW}, index) -> ()
  return
}}
func.func @fourth(%from: {VIEW}, %to: {VIEW}) {{
  %c0 = arith.constant 0 : index
  %n = memref.dim %from, %c0 : {VIEW}
  %t = memref.alloc(%n) : {VIEW}
  call @square(%from, %t) : ({VIEW}, {VIEW}) -> ()
  call @square(%t, %to) : ({VIEW}, {VIEW}) -> ()
  return
}}
{FILL}"""


def test_index_offsets_and_a_memref_with_no_axes():
    whole = np.zeros(200, np.float32)
    tw.compile(FILL, "cpu")(whole[10:150], np.array(2.5, np.float32), 3)
    assert whole.tolist() == [0] * 13 + [2.5] * 137 + [0] * 50


@pytest.mark.parametrize(("name", "power"), [("square", 2), ("fourth", 4)])
@pytest.mark.parametrize(
    "compile_",
    [
        lambda **x: tw.compile(FUNCTIONS, "cpu", **x),
        lambda **x: backend.Pipeline("cpu").compile(FUNCTIONS, **x),
    ],
)
def test_a_function_is_chosen_by_name(name, power, compile_):
    x, result = np.arange(21, dtype=np.float32), np.zeros(21, np.float32)
    compile_(kernel=name)(x, result)
    np.testing.assert_array_equal(result, x**power)


def test_a_host_function_passes_on_a_negative_zero():
    program = f"""
    func.func @set(%x: f32, %to: {VIEW}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %program = "tile.program_id"(%c1) : (index) -> index
      memref.store %x, %to[%c0] : {VIEW}
      return
    }}
    func.func @host(%to: {VIEW}) {{
      %zero = arith.constant -0.0 : f32
      call @set(%zero, %to) : (f32, {VIEW}) -> ()
      return
    }}"""
    tw.compile(program, "cpu")(out := np.ones(1, np.float32))
    assert out[0] == 0 and np.signbit(out[0])


def test_a_choice_of_functions_is_not_guessed():
    with pytest.raises(tw.Error, match="has the functions fourth, fill; choose"):
        tw.compile(FUNCTIONS, "cpu")


@pytest.mark.parametrize("as_module", [False, True])
def test_a_callers_first_pass_sees_ops_of_its_own(as_module):
    program = """func.func @f(%x: tensor<9xf32>) -> tensor<9xf32> {
      %y = "mine.twice"(%x) : (tensor<9xf32>) -> tensor<9xf32>
      return %y : tensor<9xf32> }"""
    if as_module:
        (context := ir.Context()).allow_unregistered_dialects = True
        program = ir.Module.parse(program, context)

    def expand(module):
        for op in backend.walk(module):
            if op.name == "mine.twice":
                with ir.InsertionPoint(op), op.location:
                    total = ir.Operation.create(
                        "arith.addf", [op.result.type], [op.operands[0]] * 2
                    )
                op.result.replace_all_uses_with(total.result)
                op.erase()

    pipeline = backend.Pipeline("cpu")
    x, result = np.arange(9, dtype=np.float32), np.zeros(9, np.float32)
    pipeline.insert(expand, before=pipeline.names[0]).compile(program)(x, result)
    np.testing.assert_array_equal(result, 2 * x)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run --target cpu --check", "check passed"),
        ("run --simulate --check", "check passed"),
        ("compile --target sm_90a", "layers: a chain of kernels"),
        ("compile --target sm_90a --emit tile", "tile.online_softmax"),
        ("compile --target sm_90a --emit gpu --kernel layers_1", "gpu.binary"),
        ("explain --target sm_90a --kernel layers_0", "layers_0"),
    ],
)
def test_commands_convert_by_themselves(command, expected, tmp_path, capsys):
    (path := tmp_path / "layers.mlir").write_text(LAYERS)
    assert main([*command.split(), str(path)]) == 0
    assert expected in capsys.readouterr().out


def test_what_takes_one_kernel_of_a_chain(tmp_path, capsys):
    (path := tmp_path / "layers.mlir").write_text(LAYERS)
    assert main(["compile", str(path), "--target=sm_90a", "--emit=contract"]) == 1
    assert "choose with --kernel from layers_0, layers_1" in capsys.readouterr().err
    assert tw.explain(LAYERS, "cpu", kernel="layers_1").kernel == "layers_1"


def test_a_process_may_have_closed_its_standard_streams():
    script = "import sys, tilewright as tw; tw.compile(sys.argv[1], 'cpu')"
    subprocess.run(
        ["sh", "-c", '"$@" >&- 2>&-', "", sys.executable, "-c", script, FILL], check=True
    )


def test_converted_ir_can_be_read_back():
    x, k = np.random.default_rng(0).standard_normal((2, 24, 16), np.float32)
    q = x / 2
    weights = np.exp(q @ k.T)
    expected = q + weights / weights.sum(1, keepdims=True) @ k
    text = backend.Pipeline("cpu").emit(LAYERS, "tile")
    assert "linalg" not in text
    result = np.zeros_like(x)
    tw.compile(text, "cpu")(x.reshape(2, 12, 16), k, result, np.zeros(12, np.float32))
    np.testing.assert_allclose(result, expected, atol=1e-5)
