"""Links an object file into this process."""

import ctypes
import weakref

from tilewright.errors import LaunchError
from tilewright.runtime.devices.libllvm import buffer, call, problem

_REPORTER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class LoadedObject:
    """`address` is that of the function `entry`, for as long as this lives.

    Each has a JIT of its own, so entries may share a name. The process supplies libc and libm.
    """

    def __init__(self, image: bytes, entry: str) -> None:
        problems: list[str] = []
        jit, address = ctypes.c_void_p(), ctypes.c_uint64()

        def check(error: int | None) -> None:
            if error:
                cause = [*problems, problem(error)][0]
                raise LaunchError(
                    f"cannot load {entry} on this machine ({cause}); compile it again"
                )

        check(call("OrcCreateLLJIT", ctypes.byref(jit), None))
        reporter = _REPORTER(lambda _, error: problems.append(problem(error)))  # or LLVM prints
        weakref.finalize(self, _unload, jit, reporter).atexit = False  # a thread may be in it
        session = call("OrcLLJITGetExecutionSession", jit)
        call("OrcExecutionSessionSetErrorReporter", session, reporter, None)
        library = call("OrcLLJITGetMainJITDylib", jit)
        check(call("OrcLLJITAddObjectFile", jit, library, buffer(image, entry.encode())))
        check(call("OrcLLJITLookup", jit, ctypes.byref(address), entry.encode()))
        self.address = address.value


def _unload(jit: ctypes.c_void_p, reporter: object) -> None:
    """The JIT may use its reporter until it ends."""
    if error := call("OrcDisposeLLJIT", jit):
        problem(error)
