"""Reports on attention, whose schedules, conflicts and instructions are known by other means."""

import functools
import itertools
import re
import runpy
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.dialect import targets
from tilewright.dialect.layout import Layout, Space, shared_access
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.tools.explain import conflicts, instructions, timeline

EXAMPLE = Path(__file__).parents[3] / "examples" / "attention.py"
KERNEL = runpy.run_path(str(EXAMPLE))["attention"]
KEYS = {"sm_90a": 16, "gfx950": 64}  # few, but enough for each target's schedule


def arguments(target):
    q, out = (np.zeros((1, 8, 1, 64), x) for x in (np.float16, np.float32))
    return {"q": q, "k": q, "v": q, "out": out, "scale": 1.0, "D": 64, "BN": KEYS[target]}


@functools.cache
def report(target):
    return tw.explain(KERNEL, target, arguments=arguments(target))


def artifact(target):
    return tw.compile(KERNEL, target, arguments=arguments(target), link=False)


def line_with(text):
    lines = EXAMPLE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def spelt(events, number="stage"):
    def word(event):
        label = event.name if event.action == "compute" else f"{event.action} {event.name}"
        return "|" if event.action == "barrier" else f"{label}[{getattr(event, number)}]"

    return " ".join(word(x) for x in events if not re.search("release|turn", x.action))


def ticks(lane, action, name=None):
    return [x.tick for x in lane.boxes if x.event.action == action and name in (None, x.event.name)]


def totals(mix):
    return {name: sum(opcodes.values()) for name, opcodes in mix.classes.items()}


def test_hoppers_attention_has_the_schedule_of_flash_attention_3():
    (loop,) = report("sm_90a").loops
    load, math = loop.pipelines
    assert [recipe.name for recipe in loop.recipes] == ["overlap", "turns"]
    assert loop.line.number == line_with("for n in")
    assert spelt(load.steady) == "copy k[0] copy v[0]"
    assert spelt(math.steady) == (
        "await k[0] dot scores[0] mulf[1] await v[1] dot acc[1] wait scores[0] "
        "mask[0] exp2[0] wait acc[1] truncf[0]"
    )
    assert [x.pending for x in math.steady if x.action == "wait"] == [1, 0]
    assert spelt(math.prologue, "trip") == (
        "await k[0] dot scores[0] wait scores[0] mask[0] exp2[0] truncf[0]"
    )
    assert spelt(math.epilogue, "trip") == "mulf[-1] await v[-1] dot acc[-1] wait acc[-1]"
    lines = {x.name: x.line.number for x in math.steady if x.action in ("dot", "compute")}
    assert lines["scores"] == line_with("scores = tw.dot")
    assert lines["exp2"] == line_with("online_softmax")


def test_hoppers_routes_rings_and_registers():
    found = report("sm_90a")
    routes = [x.route for dot in found.products for x in dot.operands[:2]]
    by_tma = [(name, "tma", "ring") for name in "qkv"]
    assert routes == [(*by_tma[0], "registers"), by_tma[1], ("computed", "registers"), by_tma[2]]
    rings = {x.name: (x.depth, x.bytes, x.swizzle) for x in found.shared_tiles if x.depth}
    assert rings["k"] == rings["v"] == (4, 4 * 16 * 64 * 2, (3, 3, 3))
    assert rings["q"] == (2, 2 * 128 * 64 * 2, (3, 3, 3))
    asked = re.findall(r'set_registers"\(\) {count = (\d+)', artifact("sm_90a").ir)
    assert [(x.name, x.warps, str(x.registers)) for x in found.roles] == [
        ("load", 4, asked[0]),
        ("math", 8, asked[1]),
    ]


def test_hoppers_f32_results_avoid_two_way_conflicts():
    # Half a warp writes 32 bytes to each of four rows. The swizzle puts rows 0 and 1 in the same
    # two 16-byte columns, and likewise rows 2 and 3. So odd rows write other columns first.
    read, write = report("sm_90a").accesses
    assert (read.name, read.lost) == ("q", 0)
    assert (write.name, write.bits, write.lost) == ("out", 64, 0)


def test_groups_take_turns_after_the_copies():
    found = report("sm_90a")
    load, first, second = timeline.lanes_of(found, found.loops[0])
    dots = sorted((tick, lane.group) for lane in (first, second) for tick in ticks(lane, "dot"))
    assert [group for _, group in dots][:14] == [0, 1] + [0, 0, 1, 1] * 3
    for copy, landed in zip(ticks(load, "copy", "k"), ticks(first, "await", "k"), strict=True):
        assert copy < landed
    # The second dot of an iteration is in flight under the next iteration's exponentials.
    flights = {x.start.iteration: x.ticks for x in first.spans if x.start.event.name == "acc"}
    assert all(
        tick in flights[iteration]
        for iteration, tick in enumerate(ticks(first, "compute", "exp2")[1:])
    )


