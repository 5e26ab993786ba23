"""Giving operands one type, and emitting an elementwise op on them."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn, cast

from tilewright.dialect import formats
from tilewright.errors import CompileError
from tilewright.language import active, remedies
from tilewright.language.guards import varying
from tilewright.language.values import affine, dtypes, fp4, hidden_lengths, shapes
from tilewright.language.values.affine import Affine
from tilewright.language.values.dtypes import DType, Kind, Number, Type
from tilewright.language.values.tile import NoResult, Tile, describe

Operand = Tile | Number
_SIGN = 1 << 31


def as_operand(value: Any) -> Operand:
    if isinstance(value, Tile):
        return value
    if type(value) is varying.Varying:
        return cast(Number, value)
    if (number := dtypes.as_number(value)) is not None:
        return number
    hidden_lengths.refuse_any([value])
    if isinstance(value, NoResult):
        value.refuse()
    if hasattr(value, "__dlpack__"):
        build = active.build()
        if getattr(value, "ndim", None) == 0 and build and not build.reads.is_outside(value):
            return value.item()  # as in `torch.tensor(-math.inf)`
        refuse_array(value)
    remedy = remedies.for_operand(value)
    raise CompileError(f"expected a number, a scalar or a tile, not {describe(value)}{remedy}")


def refuse_array(array: Any) -> NoReturn:
    """It met a run-time value, but is not one of the kernel's arrays."""
    build = active.build()
    if build is not None:
        build.reads.objects.demand(array)
    remedy = "pass it as a positional argument, or let a function that is one capture it"
    if build is not None and not build.reads.is_outside(array):
        remedy = "make it with tw.arange, tw.full or tw.stack, or pass it as a positional argument"
    raise CompileError(f"this {type(array).__name__} is not one of the kernel's arrays; {remedy}")


def dtype_of(value: Any) -> DType:
    operand = as_operand(value)
    if isinstance(operand, Tile):
        return operand.dtype
    dtype = dtypes.default_for(cast(Number, dtypes.as_number(varying.value_of(operand))))
    # An integer that outgrows i32 will not convert to it, but one that shrinks would go unseen.
    return dtype if dtype != dtypes.i64 or not dtypes.i32.holds(cast(int, operand)) else dtypes.i32


def as_tile(value: Any) -> Tile:
    return convert(value, dtype_of(value))


def common_dtype(values: Sequence[Any], at_least: Kind = Kind.BOOLEAN) -> DType:
    """The type that an op computes in. A Python number counts only if it is of a higher kind."""
    typed = [value.dtype for value in values if isinstance(value, Tile)]
    top = max((dtype.kind for dtype in typed), default=-1)
    typed += [dtype for dtype in map(dtype_of, values) if dtype.kind > top]
    dtype = functools.reduce(dtypes.promote, typed)
    if dtype.is_minifloat and at_least > Kind.BOOLEAN:
        return dtypes.f32
    if dtype.kind >= at_least:
        return dtype
    return dtypes.f32 if at_least is Kind.FLOAT else dtypes.i32


def unify(values: Sequence[Any], at_least: Kind = Kind.BOOLEAN) -> list[Tile]:
    dtype = common_dtype(values, at_least)
    return [convert(value, dtype) for value in values]


def apply(name: str, operands: Sequence[Tile], dtype: DType | None = None, **values: Any) -> Tile:
    """Emit an elementwise op. Its result has the type of the last operand, unless told."""
    builder = active.builder()
    dtype = dtype or operands[-1].dtype
    handles, shape, axes = shapes.align(operands)
    [handle] = builder.emit(name, handles, [Type(shapes.along(shape, axes), dtype)], **values)
    if shape:
        return Tile(handle, dtype, shape, axes)
    forms = [operand.form for operand in operands]
    recipe = (name, dtype, *forms, *values.values())
    form = affine.combine(name, forms) or Affine.of(builder.symbol(recipe, handle))
    return Tile(handle, dtype, known_form=form)


