"""No schedule changes the answer, for kernels that the library does not have."""

import runpy
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, check_matmul, normal, plain_attention, product

import tilewright as tw
from tilewright.lowering.nvvm import ptxas

EXAMPLES = Path(__file__).parents[2] / "examples"
F16 = torch.float16
OPTIONS = [
    {},
    {"roles": False},
    {"overlap": False},
    {"turns": False},
    {"stages": 1},
    {"stages": 3, "roles": False},
    {"warps": 4},
]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """Schedules exist only on GPU targets."""
    if request.param == "gpu":
        yield "cuda"
    else:
        with tw.simulate("sm_90a"):
            yield "cpu"


def check(result, reference, *arrays):
    assert_accurate(result, reference(*(x.double() for x in arrays)), reference(*arrays))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.costly("'warps'", "'stages': 3", "'turns'")
def test_attention_under_each_option(gpu, options):
    kernel = example("attention").with_options(**options)
    for keys in (0, 64, 65, 190, 256, 300, 384):
        q, k, v = (
            normal(1, n, 1, 64, dtype=F16, device=gpu, seed=i)
            for i, n in enumerate((130, keys, keys))
        )
        out = torch.full_like(q, torch.nan)
        kernel(q, k, v, out, 0.125, D=64, BN=64)
        check(out, lambda *x: plain_attention(*x)[0], q, k, v)


@tw.kernel
def scaled_queries(q, k, v, out, scale, *, inside):
    queries, acc = q[:64, :64].astype(tw.f32), tw.zeros((64, 64))
    before = (queries * scale).astype(tw.f16)
    for n in range(0, k.shape[0], 64):
        operand = (queries * scale).astype(tw.f16) if inside else before
        acc += (operand @ k[n : n + 64, :64].T).astype(tw.f16) @ v[n : n + 64, :64]
    out[:64, :64] = acc


@pytest.mark.parametrize("inside", [False, True])
def test_an_operand_outlives_its_dot_with_the_code_for_an_old_ptxas(gpu, inside, monkeypatch):
    """Small whole numbers, so that the result is exact."""
    monkeypatch.setattr(ptxas, "is_at_least", lambda *_: False)
    q, k, v = (normal(n, 64, dtype=F16, device=gpu, seed=n).round() for n in (64, 192, 193))
    kernel, out = scaled_queries.with_options(overlap=False), torch.empty(64, 64, device=gpu)
    kernel(q, k, v, out, 2.0, inside=inside)
    assert torch.equal(out.double(), 2 * q.double() @ k.double().T @ v[:192].double())
    variant = kernel.specialiser.variant_on((q, k, v, out, 2.0), {"inside": inside}, "sm_90a")
    assert "%nsmid" in variant.program.emit("asm", "sm_90a", variant.options)


@tw.kernel
def scaled_by_two_lines(a, b, rows, columns, gain, out):
    factor, acc = gain[0], tw.zeros((64, 64))
    m = 64 * tw.grid(tw.cdiv(out.shape[0], 64))
    for k in range(0, a.shape[1], 64):
        part = a[m : m + 64, k : k + 64] @ b[k : k + 64, :64]
        acc += part * rows[k : k + 64] * columns[k : k + 64]
    out[m : m + 64, :64] = acc * factor


def test_lines_share_a_fence_and_a_scalar_is_loaded_once_for_all_programs(gpu):
    a, b = (normal(*x, dtype=F16, device=gpu).round() for x in ((192, 256), (256, 64)))
    rows, columns, gain = (
        normal(n, dtype=torch.float32, device=gpu).round() for n in (256, 256, 4)
    )
    arguments = a, b, rows, columns, gain, (out := torch.empty(192, 64, device=gpu))
    scaled_by_two_lines(*arguments)
    parts = torch.einsum("mck,ckn->cmn", a.float().view(192, 4, 64), b.float().view(4, 64, 64))
    assert torch.equal(out, (parts * (rows * columns).view(4, 1, 64)).sum(0) * gain[0])
    variant = scaled_by_two_lines.with_options(roles=True).specialiser.variant_on(
        arguments, {}, "sm_90a"
    )
    ptx, text = (variant.program.emit(x, "sm_90a", variant.options) for x in ("asm", "scheduled"))
    after_reads = ptx[ptx.index("ld.shared") : ptx.rindex("mbarrier.arrive.shared")]
    assert after_reads.count("fence.proxy.async") == 1
    assert text.index('"tile.load"(%arg4') < text.index("scf.for")


# Only a loop whose dots feed other dots takes turns.
@pytest.mark.parametrize("options", [x for x in OPTIONS if "turns" not in x], ids=str)
@pytest.mark.costly("'overlap'", "'stages': 3")
def test_matmul_under_each_option(gpu, options):
    kernel = example("matmul").with_options(**options)
    for k in range(8, 7 * 32, 32):
        a, b = normal(136, k, dtype=F16, device=gpu), normal(k, 72, dtype=F16, device=gpu)
        out = a.new_full((136, 72), torch.nan)
        kernel(a, b, out, BN=64, BK=32)
        check_matmul(out, a, b)


