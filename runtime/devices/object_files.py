"""Reads the sections and symbols of the host's object files, which are 64-bit ELF."""

import struct
from typing import NamedTuple

_SECTION_TABLE = struct.Struct("<40xQ12xH")  # in the file's header: its offset and its length
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_SYMBOLS = 2  # a kind of section


class Section(NamedTuple):
    data: bytes
    kind: int
    flags: int
    link: int  # for symbols, the section of their names
    info: int  # for relocations, the section that they apply to
    alignment: int


class Symbol(NamedTuple):
    name: str
    section: int  # 0 if another file defines it
    offset: int


def read(image: bytes) -> tuple[list[Section], list[Symbol]]:
    start, count = _SECTION_TABLE.unpack_from(image)
    table = image[start : start + count * _SECTION.size]
    sections = [
        Section(image[offset : offset + size], kind, flags, *rest)
        for kind, flags, offset, size, *rest in _SECTION.iter_unpack(table)
    ]
    symbols = [
        Symbol(sections[section.link].data[name:].partition(b"\0")[0].decode(), home, offset)
        for section in sections
        if section.kind == _SYMBOLS
        for name, home, offset in _SYMBOL.iter_unpack(section.data)
    ]
    return sections, symbols