def constant(number: Number, dtype: DType) -> Tile:
    if isinstance(number, varying.Varying):
        if dtype.is_minifloat:
            varying.refuse_any([number])
        return Tile(active.builder().added(varying.as_parameter(number, dtype), dtype), dtype)
    if dtype.kind is Kind.INTEGER and not dtype.holds(int(number)):
        remedy = "use a number of at most 64 bits"
        if wider := next((x for x in (dtypes.i32, dtypes.i64) if x.holds(int(number))), None):
            remedy = f"use tw.{wider}, converting any other operand with .astype"
        raise CompileError(f"{number} does not fit in {dtype}; {remedy}")
    if dtype == dtypes.u32:
        return retyped(constant((int(number) ^ _SIGN) - _SIGN, dtypes.i32), dtype)
    if dtype == dtypes.f4e2m1:
        return fp4.encode(constant(number, dtypes.f32))
    if dtype.is_fp8 and abs(number) > (largest := formats.FP8[dtype.name].largest):
        number = largest if number > 0 else -largest
    builder = active.builder()
    handle = builder.constant(number, dtype)
    if dtype.kind is Kind.INTEGER:
        return Tile(handle, dtype, known_form=Affine(int(number)))
    return Tile(handle, dtype, known_form=Affine.of(builder.symbol((repr(number), dtype), handle)))


def convert(value: Any, dtype: DType) -> Tile:
    """A number, scalar or tile as a run-time value of `dtype`, by the rules of `astype`."""
    tile = as_operand(value)
    if dtype == dtypes.u8:
        return unsigned(low_bytes(tile))
    if not isinstance(tile, Tile):
        return constant(tile, dtype)
    source = tile.dtype
    if source == dtype:
        return tile
    if dtype == dtypes.i8 and tile.low_bytes is not None:
        return tile.low_bytes
    if source == dtypes.f4e2m1:
        return convert(fp4.decode(tile), dtype)
    if dtype == dtypes.f4e2m1:
        return fp4.encode(convert(tile, dtypes.f32))
    if (dtype.is_fp8 and source != dtypes.f32) or (source.is_fp8 and dtype.kind < Kind.FLOAT):
        return convert(convert(tile, dtypes.f32), dtype)
    is_unsigned = source in (dtypes.boolean, dtypes.u32)
    match source.kind, dtype.kind:
        case _, Kind.BOOLEAN:
            return tile != 0
        case Kind.FLOAT, Kind.INTEGER if dtype == dtypes.u32:
            return _saturated_u32(widen(tile))
        case Kind.FLOAT, Kind.INTEGER:
            name = "fptosi"
        case _, Kind.INTEGER if source.bits == dtype.bits:
            return retyped(tile, dtype)
        case _, Kind.INTEGER:
            name = "trunci" if source.bits > dtype.bits else "extui" if is_unsigned else "extsi"
        case Kind.BOOLEAN | Kind.INTEGER, _:
            name = "uitofp" if is_unsigned else "sitofp"
        case _ if source.bits == dtype.bits:
            return convert(widen(tile), dtype)
        case _:
            name = "extf" if source.bits < dtype.bits else "truncf"
    return apply(f"arith.{name}", [tile], dtype)


def retyped(tile: Tile, dtype: DType) -> Tile:
    """The same SSA value, as another type that has the same one in IR."""
    return Tile(tile.handle, dtype, tile.shape, tile.axes, tile.known_form)


def with_signed_order(tile: Tile) -> Tile:
    """For IR's signed comparisons: u32 as i32 in the same order. `from_signed_order` undoes it."""
    return retyped(tile ^ _SIGN, dtypes.i32) if tile.dtype == dtypes.u32 else tile


def from_signed_order(tile: Tile, dtype: DType) -> Tile:
    return retyped(tile, dtype) ^ _SIGN if dtype == dtypes.u32 else tile


