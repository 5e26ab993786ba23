"""Which attributes may appear where, and the values that they may have."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, formats, instruction_groups, ops, targets, types
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.verifier.forms import MAX_INDEX, Form, Sort, Violation

MAX_STAGES = 64
_ALIGNMENT = 16


@dataclass(frozen=True)
class Kind:
    """A set of attribute values, and its name in messages and in the reference."""

    description: str
    accepts: Callable[[ir.Attribute], bool]


def _is_integer(attribute: ir.Attribute) -> bool:
    # Reading a wider integer would trip an assertion in the bindings.
    return (
        isinstance(attribute, ir.IntegerAttr)
        and isinstance(attribute.type, ir.IntegerType)
        and 1 < attribute.type.width <= 64
    )


def _between(least: int, most: int) -> Kind:
    description = f"an integer from {least} to {most}"
    return Kind(description, lambda x: _is_integer(x) and least <= x.value <= most)


def _one_of(choices: Collection[str]) -> Kind:
    description = " or ".join(f'"{choice}"' for choice in choices)
    return Kind(description, lambda x: isinstance(x, ir.StringAttr) and x.value in choices)


def _array_of(kind: Kind, description: str, length: int | None = None) -> Kind:
    def accepts(attribute: ir.Attribute) -> bool:
        if not isinstance(attribute, ir.ArrayAttr) or length not in (None, len(attribute)):
            return False
        return all(kind.accepts(x) for x in attribute)

    return Kind(description, accepts)


_INTEGER = Kind("an integer", _is_integer)
_NATURAL = _between(0, MAX_INDEX)
_POSITIVE = _between(1, MAX_INDEX)
_STAGE = _between(0, MAX_STAGES - 1)
_DEPTH = _between(1, MAX_STAGES)
_CLUSTER = _between(2, targets.MAX_CLUSTER)
_STRING = Kind("a string", lambda x: isinstance(x, ir.StringAttr))
FLAG = Kind("a unit attribute", lambda x: isinstance(x, ir.UnitAttr))
_ROLE = _one_of(["load", "math"])
_GROUPS = Kind(
    instruction_groups.FORM, lambda x: _STRING.accepts(x) and instruction_groups.is_valid(x.value)
)
_PLACE = Kind(
    "[remark, file, line, column]",
    lambda x: (
        isinstance(x, ir.ArrayAttr)
        and len(x) == 4
        and all(kind.accepts(y) for kind, y in zip((_NATURAL, _STRING, _INTEGER, _INTEGER), x))
    ),
)
_STAGE_AND_ORDER = _array_of(_INTEGER, "", 2)

_BY_TYPE: dict[type, Kind] = {
    bool: FLAG,
    int: _INTEGER,
    str: _STRING,
    tuple: _array_of(_INTEGER, "an array of integers"),
    ir.Type: Kind("a type", lambda x: isinstance(x, ir.TypeAttr)),
}
# A name means the same on every op of the table that has it, but for `kind`.
_BY_NAME = {
    "route": _one_of(["tma", "threads", "direct", "registers"]),
    "kind": _one_of(["sum", "max", "min"]),
    "scope": _one_of(["warp", "group", "role"]),
    "role": _ROLE,
    "depth": _DEPTH,
    "offset": _NATURAL,
    "column": _NATURAL,
    "pitch": _POSITIVE,
    "barriers": _NATURAL,
    "invitations": _NATURAL,
    "halves": _array_of(_NATURAL, "a pair [axis, lines]", 2),
    "pending": _NATURAL,
    "count": _POSITIVE,
    "priority": _between(0, 3),
    "phases": _between(0, 1),
    "groups": _GROUPS,
    "precision": _one_of(formats.PRECISIONS),
    "format": _one_of(formats.MX),
    **dict.fromkeys(["a_format", "b_format"], _one_of(formats.SCALED)),
}
OWN_KINDS = {
    op.name: {
        name: _BY_NAME.get(name, _BY_TYPE[type_])
        for name, type_ in (op.required | op.optional).items()
    }
    for op in ops.TILE_OPS.values()
}
OWN_KINDS[ops.atomic.name]["kind"] = _one_of("add max min umax umin exchange cas".split())  # noqa: SIM905

ON_MODULE = {attributes.VERSION: _POSITIVE}
ON_FUNCTION = {
    attributes.LEVEL: _one_of(tuple(Level)),
    attributes.TARGET: _one_of(targets.GPU_TARGETS),
    attributes.WARPS: _POSITIVE,
    attributes.LOAD_WARPS: _NATURAL,
    attributes.BLOCKS: _NATURAL,
    attributes.CLUSTER: _CLUSTER,
    attributes.SHARED_BYTES: _NATURAL,
    attributes.TENSOR_COLUMNS: _POSITIVE,
    attributes.DOT_BARRIERS: _NATURAL,
    attributes.REMARKS: _array_of(_STRING, "an array of strings"),
    attributes.REMARK_PLACES: _array_of(_PLACE, f"an array of {_PLACE.description}"),
    attributes.LINE_INFO: FLAG,
}
ON_VIEW = {
    attributes.NAME: _STRING,
    attributes.ALIGNED: FLAG,
    attributes.ALIAS: _NATURAL,
    attributes.UNSIGNED: FLAG,
    attributes.EXAMPLE: _array_of(_NATURAL, "an array of sizes"),
}
ON_SCALAR = {
    attributes.NAME: _STRING,
    attributes.UNSIGNED: FLAG,
    attributes.EXAMPLE: Kind(
        "a number", lambda x: isinstance(x, ir.FloatAttr | ir.BoolAttr) or _is_integer(x)
    ),
}
ON_ANY_OP = {attributes.STAGE: _STAGE, attributes.ORDER: _INTEGER, attributes.ROLE: _ROLE}
ON_DOT = {
    attributes.WAIT: Kind(
        "a pair [stage, order]", lambda x: _STAGE_AND_ORDER.accepts(x) and _STAGE.accepts(x[0])
    )
}
_ON_COPY = {attributes.ONCE: FLAG, attributes.COMMON: FLAG}
ON_LOAD = {attributes.DEPTH: _DEPTH, **_ON_COPY, **ON_DOT}
ON_LOOP = {
    attributes.STAGGER: _one_of(["none", "turns", "skew"]),
    attributes.SPLIT: _CLUSTER,
    attributes.PHASES: _BY_TYPE[tuple],
    attributes.GROUPS: _array_of(_GROUPS, f"an array of {_GROUPS.description}"),
    attributes.RECIPES: _array_of(_array_of(_STRING, "", 2), "an array of pairs of strings"),
    attributes.UNPACKED: FLAG,
    attributes.STEADY: FLAG,
    attributes.PROGRAMS: FLAG,
}
ON_BRANCH = {attributes.LIKELY: FLAG}
_SHARED_ACCESSES = "ldmatrix", "stmatrix", "transposing", "swapping"
FOR_LOWERING = {
    attributes.ACCESS: _one_of(
        [*_SHARED_ACCESSES, "buffer", "offsets", "words", "scalar", "uniform", "quads"]
    ),
    attributes.HOISTS_ADDRESSES: FLAG,
    attributes.SHORTCUT: _one_of(["integer_max", "skip_ones"]),
    attributes.VERSIONED: FLAG,
    attributes.ASSUMED: FLAG,
    attributes.SLOPE: _POSITIVE,
    attributes.FENCED: _one_of(["proxy", "shared", "loads"]),
    attributes.SHARED_BARRIERS: _NATURAL,
    attributes.IMPLIED: FLAG,
    attributes.INTERLEAVED: FLAG,
    attributes.PENDING: _NATURAL,
    attributes.KEEPS: _BY_TYPE[tuple],
    attributes.HOISTABLE: FLAG,
    attributes.ANCHOR: _one_of(["work", "carried", "packed"]),
    attributes.KEEP_ORDER: FLAG,
    attributes.PINNED: _BY_TYPE[tuple],
}

_SCHEDULE_KINDS = {
    ops.dot.name: ON_DOT,
    ops.scaled_dot.name: ON_DOT,
    **dict.fromkeys(ops.ISSUES, ON_DOT),
    ops.load.name: ON_LOAD,
    ops.gather.name: {attributes.ONCE: FLAG},
    ops.copy_in.name: _ON_COPY,
    ops.for_.name: ON_LOOP,
    ops.if_.name: ON_BRANCH,
}


def check_version(version: int) -> None:
    if version > attributes.CURRENT_VERSION:
        raise Violation(
            f"{attributes.VERSION} is {version}, but this Tilewright reads tile IR up to version"
            f" {attributes.CURRENT_VERSION}; upgrade Tilewright"
        )


def of_module(module: ir.Operation) -> None:
    entries = dict(module.attributes.items())
    # A newer format may bring attributes of its own, so its number is the first thing to report.
    if attributes.VERSION in entries and _is_integer(entries[attributes.VERSION]):
        check_version(entries[attributes.VERSION].value)
    _read(entries, ON_MODULE)


def of_function(function: ir.Operation) -> dict[str, Any]:
    values = _read(dict(function.attributes.items()), ON_FUNCTION)
    level = values.get(attributes.LEVEL, Level.PORTABLE)
    for name in (attributes.LOAD_WARPS, attributes.SHARED_BYTES):
        if name in values and level != Level.BUFFERED:
            raise Violation(f"{name} belongs to buffered IR, but this function is {level}")
    if level == Level.PORTABLE:
        return values
    for name in (attributes.TARGET, attributes.WARPS):
        if name not in values:
            raise Violation(f"a {level} function needs the attribute {name}")
    target = targets.gpu_target(values[attributes.TARGET])
    warps = values[attributes.WARPS] + values.get(attributes.LOAD_WARPS, 0)
    if warps > target.max_warps:
        raise Violation(f"{target.name} runs up to {target.max_warps} warps a block, not {warps}")
    if attributes.CLUSTER in values and not target.clusters:
        raise Violation(f"{target.name} has no clusters")
    if (used := values.get(attributes.SHARED_BYTES, 0)) > target.shared_bytes:
        raise Violation(
            f"{target.name} has {target.shared_bytes} bytes of shared memory, not {used};"
            " use smaller tiles or fewer stages"
        )
    if attributes.TENSOR_COLUMNS in values:
        end = values.get(attributes.DOT_BARRIERS, used) + target.dot_barrier_bytes
        if not target.tensor_columns or end > used or end % 8:
            raise Violation(
                f"{attributes.TENSOR_COLUMNS} needs a target with tensor memory, and aligned "
                f"{attributes.DOT_BARRIERS} within {attributes.SHARED_BYTES}"
            )
    return values


def of_argument(argument: ir.BlockArgument, form: Form) -> None:
    function, number = argument.owner.owner, argument.arg_number
    if "arg_attrs" not in function.attributes:
        return
    entries = {entry.name: entry.attr for entry in function.attributes["arg_attrs"][number]}
    try:
        values = _read(entries, ON_VIEW if form.sort == Sort.VIEW else ON_SCALAR)
        if attributes.ALIGNED in values:
            _check_aligned(form)
        is_bytes = form.sort == Sort.VIEW and form.element == "i8"
        if attributes.UNSIGNED in values and not is_bytes and form.element != "i32":
            raise Violation(f"{attributes.UNSIGNED} is for i32 and for views of i8, not {form}")
        if attributes.EXAMPLE in values:
            _check_example(form, values[attributes.EXAMPLE])
    except Violation as violation:
        raise Violation(f"argument {number}: {violation}") from None


def of_op(op: ir.Operation) -> dict[str, Any]:
    """The values of an op's own attributes and of its schedule."""
    name, entries = op.name, dict(op.attributes.items())
    definition = ops.TILE_OPS.get(name)
    kinds = ON_ANY_OP | _SCHEDULE_KINDS.get(name, {}) | OWN_KINDS.get(name, {})
    kinds |= {key: FOR_LOWERING[key] for key in entries if key in FOR_LOWERING}
    values = _read(entries, kinds, strict=definition is not None)
    for required in definition.required if definition else ():
        if required not in values:
            raise Violation(f"needs the attribute {required}, {kinds[required].description}")
    return values


