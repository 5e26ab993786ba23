"""Draws options and hand schedules for a generated program, as docs/guide/schedules.md allows.

What is legal is worked out here from the program's own dataflow. The compiler is never asked.
"""

import math
import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from stress.fuzz.syntax import Statement

_PLACED = "load", "gather", "dot", "tile"  # `tw.schedule` places only the ops that make tiles
_LAST_STAGE = 3


class Dependence(NamedTuple):
    source: Statement
    user: Statement
    distance: int  # in trips


@dataclass
class Schedule:
    options: dict
    settings: dict = field(default_factory=dict)  # keywords, by statement
    broken: Dependence | None = None


def legal(program, target):
    if target == "cpu":
        return Schedule({})
    target = "sm_90a" if target == "sm_100a" else target  # their dots take the same schedules
    draw = random.Random(f"{program.seed} {target}")
    schedule = Schedule(_options(draw, target))
    if target == "sm_90a" and program.variety == "handover":
        return Schedule({"candidate": 1 + program.seed % 4, "warps": 8})
    if target == "sm_90a" and program.seed % 3 == 0:
        schedule.options["candidate"] = 1 + program.seed // 3 % 4
    if target == "sm_90a":
        schedule.options["multicast"] = program.seed % 2 == 0
        if program.seed % 4 >= 2:
            schedule.options["pairs"] = True
        if program.seed % 4 == 1 and (loop := _splittable(program)):
            schedule.settings[loop] = {"split": 2 + program.seed // 4 % 3}
            return schedule
    if program.variety in ("odd", "few", "dots", "indices"):  # a `depth` would prevent padding
        return schedule
    if program.variety == "language":  # a loop that stops on a tile takes no schedule by hand
        return schedule
    if program.is_wide:
        schedule.options["warps"] = 8
    for loop in _loops(program):
        if draw.random() < 0.55:
            table = _Table(program, loop, target, schedule.options, draw)
            table.shuffle()
            around = [x for x in schedule.settings if loop in x.walk()]
            is_free = not any("stagger" in schedule.settings[x] for x in around)
            schedule.settings |= table.settings(may_stagger=is_free)
    if schedule.settings:
        schedule.options.pop("stages", None)  # it may be too few for these stages
    return schedule


def illegal(program, target):
    """A legal schedule with one statement moved, which breaks one dependence. None if none can."""
    draw = random.Random(f"{program.seed} {target}")
    table = _Table(program, draw.choice(_loops(program)), target, {}, draw)
    table.shuffle()
    for _ in range(200 if table.at else 0):
        moved = draw.choice(list(table.at))
        at = table.at | {moved: (draw.randint(0, table.at[moved][0] + 1), table.any_order())}
        broken = table.broken(at, table.waits)
        if len(broken) == 1 and broken[0].user in at and table.fits(at, table.waits):
            table.at = at
            return Schedule({}, table.positions(), broken[0])
    return None


def _loops(program):
    return [x for x in program.walk() if x.kind == "loop"]


def _splittable(program):
    """The first loop, if nothing is written until its end and it only adds to its variables."""
    loop = next(x for x in program.body.statements if x.kind == "loop")
    until = program.body.statements[: program.body.statements.index(loop) + 1]
    if program.variety == "language" or any(x.kind == "store" for y in until for x in y.walk()):
        return None
    body = loop.blocks[0]
    for old, new in zip(loop.carried, body.yields):
        users = [x for x in body.statements for value in x.inputs() if value in (old, new)]
        if len(users) != 1 or new not in users[0].results or not old.shape:
            return None
        if not re.match(rf"{old} \+ |tw.\w*dot\(.*, (acc=)?{old}\b", users[0].text):
            return None
    return loop


def _size(value):
    return {"f32": 4, "f16": 2, "bf16": 2}.get(value.dtype, 1)


def _options(draw, target):
    choices = {"warps": [4, 8], "stages": [1, 2, 3, 4], "overlap": [False], "turns": [False]}
    choices |= {"roles": [False]} if target == "sm_90a" else {"groups": [False]}
    return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.2}