@pytest.mark.parametrize(("rows", "keys"), [(128, 176), (192, 48), (64, 24)])
@pytest.mark.costly("192-48")
def test_tiles_that_are_not_powers_of_two(gpu, rows, keys):
    q, k, v = (normal(1, 400, 1, 64, dtype=F16, device=gpu, seed=i) for i in range(3))
    out = torch.full_like(q, torch.nan)
    example("attention")(q, k, v, out, 0.125, D=64, BM=rows, BN=keys, causal=True)
    check(out, lambda *x: plain_attention(*x, causal=True)[0], q, k, v)


@pytest.mark.parametrize("causal", [False, True])
def test_sigmoid_attention(device, causal):
    def reference(q, k, v):
        weights = torch.sigmoid(product(q[0, :, 0], k[0, :, 0].T) * 0.1 - 3)
        return product(weights.tril() if causal else weights, v[0, :, 0])[None, :, None]

    q, k, v = (normal(1, 390, 1, 128, dtype=F16, device=device, seed=i) for i in range(3))
    out = torch.full_like(q, torch.nan)
    example("sigmoid_attention")(q, k, v, out, 0.1, -3.0, causal=causal)
    check(out, reference, q, k, v)


@pytest.mark.parametrize(("rows", "width", "depth"), [(256, 32, 16), (64, 320, 48), (64, 8, 272)])
def test_dots_of_several_instructions(device, rows, width, depth):
    m, n = rows + 44, width + 8
    a, b = normal(m, 280, dtype=F16, device=device), normal(280, n, dtype=F16, device=device)
    out = a.new_full((m, n), torch.nan)
    example("matmul")(a, b, out, BM=rows, BN=width, BK=depth)
    check_matmul(out, a, b)


@tw.kernel
def gated_mlp(x, gate, up, down, out):
    m = tw.grid(tw.cdiv(x.shape[0], 128)) * 128
    rows, acc = x[m : m + 128, :64], tw.zeros((128, 64))
    for n in range(0, up.shape[1], 64):
        hidden = tw.maximum(rows @ gate[:64, n : n + 64], 0) * (rows @ up[:64, n : n + 64])
        acc += hidden.astype(x.dtype) @ down[n : n + 64, :64]
    out[m : m + 128, :64] = acc


def test_three_dots_get_the_attention_pipeline(device):
    def reference(x, gate, up, down):
        return product(product(x, gate).relu() * product(x, up), down)

    shapes = (200, 64), (64, 264), (64, 264), (264, 64)
    arrays = [
        normal(*shape, dtype=F16, device=device, seed=i) / 4 for i, shape in enumerate(shapes)
    ]
    out = torch.full_like(arrays[0], torch.nan)
    gated_mlp(*arrays, out)
    check(out, reference, *arrays)
    text = gated_mlp.compile(*arrays, out, target="sm_90a").ir
    assert "tile.take_turn" in text
    assert "pending = 2" in text


@tw.kernel
def linear_attention(q, k, v, out):
    """A carried tile as a dot's second operand, a tile used both ways round, stores in the loop."""
    state = tw.zeros((64, 64))
    for n in range(0, q.shape[0], 64):
        query, key, value = (x[n : n + 64, :64] for x in (q, k, v))
        seen = tw.arange(64)[None, :] <= tw.arange(64)[:, None]
        local = tw.where(seen, query @ key.T, 0).astype(q.dtype)
        out[n : n + 64, :64] = local @ value + query @ state.astype(q.dtype)
        state += key.T @ value


@pytest.mark.parametrize("length", [1, 64, 300])
def test_chunked_linear_attention(device, length):
    q, k, v = (normal(length, 64, dtype=F16, device=device, seed=i) / 4 for i in range(3))
    out = torch.full_like(q, torch.nan)
    linear_attention(q, k, v, out)
    check(out, lambda q, k, v: product(product(q, k.T).tril(), v), q, k, v)


@tw.kernel
def block_sparse(a, b, blocks, out):
    """Addresses and control flow that come from memory."""
    acc = tw.zeros((128, 64))
    for i in range(blocks.shape[0]):
        if blocks[i] >= 0:
            k = blocks[i] * 64
            acc = tw.dot(a[:128, k : k + 64], b[k : k + 64, :64], acc)
    out[:128, :64] = acc


@pytest.mark.parametrize("blocks", [[-1], [2], [3, -1, 0, 0, -1, -1, 1, 2, 3]])
def test_loads_under_a_branch(device, blocks):
    a, b = normal(128, 256, dtype=F16, device=device), normal(256, 64, dtype=F16, device=device)
    out = a.new_full((128, 64), torch.nan)
    block_sparse(a, b, torch.tensor(blocks, dtype=torch.int32, device=device), out)
    picked = [64 * block + i for block in blocks if block >= 0 for i in range(64)]
    check_matmul(out, a[:, picked], b[picked])


