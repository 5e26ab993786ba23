"""Links an AMDGPU object into a code object, which is what HIP loads."""

import functools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tilewright.dialect import tracing
from tilewright.errors import CompileError
from tilewright.lowering import tools
from tilewright.runtime.devices.hip_library import rocm_roots

_OLDEST = 15  # the first to know version 5 of the code object format
_NAME = re.compile(r"ld\.lld(-\d+)?")
_REMEDY = "install lld-22 (`apt install lld-22`) or ROCm 6.0 or later. Simulating needs no linker"


@tracing.step("lld")
def link(object: bytes) -> bytes:
    arguments = "-shared", "--no-undefined", tools.INPUT, "-o", "-"
    return tools.convert(locate(), *arguments, data=object)[0]


@functools.cache
def locate() -> str:
    """The first linker that is new enough."""
    refused = []
    for path in dict.fromkeys(_candidates()):
        try:
            version = re.search(r"LLD (\d+)", tools.run(path, "--version"))
        except CompileError:
            version = None
        if version and int(version[1]) >= _OLDEST:
            return path
        refused.append(f"{path} is version {version[1]}" if version else f"{path} does not work")
    found = " and ".join(refused) or "none was found"
    raise CompileError(f"AMD targets need ld.lld {_OLDEST} or later, but {found}; {_REMEDY}")


def _candidates() -> Iterator[str]:
    in_rocm = (root / folder for root in rocm_roots() for folder in ("llvm/bin", "lib/llvm/bin"))
    for folder in (*map(Path, os.get_exec_path()), *in_rocm):
        for path in sorted(folder.absolute().glob("ld.lld*")):
            if _NAME.fullmatch(path.name) and shutil.which(path):
                yield str(path)
