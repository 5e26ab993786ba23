"""Which tools compile, beside whatever other packages have pinned."""

import shutil
import sys
import types

import numpy as np
import pytest

import tilewright as tw
from tilewright.lowering.nvvm import ptxas
from tilewright.runtime.devices import libllvm
from tilewright.runtime.devices.loader import LoadedObject

X = np.arange(4, dtype=np.float32)


def double(x, out):
    out[:4] = 2 * x[:4]


def compiled(target):
    return tw.compile(tw.kernel(double), target, arguments={"x": X, "out": X.copy()}, link=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def choose_ptxas(monkeypatch):
    def forget():
        ptxas.locate.cache_clear()
        ptxas.version.cache_clear()

    def choose(path):
        monkeypatch.setenv("TILEWRIGHT_PTXAS", str(path))
        forget()

    yield choose
    forget()


@pytest.mark.parametrize("release", ["0.47.0", "none"])
def test_only_amd_needs_a_new_llvmlite(monkeypatch, release):
    old = None if release == "none" else types.SimpleNamespace(__version__=release)
    monkeypatch.setitem(sys.modules, "llvmlite", old)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    compiled("cpu")(X, out := np.zeros(4, np.float32))
    assert out.tolist() == [0, 2, 4, 6]
    assert compiled("sm_90a").code.binary.startswith(b"\x7fELF")
    with pytest.raises(tw.Error, match=f"needs llvmlite 0.50.x, .* has {release}; run `pip"):
        compiled("gfx950")


def test_the_chosen_ptxas_assembles_and_has_entries_of_its_own(choose_ptxas, folder):
    usual = compiled("sm_90a")
    (other := folder / "other").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo Build cuda_13.9 && exit\n'
        f'touch "$0.ran"\nexec "{ptxas.locate()}" "$@"\n'
    )
    other.chmod(0o700)
    choose_ptxas(other)
    assert compiled("sm_90a").registers == usual.registers and (folder / "other.ran").exists()


@pytest.mark.parametrize(
    ("path", "problem"), [("absent/ptxas", "not a program"), (shutil.which("true"), "not ptxas")]
)
def test_a_bad_choice_of_ptxas_is_named(choose_ptxas, path, problem):
    choose_ptxas(path)
    with pytest.raises(tw.Error, match=f"{path}.* {problem}"):
        compiled("sm_90a")


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_another_llvm_has_entries_of_its_own(monkeypatch, folder, target):
    compiled(target)
    compiled(target)
    monkeypatch.setattr(libllvm, "version", lambda: "99.0.0")
    compiled(target)
    assert len(list(folder.glob("*.tw"))) == 2


def test_an_object_that_cannot_be_linked_is_an_error_and_prints_nothing(capfd):
    code = compiled("cpu").code
    for image, entry in ((b"no object", code.entry), (code.binary, "absent")):
        with pytest.raises(tw.Error, match=f"cannot load {entry} on this machine"):
            LoadedObject(image, entry)
    assert capfd.readouterr() == ("", "")
