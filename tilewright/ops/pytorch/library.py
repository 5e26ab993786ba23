"""The table of the library's custom ops: their arguments, results, gradients and autocast."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilewright import ops
from tilewright.dialect.formats import NVFP4, block_of
from tilewright.ops.flash.gradients import Gradients
from tilewright.ops.flash.merge import merge_attention_backward
from tilewright.ops.gemm.moe import moe_weight_gradient
from tilewright.ops.int4 import Int4Tensor, check_group
from tilewright.ops.mx import MXTensor, check_format, dequantize_mx, packed_bytes
from tilewright.ops.pytorch import derivatives, templates
from tilewright.ops.pytorch.custom_op import OPS as OPS
from tilewright.ops.pytorch.custom_op import CustomOp
from tilewright.ops.pytorch.shortcut import Shortcut
from tilewright.ops.pytorch.slots import (
    DEVICE,
    DTYPE,
    FLAG,
    FUNCTION,
    INTEGER,
    INTEGERS,
    MOD,
    NAMES,
    OPERAND,
    OPTIONAL_TENSOR,
    PARTS,
    REAL,
    SCALE,
    SEED,
    TENSOR,
    TEXT,
    Kind,
    Written,
    or_tensor,
)
from tilewright.ops.pytorch.tracking import Derivative

_OPTIONS = {
    **dict.fromkeys(("scale", "softcap", "dropout_p"), REAL),
    **dict.fromkeys(("causal", "deterministic"), FLAG),
    **dict.fromkeys(("diagonal", "splits"), INTEGER),
    **dict.fromkeys(("bias", "sinks", "alibi_slopes", "token_pos_in_items"), OPTIONAL_TENSOR),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), SCALE),
    **dict.fromkeys(("score_mod", "mask_mod"), MOD),
    **dict.fromkeys(("window", "origin"), INTEGERS),
    **dict.fromkeys(("softcap_kind", "precision"), TEXT),
    "seed": SEED,
    "prefix_len": or_tensor(INTEGER),
}


def _tensors(names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), TENSOR)


def _plain(op: Any) -> Callable[..., Any]:
    return op.__wrapped__


def _result_type(x: Any) -> Any:
    return torch.bfloat16 if x.element_size() == 1 else x.dtype


def _with_lse(out: Any) -> tuple[Any, Any]:
    *entries, tokens, heads, _ = out.shape
    return out, out.new_empty((*entries, heads, tokens), dtype=torch.float32)


def _forward(op: Any, kinds: Mapping[str, Kind], derivative: Derivative | None) -> CustomOp:
    """The custom op always gives the LSE, which the backward pass needs."""
    arrays = tuple(kinds)[:3]

    def fake(**slots: Any) -> tuple[Any, Any]:
        q, _, v = (slots[name] for name in arrays)
        return _with_lse(q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=_result_type(q)))

    return CustomOp(
        _plain(op),
        {**kinds, **_OPTIONS, "return_lse": FLAG},
        2,
        fake,
        derivative,
        lowered=arrays,
        later=("precision",),
        run=lambda plain, arguments: plain(**arguments | {"return_lse": True}),
        finish=lambda results, arguments: results if arguments.get("return_lse") else results[0],
    )


def _backward(op: Any, indices: str = "") -> CustomOp:
    """A gradient that is not computed is None for the caller, and empty for PyTorch."""
    kinds = _tensors(f"dout q k v out lse {indices}") | {"dlse": OPTIONAL_TENSOR, "bias_grad": FLAG}
    kinds["learned"] = NAMES

    def computed(arguments: Mapping[str, Any]) -> list[Any]:
        """The inputs whose gradients are, and None for the others."""
        skipped = () if arguments.get("bias_grad", True) else ("bias",)
        return [None if name in skipped else arguments.get(name) for name in Gradients._fields]

    def filled(gradients: Any, learned: Any, q: Any) -> tuple[Any, ...]:
        return *(q.new_empty(0) if x is None else x for x in gradients), list(learned)

    def run(plain: Any, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        gradients, learned = plain(**{"learned": (), **arguments})
        return filled(gradients, learned, arguments["q"])

    def fake(**slots: Any) -> tuple[Any, ...]:
        paths = templates.paths_in(slots["score_mod"]) if "score_mod" in slots else ()
        known = slots | dict(zip(paths, slots.get("score_mod_captures", ())))
        # The op itself refuses an unknown name.
        learned = [known.get(x, slots["q"]) for x in NAMES.unpack("learned", slots) or ()]
        gradients = [x if x is None else x.new_empty(x.shape) for x in computed(slots)]
        return filled(gradients, [x.new_empty(x.shape) for x in learned], slots["q"])

    def finish(results: Any, arguments: Mapping[str, Any]) -> Any:
        found = Gradients(*[None if x is None else y for x, y in zip(computed(arguments), results)])
        return found if arguments.get("learned") is None else (found, tuple(results[-1]))

    return CustomOp(
        _plain(op),
        {**kinds, **_OPTIONS, "return_lse": FLAG},
        len(Gradients._fields),
        fake,
        derivatives.of_backward(op.__name__, [*kinds, *derivatives.LEARNABLE]),
        lowered=("dout", "q", "k", "v", "out"),
        later=("precision",),
        ends_in_list=True,
        run=run,
        finish=finish,
    )


def _merged(outputs: Any = None, outputs_tensor: Any = None, **_: Any) -> tuple[Any, Any]:
    part = (outputs or outputs_tensor)[0]
    return _with_lse(part.new_empty(part.shape))


def _matmul_result(a: Any, b: Any, out_dtype: Any = None, **rest: Any) -> Any:
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    if a.dtype == torch.int8 and rest.keys() <= {"precision"}:
        out_dtype = out_dtype or torch.int32
    return a.new_empty(shape, dtype=out_dtype or _result_type(a))


def _scaled_matmul_result(a: Any, b: Any, out_dtype: Any = None, **_: Any) -> Any:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype or derivatives.meeting_type(a, b))


def _moe_matmul_result(a: Any, w: Any, topk_ids: Any, out_dtype: Any = None, **_: Any) -> Any:
    return a.new_empty(
        (*topk_ids.shape, w.shape[1]), dtype=out_dtype or derivatives.meeting_type(a, w)
    )


def _quantized(x: Any, format: str, **_: Any) -> tuple[Any, ...]:
    """The last is the tensor scale, which is empty if the format has none."""
    check_format(format)
    lengths = packed_bytes(x.shape[-1], format), x.shape[-1] // block_of(format)
    arrays = (x.new_empty((*x.shape[:-1], n), dtype=torch.uint8) for n in lengths)
    return *arrays, x.new_empty(int(format == NVFP4), dtype=torch.float32)


def _arrays_of(x: MXTensor) -> tuple[Any, ...]:
    return (
        x.data,
        x.scales,
        x.tensor_scale if x.format == NVFP4 else x.data.new_empty(0, dtype=torch.float32),
    )


def _mx_tensor(results: Any, arguments: Mapping[str, Any]) -> MXTensor:
    format = arguments["format"]
    return MXTensor(results[0], results[1], format, results[2] if format == NVFP4 else None)


def _quantized_int4(x: Any, group: int = 128) -> tuple[Any, ...]:
    check_group(x.shape, group)
    *leading, n, k = x.shape
    data = x.new_empty((*leading, n, k // 2), dtype=torch.uint8)
    return data, *(x.new_empty((*leading, k // group, n)) for _ in range(2))


def _dequantized(
    x: Any, x_scales: Any, x_format: str | None = None, dtype: Any = torch.float32, **_: Any
) -> Any:
    rows, each = (x_scales, block_of(x_format)) if x_format else (x, 2)
    return x.new_empty((*rows.shape[:-1], rows.shape[-1] * each), dtype=dtype)


def _weight_gradient(dout: Any, a: Any, experts: int, out_dtype: Any, **_: Any) -> Any:
    return dout.new_empty((experts, dout.shape[-1], a.shape[-1]), dtype=out_dtype)


_FINISHING = {"bias": OPTIONAL_TENSOR, "epilogue": FUNCTION}
_TABLE = [
    _forward(
        ops.attention,
        _tensors("q k v") | {"kv_lens": OPTIONAL_TENSOR},
        derivatives.of_attention("attention"),
    ),
    _forward(
        ops.varlen_attention,
        _tensors("q k v cu_seqlens_q cu_seqlens_k"),
        derivatives.of_attention("varlen_attention"),
    ),
    _forward(
        ops.paged_attention,
        _tensors("q k_pages v_pages qo_indptr")
        | dict.fromkeys(("kv_indptr", "kv_indices", "kv_last_page_len"), OPTIONAL_TENSOR)
        | {"layout": TEXT, "block_table": OPTIONAL_TENSOR, "kv_lens": OPTIONAL_TENSOR},
        None,
    ),
    CustomOp(
        _plain(ops.append_to_pages),
        {"k": TENSOR, "v": OPTIONAL_TENSOR, "k_pages": Written("Tensor(a!) {0}")}
        | {"v_pages": Written("Tensor(b!)? {0}=None"), "slots": TENSOR}
        | {"layout": TEXT, "k_scale": SCALE, "v_scale": SCALE},
        0,
        lambda **_: None,
        mutated=("k_pages", "v_pages"),
    ),
    _backward(ops.attention_backward),
    _backward(ops.varlen_attention_backward, "cu_seqlens_q cu_seqlens_k"),
    CustomOp(
        _plain(ops.merge_attention),
        {"outputs": PARTS, "lses": PARTS},
        2,
        _merged,
        derivatives.MERGE,
    ),
    CustomOp(
        merge_attention_backward,
        _tensors("part part_lse out lse dout") | {"dlse": OPTIONAL_TENSOR},
        2,
        lambda part, **_: _with_lse(part.new_empty(part.shape)),
    ),
    CustomOp(
        _plain(ops.dropout_mask),
        {"like": DEVICE, "shape": INTEGERS, "dropout_p": REAL, "seed": SEED},
        1,
        lambda like, shape, **_: like.new_empty(shape, dtype=torch.bool),
    ),
    CustomOp(
        _plain(ops.matmul),
        _tensors("a b")
        | {"a_scale": SCALE, "b_scale": SCALE, "out_dtype": DTYPE}
        | {"epilogue": FUNCTION, "precision": TEXT, "bias": OPTIONAL_TENSOR},
        1,
        _matmul_result,
        derivatives.MATMUL,
        lowered=("a", "b"),
    ),
    CustomOp(
        _plain(ops.scaled_matmul),
        {"a": OPERAND, "b": OPERAND, "out_dtype": DTYPE} | _FINISHING,
        1,
        _scaled_matmul_result,
        derivatives.SCALED_MATMUL,
        lowered=("a", "b"),
    ),
    CustomOp(
        _plain(ops.moe_matmul),
        {"a": OPERAND, "w": OPERAND, "topk_ids": TENSOR}
        | {"topk_weights": OPTIONAL_TENSOR, "out_dtype": DTYPE}
        | {"a_scale": OPTIONAL_TENSOR, "b_scale": OPTIONAL_TENSOR}
        | _FINISHING,
        1,
        _moe_matmul_result,
        derivatives.MOE_MATMUL,
        lowered=("a", "w"),
    ),
    CustomOp(
        moe_weight_gradient,
        _tensors("dout a topk_ids") | {"experts": INTEGER, "out_dtype": DTYPE},
        1,
        _weight_gradient,
    ),
    CustomOp(
        _plain(ops.quantize_int4),
        {"x": TENSOR, "group": INTEGER},
        3,
        _quantized_int4,
        run=lambda plain, arguments: tuple(vars(plain(**arguments)).values()),
        finish=lambda results, _: Int4Tensor(results[0], results[1], results[2]),
    ),
    CustomOp(
        _plain(ops.quantize_mx),
        {"x": TENSOR, "format": TEXT, "rounding": TEXT},
        3,
        _quantized,
        run=lambda plain, arguments: _arrays_of(plain(**arguments)),
        finish=_mx_tensor,
    ),
    CustomOp(_plain(dequantize_mx), {"x": OPERAND, "dtype": DTYPE}, 1, _dequantized),
]
for _name, _arrays in ("attention", 3), ("varlen_attention", 5):
    OPS[_name].shortcut = Shortcut(OPS[_name], OPS[f"{_name}_backward"], _arrays).call
