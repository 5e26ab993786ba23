"""CPU exports through ctypes, names, bad requests, and saving and loading without MLIR."""

import copy
import ctypes
import dataclasses
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli.main import main
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.host import Host, this_host
from tilewright.runtime.signature import Code

HOSTILE = ["int", 'größe "*/ %s\\', "a??/\n#error $name", "NULL", "a.b", "a_b"]


@tw.kernel
def scaled(x, out, flag, big: tw.i64, half: tw.f16, small: tw.i8):
    i = tw.grid(tw.cdiv(x.shape[0], 64)) * 64
    out[i : i + 64] = (
        tw.floor(x[i : i + 64]) * half + (big >> 40) + small if flag else x[i : i + 64]
    )


@pytest.fixture(scope="module")
def artifact():
    """With names that must stay text."""
    plain = scaled.compile(*np.ones((2, 9), np.float32), True, 1, 1.0, 1, target="cpu")
    parameters = [dataclasses.replace(x, name=name) for x, name in zip(plain.parameters, HOSTILE)]
    return dataclasses.replace(plain, name='../9 é"*/\n', parameters=tuple(parameters))


@pytest.fixture(scope="module")
def library(artifact, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    _, source = tw.export(artifact, folder, name="k")
    library = ctypes.CDLL(build(folder / "k.so", source, "-shared", "-fPIC", "-pthread", "-lm"))
    library.k_status_name.restype = library.k_last_error.restype = ctypes.c_char_p
    return library


@pytest.fixture
def launch(library):
    kernel = ctypes.c_void_p()
    assert library.k_load(ctypes.byref(kernel), 1) == 0
    scalars = (
        ctypes.c_bool(True),
        ctypes.c_int64(-5 << 40),
        ctypes.c_uint16(0x3800),
        ctypes.c_int8(-2),
    )
    yield lambda x, out, worker=0: library.k_launch(kernel, worker, x, out, *scalars)
    library.k_unload(kernel)


def test_threads_share_a_kernel_and_each_scalar_keeps_its_type(launch, view):
    def check(seed):
        x, out = np.random.default_rng(seed).normal(0, 9, (2, 20_001)).astype(np.float32)
        assert launch(*(view(each.ctypes.data, each.shape, [1]) for each in (x, out))) == 0
        np.testing.assert_array_equal(out, np.floor(x) * 0.5 - 7)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(16)))


@pytest.mark.parametrize(
    ("out", "worker", "status", "message"),
    [
        ((0, [4], [1]), 0, "ARGUMENT", f"the data of '{HOSTILE[1]}' is null"),
        ((8192, [4], [1]), 1, "ARGUMENT", "worker is 1, but the kernel was loaded for 0 to 0"),
        ((8192, [-1], [1]), 0, "SIZE", "has size -1"),
        ((8192, [2**31], [1]), 0, "SIZE", "has size 2147483648"),
        ((8192, [4], [-(2**63)]), 0, "STRIDE", "but the kernel takes 1"),
        ((8194, [4], [1]), 0, "ALIGNMENT", "2 bytes past a multiple of 4"),
        ((4108, [4], [1]), 0, "OVERLAP", "is written and overlaps 'int'"),
    ],
)
def test_a_bad_launch_is_named(out, worker, status, message, library, launch, view):
    answer = launch(view(4096, [4], [1]), view(*out), worker)
    assert library.k_status_name(answer).decode() == f"TW_ERROR_{status}"
    assert message in library.k_last_error().decode()


def test_a_missing_kernel_or_worker_is_refused(library):
    assert library.k_load(None, 1) == library.k_load(ctypes.byref(ctypes.c_void_p()), 0) == -1
    assert library.k_unload(None) == 0


def test_the_processor_is_checked_as_llvm_sees_it(artifact, build, tmp_path):
    _, source = tw.export(artifact, tmp_path, name="k")
    known = re.findall(r'\{" (\S+) ", ', source.read_text())
    (tmp_path / "probe.c").write_text(
        '#include "k.c"\n'
        "int main(void) {\n"
        "  for (const struct feature *x = features; x->name; x++)\n"
        "    if (reports(x->leaf, x->subleaf, x->answer, x->bit)) puts(x->name);\n"
        "  k_kernel *kernel; puts(k_status_name(k_load(&kernel, 1))); puts(k_last_error()); }\n"
    )
    host = this_host()
    lacking = next(name for name in known if name not in host.features)
    tw.export(dataclasses.replace(artifact, host=Host(host.system, (lacking,))), tmp_path, name="k")
    probe = build(tmp_path / "probe", tmp_path / "probe.c", "-pthread", "-lm")
    *reported, status, message = subprocess.check_output(probe, text=True).splitlines()
    assert {name.strip() for name in reported} == set(known) & set(host.features)
    assert status == "TW_ERROR_DEVICE" and f"lacks {lacking} " in message


