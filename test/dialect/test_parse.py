"""What lit files cannot show: generated input at the limits, encodings and IR built in Python."""

from unittest import mock

import pytest
from mlir import ir

from tilewright.dialect import attributes, inspect
from tilewright.dialect.context import new_context
from tilewright.dialect.parse import parse
from tilewright.dialect.verifier import verify
from tilewright.errors import CompileError, Place


@pytest.fixture(scope="module")
def context():
    return new_context()


def kernel(body="", arguments="%c: i1"):
    return f"func.func @f({arguments}) {{\n{body}\nreturn\n}}\n"


def nested(depth):
    return kernel("scf.if %c {\n" * depth + "}" * depth)


def chain(count, definition):
    links = (f"#a{n + 1} = {definition.replace('$', f'#a{n}')}\n" for n in range(count))
    return "#a0 = 0\n" + "".join(links) + kernel(arguments=f"%c: i1 {{my.note = #a{count}}}")


def test_ops_and_arguments_are_located_in_the_named_file(context):
    text = kernel('  %0 = arith.andi %c, %c : i1\n%1 = arith.ori %c, %c : i1 loc("k.py":7:2)')
    module = parse(text, "größe.mlir", context)
    (function,) = inspect.functions(module)
    first, second, _ = inspect.walk(function)
    assert inspect.place_of(first) == Place("größe.mlir", 2, 8)
    assert inspect.place_of(second) == Place("k.py", 7, 2)
    assert inspect.body(function).arguments[0].location.filename == "größe.mlir"


def test_a_syntax_error_has_its_place(context):
    with pytest.raises(CompileError, match="undeclared SSA value") as caught:
        parse(kernel("%0 = arith.andi %c, %d : i1"), "k.mlir", context)
    assert caught.value.place == Place("k.mlir", 2, 21)


def test_a_context_without_the_dialect_gets_it():
    assert "tile.assume" in str(parse(kernel('"tile.assume"(%c) : (i1) -> ()'), "k", ir.Context()))


def test_crlf_and_non_ascii_text(context):
    text = "// naïve ((( 注意\n" + kernel(arguments='%c: i1 {tile.name = "größe"}')
    module = parse(text.replace("\n", "\r\n"), "k", context)
    (function,) = inspect.functions(module)
    assert inspect.name_of(inspect.body(function).arguments[0]) == "größe"
    assert inspect.place_of(function).line == 2


def test_strings_and_comments_are_not_code(context):
    noise = "(" * 500 + " memref.alloc affine_map tile.version = 9"
    text = f"// {noise}\n" + kernel(arguments=f'%c: i1 {{tile.name = "\\"{noise}"}}')
    assert noise in str(parse(text, "k", context))


def test_the_generic_form(context):
    text = kernel("scf.for %n = %i to %i step %i : i32 {}", "%i: i32")
    module = parse(text, "k", context)
    generic = module.operation.get_asm(print_generic_op_form=True)
    assert str(parse(generic, "k", context)) == str(module)


def test_nesting_up_to_the_limit(context):
    assert str(parse(nested(64), "k", context)).count("scf.if") == 64


REFUSED = {
    "regions": (nested(65), "nest more than 64 deep"),
    "braces": (nested(50_000), "brackets nest more than 200 deep"),
    "arrays": ("#a = " + "[" * 100_000, "brackets nest more than 200 deep"),
    "arrows": ("!a = " + "tuple<() -> " * 100_000, "brackets nest more than 200 deep"),
    "deep aliases": (chain(20_000, "[$]"), "brackets nest more than 200 deep"),
    "doubling aliases": (chain(60, "[$, $]"), "with its aliases written out"),
    "affine recursion": ("#a = affine_map<(d) -> (" + "-" * 100_000 + "d)>", "no affine maps"),
    "length": (kernel("// " + "x" * (4 << 20)), "over 4194304 characters"),
    "number": (kernel(f"%0 = arith.constant {'9' * 500_000} : i32"), "may have 400 digits"),
    "surrogate": (kernel("// \ud800"), "valid UTF-8"),
    "unclosed string": ('"' + "\\\\" * 100_000, "string literal"),
    "long shape": (f"!a = vector<{'1x' * 100_000}f32>", "at most 32 axes"),
    "custom form": (kernel("tile.assume %c : i1"), "k:2:1: tile.assume has only the generic form"),
    "empty": ("", "the module is empty"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_before_it_can_do_harm(context, case):
    text, message = REFUSED[case]
    with pytest.raises(CompileError, match=message):
        parse(text, "k", context)


def test_every_truncation_of_a_program_is_an_error(context):
    text = kernel('%0 = "tile.iota"() {axis = 0} : () -> tensor<4xi32>').rstrip()
    for end in range(len(text)):
        with pytest.raises(CompileError):
            parse(text[:end], "k", context)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (kernel("%0 = memref.alloc() : memref<4xf32>"), "memref.alloc is not part of tile IR"),
        (kernel(arguments="%v: memref<4xf32, affine_map<(d) -> (d * 2)>>"), "strided or identity"),
        ("module attributes {tile.version = 2, tile.new} {}", "tile.version is 2"),
    ],
)
def test_modules_that_did_not_come_through_parse(context, text, message):
    with pytest.raises(CompileError, match=message):
        verify(ir.Module.parse(text, context))


def test_upstream_rules_are_checked_on_edited_ir(context):
    module = parse(kernel("%0 = arith.constant 0 : i32"), "k.mlir", context)
    constant = next(inspect.walk(inspect.functions(module)[0]))
    with context:
        attributes.put(constant, "value", "zero")
    with pytest.raises(CompileError, match="same type") as caught:
        verify(module)
    assert caught.value.place == Place("k.mlir", 2, 6)


def test_ctrl_c_during_a_walk_stays_an_interrupt(context):
    module = parse(kernel(), "k.mlir", context)
    interrupting = mock.patch.object(inspect, "Op", side_effect=KeyboardInterrupt)
    with interrupting, pytest.raises(KeyboardInterrupt):
        inspect.walk(module.operation)