def test_amds_attention_has_four_phases():
    (loop,) = report("gfx950").loops
    (math,) = loop.pipelines
    assert [recipe.name for recipe in loop.recipes] == ["four_phases", "skew"]
    assert spelt(math.steady) == (
        "| dot scores[2] sum[3] truncf[3] | copy k[0] mask[2] read v[3] await k[1] "
        "| dot acc[3] max[2] | copy v[1] mulf[2] read k[1] await v[2]"
    )
    assert [x.phase for x in math.steady if x.action in ("dot", "copy")] == [0, 1, 2, 3]


def test_a_skewed_groups_dots_run_beside_the_others_copies():
    found = report("gfx950")
    first, second = timeline.lanes_of(found, found.loops[0])
    assert ticks(first, "barrier") == ticks(second, "barrier")
    steady = [x.tick for x in first.boxes if x.part == "steady" and x.event.action == "dot"]
    assert len(steady) == 6
    assert set(steady) <= set(ticks(second, "copy"))


@pytest.mark.parametrize("target", KEYS)
def test_every_op_is_drawn_once_for_each_iteration(target):
    found = report(target)
    (loop,) = found.loops
    iterations = 3 + max(x.fill_steps for x in loop.pipelines)
    for lane in timeline.lanes_of(found, loop):
        by_op = {}
        for box in (x for x in lane.boxes if x.event.action in ("dot", "copy", "await", "read")):
            key = box.event.action, box.event.name, box.event.stage, box.event.order
            by_op.setdefault(key, []).append(box.iteration)
        assert by_op
        assert all(seen == list(range(iterations)) for seen in by_op.values())


def test_amds_mix_and_registers():
    mix = totals(report("gfx950").mix)
    # A wave has 32 queries and 64 keys of 64 elements, and an instruction does 32x32x16.
    assert mix["matrix"] == 2 * 32 * 64 * 64 // (32 * 32 * 16)
    assert mix["transcendental"] == 32 * 64 // 64 + 1
    assert mix["barrier"] == 4  # the loop for short runs has more
    assembly = artifact("gfx950").code.assembly
    assert report("gfx950").roles[0].registers == int(
        re.search(r"\.vgpr_count: +(\d+)", assembly)[1]
    )


def test_amds_requested_and_emitted_orders():
    first, _ = report("gfx950").orders
    assert first.requested.startswith("matrix:1 vector:")
    assert "matrix:1 transcendental:" in first.requested
    assert "matrix:1 transcendental:" in first.emitted
    assert report("sm_90a").orders == ()


