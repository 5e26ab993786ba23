"""The op table. Its rows yield the IRDL, the builders and the reference."""
# ruff: noqa: F401, F403

from tilewright.dialect.ops.accesses import *
from tilewright.dialect.ops.buffered import *
from tilewright.dialect.ops.control import *
from tilewright.dialect.ops.definition import TABLE, TILE_OPS, effect_of, has, names_with, operand
from tilewright.dialect.ops.dots import *
from tilewright.dialect.ops.loop import Loop, is_loop
from tilewright.dialect.ops.signs import Sign, sign_of
from tilewright.dialect.ops.tiles import *
from tilewright.dialect.ops.upstream import constant, for_, if_, yield_
