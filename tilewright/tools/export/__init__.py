"""`tilewright.export`: an artifact as a C header and source, which need no Python.

The C is in templates/. These modules fill in a kernel's name, tables and binary.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tilewright
from tilewright.errors import Error
from tilewright.runtime.arguments import spelled
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.chain import Chain
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.signature import Parameter, first_words
from tilewright.runtime.storage.files import PathName, checked_path, write_together
from tilewright.tools.export import spelling
from tilewright.tools.export.platforms import platform_of

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# In a folder given to -I, NAME.h would hide these: ISO C's, and those that an export includes.
_SYSTEM_HEADERS = """assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp
    signal stdalign stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn
    string tgmath threads time uchar wchar wctype
    alloca cpuid cuda endian features pthread sched strings syslimits"""
_FIRST_LINE = re.compile(rb'// ".*", compiled for \w+ and exported by Tilewright ')


def export(artifact: Artifact, folder: PathName, *, name: str | None = None) -> tuple[Path, Path]:
    """Write NAME.h and NAME.c into `folder`, and return their paths.

    `name` also begins each C function's name. The default is made from the kernel's.
    """
    if isinstance(artifact, Chain):
        names = ", ".join(dict.fromkeys(x.name for x in artifact.kernels))
        raise Error(f"{artifact.name} is a chain; export its kernels one by one: {names}")
    if not isinstance(artifact, Artifact):
        raise Error(
            f"export takes an artifact, not a {type(artifact).__name__}; "
            "make one with tilewright.compile"
        )
    if name is None:
        name = spelling.identifier(artifact.name)
        name = f"kernel{name}" if _unfit(name) else name
    elif problem := _unfit(name):
        raise Error(f"{name!r} {problem}")

    folder, texts = checked_path(folder), _header_and_source(artifact, name)
    paths = Path(folder, f"{name}.h"), Path(folder, f"{name}.c")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from error
    for path in paths:
        _refuse_replacing_others(path)
    write_together({str(path): text.encode() for path, text in zip(paths, texts)})
    return paths


def _unfit(name: object) -> str | None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return "cannot name C functions; use a letter, then letters, digits and _"
    if name in _SYSTEM_HEADERS.split():
        return f"would hide the system's <{name}.h>; give another name"
    return None


def _refuse_replacing_others(path: Path) -> None:
    """The caller named only a folder, which may hold a matmul.c of their own."""
    try:
        if path.is_file() and not _FIRST_LINE.match(path.read_bytes()):
            raise Error(f"{path} is not an earlier export; remove it, or give another name")
    except OSError as error:
        raise Error(f"cannot replace {path}: {error.strerror}") from error


def _header_and_source(artifact: Artifact, name: str) -> tuple[str, str]:
    parameters, platform = artifact.parameters, platform_of(artifact, name)
    variables, starts = _variables(parameters), first_words(parameters)
    declarations = [f"{name}_kernel *kernel", "".join(platform.place)]
    declarations += [
        f"// {_description(parameter)}\n    {spelling.type_of(parameter)} {variable}"
        for parameter, variable in zip(parameters, variables)
    ]
    common = {
        "name": name,
        "title": spelling.string(artifact.name),
        "target": artifact.target,
        "version": tilewright.__version__,
        "declarations": ",\n".join(f"    {line}" for line in declarations),
    }
    ranks = sorted({len(each.shape) for each in parameters if each.shape is not None})
    header = spelling.filled(
        "kernel.h",
        **common,
        view_types="\n".join(spelling.filled("view.h", rank=rank) for rank in ranks),
        platform=spelling.filled(
            platform.header, **common, scratch_bytes=artifact.code.scratch_bytes
        ),
    )
    source = spelling.filled(
        "kernel.c",
        **common,
        word_count=starts[-1],
        views="".join(f"    {row},\n" for row in _view_rows(artifact, starts)),
        checks=spelling.filled("checks.c"),
        platform=platform.launcher,
        place=platform.place[1],
        packing="".join(
            f"  memcpy(&words[{start}], &{x}, sizeof {x});\n" for start, x in zip(starts, variables)
        ),
        binary=platform.binary.rstrip(),
    )
    return header, source


def _variables(parameters: Sequence[Parameter]) -> list[str]:
    """The number keeps them apart from each other, and from C's keywords and macros."""
    return [f"arg{i}_{spelling.identifier(each.name)}" for i, each in enumerate(parameters)]


def _description(parameter: Parameter) -> str:
    facts = [parameter.element]
    if parameter.shape is not None and parameter.strides is not None:
        facts += [f"sizes {spelled(parameter.shape)}", f"strides {spelled(parameter.strides)}"]
    facts += [fact for fact in ("aligned", "written") if getattr(parameter, fact)]
    return f"{spelling.string(parameter.name)}: {', '.join(facts)}"


def _view_rows(artifact: Artifact, starts: Sequence[int]) -> Iterator[str]:
    """The rows of `views`, in templates/kernel.c."""
    aliases = [each.alias for each in artifact.parameters]
    limits = {(position, axis): most for position, axis, most in artifact.code.stride_limits}
    for position, each in enumerate(artifact.parameters):
        if each.shape is None or each.strides is None:
            continue
        longest = [limits.get((position, axis)) for axis in range(len(each.shape))]
        yield spelling.braced(
            [
                spelling.string(each.name),
                *(starts[position], len(each.shape), WIDTHS[each.element]),
                *(int(each.aligned), int(each.written)),
                position if each.alias is None else aliases.index(each.alias),
                f"(const int64_t[]){spelling.braced(each.shape + each.strides)}",
                f"(const int64_t[]){spelling.braced(longest)}",
            ]
        )
