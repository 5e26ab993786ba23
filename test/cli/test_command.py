"""`tilewright run` and `tilewright compile`, called in this process."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.cli.main import main
from tilewright.lowering.rocdl import linker
from tilewright.runtime.artifact import Artifact
from tilewright.tools import check

EXAMPLES = Path(__file__).parents[2] / "examples"

AXPY = """
import ml_dtypes
import numpy as np
import tilewright as tw

@tw.kernel
def axpy(x, y, out, a, *, negate=False):  # größe
    block = tw.grid(tw.cdiv(x.shape[0], 8))
    i = block * 8
    total = a * x[i : i + 8].astype(tw.f32) + y[i : i + 8].astype(tw.f32)
    out[i : i + 8] = (-total if negate else total).astype(out.dtype)

@axpy.example
def example():
    x, y, out = np.ones((3, 4), ml_dtypes.bfloat16)
    return {"x": x, "y": y, "out": out, "a": 2.0}
"""
COPY = """// größe
!columns = memref<3x5xf32, strided<[1, 4]>>
!rows = memref<?x5xf32, strided<[?, 1]>>
func.func @copy(%x: !columns {tile.name = "x"},
                %y: !rows {tile.name = "y", tile.example = [3, 5]}) {
  %c = arith.constant 0 : i32
  %t = "tile.load"(%x, %c, %c) {dims = [0, 1]} : (!columns, i32, i32) -> tensor<4x8xf32>
  "tile.store"(%t, %y, %c, %c) {dims = [0, 1]} : (tensor<4x8xf32>, !rows, i32, i32) -> ()
  return
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside two small programs. Gives its output, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in (("axpy.py", AXPY), ("copy.mlir", COPY)):
        Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    np.save("long.npy", np.arange(10, dtype=np.float32))

    def run(line, status=0):
        actual = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert actual == status, err
        assert "Traceback" not in err and "internal error" not in err
        return err if status else out

    return run


@pytest.mark.parametrize("name", ["attention.py", "attention.mlir", "matmul.py"])
def test_each_example_runs_and_checks(command, name):
    assert "check passed" in command(f"run '{EXAMPLES / name}' --check")


def test_fp8_and_bytes_in_files(command):
    Path("codes.py").write_text(
        "import tilewright as tw\n"
        "@tw.kernel\n"
        "def codes(x, same, bits):\n"
        "    same[:4], bits[:4] = x[:4], tw.bitcast(x[:4], tw.u8)\n"
        "@codes.example\n"
        "def example():\n"
        "    import ml_dtypes, numpy\n"
        "    return {'x': numpy.zeros(4, ml_dtypes.float8_e4m3fn)}\n"
    )
    np.save("floats.npy", np.float32([1, -2, 1e6, 0]))
    np.save("bytes.npy", np.uint8([0x38, 0xC0, 0x7E, 0]))
    for name in ("floats", "bytes"):
        printed = command(
            f"run codes.py --input x={name}.npy --zeros same=4xf8E4M3FN --zeros bits=4xu8 "
            "--output same=same.npy --output bits=bits.npy --check"
        )
        assert "check passed" in printed and "max 192" in printed
        assert np.load("same.npy").tolist() == [1, -2, 448, 0]
        assert np.load("bits.npy").tolist() == [0x38, 0xC0, 0x7E, 0]


def test_the_installed_command_simulates(command):
    program = Path(sys.executable).with_name("tilewright")
    out = subprocess.check_output([program, "run", "axpy.py", "--simulate", "--check"], text=True)
    assert "axpy: simulated sm_90a" in out and "out: 4xbf16, written, min 3, mean 3, max 3" in out


def test_files_and_numbers_replace_the_example_and_the_output_follows(command):
    np.save("raw.npy", np.ones(10, ml_dtypes.bfloat16))
    inputs = "--input x=long.npy --input y=raw.npy --input a=3 --input negate=true"
    assert "out: 10xbf16" in command(f"run axpy.py {inputs} --output out=out.npy")
    out = np.load("out.npy")
    assert (out.dtype, out.tolist()) == (np.float32, [-3 * i - 1 for i in range(10)])


def test_an_output_whose_shape_is_left_open_must_be_stated(command):
    assert "--zeros out=" in command("run axpy.py --input x=long.npy", 1)
    assert "out: 10xf32" in command("run axpy.py --input x=long.npy --zeros out=10xf32")


def test_a_file_is_laid_out_as_the_mlir_states(command):
    x = np.arange(15, dtype=">f4").reshape(3, 5)
    np.save("x.npy", x)
    command("run copy.mlir --input x=x.npy --output y=y.npy --check")
    np.testing.assert_array_equal(np.load("y.npy"), x)


def test_a_file_with_no_axes_is_such_an_array(command):
    Path("same.mlir").write_text(
        "func.func @f(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    )
    np.save("x.npy", np.float32(2.5))
    assert "max 2.5" in command("run same.mlir --input arg0=x.npy")


def test_mlir_examples_are_random_but_seeded(command):
    for name in ("first", "second"):
        command(f"run copy.mlir --output y={name}.npy")
    assert np.load("first.npy").std() > 0.3
    np.testing.assert_array_equal(np.load("first.npy"), np.load("second.npy"))


def test_a_wrong_result_fails_the_check(command, monkeypatch):
    monkeypatch.setattr(Artifact, "launch", lambda *_: None)
    error = command("run axpy.py --check", 1)
    assert "4 of 4 elements of 'out'" in error and "at [0] it is 1.0, not 3.0" in error


@pytest.mark.parametrize("wrong", [[np.nan, np.inf, 1.02], [0, np.inf, 1], [np.nan, -np.inf, 1]])
def test_the_check_allows_rounding_and_no_more(wrong):
    expected, tolerance = np.float32([np.nan, np.inf, 1]), check.TOLERANCES["bf16"]
    assert check.compare("x", expected + 2**-7, expected, tolerance) == 2**-7
    with pytest.raises(tw.Error, match="1 of 3 elements"):
        check.compare("x", np.float32(wrong), expected, tolerance)


@pytest.mark.parametrize(
    "target, stage, text",
    [
        ("cpu", "tile", "tile.program_id"),
        ("cpu", "llvm", "define "),
        ("sm_90a", "scheduled", 'tile.level = "placed"'),
        ("sm_90a", "buffered", 'tile.level = "buffered"'),
        ("sm_90a", "target", "nvvm."),
        ("sm_90a", "asm", ".target sm_90a"),
        ("sm_90a", "binary", "spills: 0 bytes"),
    ],
)
def test_compile_shows_each_stage(command, target, stage, text):
    assert text in command(f"compile axpy.py --target {target} --emit {stage}")


def test_emitted_ir_compiles_to_a_loadable_artifact(command):
    assert command("compile axpy.py --emit tile --target cpu -o axpy.mlir") == ""
    command("compile axpy.mlir --target cpu -o axpy.tw")
    x, y, out = np.ones((3, 9), ml_dtypes.bfloat16)
    tw.load("axpy.tw")(x, y, out, 4.0)
    assert out.tolist() == [5] * 9
    assert "'x' has no tile.example" in command("run axpy.mlir", 1)


def test_one_of_several_kernels_is_chosen_by_name(command):
    Path("two.py").write_text(AXPY + "\n@tw.kernel\ndef fill(out):\n    out[0] = 7\n", "utf-8")
    assert "--kernel from axpy, fill" in command("run two.py", 1)
    assert "max 7" in command("run two.py --kernel fill --zeros out=2xi32")


@pytest.mark.parametrize(
    "line, message",
    [
        ("run absent.py", "cannot read absent.py"),
        ("run axpy.py --output out=axpy.py", "would overwrite the source"),
        ("run axpy.py --option self=1", "unknown option 'self'"),
        ("compile axpy.py --emit tile -o ''", "'' is not a path"),
        ("compile axpy.py --emit tile -o long.npy/", "cannot write long.npy/"),
        ("run long.npy", "neither a .py nor a .mlir"),
        ("run axpy.py --input z=1", "no parameter 'z'; it has x, y, out, a, negate"),
        ("run axpy.py --input a=1 --input a=2", "'a' is given twice"),
        ("run axpy.py --input x=absent.npy", "cannot read absent.npy"),
        ("run axpy.py --input x=copy.mlir", "copy.mlir is not a whole .npy"),
        ("run axpy.py --input x=cut.npy", "cut.npy is not a whole .npy"),
        ("run axpy.py --input x=objects.npy", "objects.npy is not a whole .npy"),
        ("run axpy.py --zeros out=4,4", "takes a shape"),
        ("run axpy.py --zeros out=9999999999x9999999999", "cannot allocate"),
        ("run axpy.py --output a=a.npy", "no array 'a'"),
        ("run axpy.py --output out=absent/out.npy", "cannot write absent/out.npy"),
        ("run axpy.py --option stages=many", "stages is 'many'"),
        ("run copy.mlir --input x=long.npy", "'x' has shape (10,), but the kernel takes (3, 5)"),
        ("run copy.mlir --input x=1", "'x' takes an array"),
        ("compile copy.mlir --target cpu --emit scheduled", "only GPU code"),
        ("compile copy.mlir -o copy.mlir", "overwrite the source"),
    ],
)
def test_a_bad_request_is_one_message(command, line, message):
    Path("cut.npy").write_bytes(Path("long.npy").read_bytes()[:-4])
    np.save("objects.npy", np.array([{}]))
    assert message in command(line, 1)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("bad.py", b"\nimport absent_module\n", "bad.py:2:1: ModuleNotFoundError"),
        ("bad.py", b"\n\ndef f(:\n", "bad.py:3:7: SyntaxError"),
        ("bad.py", b"raise SystemExit(0)\n", "bad.py:1:1: SystemExit"),
        ("bad.py", b"x = '\xff'\n", "bad.py:1"),
        ("bad.py", AXPY.encode("cp1252"), "bad.py:7: the file is not UTF-8"),
        ("bad.py", AXPY.encode("utf-16"), "save the file as UTF-8"),
        ("BAD.PY", b"", "BAD.PY:1:1: the file has no kernel"),
        ("bad.py", AXPY.replace('"a": 2.0', '"b": 2').encode(), "bad.py:6:1: axpy has no param"),
        ("bad.py", b"import tilewright\ntilewright.kernel(1)", "bad.py:2:1: a kernel must be"),
        ("bad.mlir", b"", "bad.mlir:1:1: the module is empty"),
        ("bad.mlir", b"// a\r// b\rfunc.func @f(", "bad.mlir:3"),
        (
            "bad.py",
            AXPY.replace("2.0", "1 / 0").encode(),
            "bad.py:16:1: the example of axpy raised",
        ),
        ("bad.mlir", b"\nfunc.func @f(", "bad.mlir:2"),
        ("bad.mlir", b'func.func @""() { return }', "bad.mlir:1:1: a function needs a name"),
        ("bad.mlir", b"\n// \xff", "bad.mlir:2: the file is not UTF-8"),
        ("bad.mlir", COPY.replace("[3, 5]", "[2000000000, 5]").encode(), "at most"),
    ],
)
def test_a_bad_file_is_one_located_message(command, name, text, message):
    Path(name).write_bytes(text)
    assert message in command(f"run {name}", 1)