def _read(
    entries: Mapping[str, ir.Attribute], kinds: Mapping[str, Kind], strict: bool = False
) -> dict[str, Any]:
    """Other dialects' attributes are let be, and so are those with no dialect unless `strict`."""
    values = {}
    for name, attribute in entries.items():
        if name in kinds:
            if not kinds[name].accepts(attribute):
                raise Violation(f"{name} must be {kinds[name].description}, not {attribute}")
            values[name] = attributes.decode(attribute)
        elif name.startswith("tile.") or (strict and "." not in name):
            raise Violation(f"the attribute {name} has no meaning here; use {', '.join(kinds)}")
    return values


def _check_aligned(view: Form) -> None:
    strides = types.strides_of(view.type)
    if 1 not in strides:
        raise Violation(f"{attributes.ALIGNED} needs a static stride of 1, which {view} lacks")
    step = _ALIGNMENT * 8 // types.bits_of(view.type)
    spans = list(strides)
    spans[strides.index(1)] = view.sizes[strides.index(1)]
    if 0 in view.sizes or any(span is not None and (span < 1 or span % step) for span in spans):
        raise Violation(
            f"{attributes.ALIGNED} promises no empty axis, and rows and strides that are positive"
            f" multiples of {_ALIGNMENT} bytes, which {view} contradicts"
        )


def _check_example(form: Form, example: Any) -> None:
    if form.sort == Sort.VIEW:
        pairs = zip(form.sizes, example)
        fits = len(example) == len(form.sizes) and all(size in (None, x) for size, x in pairs)
    elif types.is_float(form.type):
        fits = True
    else:
        bound = 1 << form.type.width - 1
        fits = example in (0, 1) if form.element == "i1" else -bound <= example < bound
        fits = fits and not isinstance(example, float)
    if not fits:
        shown = list(example) if form.sort == Sort.VIEW else example
        raise Violation(f"{attributes.EXAMPLE} {shown} does not fit {form}")
