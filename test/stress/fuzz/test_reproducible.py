"""No fact lives outside the IR, and nothing but the input decides the code."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from stress.fuzz import subjects

from tilewright.dialect.context import new_context
from tilewright.dialect.parse import parse
from tilewright.driver.stages import with_locations

EVERY = list(itertools.product(subjects.NAMES, ["sm_90a", "gfx950", "cpu"]))
QUICK = [("attention", "sm_90a"), ("seed_01", "gfx950"), ("seed_01", "cpu")]


def reparsed(module):
    text = with_locations(module)
    again = parse(text, "<printed>", new_context())
    assert with_locations(again) == text
    return again


@pytest.mark.parametrize(
    ("name", "target"),
    [pytest.param(*x, marks=() if x in QUICK else pytest.mark.costly) for x in EVERY],
)
@pytest.mark.costly("attention")
def test_printing_and_parsing_between_passes_changes_nothing(name, target, tmp_path):
    variant = subjects.variant_of(name, target, tmp_path)
    assert subjects.compiled(variant, reparsed) == subjects.compiled(variant)


@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(EVERY, marks=pytest.mark.costly)], ids=["quick", "every"]
)
def test_the_hash_seed_does_not_change_a_binary(cases, tmp_path):
    """Each process also lays its objects out anew, and ops hash by their addresses."""

    def digests(seed):
        command = [sys.executable, "-m", "stress.fuzz.subjects", tmp_path, json.dumps(cases)]
        settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONHASHSEED": seed}}
        return subprocess.check_output(command, timeout=1800, **settings).split()

    first = digests("1")
    assert len(set(first)) == len(cases)
    assert list(zip(cases, digests("2"))) == list(zip(cases, first))
