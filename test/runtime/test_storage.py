"""Artifact files and the disk cache."""

import dataclasses
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from unittest import mock

import pytest

import tilewright as tw
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.host import Host, this_host
from tilewright.runtime.signature import Code, Parameter, TensorMap
from tilewright.runtime.storage import cache

MAP = TensorMap(0, (1, 0), (64, 8, 1, 1), 128, clipped=True)
# What version_2.tw holds. Such files are never regenerated: users have ones like them.
STORED = Artifact(
    "größe",
    "sm_90a",
    (
        Parameter("x", "bf16", (None, 64), (None, 1), aligned=True, alias=0, written=True),
        Parameter("scale", "f32"),
    ),
    Code("entry", b"\x00\xffcode", 384, 1024, (MAP,), 168, 0, ("a",)),
    "module {}",
    Host("Linux x86_64", ("avx2",)),
)


def test_a_version_2_file_still_opens():
    assert tw.load(Path(__file__).with_name("version_2.tw")) == STORED


def test_saving_round_trips_and_leaves_nothing_else(tmp_path):
    STORED.save(tmp_path / "k.tw")
    loaded = tw.load(tmp_path / "k.tw")
    assert loaded == STORED
    assert (loaded.registers, loaded.shared_bytes, loaded.spill_bytes) == (168, 1024, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["k.tw"]


def test_every_truncation_and_every_changed_byte_is_refused(tmp_path):
    path = tmp_path / "k.tw"
    STORED.save(path)
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(tw.Error, match=r"k\.tw"):
                tw.load(path)


def test_loading_unpickles_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path, pickled = tmp_path / "k.tw", pickle.dumps(MakesAFolder())
    described = len(pickled).to_bytes(8, "little") + pickled
    wrapped = [b"TILEWRIGHT\r\n\2\0\0\0" + sha256(x).digest() + x for x in (pickled, described)]
    for contents in (pickled, *wrapped):
        path.write_bytes(contents)
        with pytest.raises(tw.Error, match=r"not a Tilewright artifact|damaged"):
            tw.load(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_newer_file_says_so(tmp_path):
    path = tmp_path / "k.tw"
    STORED.save(path)
    path.write_bytes(path.read_bytes().replace(b"\r\n\x02", b"\r\n\x09", 1))
    with pytest.raises(tw.Error, match=r"format version 9.*upgrade"):
        tw.load(path)


def test_bad_paths_are_errors(tmp_path):
    for action in (tw.load, STORED.save):
        for path in (tmp_path, tmp_path / "absent" / "k.tw"):
            with pytest.raises(tw.Error, match="cannot"):
                action(path)


@pytest.mark.parametrize("change", [{"features": ("warp-drive",)}, {"system": "warp-drive"}])
def test_cpu_code_refuses_a_host_without_what_it_needs(change):
    needed = dataclasses.replace(this_host(), **change)
    with pytest.raises(tw.Error, match="warp-drive"):
        Artifact("k", "cpu", (), Code("k", b""), "", needed)()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_rebuilt_for_a_new_key_damage_or_an_edited_compiler(folder, monkeypatch):
    builds = []

    def count_after(*key):
        assert cache.cached(key, lambda: builds.append(key) or STORED) == STORED
        return len(builds)

    assert [count_after("ab", "c"), count_after("ab", "c"), count_after("a", "bc")] == [1, 1, 2]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert [count_after("ab", "c"), count_after("ab", "c")] == [3, 3]
    monkeypatch.setattr(cache, "compiler_digest", lambda: "edited")
    assert count_after("ab", "c") == 4


def test_threads_on_a_cold_cache_all_finish(folder):
    together = threading.Barrier(8, timeout=30)

    def build():
        together.wait()
        return STORED

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: cache.cached(["key"], build), range(8))) == [STORED] * 8
    assert [tw.load(entry) for entry in folder.iterdir()] == [STORED]


def test_an_unusable_folder_does_not_fail_the_compile(folder):
    folder.write_text("a file where the folder should be")
    assert cache.cached(["key"], lambda: STORED) == STORED


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "tilewright"


def test_a_process_lists_the_folder_once(folder):
    with mock.patch.object(Path, "glob", autospec=True, side_effect=Path.glob) as glob:
        for key in "abc":
            cache.cached([key], lambda: STORED)
    assert glob.call_count == 1 and len(list(folder.iterdir())) == 3


def entry_of(kibibytes):
    return dataclasses.replace(STORED, code=Code("entry", bytes(kibibytes << 10)))


def test_the_least_recently_used_entries_make_way(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    folder.mkdir()
    theirs = {folder / "tuning.json", folder / "saved.tw"}
    for path in theirs:
        path.write_text("the user's")
    builds = []

    def use(key):
        for path in folder.iterdir():  # the file system's clock may be coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        cache.cached([key], lambda: builds.append(key) or entry_of(30))

    for number in range(100):
        use("often")
        use(str(number))
        assert sum(path.stat().st_size for path in set(folder.iterdir()) - theirs) <= 1 << 20
    assert builds.count("often") == 1 and all(path.exists() for path in theirs)
    builds.clear()
    for key in ("99", "80", "0"):
        use(key)
    assert builds == ["0"]


def test_an_entry_beyond_the_limit_is_used_but_not_kept(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    assert cache.cached(["key"], lambda: STORED) == STORED and not list(folder.iterdir())


@pytest.mark.parametrize("limit", ["-1", "1GB", "0.5"])
def test_a_bad_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", limit)
    with pytest.raises(tw.Error, match=f"TILEWRIGHT_CACHE_MB is '{limit}'"):
        cache.cached(["key"], lambda: STORED)
