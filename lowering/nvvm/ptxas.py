"""Runs NVIDIA's assembler and reads what it says."""

import functools
import importlib.metadata
import re
import shutil
import string
import urllib.parse
from dataclasses import dataclass

from tilewright.dialect import tracing
from tilewright.errors import CompileError
from tilewright.lowering import tools

_PACKAGE, _PATH_IN_PACKAGE = "nvidia-cuda-nvcc", "nvidia/cu13/bin/ptxas"
# Serialised wgmma and an ignored setmaxnreg are only notes to ptxas, and cost a third of the speed.
_SLOWDOWN = re.compile(r"\(C75\d\d\) *(.*?)(?: in (?:the )?function .*)?$", re.MULTILINE)
_FILE = re.compile(r'^(\s*\.file\s+\d+\s+)"(.*)"$', re.MULTILINE)
_PLAIN = "".join(x for x in f" {string.punctuation}" if x not in '"\\')


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    registers: int
    spill_bytes: int
    remarks: tuple[str, ...]


@functools.cache
def locate() -> str:
    """The ptxas of the Python package that Tilewright depends on, or else the one on PATH."""
    for package in importlib.metadata.distributions(name=_PACKAGE):
        if found := shutil.which(str(package.locate_file(_PATH_IN_PACKAGE))):
            return found
    if found := shutil.which("ptxas"):
        return found
    raise CompileError(f"NVIDIA targets need ptxas; install it with `pip install {_PACKAGE}`")


@functools.cache
def version() -> str:
    return tools.run(locate(), "--version").strip().splitlines()[-1]


def with_plain_file_names(ptx: str) -> str:
    """ptxas takes only ASCII and knows no escapes, so those of LLVM become a URL's."""

    def plain(directive: re.Match[str]) -> str:
        name = directive[2].encode().decode("unicode_escape")
        return f'{directive[1]}"{urllib.parse.quote(name, _PLAIN, "latin-1")}"'

    return _FILE.sub(plain, ptx)


@tracing.step("ptxas")
def assemble(ptx: str, architecture: str, lines: bool = False) -> Assembled:
    flags = ["-v", f"-arch={architecture}", *(["-lineinfo"] if lines else [])]
    return read_log(*tools.convert(locate(), *flags, "-", "-o", tools.OUTPUT, data=ptx.encode()))


def read_log(cubin: bytes, log: str) -> Assembled:
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    remarks = [f"ptxas: {text}" for text in dict.fromkeys(_SLOWDOWN.findall(log))]
    if spills:
        remarks.append(f"ptxas: {spills} bytes of registers spill; smaller tiles would avoid that")
    return Assembled(cubin, registers, spills, tuple(remarks))
