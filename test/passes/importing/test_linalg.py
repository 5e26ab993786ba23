"""Linalg written by hand or at random, against NumPy."""

import contextlib
import functools
import pickle
from pathlib import Path

import numpy as np
import pytest
from stress.fuzz.linalg_programs import Program

import tilewright as tw

RANDOM = np.random.default_rng(0)
BUFFERS = (Path(__file__).parents[2] / "stress/robustness/seeds/buffers.linalg").read_text()
compiled_once = functools.cache(tw.compile)


@pytest.fixture(
    params=["cpu", *(pytest.param(x, marks=pytest.mark.costly) for x in ("sm_90a", "gfx942"))]
)
def run(request):
    def run(text, *arguments):
        compiled = compiled_once(text, request.param, link=False)
        with contextlib.nullcontext() if request.param == "cpu" else tw.simulate(request.param):
            compiled(*arguments)
        return compiled

    return run


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def reducing(element, body):
    return f"""
    func.func @f(%x: memref<5x300x{element}>, %r: memref<5x{element}>) {{
      linalg.reduce ins(%x : memref<5x300x{element}>) outs(%r : memref<5x{element}>)
        dimensions = [1] (%in: {element}, %out: {element}) {{
          {body} : {element}
          linalg.yield %y : {element}
        }}
      return
    }}"""


@pytest.mark.parametrize(
    "seed", [*range(11), *(pytest.param(x, marks=pytest.mark.costly) for x in range(11, 200))]
)
def test_generated(seed):
    Program(seed).check("sm_90a" if seed % 5 == 1 else "cpu")


@pytest.mark.parametrize(
    ("element", "op", "function"),
    [
        ("f32", "mulf", np.multiply),
        ("f32", "maximumf", np.maximum),
        ("f32", "minnumf", np.fmin),
        ("i8", "addi", np.add),
        ("i32", "xori", np.bitwise_xor),
        ("i64", "minsi", np.minimum),
        ("i8", "maxui", np.maximum),
        ("i1", "andi", np.logical_and),
        ("i1", "ori", np.logical_or),
    ],
)
def test_combiners(run, element, op, function):
    if element == "f32":
        x = 1 + normal(5, 301) / 20
        x[1, 17] = np.nan
    elif element == "i1":
        x = (RANDOM.random((5, 301)) < 0.002) ^ (op == "andi")
    else:
        x = RANDOM.integers(-100, 100, (5, 301)).astype(f"int{element[1:]}")
    result = x[:, 0].copy()
    run(reducing(element, f"%y = arith.{op} %in, %out"), x[:, 1:].copy(), result)
    if op.endswith("ui"):
        x, result = x.view(np.uint8), result.view(np.uint8)
    np.testing.assert_allclose(result, function.reduce(x, 1, dtype=x.dtype), rtol=1e-5)


def test_a_maximum_written_as_a_choice(run):
    x, result = normal(5, 300), np.full(5, 2.7, np.float32)
    body = "%c = arith.cmpf olt, %in, %out : f32\n%y = arith.select %c, %out, %in"
    run(reducing("f32", body), x, result)
    np.testing.assert_array_equal(result, x.max(1, initial=np.float32(2.7)))


@pytest.mark.parametrize("rows", [10, 131])
def test_memrefs_are_written_in_program_order(run, rows):
    a, b, c, total = normal(rows, 8), normal(8, 8).T, normal(rows, 8), np.array(3, np.float32)
    expected = a @ b + 1 + c
    expected[2:10] = b
    run(BUFFERS, a, b, c, total, 2)
    np.testing.assert_allclose(c, expected, atol=1e-5)
    np.testing.assert_allclose(total, 3 + expected.sum(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arg2": normal(11, 8)}, "axis 0 of 'arg2' has the wrong length"),
        ({"arg4": 5}, "a slice is out of range"),
        ({"arg4": -1}, "'arg4' is negative"),
        ({"arg0": normal(10, 16)[:, :8]}, "'arg0' has strides"),
    ],
)
def test_a_call_that_is_refused_writes_nothing(change, message):
    given = {f"arg{n}": x for n, x in enumerate([normal(10, 8), normal(8, 8).T, normal(10, 8)])}
    given |= {"arg3": normal(1), "arg4": 0, **change}
    before = given["arg2"].copy()
    with pytest.raises(tw.Error, match=message):
        compiled_once(BUFFERS, "cpu", link=False)(**given)
    np.testing.assert_array_equal(given["arg2"], before)


