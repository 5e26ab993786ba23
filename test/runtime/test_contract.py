"""The launch contract says what the real launchers do, and a `gpu.binary` carries it."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import gpu

import tilewright as tw
from tilewright.backend import Pipeline
from tilewright.cli.main import main
from tilewright.runtime import arrays
from tilewright.runtime.arrays import Array, Device
from tilewright.runtime.signature import TensorMap

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = EXAMPLES / "launch_with_driver.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    for stage in ("object", "contract", "binary"):
        flags = "--target=sm_90a", f"--emit={stage}", "-o", str(folder / stage)
        assert main(["compile", str(EXAMPLES / "attention.py"), *flags]) == 0
    return folder


@pytest.fixture
def script(fake_driver, monkeypatch):
    spec = importlib.util.spec_from_file_location("launch_with_driver", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.cu, fake_driver.cuInit = fake_driver, lambda flags: (fake_driver.ok,)
    monkeypatch.setattr(arrays, "current_stream", lambda device: 0)
    return module


def expect(fake_driver, contract):
    maps = sum(x["kind"] == "tensor_map" for x in contract["arguments"])
    fake_driver.parameter_counts[contract["entry"].encode()] = (
        maps,
        len(contract["arguments"]) - maps,
    )
    return maps


def on_gpu(view):
    return Array(*view, "bf16", Device("cuda", 0), False, None)


@pytest.mark.parametrize("bounded", [False, True])
def test_the_script_makes_the_launchers_calls(files, script, fake_driver, bounded):
    artifact = tw.load(files / "binary")
    assert json.loads((files / "contract").read_text()) == artifact.contract
    assert (files / "object").read_bytes() == artifact.binary
    if bounded:
        clipped = TensorMap(1, (3, 1), (64, 8, 1, 1), 128, clipped=True)
        artifact = replace(artifact, code=replace(artifact.code, tensor_maps=(clipped,)))
    contract, encode, modes = artifact.contract, fake_driver.cuTensorMapEncodeTiled, []
    fake_driver.cuTensorMapEncodeTiled = lambda *x: modes.append(x[7:]) or encode(*x)
    maps = expect(fake_driver, contract)
    views = {
        name: script.View(number << 24, (1, 300 + number % 3 * 8, 2, 128), (7, 512, 128, 1))
        for number, name in enumerate(("q", "k", "v", "out"), 1)
    }

    artifact(*map(on_gpu, views.values()), -0.25)
    limit, fake_driver.shared_limit = fake_driver.shared_limit, None
    fake_driver.contexts.append(100)
    kernel, blocks = script.load(artifact.binary, contract, 0)
    programs = 3 * 2  # tiles of queries, and heads
    script.launch(kernel, min(blocks, programs), contract, {**views, "scale": -0.25})

    real, scripted = fake_driver.launches
    assert real == scripted and len(real.maps) == maps > 0
    assert fake_driver.maps[:maps] == fake_driver.maps[maps:] and modes[:maps] == modes[maps:]
    assert fake_driver.loads[0] == fake_driver.loads[1] and fake_driver.shared_limit == limit
    assert bounded or artifact.code.assembly.partition(")")[0].count(".param") == len(real.words)


def test_the_whole_script_passes_the_right_arrays(files, script, fake_driver, capsys):
    contract = json.loads((files / "contract").read_text())
    expect(fake_driver, contract)

    def attend(words):
        found = {}
        for spec, word in zip(contract["arguments"], words):
            if spec["kind"] == "address":
                block = fake_driver.memory[word][word - fake_driver.memory[word].ctypes.data :]
                found[spec["parameter"]] = block[: 40 * 512].view("bfloat16").reshape(1, 40, 2, 128)
        scale = np.int32(words[-1]).view(np.float32)
        found.pop("out")[:] = script.causal_attention(**{x: found[x] for x in "qkv"}, scale=scale)

    fake_driver.on_launch = attend
    script.main(files / "object", files / "contract", length=40)
    assert "attention ran on 132 blocks" in capsys.readouterr().out
    assert "import tilewright" not in SCRIPT.read_text()


@pytest.mark.gpu
def test_the_script_runs_attention_on_hopper(files):
    subprocess.run([sys.executable, SCRIPT, files / "object", files / "contract"], check=True)


@tw.kernel
def double(x, y):
    block = tw.grid(tw.cdiv(x.shape[0], 64))
    y[block * 64 : block * 64 + 64] = x[block * 64 : block * 64 + 64] * 2


ARRAYS = dict(zip("xy", np.zeros((2, 200), np.float32)))


def test_the_contract_for_amd_is_the_launchers(fake_hip, needs_linker):
    artifact = tw.compile(double, "gfx950", arguments=ARRAYS)
    artifact(**ARRAYS)
    contract, (launch,) = artifact.contract, fake_hip.launches
    kinds = [x["kind"] for x in contract["arguments"]]
    assert kinds == [*["address", "size", "stride"] * 2, "blocks"]
    assert [launch.words[i] for i in (1, 2, 4, 5, 6)] == [200, 1, 200, 1, launch.geometry[0]]
    assert launch.geometry[3:] == contract["block"]
    assert launch.dynamic_lds == contract["dynamic_shared_bytes"]
    assert {"op": "argument", "bits": 32, "operands": [1]} in contract["programs"]


@pytest.mark.parametrize(("target", "vendor"), [("sm_80", "nvvm"), ("gfx942", "rocdl")])
def test_a_gpu_binary_holds_the_code_and_the_contract(target, vendor, request):
    if vendor == "rocdl":
        request.getfixturevalue("needs_linker")
    artifact = tw.compile(double, target, arguments=ARRAYS)
    text = Pipeline(target).emit(double, "gpu", arguments=ARRAYS)
    module = ir.Module.parse(text, ir.Context())  # which knows nothing of Tilewright
    (binary,) = module.body.operations
    code = gpu.ObjectAttr(binary.attributes["objects"][0])
    assert code.object == artifact.binary and code.format == gpu.CompilationTarget.Binary
    assert str(code.target).startswith(f"#{vendor}.target<") and target in str(code.target)
    contract = binary.attributes["tile.contract"]
    assert {x.name for x in contract} == set(artifact.contract)
    assert contract["entry"].value == artifact.contract["entry"]


def test_the_cpu_has_no_contract():
    with pytest.raises(tw.Error, match="only GPU code has a launch contract"):
        Pipeline("cpu").emit(double, "gpu", arguments=ARRAYS)


def test_the_manual_names_every_key(files):
    page = (EXAMPLES.parent / "docs/reference/launch-contract.md").read_text()
    contract = json.loads((files / "contract").read_text())
    entries = [contract, *contract["arguments"], *contract["parameters"], *contract["programs"]]
    assert not {key for each in entries for key in each if f"`{key}`" not in page}
