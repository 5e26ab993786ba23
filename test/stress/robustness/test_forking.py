"""A fork while another thread is anywhere in a compile gives a child that can compile too."""

import os
import subprocess
import sys

import pytest

# The thread stops where the arguments say, until the fork is over or has waited for it a while.
SCRIPT = """
import faulthandler, os, sys, threading
import numpy as np
import tilewright as tw

target, *places = sys.argv[1:]

def fork_at(place, factor):
    @tw.kernel
    def scale(x, out):
        out[:4] = x[:4] * factor

    def use():
        x, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
        tw.compile(scale, target, arguments={"x": x, "out": out}, link=False)
        scale(x, out)
        return out.tolist() == [0, factor, 2 * factor, 3 * factor]

    def stop(frame, event, argument):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        if event == "call" and name == place:
            sys.setprofile(None)
            stopped.set()
            forked.wait(0.3)

    def work():
        sys.setprofile(stop)
        results.append(use())

    stopped, forked, results = threading.Event(), threading.Event(), []
    (thread := threading.Thread(target=work)).start()
    assert stopped.wait(60), f"never reached {place}"
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        os._exit(not use())
    forked.set()
    thread.join()
    assert (os.waitpid(child, 0)[1], results) == (0, [True]), place

for number, place in enumerate(places):
    fork_at(place, number + 2.0)
"""
PLACES = {
    "sm_90a": [
        "tilewright.dialect.context.<module>",  # the compiler is half imported
        "tilewright.dialect.context.new_context",  # the kernel is being built
        "tilewright.driver.stages.compile",  # a cached property is being computed
        "subprocess._close_pipe_fds",  # ptxas is being started
        "tilewright.runtime.devices.libllvm.call",  # in a call into LLVM
    ],
    "gfx950": ["llvmlite.binding.ffi.__exit__"] * 2,  # in its import, then with its lock held
}


@pytest.mark.parametrize("target", PLACES)
@pytest.mark.costly("gfx950")
def test_a_child_compiles_the_kernel_that_its_parent_was_compiling(tmp_path, target):
    (script := tmp_path / "forking.py").write_text(SCRIPT)
    command = [sys.executable, script, target, *PLACES[target]]
    environment = os.environ | {"TILEWRIGHT_CACHE": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
