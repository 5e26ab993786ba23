"""`tilewright selftest`, on the CPU, in the emulator and behind a stand-in for CUDA."""

import re

import numpy as np
import pytest

from tilewright.cli.main import main
from tilewright.errors import Error
from tilewright.tools import check
from tilewright.tools.selftest import worker
from tilewright.tools.selftest.cases import CASES


def test_a_case_passes_or_runs_out_of_time(tmp_path, capsys, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit('this is not the standard module')")
    monkeypatch.chdir(tmp_path)
    report = tmp_path / "report.txt"
    command = ["selftest", "f32_matmul", "--target", "cpu", "-o", str(report)]
    assert main(command) == 0
    assert re.search(r"cpu on(?s:.*)f32_matmul passed\n  gemm: within .* us", report.read_text())
    assert main([*command, "--seconds", "0"]) == 1
    assert "FAILED: still running" in report.read_text()
    assert main(["selftest", "nothing"]) == 1
    assert "there is no case 'nothing'" in capsys.readouterr().err


def test_a_gpu_is_checked_and_then_timed(fake_driver, monkeypatch, capsys):
    with pytest.raises(Error, match="check failed"), np.errstate(invalid="ignore"):  # it is idle
        worker.run_case("f32_matmul", "sm_90a", emulate=False)
    fake_driver.milliseconds = lambda start, end: 5.0
    monkeypatch.setattr(check, "compare", lambda *_: 0.0)
    worker.run_case("f32_matmul", "sm_90a", emulate=False)
    assert capsys.readouterr().out.endswith(" 5000.0 us\n") and len(fake_driver.launches) > 5


@pytest.mark.costly
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a", "gfx942"])
def test_every_case_passes_in_the_emulator(target, tmp_path):
    small, report = [x for x in CASES if x != "large_matmul"], str(tmp_path / "report")
    assert main(["selftest", *small, "--target", target, "--emulate", "-o", report]) == 0
