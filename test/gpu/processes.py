"""For tests whose GPU work needs a process, or a C program, of its own."""

import os
import re
import shlex
import subprocess
from pathlib import Path


def cuda_flags():
    """The headers of the nvcc on PATH, and the driver that this process has loaded."""
    command = ["nvcc", "--dryrun", "any.c"]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    includes = shlex.split(re.search(r"^#\$ INCLUDES=(.*)", plan, re.MULTILINE)[1])
    # That is what -lcuda means, but a container often has only libcuda.so.1.
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    return *(re.sub("^-I", "-isystem", flag) for flag in includes), driver


def output_of(*command, **variables):
    """The command must succeed. Python in it can import the tests' modules."""
    paths = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}: {done.stdout[:3000]}{done.stderr[-3000:]}"
    return done.stdout