def test_an_argument_that_is_read_elsewhere_than_it_is_written(run):
    text = """
    func.func @f(%a: memref<200x200xf32>, %b: memref<200x200xf32>) {
      %t = memref.alloc() : memref<200x200xf32>
      linalg.transpose ins(%a : memref<200x200xf32>) outs(%t : memref<200x200xf32>)
        permutation = [1, 0]
      memref.copy %b, %a : memref<200x200xf32> to memref<200x200xf32>
      memref.copy %t, %b : memref<200x200xf32> to memref<200x200xf32>
      return
    }"""
    a, b = normal(200, 200), normal(200, 200)
    expected = b.copy(), a.T.copy()
    run(text, a, b)
    np.testing.assert_array_equal((a, b), expected)


MATMUL = """
func.func @f(%a: memref<?x?xIN>, %b: memref<?x?xIN>, %c: memref<?x?xOUT>) {
  linalg.matmul ins(%a, %b : memref<?x?xIN>, memref<?x?xIN>) outs(%c : memref<?x?xOUT>)
  return
}"""


@pytest.mark.parametrize(("given", "summed"), [("f16", "f32"), ("i8", "i32"), ("i32", "i32")])
@pytest.mark.parametrize(("m", "k", "n"), [(40, 64, 48), (7, 33, 9), (3, 0, 5), (0, 4, 5)])
def test_a_product_of_any_sizes(run, given, summed, m, k, n):
    dtypes = {"f16": np.float16, "f32": np.float32, "i8": np.int8, "i32": np.int32}
    a, b, c = (
        RANDOM.integers(-9, 9, shape).astype(dtypes[x])
        for shape, x in [((m, k), given), ((k, n), given), ((m, n), summed)]
    )
    expected = c + a.astype(np.int64) @ b.astype(np.int64)
    run(MATMUL.replace("IN", given).replace("OUT", summed), a, b, c)
    np.testing.assert_array_equal(c, expected)


def test_lanes_beyond_the_edge_may_divide_by_zero(run):
    text = """func.func @f(%a: tensor<5xi32>, %b: tensor<5xi32>) -> tensor<5xi32> {
      %r = arith.divsi %a, %b : tensor<5xi32>
      return %r : tensor<5xi32> }"""
    a, b, result = (
        np.arange(10, 15, dtype=np.int32),
        np.arange(1, 6, dtype=np.int32),
        np.zeros(5, np.int32),
    )
    run(text, a, b, result)
    np.testing.assert_array_equal(result, a // b)


def test_a_chain_is_saved_with_its_constants(tmp_path):
    text = """func.func @f(%x: tensor<?x3xbf16>) -> (tensor<?x3xbf16>, f32) {
      %c = arith.constant dense<[1.0, -2.5, 4.0]> : tensor<3xbf16>
      %b = linalg.broadcast ins(%c : tensor<3xbf16>) outs(%x : tensor<?x3xbf16>) dimensions = [0]
      %r = arith.addf %x, %b : tensor<?x3xbf16>
      %seven = arith.constant 7.0 : f32
      return %r, %seven : tensor<?x3xbf16>, f32 }"""
    chain = tw.compile(text, "cpu")
    chain.save(tmp_path / "f.tw")
    for copy in tw.load(tmp_path / "f.tw"), pickle.loads(pickle.dumps(chain)):
        x, result, scalar = (
            np.ones((2, 3), "bfloat16"),
            np.zeros((2, 3), "bfloat16"),
            np.zeros((), np.float32),
        )
        copy(x, result0=result, result1=scalar)
        assert (result.tolist(), scalar) == ([[2, -1.5, 5]] * 2, 7)


@pytest.mark.costly
def test_a_deep_function_reuses_its_temporaries():
    type_ = "tensor<16x16xf32>"
    steps = "\n".join(
        f"%p{n} = linalg.matmul ins(%x{n}, %w : {type_}, {type_}) "
        f"outs(%x{n} : {type_}) -> {type_}\n"
        f"%x{n + 1} = math.tanh %p{n} : {type_}"
        for n in range(6)
    )
    steps += "".join(f"\n%x{n + 1} = math.sin %x{n} : {type_}" for n in range(6, 600))
    header = f"func.func @f(%x0: {type_}, %w: {type_}) -> {type_}"
    chain = tw.compile(f"{header} {{\n{steps}\nreturn %x600 : {type_} }}", "cpu")
    x, w, result = normal(16, 16), normal(16, 16) / 8, normal(16, 16)
    chain(x, w, result)
    for n in range(600):
        x = np.tanh(x + x @ w) if n < 6 else np.sin(x)
    np.testing.assert_allclose(result, x, atol=1e-4)
    assert sum(step.name == "alloc" for step in chain.function.steps) == 2


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (reducing("f32", "%y = arith.subf %out, %in"), 3, "not known to be associative"),
        (
            reducing("f32", "%t = math.atan %in : f32\n%y = arith.addf %t, %out"),
            5,
            "math.atan has no counterpart",
        ),
        (reducing("f64", "%y = arith.addf %out, %in"), 2, "cannot hold f64"),
        (reducing("f32", "%y = arith.addi %out, %in"), 5, "arith.addi"),
        (
            "func.func @f(%x: tensor<*xf32>) -> tensor<*xf32> { return %x : tensor<*xf32> }",
            1,
            "ranked",
        ),
        (
            "func.func @f(%x: tensor<4xf32>, %c: i1) -> tensor<4xf32> {\n"
            "%r = scf.if %c -> tensor<4xf32> { scf.yield %x : tensor<4xf32> } "
            "else { scf.yield %x : tensor<4xf32> }\nreturn %r : tensor<4xf32> }",
            2,
            "scf.if cannot be converted",
        ),
    ],
    ids=range(6),
)
def test_refusals_name_the_op_and_its_line(text, line, message):
    with pytest.raises(tw.Error, match=message) as caught:
        tw.compile(text, "cpu")
    assert caught.value.place.line == line


