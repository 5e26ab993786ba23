"""An x86-64 object file as assembler directives: its bytes, and the places that a linker fills in.

Bytes, unlike instructions, need no assembler as new as the processor, and have no labels that could
meet those of the C compiler.
"""

import struct
from collections.abc import Iterator

from tilewright.errors import Error
from tilewright.runtime.devices import object_files
from tilewright.tools.export import spelling

_RELOCATION = struct.Struct("<QIIq")
_RELOCATIONS = 4  # a kind of section
_LOADED, _EXECUTABLE = 2, 4  # flags of a section
# What position-independent code uses to reach its constants, and functions of libc and libm.
_RELOCATION_NAMES = {2: "R_X86_64_PC32", 4: "R_X86_64_PLT32"}


def directives(image: bytes, entry: str, label: str) -> Iterator[str]:
    """Define the function `entry` as `label`, which also keeps the other labels apart."""
    sections, symbols = object_files.read(image)

    def address(section: int, offset: int) -> str:
        return f".L{label}{section}{offset:+}"

    def relocations(number: int) -> Iterator[str]:
        for section in sections:
            if (section.kind, section.info) != (_RELOCATIONS, number):
                continue
            for offset, kind, index, addend in _RELOCATION.iter_unpack(section.data):
                if kind not in _RELOCATION_NAMES:
                    raise Error(f"cannot export {entry}: it has a relocation of type {kind}")
                name, home, at = symbols[index]
                target = address(home, at + addend) if home else f"{name}{addend:+}"
                yield f".reloc {address(number, offset)}, {_RELOCATION_NAMES[kind]}, {target}"

    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            yield f".pushsection {'.text' if section.flags & _EXECUTABLE else '.rodata'}"
            yield f".balign {section.alignment}"
            yield f".L{label}{number}:"
            yield from (f".byte {line}" for line in spelling.byte_lines(section.data))
            yield from relocations(number)
            yield ".popsection"
    _, home, at = next(symbol for symbol in symbols if symbol.name == entry)
    yield from (f".globl {label}", f".hidden {label}", f".type {label}, @function")
    yield f".set {label}, {address(home, at)}"
