"""Decodes lane-wise vector instructions: source and result modifiers, SDWA, DPP and packing."""

import re
from functools import partial

import numpy as np

from tilewright.emulators.amdgcn import arithmetic, lanes
from tilewright.emulators.amdgcn.arithmetic import OPERATIONS, Function, Operation, dtype_of
from tilewright.emulators.amdgcn.operands import Decoder, Operands, Reader, Writer, constant
from tilewright.emulators.amdgcn.wave import EXEC, WORD, Action, Wave, bits_of, lanes_of
from tilewright.emulators.faults import Fault

# Parts of a register, as (lowest bit, width).
Part = tuple[int, int]
_WHOLE: Part = (0, 32)
_PARTS = {"DWORD": _WHOLE, "WORD_0": (0, 16), "WORD_1": (16, 16)}
_PARTS |= {f"BYTE_{n}": (8 * n, 8) for n in range(4)}

_HIGH_FACTOR = re.compile(r"op_sel:\[.,1,")
_MODIFIED = re.compile(r"(-(?=[|a-z])|neg\()?(\||abs\()?(sext\()?(.*?)[|)]*")


def _then(read: Reader, function: Function) -> Reader:
    return lambda wave: function(read(wave))


def chosen_part(ops: Operands, modifier: str, default: Part = _WHOLE) -> Part:
    if modifier not in ops.modifiers:
        return default
    if (name := ops.modifiers.pop(modifier)) not in _PARTS:
        raise Fault(f"unknown modifier {modifier}:{name}")
    return _PARTS[name]


def part_reader(
    ops: Operands, text: str, kind: str, part: Part = _WHOLE, origin: lanes.Dpp | None = None
) -> Reader:
    if kind == "mask":
        read_mask = ops.scalar(text, 2)
        return lambda wave: lanes_of(read_mask(wave))
    match = _MODIFIED.fullmatch(text)
    assert match
    negate, absolute, extend, text = match.groups()
    dtype, bits = dtype_of(kind), int(kind[1:])
    if kind == "f64" and re.fullmatch(r"0x\w{1,8}", text):
        text += "00000000"  # a literal is the high word
    read = ops.lanes(text, bits)
    if origin:
        read = origin.moved(read)
    if part != _WHOLE:
        low, width = part
        word = np.int32 if extend else np.uint32
        read = _then(read, lambda a: a.view(word) << 32 - low - width >> 32 - width)
    if bits == 16:
        read = _then(read, lambda a: a.astype(np.uint16))
    if kind != "u32" or extend:
        read = _then(read, lambda a: a.view(dtype))
    if (absolute or negate) and dtype.kind != "f":
        raise Fault("an integer source takes no sign modifier")
    read = _then(read, np.abs) if absolute else read
    return _then(read, np.negative) if negate else read


def part_writer(ops: Operands, text: str, kind: str, part: Part, unused: str) -> Writer:
    """`unused` says what the rest of the register gets, in SDWA's words."""
    if kind == "mask":
        write_mask = ops.scalar_writer(text, 2)
        also_exec = ops.name.startswith("v_cmpx")

        def write_bits(wave: Wave, value: np.ndarray) -> None:
            bits = bits_of(value & wave.active)
            write_mask(wave, bits)
            if also_exec:
                wave.set_scalars(EXEC, 2, bits)

        return write_bits

    dtype = dtype_of(kind)
    if dtype.itemsize == 8:
        rows = ops.registers(text, 2).rows
        return lambda wave, a: wave.set_vectors(rows, a.astype(dtype).view("u4").reshape(64, 2).T)
    row = ops.registers(text).first
    if dtype.itemsize == 4 and part == _WHOLE:
        return lambda wave, a: wave.set_vectors(row, a.astype(dtype, copy=False).view(np.uint32))
    low, width = part
    field = 2**width - 1 << low

    def write_part(wave: Wave, value: np.ndarray) -> None:
        word = value.astype(dtype).view(f"u{dtype.itemsize}").astype(np.uint32) << low & field
        if unused == "UNUSED_PRESERVE":
            word |= wave.v[row] & (WORD ^ field)
        elif unused == "UNUSED_SEXT":
            above = 32 - low - width
            word = (word.view(np.int32) << above >> above).view(np.uint32)
        wave.set_vectors(row, word)

    return write_part


def _clamped(value: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(value, 0), 1)


def _modified(ops: Operands, name: str, operation: Operation) -> Function:
    """The operation's function, under `bitop3`, `mul`, `div` and `clamp`."""
    function, kind = operation.function, operation.results[0]
    if name.startswith("v_bitop3"):
        return partial(function, ops.number("bitop3"))
    if kind[0] == "f":
        scale, clamp = ops.number("mul", 1) / ops.number("div", 1), ops.flag("clamp")
        if clamp:
            return lambda *sources: _clamped(function(*sources) * scale)
        if scale != 1:
            return lambda *sources: function(*sources) * scale
    elif name in arithmetic.SATURATING and ops.flag("clamp"):
        exact, limits = arithmetic.SATURATING[name], np.iinfo(dtype_of(kind))
        return lambda a, b: np.clip(exact(a.astype(np.int64), b), limits.min, limits.max)
    return function


