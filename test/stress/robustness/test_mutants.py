"""Mutated programs get a result or one located message, never an abort or a traceback.

`--mutants N` sets the size of the sweep and `--mutant-seed S` draws others; `-s` shows the counts.
"""

import random
import re
from collections import Counter
from pathlib import Path

import pytest
from stress.robustness.mutations import Mutator

SEEDS = {path.name: path.read_text() for path in sorted(Path(__file__).parent.glob("seeds/*.*"))}
# The seeds of lower levels are emitted, so that they keep up with the compiler.
EMITTED = {
    "portable": [("narrow.py", "cpu"), ("scheduled.py", "sm_90a"), ("control.py", "cpu")],
    "placed": [("product.py", "sm_90a"), ("product.py", "gfx950"), ("rows.mlir", "sm_80")],
    "buffered": [("scheduled.py", "sm_90a"), ("product.py", "sm_80"), ("product.py", "gfx942")],
}
STAGES = {"portable": "tile", "placed": "scheduled", "buffered": "buffered"}
# With how often each is drawn.
FROM_THE_TOP = {
    "tilewright run {file} --target cpu --check": 3,
    "tilewright run {file} --target sm_90a --simulate": 1,
    "tilewright compile {file} --target {target} --emit buffered": 2,
    "tilewright compile {file} --target {target} --emit target": 1,
}
RESUMED = {
    "tilewright compile {file} --emit target": 3,
    "tilewright compile {file} --emit asm": 1,
    "tilewright run {file} --target {target} --simulate": 1,
    "tilewright explain {file}": 0.5,
}
BUFFERING = "--bufferize --split-roles --expand --allocate --count-waits --synchronize"
COMMANDS = {
    "python": FROM_THE_TOP,
    "portable": FROM_THE_TOP | {"tile-opt {file} --pipeline=target={target}": 2},
    "linalg": FROM_THE_TOP | {"tile-opt {file} --convert-linalg-to-tile=target={target}": 2},
    "placed": RESUMED | {f"tile-opt {{file}} {BUFFERING}": 2},
    "buffered": RESUMED | {"tile-opt {file} --lower": 2},
}
TARGETS = "sm_90a", "sm_80", "sm_75", "gfx942", "gfx950"
UNPARSED = re.compile(
    r"(Syntax|Indentation)Error|: (error: )?((un)?expected|region entry|floating point|use of"
    r"|redefinition|custom op|undefined|unbalanced|operation defines|invalid kind|encountered"
    r"|duplicate key|result number)"
)


def seeds_of(level, run, tmp_path):
    """Each text, with the target that it is for if it names one."""
    suffix = {"python": ".py", "portable": ".mlir", "linalg": ".linalg"}.get(level, "none")
    seeds = [(text, None) for name, text in SEEDS.items() if name.endswith(suffix)]
    for name, target in EMITTED.get(level, ()):
        (tmp_path / name).write_text(SEEDS[name])
        emitted = run(f"tilewright compile {name} --target {target} --emit {STAGES[level]}")
        assert emitted.status == 0, emitted.errors
        seeds.append((with_examples(emitted.output), None if level == "portable" else target))
    return seeds


def with_examples(text):
    """So that emitted IR can be run."""

    def completed(argument):
        example = [32] * argument["sizes"].count("?") if argument["sizes"] else 0.5
        return (
            argument[0] if "example" in argument[0] else f"{argument[0]}, tile.example = {example}"
        )

    return re.sub(r"%arg\d+: (memref<(?P<sizes>(\?x)+)|f32 )[^%}]*", completed, text)


def fault_of(outcome, file):
    if outcome.status not in (0, 1, 2):
        return f"ended with {outcome.status}"
    if re.search("Traceback|internal error|out of memory|after --", outcome.errors):
        return "is the compiler's own failure"
    if file.endswith(".mlir") and re.search(r": \w+Error: ", outcome.errors):
        return "is the compiler's own failure"
    if outcome.status and not re.search(rf"{re.escape(file)}:[1-9]", outcome.errors):
        return "names no line"
    return None


@pytest.mark.parametrize("level", COMMANDS)
def test_mutants(level, run, tmp_path, pytestconfig):
    seeds, lines = seeds_of(level, run, tmp_path), COMMANDS[level]
    mutator, counts, faults = Mutator(text for text, _ in seeds), Counter(), []
    for number in range(pytestconfig.getoption("--mutants") // len(COMMANDS)):
        rng = random.Random(f"{pytestconfig.getoption('--mutant-seed')} {level} {number}")
        text, target = rng.choice(seeds)
        path = tmp_path / f"{level}_{number}.{'py' if level == 'python' else 'mlir'}"
        path.write_text(mutator.mutant(text, rng))
        (line,) = rng.choices(list(lines), list(lines.values()))
        line = line.format(file=path.name, target=target or rng.choice(TARGETS))
        outcome = run(line)
        if fault := fault_of(outcome, path.name):
            faults.append(f"`{line}` {fault}: {outcome.errors[-300:]}")
        else:
            if not outcome.status:  # so that edits pile up, and later mutants stray further
                seeds.append((path.read_text(), target))
            path.unlink()
        parsed = not UNPARSED.search(outcome.errors)
        counts["valid" if not outcome.status else "refused" if parsed else "unparsed"] += 1
    print(level, dict(counts))
    assert not faults, f"{len(faults)} mutants in {tmp_path}:\n" + "\n".join(faults)
    assert counts["valid"] and counts["unparsed"] < 3 / 4 * counts.total()


def test_a_schedule_that_was_edited_in_placed_ir_is_checked_again(run, tmp_path):
    (tmp_path / "product.py").write_text(SEEDS["product.py"])
    placed = run("tilewright compile product.py --target gfx950 --emit scheduled").output
    early = re.sub(r'("tile.dot".*), tile.order = .*?}', r"\1}", placed)
    (tmp_path / "early.mlir").write_text(early)
    errors = run("tilewright compile early.mlir --emit buffered").errors
    assert re.search(r"early.mlir:\d+:\d+: tile.dot at stage 0, order 0 uses the result", errors)


@pytest.mark.parametrize("example", ["[8.0, 8]", "[-1, 8]", "3"])
def test_a_host_functions_example_is_checked(run, tmp_path, example):
    (tmp_path / "bad.mlir").write_text(SEEDS["buffers.linalg"].replace("[20, 8]", example, 1))
    errors = run("tilewright run bad.mlir --target cpu").errors
    assert re.search(r"bad.mlir:1:\d+: the tile.example of '\w+' is no list of sizes", errors)


def test_a_scheduled_loop_whose_body_is_dead(run, tmp_path):
    (tmp_path / "product.py").write_text(SEEDS["product.py"])
    placed = run("tilewright compile product.py --target gfx950 --emit scheduled").output
    first = re.search(r"iter_args\(%\w+ = (%\w+)\)", placed)[1]
    (tmp_path / "dead.mlir").write_text(re.sub(r"scf.yield %\w+", f"scf.yield {first}", placed))
    assert run("tilewright compile dead.mlir --emit target").status == 0
