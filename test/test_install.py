"""The package as pip installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = "tilewright", "dialect", "passes", "lowering", "runtime"
OPS = """
import numpy as np, tilewright as tw
print(tw.ops.matmul(*np.ones((2, 3, 3), np.float32)).sum(), tw.__file__)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the install in site/. It is built from a copy, since building leaves files behind.

    That copy has lost its links: some are missing, and the others are text, as git may leave them.
    """
    folder = tmp_path_factory.mktemp("install")
    for name in FOLDERS:
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / "source" / name, symlinks=True, ignore=caches)
    for number, name in enumerate(FOLDERS[1:]):
        (link := folder / "source/tilewright" / name).unlink()
        if number % 2:
            link.write_text(f"../{name}")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    flags = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    install = [sys.executable, "-m", "pip", "install", *flags, "--target", "site", "./source"]
    subprocess.run(install, cwd=folder, check=True)
    return folder


def python(folder, *arguments):
    """With -S, no .pth file brings an editable install back. Only site/ has the package."""
    others = (x for x in sys.path if not Path(x, "tilewright").exists())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *others])}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles it all again
    command = [sys.executable, "-S", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def files_under(folder):
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name).relative_to(folder) for parent, _, names in walk for name in names)
    return {path for path in paths if "__pycache__" not in path.parts}


def test_every_file_of_the_package_is_installed(folder):
    assert files_under(folder / "site/tilewright") == files_under(ROOT / "tilewright")


def test_the_commands_work(folder):
    example = ROOT / "examples/attention.mlir"
    assert "func.func @attention" in python(folder, "site/bin/tile-opt", example)
    small = ROOT / "test/lit/passes/importing/convert-upstream.mlir"
    python(folder, "site/bin/tilewright", "export", small, "--target=cpu", "-o", "kernels")
    assert "int fill_launch(" in (folder / "kernels/fill.c").read_text()


def test_ops_work(folder):
    assert python(folder, "-c", OPS) == f"27.0 {folder / 'site/tilewright/__init__.py'}\n"


@pytest.mark.costly
def test_an_outsiders_lit_suite_runs(folder):
    shutil.copytree(ROOT / "examples/own_pass", folder / "a suite")
    assert "Passed: 1" in python(folder, "-c", "from lit.main import main; main()", "-v", "a suite")