@tw.kernel
def pointer_chase(a, b, out):
    """Each address depends on the product before it."""
    acc, k = tw.zeros((64, 64)), 0
    for _ in range(5):
        acc = tw.dot(a[:64, k * 64 : k * 64 + 64], b[:64, :64], acc)
        k = tw.max(acc).astype(tw.i32) % 4
    out[:64, :64] = acc


def test_a_load_that_waits_for_a_dot(device):
    a, b = (normal(64, n, dtype=F16, device=device).round() for n in (256, 64))
    out = torch.empty(64, 64, device=device)
    pointer_chase(a, b, out)
    expected, k = torch.zeros_like(out), 0
    for _ in range(5):
        expected += a[:, k * 64 : k * 64 + 64].float() @ b.float()
        k = int(expected.max()) % 4
    assert torch.equal(out, expected)


@tw.kernel
def repeat_in_place(source, w, destination, times):
    for _ in range(times):
        destination[:128, :128] = tw.dot(source[:128, :128].T, w[:128, :128])


@pytest.mark.parametrize("times", [0, 1, 4])
def test_a_loop_that_reads_what_it_then_overwrites(device, times):
    x = normal(128, 128, dtype=F16, device=device)
    w = torch.eye(128, dtype=F16, device=device).roll(5, 0)
    expected = x.clone()
    for _ in range(times):
        expected = expected.T.roll(-5, 1)
    repeat_in_place(x, w, x, times)
    assert torch.equal(x, expected)


@tw.kernel
def shifted_product(a, b, out, row, column):
    tw.assume(column % 8 == 0)
    tile = a[row : row + 128, column : column + 64] @ b[:64, :64]
    out[row : row + 128, column : column + 64] = tile


@pytest.mark.parametrize(("row", "column"), [(-20, 0), (3, -16), (100, 40), (-200, 0)])
def test_tiles_that_hang_over_any_edge(device, row, column):
    a, b = normal(128, 64, dtype=F16, device=device), torch.eye(64, dtype=F16, device=device)
    room = a.new_zeros(384, 192)
    shifted_product(a, b, room[128:256, 64:128], row, column)
    expected = torch.zeros_like(room)
    inside = slice(max(row, 0), max(row + 128, 0)), slice(max(column, 0), column + 64)
    expected[128:256, 64:128][inside] = a[inside]
    assert torch.equal(room, expected)


def test_a_promise_about_an_argument_lets_tma_take_the_tile():
    a = normal(128, 64, dtype=F16, device="cpu")
    artifact = shifted_product.compile(a, a, a.clone(), 0, 0, target="sm_90a")
    assert not artifact.remarks
    assert "tile.copy_out" in artifact.ir


@tw.kernel
def by_hand(a, b, out, *, loads, dots, wait):
    acc, trips = tw.zeros((128, 64)), 0
    for k in range(0, a.shape[1], 32):
        with tw.schedule(**dict(loads)):
            left, right = a[:128, k : k + 32], b[k : k + 32, :64]
        with tw.schedule(stage=dots, order=1, wait=wait):
            acc = tw.dot(left, right, acc)
        trips += 1
    out[:128, :64] = acc / max(trips, 1)


@pytest.mark.parametrize(
    ("loads", "dots", "wait"),
    [
        ({"stage": 0, "role": "math", "depth": 4}, 3, (3, 2)),
        ({"stage": 0, "order": 5, "role": "math"}, 2, (3, 2)),
        ({"stage": 0, "role": "load", "depth": 3}, 0, (2, 0)),
    ],
)
def test_schedules_by_hand(gpu, loads, dots, wait):
    for trips in range(7):
        a = normal(128, 32 * trips, dtype=F16, device=gpu)
        b = normal(32 * trips, 64, dtype=F16, device=gpu)
        out = a.new_full((128, 64), torch.nan)
        by_hand(a, b, out, loads=tuple(loads.items()), dots=dots, wait=wait)
        check_matmul(out, a, b, lambda x, trips=trips: x / max(trips, 1))


@tw.kernel
def count_visits(visits):
    i, j = tw.grid(*visits.shape)
    tw.atomic_add(visits, (i, j), 1)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (3, 1), (5, 1), (7, 3), (4, 5), (0, 3), (33, 9)])
def test_each_program_runs_once(device, shape):
    visits = torch.zeros(shape, dtype=torch.int32, device=device)
    count_visits(visits)
    assert (visits == 1).all()


@tw.kernel
def count_trips(a, out, start, stop, step):
    acc = tw.zeros((64, 64))
    for _ in range(start, stop, step):
        acc = tw.dot(a[:64, :16], a[:16, :64], acc)
    out[:64, :64] = acc / 16


@pytest.mark.parametrize("roles", [False, True])
@pytest.mark.parametrize(
    "bounds", [(5, 100, 2**30), (5, 100, 2**31 - 1), (2**31 - 10, 2**31 - 1, 8), (-9, 30, 8)]
)
def test_a_counter_that_would_wrap_after_the_last_trip(device, roles, bounds):
    a, out = torch.ones(64, 64, dtype=F16, device=device), torch.empty(64, 64, device=device)
    count_trips.with_options(roles=roles)(a, out, *bounds)
    assert (out == len(range(*bounds))).all()
