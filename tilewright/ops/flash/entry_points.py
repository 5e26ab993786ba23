"""Attention over dense, ragged and paged batches."""

from collections.abc import Sequence
from typing import Any

from tilewright.dialect.formats import FP8, OCP
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.flash import indices
from tilewright.ops.flash.batches import Batch, BlockTable, Dense, Pages, Runs, ragged
from tilewright.ops.flash.forward import forward
from tilewright.ops.flash.gradients import Results, gradients
from tilewright.ops.flash.options import Options, options_of, variant_of
from tilewright.ops.operands import check_fp8_flavour, target_of
from tilewright.ops.results import result_for
from tilewright.ops.views import permuted, with_unit_axis
from tilewright.runtime.arrays import Array, describe, empty
from tilewright.runtime.elements import FLOATS
from tilewright.runtime.replay.sizes import value_of

MAX_HEAD_SIZE, MAX_VALUE_SIZE = 576, 512
_Checked = tuple[tuple[Array, Array, Array], Batch, Target | None]  # q, k and v come first


def attention(
    q: Any, k: Any, v: Any, *, kv_lens: Any = None, out: Any = None, **options: Any
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for arrays shaped (batch, sequence, heads, head size).

    `k` and `v` may have fewer heads, each shared by neighbouring query heads. With `causal`, the
    last query sees the last key. A row that sees no key is 0. With `return_lse` the result is a
    pair, whose second part is each row's log of its sum, f32 and shaped (batch, heads, sequence).
    Sequence `b` has only its first `kv_lens[b]` keys. docs/reference/ops.md lists the options.
    """
    op = "attention"
    (q, k, v), batch, target = _dense(op, q, k, v, kv_lens)
    return _attend(q, k, v, out, batch, options_of(op, options), target)


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    bias_grad: bool = True,
    learned: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """The gradients of q, k, v, the bias and the sinks, from those of `attention`'s results.

    `out` and `lse` are what it returned for these arrays and options. The gradient of a bias or of
    sinks that were not given is None, as is the bias's without `bias_grad`. `learned` names
    "alibi_slopes" or captured arrays, such as "score_mod.table", and makes the result a pair whose
    second part has their gradients.
    """
    op = "attention_backward"
    arrays, batch, _ = _dense(op, q, k, v)
    results = Results(out, lse, dout, dlse)
    return gradients(op, arrays, results, batch, options_of(op, options), bias_grad, learned)


def _dense(op: str, q: Any, k: Any, v: Any, kv_lens: Any = None) -> _Checked:
    q, k, v = describe(q, "q"), describe(k, "k"), describe(v, "v")
    target = _target(op, q, k, v)
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        problem: str | None = "each must be (batch, sequence, heads, head size)"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must agree in batch, length and heads"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "q and k must agree in batch and head size"
    else:
        problem = _head_problem(q, v, *k.shape[2:])
    _refuse(problem, op, q=q, k=k, v=v)
    if kv_lens is not None:
        kv_lens = indices.index_array(kv_lens, "kv_lens")
        target_of(q=q, kv_lens=kv_lens)
        indices.check_sequence_counts(q=(q, 0), kv_lens=(kv_lens, 0))
        indices.check_range(kv_lens, "kv_lens", 0, k.shape[1], f"k has {value_of(k.shape[1])} keys")
    return (q, k, v), Dense(q.shape[0], q.shape[1], k.shape[1], kv_lens), target


def varlen_attention(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, *, out: Any = None, **options: Any
) -> Any:
    """`attention` for sequences that follow each other in (total, heads, head size) arrays.

    Sequence `b` has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. The LSE is
    (heads, total).
    """
    op = "varlen_attention"
    (q, k, v), batch, target = _varlen(op, q, k, v, cu_seqlens_q, cu_seqlens_k)
    k, v = with_unit_axis(k, 0), with_unit_axis(v, 0)
    return _attend(q, k, v, out, batch, options_of(op, options), target)


def varlen_attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    dlse: Any = None,
    bias_grad: bool = True,
    learned: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """`attention_backward` for `varlen_attention`. Rows of no sequence get zeros."""
    op = "varlen_attention_backward"
    arrays, batch, _ = _varlen(op, q, k, v, cu_seqlens_q, cu_seqlens_k)
    results = Results(out, lse, dout, dlse)
    return gradients(op, arrays, results, batch, options_of(op, options), bias_grad, learned)


def _varlen(op: str, q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> _Checked:
    q, k, v = describe(q, "q"), describe(k, "k"), describe(v, "v")
    of_q = indices.index_array(cu_seqlens_q, "cu_seqlens_q")
    of_k = indices.index_array(cu_seqlens_k, "cu_seqlens_k")
    target = _target(op, q, k, v, cu_seqlens_q=of_q, cu_seqlens_k=of_k)
    if not len(q.shape) == len(k.shape) == len(v.shape) == 3:
        problem: str | None = "each must be (total, heads, head size)"
    elif k.shape[:2] != v.shape[:2]:
        problem = "k and v must agree in length and heads"
    else:
        problem = _head_problem(q, v, *k.shape[1:])
    _refuse(problem, op, q=q, k=k, v=v)
    indices.check_sequence_counts(cu_seqlens_q=(of_q, 1), cu_seqlens_k=(of_k, 1))
    indices.check_indptr(of_q, "cu_seqlens_q", q.shape[0], "rows in q", from_0=True)
    indices.check_indptr(of_k, "cu_seqlens_k", k.shape[0], "rows in k")
    return (q, k, v), ragged(of_q, Runs(of_k), q.shape[0], k.shape[0]), target


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    qo_indptr: Any,
    kv_indptr: Any = None,
    kv_indices: Any = None,
    kv_last_page_len: Any = None,
    *,
    block_table: Any = None,
    kv_lens: Any = None,
    layout: str = "NHD",
    out: Any = None,
    **options: Any,
) -> Any:
    """`varlen_attention` for keys and values in pages of (pages, page size, heads, head size).

    With `layout="HND"` the two middle axes change places. Sequence `b` has the pages
    `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`, and `kv_last_page_len[b]` keys in the last.
    Or it has the first `kv_lens[b]` keys of the pages `block_table[b]`.
    """
    op = "paged_attention"
    axes, spelled = indices.page_axes(layout)
    q, k, v = describe(q, "q"), describe(k_pages, "k_pages"), describe(v_pages, "v_pages")
    of_q = indices.index_array(qo_indptr, "qo_indptr")
    lists = {"kv_indptr": kv_indptr, "kv_indices": kv_indices, "kv_last_page_len": kv_last_page_len}
    given = _one_form(lists, {"block_table": block_table, "kv_lens": kv_lens})
    target = _target(op, q, k, v, qo_indptr=of_q, **given)
    if (len(q.shape), len(k.shape), len(v.shape)) != (3, 4, 4):
        problem: str | None = f"q must be (total, heads, head size), and the pages {spelled}"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must agree in pages, page size and heads"
    elif k.shape[axes[1]] == 0:
        problem = "the page size must be at least 1"
    else:
        problem = _head_problem(q, v, k.shape[axes[2]], k.shape[3])
    _refuse(problem, op, q=q, k_pages=k, v_pages=v)
    k, v = permuted(k, *axes), permuted(v, *axes)
    pool, size = k.shape[:2]

    table: Pages | BlockTable
    counts = {name: (x, int(name == "kv_indptr")) for name, x in given.items()}
    counts.pop("kv_indices", None)
    indices.check_sequence_counts(qo_indptr=(of_q, 1), **counts)
    indices.check_indptr(of_q, "qo_indptr", q.shape[0], "rows in q", from_0=True)
    if block_table is None:
        indices.check_pages(table := Pages._make([*given.values(), size]), pool)
    else:
        indices.check_block_table(table := BlockTable._make([*given.values(), size]), pool)
    batch = ragged(of_q, table, q.shape[0], table.indices.shape[-1] * size)
    return _attend(q, k, v, out, batch, options_of(op, options), target)


def _one_form(*forms: dict[str, Any]) -> dict[str, Array]:
    """The index arrays of the one way in which the caller has listed the pages."""
    given = {name: x for form in forms for name, x in form.items() if x is not None}
    if all(given.keys() != form.keys() for form in forms):
        raise LaunchError(
            "paged_attention takes kv_indptr, kv_indices and kv_last_page_len, or block_table and "
            f"kv_lens, but got {', '.join(given) or 'none of them'}"
        )
    return {n: indices.index_array(x, n, 2 if n == "block_table" else 1) for n, x in given.items()}


def _attend(
    q: Array, k: Array, v: Array, out: Any, batch: Batch, options: Options, target: Target | None
) -> Any:
    *entries, tokens, heads, _ = q.shape
    q = q if entries else with_unit_axis(q, 0)
    variant = variant_of(options, q, k, batch)
    element = "bf16" if q.element in FP8 else q.element
    shape, inputs = (*entries, tokens, heads, v.shape[3]), (q, k, v, variant.scoring.bias)
    result = result_for(out, q, shape, element, inputs)
    lse = empty(q, (*entries, heads, tokens), "f32") if options.return_lse else None
    if 0 not in q.shape[:3]:
        forward((q, k, v), describe(result.written), lse, batch, variant, options, target)
    return (result.delivered(), lse) if options.return_lse else result.delivered()


def _target(op: str, q: Array, k: Array, v: Array, **others: Array) -> Target | None:
    """The target that holds all the arrays, and takes the types of q, k and v."""
    target = target_of(q=q, k=k, v=v, **others)
    if q.element == k.element == v.element and q.element in FLOATS:
        return target
    check_fp8_flavour(target, q=q.element, k=k.element, v=v.element)
    narrow = [k.element, v.element] + ([] if q.element in ("f16", "bf16") else [q.element])
    if not all(x in FP8 and (x in OCP) == (k.element in OCP) for x in narrow):
        raise LaunchError(
            f"{op} takes arrays of one type, {' or '.join(FLOATS)}, or fp8 arrays of one flavour, "
            f"of which q may be f16 or bf16, but q is {q.element}, k is {k.element}, "
            f"v is {v.element}"
        )
    return target


def _head_problem(q: Array, v: Array, kv_heads: int, key_size: int) -> str | None:
    heads, size = q.shape[-2:]
    if size != key_size:
        return "q and k must agree in head size"
    if heads and (kv_heads == 0 or heads % kv_heads):
        return "the heads of q must be a multiple of those of k"
    if size > MAX_HEAD_SIZE or v.shape[-1] > MAX_VALUE_SIZE:
        return f"a head size is at most {MAX_HEAD_SIZE}, and that of v at most {MAX_VALUE_SIZE}"
    return None


def _refuse(problem: str | None, op: str, **arrays: Array) -> None:
    if problem is not None:
        q, k, v = (f"{name} {x.shape}" for name, x in arrays.items())
        raise LaunchError(f"{op} got {q}, {k} and {v}, but {problem}")