def test_headers_of_every_platform_mix_in_c_plus_plus(artifact, tmp_path):
    headers = [tw.export(artifact, tmp_path)[0]]
    assert headers == [tmp_path / "kernel9_u00e9.h"]
    for name, target in (("new", "sm_80"), ("class", "gfx942")):
        made_up = Artifact(name, target, artifact.parameters, Code("entry", b"binary"), "")
        headers += tw.export(made_up, tmp_path)[:1]
    text = "".join(f'#include "{header}"\n' for header in headers * 2)
    command = ["g++", "-xc++", "-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Werror", "-"]
    subprocess.run(command, input=text, text=True, check=True)


def test_no_kernels_name_hides_a_header_that_an_export_includes(artifact, tmp_path):
    _, source = tw.export(artifact, tmp_path, name="k")
    included = subprocess.check_output(["gcc", "-M", source], text=True)
    names = set(re.findall(r"/include/(\w+)\.h", included))
    assert "string" in names
    for name in names:
        header, _ = tw.export(dataclasses.replace(artifact, name=name), tmp_path)
        assert header.name == f"kernel{name}.h"
    subprocess.run(["gcc", "-fsyntax-only", "-I", tmp_path, source], check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("saved.tw -o out --target sm_80", "compiled for cpu, not sm_80"),
        ("saved.tw -o out --option stages=2", "export its source to use --option"),
        ("saved.tw -o out --name ../x", "'../x' cannot name C functions"),
        ("saved.tw -o out --name math", "'math' would hide the system's <math.h>"),
        ("saved.tw -o saved.tw", "cannot make the folder saved.tw"),
        ("unlinked.tw -o out", "compile it without link=False"),
        ("arm.tw -o out", "exported only for Linux x86_64"),
        ("missing.tw -o out", "cannot read missing.tw"),
    ],
)
def test_a_bad_request_writes_nothing(flags, message, artifact, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    artifact.save("saved.tw")
    Artifact("k", "gfx942", (), Code("entry", b""), "").save("unlinked.tw")
    dataclasses.replace(artifact, host=Host("Linux aarch64", ())).save("arm.tw")
    assert main(["export", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda x: x.write_text("// Calls what was exported by Tilewright"),
            "not an earlier export",
        ),
        (lambda x: x.mkdir(), "Is a directory"),
    ],
)
def test_what_is_in_the_way_stays_and_gets_no_header(make, message, artifact, tmp_path):
    make(tmp_path / "k.c")
    with pytest.raises(tw.Error, match=message):
        tw.export(artifact, tmp_path, name="k")
    assert [path.name for path in tmp_path.iterdir()] == ["k.c"]


def test_an_earlier_export_is_replaced_and_stays_private(artifact, tmp_path):
    _, source = tw.export(dataclasses.replace(artifact, name='old\n"one"'), tmp_path, name="k")
    source.chmod(0o600)
    tw.export(artifact, tmp_path, name="k")
    assert "old" not in source.read_text().splitlines()[0] and source.stat().st_mode & 0o77 == 0


@pytest.mark.parametrize("path", [None, 1, "", "a\0"])
def test_a_path_is_checked(path, artifact):
    for use in (artifact.save, tw.load, lambda folder: tw.export(artifact, folder)):
        with pytest.raises(tw.Error, match="a path"):
            use(path)


def test_an_artifact_that_has_run_can_be_copied(artifact):
    x, first, second = np.float32([[2.5, 4], [0, 0], [0, 0]])
    artifact(x, first, True, 0, 0.5, 1)
    copy.deepcopy(artifact)(x, second, True, 0, 0.5, 1)
    assert first.tolist() == second.tolist() == [2, 3]


def test_only_an_artifact_is_exported(tmp_path):
    with pytest.raises(tw.Error, match="not a Kernel; make one with"):
        tw.export(scaled, tmp_path)


WITHOUT_MLIR = """
import sys
sys.modules["mlir"] = None  # so that importing it fails
import numpy as np
import tilewright as tw

tw.load("first.tw").save("second.tw")
artifact, out = tw.load("second.tw"), np.zeros(3, np.float32)
artifact(np.float32([2.5, 4, -1.5]), out, True, 0, 0.5, 1)
print(out.tolist(), *tw.export(artifact, ".", name="k"))
"""


def test_saving_loading_launching_and_exporting_need_no_mlir(artifact, tmp_path):
    artifact.save(tmp_path / "first.tw")
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_MLIR], cwd=tmp_path, text=True)
    assert printed == "[2.0, 3.0, 0.0] k.h k.c\n"