def test_a_location_that_names_a_pipe_is_not_read(command):
    os.mkfifo("pipe")
    Path("bad.mlir").write_text('func.func @f(%x: f64) { return } loc("pipe":1:1)')
    assert "pipe:1:1: f64 is not a supported type" in command("run bad.mlir", 1)


def test_names_need_suit_neither_utf8_nor_the_terminal(command, monkeypatch):
    name = os.fsdecode(b"caf\xe9.py")
    Path(name).write_text(AXPY.replace("axpy", "größe"), "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command(f"explain {name} --target cpu")
    assert terminal.buffer.getvalue().startswith(rb"gr\xf6\xdfe for cpu")


@pytest.mark.parametrize("line", ["", "run", "run axpy.py --input x", "run axpy.py --target tpu"])
def test_bad_usage_exits_with_2(command, line):
    with pytest.raises(SystemExit, match="2"):
        command(line)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_amd_code_is_shown_and_simulated_with_no_linker(command, monkeypatch, tmp_path, target):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    linker.locate.cache_clear()
    output = command(f"run axpy.py --simulate --target {target} --check")
    assert f"simulated {target}" in output and "check passed" in output
    assert f"amdgcn-amd-amdhsa--{target}" in command(
        f"compile axpy.py --target {target} --emit asm"
    )
    assert "apt install lld-22" in command(f"compile axpy.py --target {target}", status=1)