def test_hoppers_mix():
    mix = report("sm_90a").mix
    assert mix.scope == "steady loop"
    assert mix.classes["matrix"] == {"HGMMA": (64 + 16) // 16}  # each is 16 deep
    # A thread has two rows, each with a quarter of 16 scores and one rescaling.
    assert mix.classes["transcendental"] == {"MUFU": 2 * (16 // 4 + 1)}
    assert mix.classes["barrier"] == {"BAR": 2}  # to take a turn and to pass it


def test_the_mix_leaves_out_masks_and_the_loop_for_short_runs(monkeypatch):
    code = """@P0 BRA `(.L_x_4)
        LDGSTS.E [R1], [R2]
        .L_x_1: BAR.SYNC 0x0
        HMMA.16816 R4, R8, R12, R4
        @!P1 BRA P2, `(.L_x_2)
        FSEL R4, R4, -INF, P3
        .L_x_2: LDSM.16.M88.4 R8, [R3]
        @P4 CALL.REL.NOINC `(.L_x_3)
        BRA `(.L_x_1)
        .L_x_3: EXIT
        .L_x_4: HMMA.16816 R4, R8, R12, R4
        @P5 BRA `(.L_x_4)
        EXIT"""
    sass = re.sub(r"(?m)^ *(\S+:)? ?(.*)", r"\1\n    /*00a0*/   \2 ;", code)
    monkeypatch.setattr(instructions, "disassemble", lambda _: sass)
    assert instructions.mix(artifact("sm_90a")).classes == {
        "matrix": {"HMMA": 1},
        "shared_read": {"LDSM": 1},
        "barrier": {"BAR": 1},
        "branch": {"BRA": 2, "CALL": 1},
    }


@pytest.mark.parametrize(
    ("target", "shared", "ways"),
    [
        ("sm_80", "64o32, 32o1", 32),
        ("sm_80", "64o32, 32o1; xor 5 0 5", 1),
        ("sm_80", "64o1, 32o64", 1),
        ("gfx942", "64o32, 32o1", 32),
        ("gfx950", "64o32, 32o1", 16),  # its reads have 64 banks
        ("gfx950", "64o1, 32o64", 1),
    ],
)
def test_conflicts_of_a_column_of_words(target, shared, ways):
    chip = targets.gpu_target(target)
    rows = "64l1" if chip.lanes == 64 else "2w1 32l1"
    layouts = Layout.parse(f"{rows}, 1"), Layout.parse(shared, Space.SHARED)
    access = shared_access.plan(*layouts, Threads(2, chip.lanes), 32, False, (0, 0))
    halves = chip.lanes // 32
    assert conflicts.cycles_of(access, 32, chip, reads=True) == (halves * ways, halves * (ways - 1))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.classes, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.classes.append(dict(attributes).get("class"))

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_four_iterations_of_two_groups():
    html = report("sm_90a").to_html()
    page = Page(html)
    assert page.classes.count("box dot") == 4 * 2 * 2
    assert page.classes.count("box global") == 4 * 2
    assert page.classes.count("span dot") > 4 * 2 * 2  # with the legend's, and those cut by rows
    assert "order of issue and is not measured" in page.text
    assert not re.search(r"https?:|url\(|@import|<script|<link|src=|href=", html)


def test_hoppers_loop_is_rated_and_drawn_to_scale_first():
    found = report("sm_90a")
    model = found.loops[0].model
    # A multiprocessor does 2,048 multiply-adds of halves in a cycle.
    assert model.floors["matrix"] == 2 * 128 * 16 * 64 // 2048
    assert model.cycles >= max(model.floors.values())
    assert f"{model.cycles:,} predicted; bound by" in str(found)
    for unit in ("matrix", "warps"):
        bars = [x for x in model.step if x.unit == unit]
        assert all(a.end <= b.start for a, b in itertools.pairwise(bars))
    dots = [x for x in model.step if x.unit == "matrix"]
    assert [x.event.name for x in dots] == ["scores", "acc"]
    assert sum(x.end - x.start for x in dots) == model.floors["matrix"]

    html = found.to_html()
    assert html.index("to scale") < html.index("prologue") and "From a model" in html
    drawn = re.findall(r'(\d+) cycles</title><rect [^>]*width="([\d.]+)"', html)
    scales = [float(width) / int(cycles) for cycles, width in drawn]
    assert len(drawn) > len(model.step) and max(scales) < 1.05 * min(scales)


def test_other_targets_get_only_floors():
    found = report("gfx950")
    model = found.loops[0].model
    assert model.floors["matrix"] and (model.cycles, model.bound, model.step) == (None, None, ())
    assert "Floor" in str(found) and "predicted" not in str(found)
    assert "to scale" not in found.to_html()


@tw.kernel
def part_of_a_tile(x, out, *, M, N):
    acc = tw.zeros((M, N))
    for i in range(x.shape[0]):
        tile = x[i, :N, :128]
        acc += x[i, :M, :64] @ tile[:, :64].T
        acc += x[i, :M, 64:128] @ tile[:, 64:].T
    out[:M, :N] = acc


@pytest.mark.parametrize(
    ("rows", "columns", "warps", "shape", "said"),
    [
        (8, 64, 4, (64, 8, 64), "transposed"),
        (64, 128, 8, (64, 128, 64), "split in 2 along N"),
        (64, 8, 8, (64, 8, 64), "2 warpgroups compute alike"),
    ],
)
def test_a_dots_partition(rows, columns, warps, shape, said):
    given = {"x": np.zeros((2, 128, 128), np.float16), "out": np.zeros((64, 128), np.float32)}
    given |= {"M": rows, "N": columns}
    found = tw.explain(part_of_a_tile, "sm_90a", arguments=given, warps=warps)
    assert [x.shape for x in found.products] == [shape] * 2
    assert len(re.findall(rf"(?m)wgmma[ \d]+{said}$", str(found).partition("\nDots\n")[2])) == 2


def test_the_tables_fit_100_columns():
    text = str(report("gfx950"))
    assert max(map(len, text.splitlines())) <= 100
    assert re.search(rf"dot acc +3 +20 +2 +{line_with('acc = tw.dot')} ", text)


@tw.kernel
def many_scalars(x, out, factors):
    total = tw.zeros((256,), tw.f32)
    for start in range(0, x.shape[0], 256):
        for factor in tw.unroll(factors):
            total = total * factor + x[start : start + 256]
    out[:256] = total


@pytest.mark.parametrize("count", [4, 120])
@pytest.mark.costly("120")
def test_amd_scalar_spills_are_counted(count):
    """A wave has 102 scalar registers, and every factor is needed in every iteration."""
    x, out = np.zeros((2, 256), np.float32)
    given = {"x": x, "out": out, "factors": (1.0,) * count}
    found = tw.explain(many_scalars, "gfx942", arguments=given)
    assembly = tw.compile(many_scalars, "gfx942", arguments=given, link=False).code.assembly
    writes, reads = (assembly.count(f"v_{x}lane_b32") for x in ("write", "read"))
    assert found.scalar_spills == writes >= count - 102 and found.spill_bytes == 0
    assert (f"0 bytes, and {writes} scalar registers" in str(found)) == (count > 102)
    assert sum(found.mix.classes.get("spill", {}).values()) == writes + reads
