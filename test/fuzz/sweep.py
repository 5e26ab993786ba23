"""Runs many generated programs, and prints a line for each seed and target. From `test/`:

python -m fuzz.sweep 0 2000 > log
"""

import argparse
import gc
import multiprocessing
import signal
import tempfile
import time
from pathlib import Path

from fuzz import programs, runs, schedules

from tilewright.errors import CompileError

_MOST_SECONDS = 60  # of CPU time, for one seed on one target


def outcomes(seed, folder):
    program = programs.generate(seed)
    plain = runs.kernel_of(program, None, folder)
    expected = runs.memories_after(program, plain, "interpreter")
    for target in runs.targets_for(seed):
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # which ends the process
        start, outcome = time.process_time(), "ok"
        schedule = schedules.legal(program, target)
        try:
            kernel = runs.kernel_of(program, schedule, folder)
            runs.assert_same(program, runs.memories_after(program, kernel, target), expected)
        except CompileError as error:
            outcome = f"{'refused' if error.place else 'FAILED'} {error.message}"
        except Exception as error:
            outcome = f"FAILED {type(error).__name__} {error}"
        by = "hand" if schedule.settings else "compiler"
        yield f"{target} {by} {time.process_time() - start:.1f}s {' '.join(outcome.split())[:300]}"


def _work(seed, stop):
    gc.set_threshold(100_000)
    while seed.value < stop:
        with tempfile.TemporaryDirectory() as folder:
            for line in outcomes(seed.value, Path(folder)):
                print(seed.value, line, flush=True)
        seed.value += 1


def main():
    parser = argparse.ArgumentParser()
    for name in ("start", "stop"):
        parser.add_argument(name, type=int)
    bounds = parser.parse_args()
    seed = multiprocessing.RawValue("i", bounds.start)
    while seed.value < bounds.stop:
        worker = multiprocessing.Process(target=_work, args=(seed, bounds.stop), daemon=True)
        worker.start()
        worker.join()
        if worker.exitcode:
            print(seed.value, "FAILED with exit code", worker.exitcode, flush=True)
            seed.value += 1


if __name__ == "__main__":
    main()
