"""Running the assemblers, linkers and disassemblers."""

import os
import subprocess

from tilewright.errors import CompileError

_TIME_LIMIT = 600  # seconds


def run(program: str, *arguments: str, folder: str | None = None) -> str:
    """What it prints, on both streams."""
    command, name = [program, *arguments], os.path.basename(program)
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, errors="replace", timeout=_TIME_LIMIT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"{name} could not be run: {error}") from None
    if done.returncode:
        raise CompileError(f"{name} failed: {done.stderr.strip()}")
    return done.stdout + done.stderr