def _dependences(loop):
    body = loop.blocks[0]
    makers = {value: each for each in body.statements for value in each.results}
    previous = dict(zip(loop.carried, body.yields))
    found, accesses = [], {}
    for user in body.statements:
        for value in user.inputs():
            distance = 0
            while value in previous and distance <= len(previous):
                value, distance = previous[value], distance + 1
            if value in makers:
                found.append(Dependence(makers[value], user, distance))
        written = (x.array.owner for x in user.walk() if x.array and x.array.written)
        for array in dict.fromkeys(written):
            accesses.setdefault(array, []).append(user)
    for chain in accesses.values():
        found += [Dependence(chain[i - 1], user, int(i == 0)) for i, user in enumerate(chain)]
    return list(dict.fromkeys(found))


class _Table:
    """Starts from program order, and takes random steps that break no dependence."""

    def __init__(self, program, loop, target, options, draw):
        self.loop, self.target, self.draw = loop, target, draw
        self.warps, self.everything = options.get("warps"), program.walk()
        self.body, self.needs = loop.blocks[0].statements, _dependences(loop)
        self.makers = {value: each for each in self.everything for value in each.results}
        self.index = {each: number for number, each in enumerate(self.body)}
        self.at = {x: (0, 2 * number) for x, number in self.index.items() if x.kind in _PLACED}
        self.waits = {}

    def any_order(self):
        return self.draw.randrange(2 * len(self.body) + 2)

    def shuffle(self):
        for _ in range(self.draw.choice([3, 10, 30]) if self.at else 0):
            at, waits, chosen = dict(self.at), dict(self.waits), self.draw.choice(list(self.at))
            step = self.draw.choice(["delay", "reorder", "wait"])
            if step == "delay":
                self.delay(self.followers(chosen), at, waits)
            elif step == "reorder":
                at[chosen] = at[chosen][0], self.any_order()
            elif dots := list(filter(self.is_asynchronous, at)):
                dot = self.draw.choice(dots)
                later = all(map(self.ring_behind, dot.reads[:2])) and self.draw.random() < 0.6
                waits[dot] = at[dot][0] + later, self.any_order()
                if later and not self.only_accumulates(dot):
                    self.delay(self.followers(dot)[1:], at, waits)
            if self.fits(at, waits) and not self.broken(at, waits):
                self.at, self.waits = at, waits

    def delay(self, statements, *tables):
        for places in tables:
            places |= {x: (places[x][0] + 1, places[x][1]) for x in statements if x in places}

    def followers(self, first):
        found = [first]
        for each in found:
            found += {x.user: 0 for x in self.needs if x.source is each and x.user not in found}
        return found

    def fits(self, at, waits):
        stages = [stage for stage, _ in (*at.values(), *waits.values())]
        return max(stages) <= _LAST_STAGE and all(at[x] <= waits[x] for x in waits)

    def broken(self, at, waits):
        """Statements that `at` leaves out go as early as they can."""
        at = dict.fromkeys(self.body, (0, 0)) | at

        def earliest(need):
            is_chained = need.source is need.user and self.only_accumulates(need.user)
            stage, order = (at if is_chained else at | waits)[need.source]
            return stage - need.distance, order + (self.index[need.source] >= self.index[need.user])

        for _ in range(3):
            for need in (x for x in self.needs if x.user.kind not in _PLACED):
                at[need.user] = max(at[need.user], earliest(need))
        return [need for need in self.needs if at[need.user] < earliest(need)]

    def users(self, value):
        direct = [x for x in self.everything if value in x.reads or value in x.initial]
        return direct + [x for x in self.everything for y in x.blocks if value in y.yields]

    def only_accumulates(self, dot):
        pairs = list(zip(self.loop.carried, self.loop.blocks[0].yields))
        is_carried = dot.kind == "dot" and (dot.reads[-1], dot.results[0]) in pairs
        return is_carried and len(self.users(dot.reads[-1]) + self.users(dot.results[0])) == 2

    def is_asynchronous(self, statement):
        if statement.kind != "dot" or self.target != "sm_90a":
            return False
        rows, depth = statement.reads[0].shape
        if "scaled_dot" in statement.text or "'exact'" in statement.text:
            return False
        return rows % (16 * (self.warps or 4)) == 0 and depth * _size(statement.reads[0]) % 32 == 0

    def ring_behind(self, operand):
        """The load that puts a dot's operand in a ring, if one does."""
        maker = self.makers.get(operand)
        if maker and maker.text.endswith(".T"):
            return self.ring_behind(maker.reads[0])
        is_plain = maker and maker.kind == "load" and not maker.array.written
        if not is_plain or not self.feeds_only_dots(operand):
            return None
        return maker if _size(operand) == 2 or len(self.k_axes(operand)) == 1 else None

    def k_axes(self, tile):
        """Along which of its axes dots sum. Only 16-bit tiles can be read both ways."""
        axes = set()
        for user in self.users(tile):
            if user.kind == "dot":
                axes |= {1 - side for side in range(2) if user.reads[side] is tile}
            else:
                axes |= {1 - axis for axis in self.k_axes(user.results[0])}
        return axes

    def feeds_only_dots(self, tile):
        return all(
            self.feeds_only_dots(x.results[0])
            if x.text.endswith(".T")
            else x.kind == "dot" and tile in x.reads[:2] and self.takes_rings(x)
            for x in self.users(tile)
        )

    def takes_rings(self, dot):
        """Whether it uses its operands as they are loaded."""
        if "scaled_dot" in dot.text or "tf32x3" in dot.text:
            return False
        return _size(dot.reads[0]) == 2 or self.is_asynchronous(dot)

    def positions(self):
        settings = {x: {"stage": stage, "order": order} for x, (stage, order) in self.at.items()}
        for dot, wait in self.waits.items():
            settings[dot]["wait"] = wait
        return settings

    def settings(self, may_stagger):
        settings, draw = self.positions(), self.draw
        may_stagger &= self.never_meets()
        dots = [x for x in self.body if x.kind == "dot"]
        rings = {self.ring_behind(x): 0 for dot in dots for x in dot.reads[:2]}
        stages = [stage for stage, _ in (*self.at.values(), *self.waits.values())]
        skews = self.target == "gfx950" and self.warps == 8 and may_stagger
        for load in (x for x in rings if x in settings):
            if self.target == "sm_90a" and draw.random() < 0.5:
                settings[load]["role"] = draw.choice(["load", "math"][self.is_late(load) :])
            if self.may_have_depth(load) and (skews or draw.random() < 0.4):
                settings[load]["depth"] = max(stages) + draw.randint(1, 2)
        settings[self.loop] = {}
        if self.target.startswith("gfx") and (skews or draw.random() < 0.4):
            orders = sorted({self.any_order() for _ in range(draw.randint(1, 4))})
            settings[self.loop]["phases"] = tuple(orders)
            if skews:
                settings[self.loop]["stagger"] = "skew"
        if any(map(self.is_asynchronous, dots)) and may_stagger and draw.random() < 0.7:
            settings[self.loop]["stagger"] = "turns"
        return settings

    def is_late(self, load):
        around = [x for x in self.everything if load in x.walk()]
        return any(value.is_late for each in around for value in each.reads)

    def may_have_depth(self, load):
        if self.target == "gfx950":  # every lane copies 16 bytes at a time
            size = _size(load.results[0]) * math.prod(load.results[0].shape)
            return load.is_aligned and size % (16 * 64 * (self.warps or 4)) == 0
        in_panels = load.is_aligned and all(size % 16 == 0 for size in load.results[0].shape)
        return self.target == "sm_90a" or (self.target == "sm_80" and in_panels)

    def takes_its_own(self, dot):
        """Whether a dot's operands reach it with no trade between warps."""
        left, right = map(self.ring_behind, dot.reads[:2])
        if self.target == "sm_90a":
            return self.is_asynchronous(dot) and right
        rings = filter(None, [left, right])
        has_own_rows = sum(x.kind == "dot" for x in self.everything) > 1
        is_computed = has_own_rows and self.makers.get(dot.reads[0], dot).kind == "tile"
        is_direct = all(x in self.body and self.may_have_depth(x) for x in rings)
        return dot in self.body and right and (left or is_computed) and is_direct

    def never_meets(self):
        """Whether no warp needs another's values, or its accesses to memory."""
        inside = list(self.loop.walk())
        dots = [x for x in inside if x.kind == "dot"]
        trading = ("axis=0", "reshape", "tw.max(", "16:]", ":-16]", "[None, :]\n")
        return (
            all(map(self.takes_its_own, dots))
            and not any(x.array and x.array.written for x in inside)
            and not any(word in x.text + "\n" for x in inside for word in trading)
            and all(self.ring_behind(x.results[0]) for x in inside if x.text.endswith(".T"))
        )
