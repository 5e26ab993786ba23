"""Watches the emulators' runs, and breaks the code that they are given."""

import contextlib
import copy
import re
from typing import NamedTuple
from unittest import mock

from tilewright.emulators import amdgcn as emulator
from tilewright.emulators import ptx
from tilewright.emulators.amdgcn import machine, program


class Run(NamedTuple):
    assembly: str
    report: emulator.Report


@contextlib.contextmanager
def emulations(without_line=None, before=lambda: None):
    """The runs in this block. Each calls `before` first, and skips the instruction on that line."""
    runs, run = [], emulator.run

    def watched(assembly, **launch):
        before()
        runs.append(Run(assembly, run(assembly, **launch)))

    def load(assembly):  # editing the text would have all of it decoded again
        edited, nothing = copy.copy(program.load(assembly)), program.Step(lambda wave: None, 0)
        pairs = zip(edited.instructions, edited.steps)
        edited.steps = [nothing if each.line == without_line else step for each, step in pairs]
        return edited

    with mock.patch.object(emulator, "run", watched), mock.patch.object(machine, "load", load):
        yield runs


class PtxLaunch(NamedTuple):
    text: str
    settings: dict
    report: ptx.Report

    def lines(self, pattern):
        """Those that match, and that were run."""
        found = (n for n, line in enumerate(self.text.split("\n"), 1) if re.search(pattern, line))
        return [number for number in found if self.report.executions[number]]

    def run_without(self, lines, seed=0):
        """A wait on an mbarrier is replaced by its success. The text is not decoded again."""
        edited = copy.copy(ptx.machine.load(self.text))
        edited.steps = list(edited.steps)
        for index, each in enumerate(edited.instructions):
            if each.line in lines and "try_wait" in each.opcode:
                success = each._replace(opcode="mov.pred", operands=[each.operands[0], "1"])
                edited.steps[index] = edited.decode(success, index)
            elif each.line in lines:
                edited.steps[index] = lambda warp: None
        with mock.patch.object(ptx.machine, "load", lambda text: edited):
            ptx.run(self.text, **self.settings | {"seed": seed})


@contextlib.contextmanager
def ptx_launches():
    launches, run = [], ptx.run

    def watched(text, **settings):
        launches.append(PtxLaunch(text, settings, run(text, **settings)))

    with mock.patch.object(ptx, "run", watched):
        yield launches
