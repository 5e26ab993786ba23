"""Removing any one wait, fence or barrier from a steady loop is reported, or a reason is given."""

import itertools
import re

import pytest
from support import loops
from support.emulations import ptx_launches

import tilewright as tw
from tilewright.errors import SimulationError

SYNCHRONISATION = r"^[^/]*(\bbar(rier)?\.|mbarrier\.(try|arrive)|fence|wait|commit)"
# What a steady loop can lose with no report: the op after the "!", among the others.
NOT_NEEDED = {
    r"! bar.warp.sync": "only instructions of the whole warp have read the slot",
    r"! mbarrier.try_wait[^;]*; tcgen05.fence::before": (
        "it is for the dot whose barrier the next one reuses, which may have been waited for"
    ),
    r"! [^;]*; \S*after\S* bar.warp[^;]*; [^;]*arrive[^;]*; [^;]*try_wait[^;]*; \S*after": (
        "the load role first waits for a slot that is released after the next dot's wait"
    ),
    r"! tcgen05.fence": "the manual asks for these, but Triton has none, so the emulator does not",
    r"(?<!wait::st.sync.aligned; tcgen05.fence::before_thread_sync;) ! bar.sync": (
        "it keeps warps within a lap of the dots' barriers, as a shallow ring does too"
    ),
}
# Each of these covers all earlier loads or stores, so one may be enough for a loop.
CUMULATIVE = r"tcgen05.wait::"


RUNS = loops.run_matmul, loops.run_attention, loops.run_paged, loops.run_backward, loops.run_mx
RUNS += (loops.run_mx_weights,)


def steady_lines(shorter, launch):
    """The waits, fences and barriers that run more often in the longer launch."""
    counts = shorter.report.executions, launch.report.executions
    # A wait repeats by chance, so it is the line before that tells.
    before = {line: earlier for earlier, line in itertools.pairwise(sorted(counts[1]))}
    text, found = launch.text.split("\n"), launch.lines(SYNCHRONISATION)
    telling = (before[x] if "try_wait" in text[x - 1] else x for x in found)
    return [line for line, x in zip(found, telling) if counts[1][x] > counts[0][x]]


def is_reported(launch, lines):
    try:
        for seed in range(3):
            launch.run_without(lines, seed)
    except SimulationError:
        return True
    return False


@pytest.mark.costly
@pytest.mark.parametrize(
    ("target", "run"),
    [
        *itertools.product(loops.BLACKWELL, RUNS),
        *(("sm_100a", loops.run_pairs), ("sm_100a", loops.run_nvfp4), ("sm_120a", loops.run_nvfp4)),
    ],
)
def test_a_steady_loop_needs_each_of_its_waits_fences_and_barriers(target, run):
    with ptx_launches() as seen, tw.simulate(target, emulate=True):
        run(6)
        run(7)
    seen = [x for x in seen if x.lines("mma")]
    assert seen
    for shorter, launch in zip(seen[: len(seen) // 2], seen[len(seen) // 2 :], strict=True):
        steady, text = steady_lines(shorter, launch), launch.text.split("\n")
        assert shorter.text == launch.text and len(steady) >= 6
        lines, unexplained = [text[x - 1].strip() for x in steady], []
        for number, line in enumerate(steady):
            code = " ".join([*lines[:number], "!", *lines[number:]])
            code = re.sub(r"(?<=; )mbarrier.try_wait[^;]*; (?=tcgen05.fence::before)", "", code)
            alike = [x for x in steady if text[x - 1] == text[line - 1]]
            removed = alike if re.match(CUMULATIVE, lines[number]) else [line]
            if not (any(re.search(x, code) for x in NOT_NEEDED) or is_reported(launch, removed)):
                unexplained.append(number)
        assert not unexplained, "\n".join(f"{n}: {x}" for n, x in enumerate(lines))
