"""Attributes as Python values, and the names of those that tile IR puts on upstream ops."""

from typing import Any

from mlir import ir

# On the module.
VERSION = "tile.version"  # the format of portable tile IR; 1 where absent
CURRENT_VERSION = 1

# On a function.
LEVEL = "tile.level"  # portable where absent
TARGET = "tile.target"
WARPS = "tile.warps"  # of the math role, which comes first in the block
LOAD_WARPS = "tile.load_warps"  # of the load role, once roles are split
SHARED_BYTES = "tile.shared_bytes"  # once allocated
TENSOR_COLUMNS = "tile.tensor_columns"  # of tensor memory, for each warpgroup, once allocated
DOT_BARRIERS = "tile.dot_barriers"  # their offset in shared memory, with tensor memory
BLOCKS = "tile.blocks"  # whose registers must fit one multiprocessor together; 1 where absent
CLUSTER = "tile.cluster_size"  # in blocks, if a launch has clusters
REMARKS = "tile.remarks"  # why a heuristic declined or a slow route was taken
REMARK_PLACES = "tile.remark_places"  # [which remark, file, line, column], for those that have one
LINE_INFO = "tile.line_info"  # the binary says which source line each instruction came from
HOST = "tile.host"  # it is no kernel, but launches those that it calls
# On a host function's call: the views may break the callee's `tile.aligned`, so a launch checks.
UNPROVEN = "tile.unproven"

# On a function's argument.
NAME = "tile.name"
# The view has a unit-stride axis and no empty one. Its base, its other strides (all positive) and
# that axis's length are multiples of 16 bytes.
ALIGNED = "tile.aligned"
ALIAS = "tile.alias"  # views with the same number may overlap; others never do
UNSIGNED = "tile.unsigned"  # callers pass this argument as uint8 or uint32
EXAMPLE = "tile.example"  # a shape or a scalar value, for running with no inputs

# On an op in a loop body: its schedule.
STAGE = "tile.stage"
ORDER = "tile.order"
WAIT = "tile.wait"  # on a dot or a load into a ring: the [stage, order] of its wait
ROLE = "tile.role"  # "load"; "math" where absent
DEPTH = "tile.depth"  # on a load into shared memory: the slots in its ring

ONCE = "tile.once"  # on a load or its copy: no other program reads this, so caches may drop it
COMMON = "tile.common"  # likewise: programs 2n and 2n + 1 take one path, and both load this
# On a branch.
LIKELY = "tile.likely"  # its condition holds in most iterations, above all the first

# On a loop.
STAGGER = "tile.stagger"  # "none", or ping-pong by "turns" or by "skew"
SPLIT = "tile.split"  # among how many blocks of a cluster its iterations may be divided
PHASES = "tile.phases"  # the orders at which all warps meet and a new phase begins
GROUPS = "tile.groups"  # an order of instructions for each stretch that has dots
RECIPES = "tile.recipes"  # a [name, reason] for each choice that made its schedule, in order
UNPACKED = "tile.unpacked"  # its f32 arithmetic takes one element an instruction
STEADY = "tile.steady"  # the expander's loop for a full pipeline
PROGRAMS = "tile.programs"  # a persistent kernel's loop: each iteration is another program

# What the machine passes decide for lowering. The dialect's reference says what each means.
ACCESS = "tile.access"
HOISTS_ADDRESSES = "tile.hoists_addresses"
SHORTCUT = "tile.shortcut"
VERSIONED = "tile.versioned"
ASSUMED = "tile.assumed"
SLOPE = "tile.slope"
FENCED = "tile.fenced"
SHARED_BARRIERS = "tile.shared_barriers"
IMPLIED = "tile.implied"
INTERLEAVED = "tile.interleaved"
PENDING = "tile.pending"
KEEPS = "tile.keeps"
HOISTABLE = "tile.hoistable"
ANCHOR = "tile.anchor"
KEEP_ORDER = "tile.keep_order"
PINNED = "tile.pinned"


def encode(value: Any) -> ir.Attribute:
    match value:
        case ir.Attribute():
            return value
        case ir.Type():
            return ir.TypeAttr.get(value)
        case True:
            return ir.UnitAttr.get()
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case str():
            return ir.StringAttr.get(storable(value))
    return ir.ArrayAttr.get([encode(x) for x in value])


def decode(attribute: ir.Attribute) -> Any:
    match attribute:
        case ir.UnitAttr():
            return True
        case ir.IntegerAttr() | ir.BoolAttr() | ir.FloatAttr() | ir.StringAttr() | ir.TypeAttr():
            return attribute.value
        case ir.ArrayAttr():
            return tuple(decode(x) for x in attribute)
    return attribute


def get(op: ir.Operation, name: str, default: Any = None) -> Any:
    return decode(op.attributes[name]) if name in op.attributes else default


def put(op: ir.Operation, name: str, value: Any) -> None:
    """Set an attribute, or remove it if `value` is None."""
    if value is not None:
        op.attributes[name] = encode(value)
    elif name in op.attributes:
        del op.attributes[name]


def of_argument(argument: ir.Value, name: str, default: Any = None) -> Any:
    """An attribute of a function's argument."""
    argument = ir.BlockArgument(argument)
    function = argument.owner.owner
    if "arg_attrs" not in function.attributes:
        return default
    entries = function.attributes["arg_attrs"][argument.arg_number]
    return decode(entries[name]) if name in entries else default


def put_on_argument(argument: ir.Value, name: str, value: Any) -> None:
    argument = ir.BlockArgument(argument)
    function = argument.owner.owner
    nothing = [()] * len(argument.owner.arguments)
    given = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else nothing  # noqa: SIM401
    entries = [{entry.name: entry.attr for entry in each} for each in given]
    entries[argument.arg_number][name] = encode(value)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, entries)))


def storable(text: str) -> str:
    """MLIR's strings are UTF-8, which a file's name, for one, need not be."""
    return text.encode(errors="replace").decode()