def _saturated_u32(x: Tile) -> Tile:
    low, high = (convert(convert(part, dtypes.i32), dtypes.u32) for part in (x, x - _SIGN))
    low = apply("arith.maxsi", unify([low, 0]))
    return apply("arith.select", [x >= _SIGN, high + _SIGN, low])


def unsigned(signed: Tile) -> Tile:
    """An i8 tile's bytes as i32 from 0 to 255. Narrowing the result gives that very tile back."""
    result = apply("arith.extui", [signed], dtypes.i32)
    result.low_bytes = signed
    return result


def low_bytes(value: Any) -> Tile:
    """As i8, the bytes that a u8 array would hold for a value."""
    if not isinstance(operand := as_operand(value), Tile):
        if not 0 <= operand < 256:
            raise CompileError(f"{operand} does not fit in u8; use a number from 0 to 255")
        return constant((int(operand) ^ 128) - 128, dtypes.i8)
    return convert(operand if is_integer(operand) else convert(operand, dtypes.i32), dtypes.i8)


def widen(tile: Tile) -> Tile:
    """The same values in at least 32 bits."""
    if tile.dtype.bits >= 32:
        return tile
    return convert(tile, dtypes.f32 if tile.dtype.kind is Kind.FLOAT else dtypes.i32)


def as_index(value: Any, what: str) -> Tile:
    """An integer as i32. It saturates, so that what was out of range stays out of range."""
    if not is_integer(value):
        if hasattr(value, "__dlpack__"):
            refuse_array(value)
        raise CompileError(
            f"{what} must be an integer, not {describe(value)}{remedies.for_index(value)}"
        )
    if not isinstance(value, Tile):
        if type(value) is not varying.Varying and not dtypes.i32.holds(int(value)):
            raise CompileError(f"{what} must fit in 32 bits, but is {value}")
    elif value.dtype == dtypes.u32:
        value = apply("arith.select", [value < _SIGN, *unify([value, _SIGN - 1])])
    elif value.dtype.bits > 32:
        value = apply("arith.minsi", unify([value, 2**31 - 1]))
        value = apply("arith.maxsi", unify([value, -(2**31)]))
    return convert(value, dtypes.i32)


def as_scalar_index(value: Any, what: str) -> Tile:
    if isinstance(value, Tile) and value.shape:
        raise CompileError(f"{what} must be a scalar, not {value}; reduce it, as with tw.max")
    return as_index(value, what)


def is_integer(value: Any) -> bool:
    if isinstance(value, Tile):
        return value.dtype.kind is Kind.INTEGER
    return type(dtypes.as_number(varying.value_of(value))) is int


def length_between(start: Any, stop: Any, what: str) -> int:
    """`stop - start`, which must be a positive compile-time constant."""
    forms = []
    hidden_lengths.refuse_any((start, stop))
    if type(start) is type(stop) is varying.Varying:
        start, stop = 0, varying.settled(stop - start)
    for bound in (start, stop):
        if not is_integer(bound) or (isinstance(bound, Tile) and bound.shape):
            gather = "; to gather, index with `starts[:, None] + tw.arange(N)`"
            remedy = gather if is_integer(bound) else remedies.for_index(bound)
            raise CompileError(
                f"the bounds of {what} must be integers, not {describe(bound)}{remedy}"
            )
        forms.append(bound.form if isinstance(bound, Tile) else Affine(int(bound)))
    length = forms[1] - forms[0]
    if length.terms:
        rest = "mask the rest" if what == "tw.arange" else "reads past an array's end give zero"
        raise CompileError(
            f"the length of {what} must be known at compile time; make it end at start + N, with N "
            f"a constant or a keyword-only parameter ({rest})"
        )
    if length.constant < 1:
        remedy = "negative bounds do not count from the end"
        remedy = remedy if forms[1].constant < 0 else "write start : start + N"
        raise CompileError(
            f"the length of {what} must be at least 1, not {length.constant}; {remedy}"
        )
    return length.constant