def generic(arguments, maps, kinds, body):
    """A function of one op, whose first argument is its input and the others its outputs."""
    names = [f"%m{n}: memref<{x}>" for n, x in enumerate(arguments)]
    outputs = ", ".join(f"%m{n}" for n in range(1, len(maps)))
    types = ", ".join(f"memref<{x}>" for x in arguments[1 : len(maps)])
    spelled = ", ".join(f"affine_map<(i) -> ({x})>" for x in maps)
    return f"""func.func @f({", ".join(names)}) {{
      linalg.generic {{indexing_maps = [{spelled}], iterator_types = ["{kinds}"]}}
        ins({names[0]}) outs({outputs} : {types}) {{ {body} }}
      return }}"""


def test_a_body_that_stores_is_refused():
    body = """^b(%x: f32, %y: f32): %i = linalg.index 0 : index
      memref.store %x, %m2[%i] : memref<3xf32>
      linalg.yield %x : f32"""
    with pytest.raises(tw.Error, match=r"memref\.store cannot be converted in a body"):
        tw.compile(generic(["3xf32"] * 3, "ii", "parallel", body), "cpu")


@pytest.mark.parametrize(
    ("update", "is_best"),
    [("select %c, %x, %top", True), ("addf %x, %top", False), ("minnumf %x, %top", False)],
)
def test_the_place_of_an_extreme_needs_that_extreme(update, is_best):
    body = f"""^b(%x: f32, %top: f32, %at: i32): %i = linalg.index 0 : index
      %j = arith.index_cast %i : index to i32
      %c = arith.cmpf ogt, %x, %top : f32
      %place = arith.select %c, %j, %at : i32
      %new = arith.{update} : f32
      linalg.yield %new, %place : f32, i32"""
    text = generic(["4xf32", "f32", "i32"], ["i", "", ""], "reduction", body)
    top, place = np.zeros((), "f"), np.zeros((), "i")
    with contextlib.nullcontext() if is_best else pytest.raises(tw.Error, match="maximum so far"):
        tw.compile(text, "cpu")(np.float32([1, 6, 6, 2]), top, place)
        assert (top, place) == (6, 1)


def test_a_gather_takes_no_negative_stride():
    table = "?x?xf32, strided<[?, ?], offset: ?>"
    body = f"""^b(%k: i32, %y: f32): %i = arith.index_cast %k : i32 to index
      %j = linalg.index 0 : index
      %x = memref.load %m2[%i, %j] : memref<{table}>
      linalg.yield %x : f32"""
    gather = tw.compile(generic(["3xi32", "3xf32", table], "ii", "parallel", body), "cpu")
    rows, result, x = np.int32([2, 1, 0]), normal(3), normal(3, 3).T
    gather(rows, result, x)
    assert result.tolist() == x[rows, range(3)].tolist()
    with pytest.raises(tw.Error, match="no stride may be negative"):
        gather(rows, result, x[:, ::-1])


def test_a_function_of_scalars_and_a_constant_of_indices():
    text = """func.func @f(
        %x: tensor<6xf32>) -> tensor<2x3xf32> {
      %s = arith.constant dense<[2, 3]> : tensor<2xindex>
      %r = tensor.reshape %x(%s) : (tensor<6xf32>, tensor<2xindex>) -> tensor<2x3xf32>
      return %r : tensor<2x3xf32> }"""
    tw.compile(text, "cpu")(x := normal(6), result := normal(2, 3))
    assert result.tolist() == x.reshape(2, 3).tolist()
    tw.compile("func.func @f(%x: f32) -> f32 { return %x : f32 }", "cpu")(2.0, result := normal(1))
    assert result == 2
