"""Full and read-only folders, crowds, kills and Ctrl-C lose nothing and leave nothing behind."""

import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli import console

SEEDS = Path(__file__).with_name("seeds")
RUN = "tilewright run product.py --target cpu"
RIGHT = "min 48, mean 48, max 48"  # ones times ones, along 48
COMPILE = "tilewright compile product.py --target {} -o kept.tw"


@pytest.fixture(autouse=True)
def folder(tmp_path):
    shutil.copy(SEEDS / "product.py", tmp_path)
    (tmp_path / "kept.tw").write_text("earlier work")


def litter(folder):
    """All but the test's own files, and whole entries of the cache."""
    for entry in folder.glob("cache/*.tw"):
        tw.load(entry)
    paths = [x for x in folder.rglob("*") if x.suffix not in (".tw", ".py")]
    return [x.name for x in paths if x.name not in ("cache", "tmp")]


@pytest.mark.parametrize("mishap", ["full", "read-only"])
def test_a_folder_that_takes_no_file(run, tmp_path, mishap):
    fault = ("full_disk", 1000) if mishap == "full" else ("read_only", str(tmp_path))
    assert RIGHT in run(RUN, fault).output
    refused = run(COMPILE.format("cpu"), fault)
    assert refused.status == 1 and "cannot write kept.tw" in refused.errors
    assert (tmp_path / "kept.tw").read_text() == "earlier work"
    assert not litter(tmp_path) and not list(tmp_path.glob("cache/*"))


def test_a_damaged_entry_is_rebuilt(run, tmp_path):
    run(RUN)
    (entry,) = tmp_path.glob("cache/*")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100] + bytes(100 * [0xCC]))
    assert RIGHT in run(RUN).output and entry.read_bytes() == whole


def test_eight_processes_on_a_cold_cache(forks, tmp_path):
    assert all(RIGHT in each.output for each in forks.together(tmp_path, [RUN] * 8))
    assert len(list(tmp_path.glob("cache/*"))) == 1 and not litter(tmp_path)


def test_a_kill_between_writing_and_renaming(run, tmp_path):
    killed = run(COMPILE.format("cpu"), ("signal_at", signal.SIGKILL, "os.rename", "cache"))
    assert killed.status == -signal.SIGKILL
    assert (tmp_path / "kept.tw").read_text() == "earlier work"
    (abandoned,) = tmp_path.glob("cache/*")
    os.utime(abandoned, (0, 0))  # a recent one may be another process's
    assert RIGHT in run(RUN).output and not litter(tmp_path)


def test_a_kill_while_assembling(run, tmp_path):
    killed = run(
        COMPILE.format("sm_80"), ("signal_at", signal.SIGKILL, "subprocess.Popen", "-arch")
    )
    assert killed.status == -signal.SIGKILL and not litter(tmp_path)


@pytest.mark.parametrize("event", [("subprocess.Popen", "-arch"), ("os.rename", "kept.tw")])
def test_ctrl_c_while_files_are_open(run, tmp_path, event):
    stopped = run(COMPILE.format("sm_80"), ("signal_at", signal.SIGINT, *event))
    assert (stopped.status, stopped.errors) == (130, "")
    assert (tmp_path / "kept.tw").read_text() == "earlier work" and not litter(tmp_path)


def test_ctrl_c_in_a_finaliser():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def command():
        Interrupted()
        return 0

    assert console.exit_status(command) == 130 and sys.getprofile() is None


@pytest.mark.parametrize("count", [3, pytest.param(100, marks=pytest.mark.costly)])
def test_ctrl_c_anywhere_in_a_compile(run, tmp_path, count):
    rng, interrupted = random.Random(count), 0
    for _ in range(count):
        target, call = rng.choice(["cpu", "sm_90a", "gfx950"]), int(10 ** rng.uniform(3, 5))
        stopped = run(COMPILE.format(target), ("interrupt_at_call", call, "product.py"))
        if stopped.output.startswith("interrupting"):  # the compile may have ended first
            interrupted += 1
            assert (stopped.status, stopped.errors) == (130, ""), (target, call, stopped.output)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert interrupted and not litter(tmp_path)
