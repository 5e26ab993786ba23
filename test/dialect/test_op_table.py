"""Every op has the rules that it needs, and its row of the table tells the truth."""

import numpy as np
import pytest
from mlir import ir

import tilewright as tw
from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.context import new_context
from tilewright.dialect.expr import constant
from tilewright.dialect.interpreter import evaluator, warpgroup
from tilewright.dialect.interpreter.program import Step, TileType
from tilewright.dialect.layout import Layout
from tilewright.dialect.ops.definition import Definition, Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.parse import parse
from tilewright.lowering import rocdl
from tilewright.lowering.cpu import program
from tilewright.lowering.nvvm import kernel, tcgen05
from tilewright.passes.placement import layout_rules
from tilewright.passes.portable import decompose


def names(*definitions):
    return {x.name for x in definitions}


def at(level):
    """The ops of a level, but for terminators, which whoever walks a block handles."""
    everything = {name for name, op in ops.TABLE.items() if level in op.levels}
    return everything - ops.names_with(Trait.TERMINATOR)


def compiled(level):
    """Those that are left after the portable passes."""
    return at(level) - ops.names_with(Trait.COMPOSITE) - names(ops.print_, ops.dequantize)


NO_TILES = names(ops.program_id, ops.worker, ops.cluster, ops.dim, ops.assume, ops.stop)
GRID = names(ops.program_id)  # `persist`, or the CPU's entry point, makes a loop of it
AMD_ONLY = names(ops.phase, ops.skew, ops.interleave)
AMD_DECODING = names(ops.decode_pairs)
NVIDIA_ONLY = names(ops.dot_issue, ops.dot_wait, ops.hold, ops.copy_out, ops.copy_wait, ops.fence)
NVIDIA_ONLY |= names(ops.scaled_dot_issue, ops.is_leader, ops.fill)
NVIDIA_ONLY |= names(ops.take_turn, ops.pass_turn, ops.in_role, ops.set_registers)
CLUSTERS = names(ops.cluster, ops.cluster_sum, ops.stand_by, ops.multicast)
NVIDIA_ONLY |= CLUSTERS
MX_DOT = names(ops.scaled_dot)  # `fit-products` leaves it only for a chip with the instruction
GPU_ONLY = MX_DOT | CLUSTERS | AMD_DECODING | names(ops.apply_scales, ops.bit_field)

# Each registry, and the ops that can reach it.
REGISTRIES = {
    "portable interpreter": (evaluator.RULES, lambda: at(Level.PORTABLE)),
    "placed interpreter": (evaluator.RULES, lambda: at(Level.PLACED)),
    "buffered interpreter": (warpgroup.RULES, lambda: at(Level.BUFFERED) - AMD_ONLY),
    "decompose": (decompose.RULES, lambda: at(Level.PLACED) & ops.names_with(Trait.COMPOSITE)),
    "layout": (layout_rules.RULES, lambda: compiled(Level.PORTABLE) - NO_TILES),
    "cpu": (program.RULES, lambda: compiled(Level.PORTABLE) - GRID - GPU_ONLY),
    "nvvm": (
        kernel.RULES | tcgen05.RULES,
        lambda: compiled(Level.BUFFERED) - GRID - AMD_ONLY - AMD_DECODING,
    ),
    "rocdl": (rocdl.RULES, lambda: compiled(Level.BUFFERED) - GRID - NVIDIA_ONLY),
}


def gaps(registry):
    rules, needed = REGISTRIES[registry]
    return needed() - rules.keys()


@pytest.mark.parametrize("registry", REGISTRIES)
def test_no_op_lacks_a_rule(registry):
    assert gaps(registry) == set()


@pytest.mark.parametrize("registry", REGISTRIES)
def test_no_rule_lacks_an_op(registry):
    assert REGISTRIES[registry][0].keys() - ops.TABLE.keys() == set()


@pytest.mark.parametrize("registry", sorted(REGISTRIES.keys() - {"decompose"}))
def test_a_new_op_shows_as_a_gap(registry, monkeypatch):
    monkeypatch.setitem(ops.TABLE, "tile.new", Definition("tile.new"))
    assert gaps(registry) == {"tile.new"}


def test_inferred_types_are_those_that_are_written(request):
    text = (request.config.rootpath / "examples" / "attention.mlir").read_text()
    module, checked = parse(text, "attention.mlir", new_context()), 0
    with module.context, ir.Location.unknown():
        for op in inspect.walk(inspect.functions(module)[0]):
            if infer := ops.TABLE[op.name].infer:
                values = {x: attributes.get(op, x) for x in op.attributes}
                assert infer([x.type for x in op.operands], values) == list(op.results.types), op
                checked += 1
    assert checked > 5


def test_builders_infer_layouts_and_ask_for_what_they_cannot_infer():
    with (
        new_context(),
        ir.Location.unknown(),
        ir.InsertionPoint((module := ir.Module.create()).body),
    ):
        tile = constant(1, types.tile((8, 64), types.f32(), Layout.parse("8w1, 2r1 32l1")))
        transposed, sums = ops.transpose(tile, dims=(1, 0)), ops.reduce(tile, axis=1, kind="sum")
        assert str(transposed.type) == 'tensor<64x8xf32, #tile.registers<"2r1 32l1, 8w1">>'
        assert str(sums.type) == 'tensor<8xf32, #tile.registers<"8w1">>'
        assert [str(x.type) for x in ops.worker()] == ["i32", "i32"]
        with pytest.raises(tw.Error, match=r"tile\.reshape cannot infer its result's type"):
            ops.reshape(tile)
        assert module.operation.verify()


def interpreted(name, *samples):
    """An op of one type on every combination of these numbers, as the interpreter computes it."""
    is_integer = name.endswith("i")
    numbers = np.array(samples).astype(np.int32 if is_integer else np.float32)
    is_unary = name.startswith("math.") or name == "arith.negf"
    operands = np.meshgrid(*[numbers] * (3 if name == "math.fma" else 1 if is_unary else 2))
    type_ = TileType(operands[0].shape, numbers.dtype, Layout(()))
    step = Step(name, (), (), (), (type_,), {}, (), True, None)
    with np.errstate(all="ignore"):
        return operands, evaluator.RULES[name](None, step, *operands)


def arithmetic_with(trait):
    found = ops.names_with(trait) & ops.names_with(Trait.ELEMENTWISE)
    return sorted(name for name in found if ops.TABLE[name].infer)  # conversions have none


@pytest.mark.parametrize("name", arithmetic_with(Trait.KEEPS_ZERO))
def test_zeros_are_kept(name):
    assert not interpreted(name, 0)[1].any()


SIGNS = Trait.NONNEGATIVE | Trait.NONNEGATIVE_IF_ANY | Trait.NONNEGATIVE_IF_ALL


@pytest.mark.parametrize("name", arithmetic_with(SIGNS))
def test_what_is_said_not_to_be_negative_is_not(name):
    small, large = (-7, -2, -1, 0, 1, 2, 7), (-(2**31), 30, 2**30 + 1)
    for samples, claim in (
        (small, ops.Sign.NONNEGATIVE_OR_OVERFLOWED),
        (small + large, ops.Sign.NONNEGATIVE),
    ):
        operands, results = interpreted(name, *samples)
        for result, *each in zip(results.flat, *(x.flat for x in operands)):
            signs = [ops.Sign.NONNEGATIVE if x >= 0 else ops.Sign.UNKNOWN for x in each]
            assert not (result < 0 and ops.sign_of(name, signs) >= claim), each