def _lane_wise(operation: Operation, ops: Operands) -> Action:
    results, sources, _, accumulates = operation
    texts = ops.expect(len(results) + len(sources) - accumulates)
    source_texts = texts[len(results) :] + texts[:accumulates]
    dpp = lanes.Dpp(ops) if ops.instruction.opcode.endswith("_dpp") else None

    # On these chips the 16-bit instructions that take op_sel keep the other half of their result's
    # register, and the older ones clear it.
    selects = [0] * 4
    if any(kind.endswith("16") for kind in sources):
        selects = ops.numbers("op_sel", 4)
    part, unused = _WHOLE, "UNUSED_PAD"
    has_op_sel = len(sources) == 3 or ops.name in ("v_add_i16", "v_sub_i16")
    if results[0].endswith("16") and has_op_sel and "legacy" not in ops.name:
        part, unused = (16 * selects[len(sources)], 16), "UNUSED_PRESERVE"
    part = chosen_part(ops, "dst_sel", part)
    if ops.modifiers.get("dst_unused") in ("UNUSED_PAD", "UNUSED_SEXT", "UNUSED_PRESERVE"):
        unused = ops.modifiers.pop("dst_unused")

    reads = []
    for n, (text, kind) in enumerate(zip(source_texts, sources)):
        source_part = chosen_part(ops, f"src{n}_sel", (16, 16) if selects[n] else _WHOLE)
        reads.append(part_reader(ops, text, kind, source_part, dpp if n == 0 else None))
    writes = [part_writer(ops, text, kind, part, unused) for text, kind in zip(texts, results)]
    if dpp:
        writes = [dpp.masked(write) for write in writes]
    function = _modified(ops, ops.name, operation)

    if len(writes) == 1:
        (write,) = writes
        return lambda wave: write(wave, function(*[read(wave) for read in reads]))

    def act(wave: Wave) -> None:
        for write, value in zip(writes, function(*[read(wave) for read in reads])):
            write(wave, value)

    return act


def _half_of(ops: Operands, text: str, kind: str, high: int) -> Reader:
    """One element of a packed source. A constant fills the low one only."""
    if kind.endswith("16"):
        if "." in text:
            text = str(constant(text, 16 if kind == "f16" else 32))
        word, dtype = ops.lanes(text), dtype_of(kind)
        return lambda wave: (word(wave) >> 16 * high).astype(np.uint16).view(dtype)
    if ops.find(text, 2) is None:
        value = constant(text, 32 if "." in text else 64)
        return part_reader(ops, str(value >> 32 * high & WORD), kind)
    if match := re.fullmatch(r"(\w)\[(\d+):\d+\]", text):
        return part_reader(ops, f"{match[1]}{int(match[2]) + high}", kind)
    return part_reader(ops, text + ("_lo", "_hi")[high], kind)


def _packed(name: str, ops: Operands) -> Action:
    operation = OPERATIONS[name]
    count, kind = len(operation.sources), operation.results[0]
    target, *texts = ops.expect(count + 1)
    if (ops.kernel.chip, name) == ("gfx950", "v_fma_f32") and _HIGH_FACTOR.search(
        ops.instruction.text
    ):
        raise Fault("lost addend: gfx950 is reported to compute this form's low half wrongly")
    halves = []
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        chosen = zip(texts, operation.sources, ops.numbers(select, count, default))
        reads = [_half_of(ops, *each) for each in chosen]
        signs = ops.numbers(negate, count) if kind[0] == "f" else [0] * count
        halves.append([_then(r, np.negative) if sign else r for r, sign in zip(reads, signs)])
    function, dtype = _modified(ops, name, operation), dtype_of(kind)
    rows = ops.registers(target, dtype.itemsize // 2).rows

    def act(wave: Wave) -> None:
        pair = np.array([function(*[read(wave) for read in half]) for half in halves], dtype)
        words = pair if dtype.itemsize == 4 else pair.T.ravel()
        wave.set_vectors(rows, words.view(np.uint32))

    return act


def _packed_move(ops: Operands) -> Action:
    target, *texts = ops.expect(3)
    ops.numbers("op_sel_hi", 2)  # has no effect
    reads = [_half_of(ops, t, "u32", high) for t, high in zip(texts, ops.numbers("op_sel", 2))]
    rows = ops.registers(target, 2).rows
    return lambda wave: wave.set_vectors(rows, np.array([read(wave) for read in reads]))


def _mixed(kind: str, part: Part, ops: Operands) -> Action:
    """An f32 FMA whose sources are each f32 or either half of a register."""
    target, *texts = ops.expect(4)
    reads = [
        part_reader(ops, text, "f16", (16 * high, 16)) if is_half else part_reader(ops, text, "f32")
        for text, high, is_half in zip(texts, ops.numbers("op_sel", 3), ops.numbers("op_sel_hi", 3))
    ]
    write = part_writer(ops, target, kind, part, "UNUSED_PRESERVE")
    function = _modified(ops, ops.name, OPERATIONS["v_fma_f32"])
    return lambda wave: write(wave, function(*[read(wave) for read in reads]).astype(np.float32))


_PACKED = """add_f32 mul_f32 fma_f32 add_f16 mul_f16 fma_f16 min_f16 max_f16 minimum3_f16
    maximum3_f16 add_u16 add_i16 sub_u16 sub_i16 mul_lo_u16 mad_u16 mad_i16 min_u16 min_i16 max_u16
    max_i16 lshlrev_b16 lshrrev_b16 ashrrev_i16"""

DECODERS: dict[str, Decoder] = {
    **{name: partial(_lane_wise, operation) for name, operation in OPERATIONS.items()},
    **{f"v_pk_{name}": partial(_packed, f"v_{name}") for name in _PACKED.split()},
    "v_pk_mov_b32": _packed_move,
    "v_fma_mix_f32": partial(_mixed, "f32", _WHOLE),
    "v_fma_mixlo_f16": partial(_mixed, "f16", (0, 16)),
    "v_fma_mixhi_f16": partial(_mixed, "f16", (16, 16)),
    "v_nop": lambda ops: lambda wave: None,
}
