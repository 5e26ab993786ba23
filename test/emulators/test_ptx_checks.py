"""Short programs, each of which keeps or breaks one rule."""

import numpy as np
import pytest

from tilewright.emulators import ptx
from tilewright.errors import SimulationError

THREAD = np.arange(64)

# Gives %t = the thread, %b = the block, %first and %leader = whether this is thread 0 or lane 0,
# %a = the array's address, %own = that of its t-th word, and %s = that of the t-th shared word.
# %near and %far are the shared words of the next lane and of the same lane in the other warp.
PROLOGUE = """.reg .b32 %t, %b, %s, %near, %far, %r<9>; .reg .b64 %a, %own, %map, %d<4>;
.reg .pred %first, %leader, %p; .reg .b16 %h<4>; mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
setp.eq.u32 %first, %t, 0; setp.eq.u32 %leader, %laneid, 0; ld.param.b64 %a, [array];
mad.wide.u32 %own, %t, 4, %a; mad.lo.u32 %s, %t, 4, tile; xor.b32 %near, %s, 4;
xor.b32 %far, %s, 128; cvta.param.u64 %map, map;"""


def run(body, warps=2, blocks=1, array=None, seed=0):
    array = np.arange(128, dtype=np.uint32) if array is None else array
    text = f""".extern .shared .align 1024 .b8 tile[];
        .entry f(.param .align 64 .b8 map[128], .param .u64 array) {{ {PROLOGUE}
        {body}; ret; }}"""
    tensor = ptx.tensor_map(array.ctypes.data, "u32", [array.size], [], [64])
    settings = {"blocks": blocks, "threads": 32 * warps, "dynamic_shared": 4096, "seed": seed}
    ptx.run(text, arguments=[tensor, np.int64(array.ctypes.data)], buffers=[array], **settings)
    return array


SYNC, PROXY, EARLY = "bar.sync 0", "fence.proxy.async", "griddepcontrol.wait"
WRITE, READ = "st.shared.b32 [%s], %t", "ld.shared.b32 %r0, [%s]"
READ_NEAR, READ_FAR = "ld.shared.b32 %r0, [%near]", "ld.shared.b32 %r0, [%far]"
COPY = "cp.async.ca.shared.global [%s], [%own], 4; cp.async.commit_group"
INIT = "@%first mbarrier.init.shared.b64 [tile+4088], 1"
EXPECT = "@%first mbarrier.arrive.expect_tx.shared.b64 _, [tile+4088], 256"
ARRIVE = "@%first mbarrier.arrive.shared.b64 _, [tile+4088]"
WAIT = "{ W: mbarrier.try_wait.parity.shared.b64 %p, [tile+4088], 0; @!%p bra W; }"
LOAD_BOX = (
    "@%first cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes "
    "[tile], [%map, {0}], [tile+4088]"
)
STORE_BOX = (
    "@%first cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%map, {64}], [tile]; "
    "cp.async.bulk.commit_group"
)
STORED = "cp.async.bulk.wait_group.read 0"
FILL = f"{WRITE}; {PROXY}; {SYNC}; wgmma.fence.sync.aligned"
PRODUCT = (  # every row of both operands is within the tile's first 256 bytes
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, "
    "{%r4, %r5, %r6, %r7}, 0x80040, 1, 1, 1, 0; wgmma.commit_group.sync.aligned"
)
MULTIPLIED = "wgmma.wait_group.sync.aligned 0"

# A program, in which <this> is needed; and what is reported without it.
RULES = [
    (f"<{EARLY}>; ld.global.b32 %r0, [%own]; {EARLY}", "the previous kernel may run"),
    (f"{WRITE}; <{SYNC}>; {READ_FAR}", "shared-memory race|never written"),
    (f"{WRITE}; <bar.warp.sync -1>; {READ_NEAR}", "read after the write"),
    (f"{WRITE}; {SYNC}; {READ_FAR}; <{SYNC}>; st.shared.b32 [%s], 7", "shared-memory race"),
    (f"<{WRITE}>; {READ}", "never written"),
    (
        'st.shared.b32 [tile], 7; bar.sync 0; <.pragma "used_bytes_mask 0xf">; '
        "ld.shared.v2.b32 {%r0, %r1}, [tile]",
        "never written",
    ),
    (f"{COPY}; <cp.async.wait_group 0>; {READ}", "missing wait"),
    (f"{COPY}; <cp.async.commit_group>; cp.async.wait_group 1; {READ}", "missing wait"),
    (f"{COPY}; cp.async.wait_all; <bar.warp.sync -1>; {READ_NEAR}", "shared-memory race"),
    (  # each lane counts its own groups
        f"@%leader bra X; {COPY}; bra Y; X: {COPY}; Y: <cp.async.commit_group>; "
        f"cp.async.wait_group 1; {READ}",
        "missing wait",
    ),
    (  # a racing load is harmless if a `cas` checks it
        "ld.b32 %r0, [%a]; mov.b32 %r1, %r0; <atom.cas.b32 %r0, [%a], %r1, %t>; "
        "red.add.u32 [%a], 1",
        "global-memory race",
    ),
    (f"{INIT}; <{SYNC}>; {EXPECT}; {LOAD_BOX}; {WAIT}", "no mbarrier|race"),
    (f"{INIT}; {SYNC}; <{EXPECT}>; {LOAD_BOX}; {WAIT}", "deadlock"),
    (f"{INIT}; {SYNC}; {EXPECT}; <{LOAD_BOX}>; {WAIT}", "(?s)deadlock.*256 bytes"),
    (f"{INIT}; {EXPECT}; {LOAD_BOX}; {SYNC}; <{WAIT}>; {READ}", "missing wait|race"),
    (
        f"{INIT}; {SYNC}; {ARRIVE}; <{WAIT}>; {SYNC}; {ARRIVE}",
        "waited for the mbarrier's last phase",
    ),
    (f"{INIT}; {SYNC}; {EXPECT}; {LOAD_BOX}; <{WAIT}>", "the block ends before any warp"),
    (
        f"{INIT}; {FILL}; {READ}; <{PROXY}>; {SYNC}; {EXPECT}; {LOAD_BOX}; {WAIT}",
        "missing fence.*the read",
    ),
    (f"{WRITE}; <{PROXY}>; {SYNC}; {STORE_BOX}; {STORED}", "missing fence.*the write"),
    (f"{WRITE}; {SYNC}; <{PROXY}>; {STORE_BOX}; {STORED}", "missing fence"),
    (f"{FILL}; {STORE_BOX}; <{STORED}>; {SYNC}; {WRITE}; {STORED}", "missing wait"),
    (f"{FILL}; {STORE_BOX}; <{STORED}>", "missing wait: the warp ends"),
    (
        f"{FILL}; {STORE_BOX}; {STORED}; <cp.async.bulk.wait_group 0>; {SYNC}; "
        "ld.global.b32 %r0, [%a+256]",
        "missing wait: this global",
    ),
    (f"{FILL}; {PRODUCT}; <{MULTIPLIED}>; add.f32 %r8, %r0, %r0", "missing wait.*still writing"),
    (f"{FILL}; {PRODUCT}; <{MULTIPLIED}>; not.b32 %r4, %t; {MULTIPLIED}", "while.*read it"),
    (f"{FILL}; {PRODUCT}; <{MULTIPLIED}>; {SYNC}; {WRITE}", "missing wait: this shared"),
    (f"{FILL}; not.b32 %r0, %t; <wgmma.fence.sync.aligned>; {PRODUCT}", "missing fence"),
    (f"st.global.b32 [%own], %s; <{SYNC}>; ld.global.b32 %r0, [%a+128]", "global-memory race"),
    ("setp.lt.u32 %p, %t, 32; <@%p bar.arrive 1, 64>; @!%p bar.sync 1, 64", "deadlock"),
    (
        "setp.lt.u32 %p, %t, 32; @%p setmaxnreg.dec.sync.aligned.u32 40; "
        "<@!%p setmaxnreg.dec.sync.aligned.u32 40>; setmaxnreg.inc.sync.aligned.u32 232",
        "has 256 registers already",
    ),
]


@pytest.mark.parametrize(("body", "message"), RULES, ids=range(len(RULES)))
def test_a_rule(body, message):
    before, _, rest = body.partition("<")
    needed, _, after = rest.partition(">")
    for seed in range(3):
        run(before + needed + after, seed=seed)
        with pytest.raises(SimulationError, match=message):
            run(before + after, seed=seed)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frobnicate.b32 %r0", "line 7 `frobnicate.b32 %r0`: unknown instruction"),
        ("bra X; add.cc.u32 %r0, %t, %t; X: ret", "unknown modifier .cc"),
        ("add.u32 %r0, %t, %q", "unknown operand %q"),
        ("add.u64 %d0, %t, 1", "does not have 64 bits"),
        ("ld.global.b32 %r0, [%own+260]", "wild address"),
        ("st.shared.b32 [%s+3900], %t", "wild address"),
        ("ld.global.v2.b32 {%r0, %r1}, [%own]", "misaligned"),
        ("st.shared.b32 [tile], %t", "two lanes write"),
        (f"{INIT}; {SYNC}; st.shared.b32 [tile+4088], 1", "in use by.*mbarrier.init"),
        (STORE_BOX.replace("64", "-4"), "cannot be stored"),
        (STORE_BOX.replace("64", "1"), "misaligned"),
        ("@%leader bra.uni X; X: ret", "divergence"),
        (f"@%leader bra X; bar.warp.sync -1; ret; X: {SYNC}", "(?s)deadlock.*other lanes"),
        ("@%first trap", "trapped"),
    ],
)
def test_a_fault(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body)


def test_a_spin_that_nothing_ends_is_reported(monkeypatch):
    monkeypatch.setattr(ptx.control, "MOST_JUMPS", 100)
    with pytest.raises(SimulationError, match="deadlock or runaway"):
        run("X: ld.acquire.gpu.global.b32 %r0, [%a]; setp.eq.u32 %p, %r0, 0; @%p bra X")


def hand_over(send, receive):
    """Block 0 writes words 0 to 63 and sends 0 to word 64. Block 1 waits for it, and reads them."""
    return f"""setp.eq.u32 %p, %b, 1; @%p bra R; st.global.b32 [%own], 5; {send}; ret;
        R: @!%first bra G; S: {receive}; setp.ne.u32 %p, %r0, 0; @%p bra S;
        G: {SYNC}; ld.global.b32 %r0, [%own]; st.global.b32 [%own+260], %r0"""


SEND = SYNC + "; {} @%first atom.{}.global.exch.b32 %r1, [%a+256], 0"
RECEIVE, FENCE = "atom.{}.global.add.u32 %r0, [%a+256], 0", "fence.acq_rel.gpu;"


@pytest.mark.parametrize(
    ("send", "receive", "is_ordered"),
    [
        (SEND.format("", "release.gpu"), RECEIVE.format("acquire.gpu"), True),
        (SEND.format("", "acq_rel"), "ld.acquire.gpu.b32 %r0, [%a+256]", True),
        (SEND.format(FENCE, "relaxed"), f"{RECEIVE.format('relaxed')}; {FENCE}", True),
        (SEND.format("", "relaxed"), RECEIVE.format("acquire"), False),
        (SEND.format("", "release"), RECEIVE.format("relaxed"), False),
        (SEND.format("", "release.cta"), RECEIVE.format("acquire.cta"), False),
        (SEND.format("fence.acq_rel.cta;", "relaxed"), RECEIVE.format("acquire"), False),
        (SEND.format("", "release").replace(SYNC, ""), RECEIVE.format("acquire"), False),
    ],
    ids=range(8),
)
def test_atomics_order_blocks(send, receive, is_ordered):
    for seed in range(3):
        settings = {"blocks": 2, "array": np.ones(132, np.uint32), "seed": seed}
        if is_ordered:
            assert (run(hand_over(send, receive), **settings)[65:129] == 5).all()
        else:
            with pytest.raises(SimulationError, match="global-memory race"):
                run(hand_over(send, receive), **settings)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (  # lanes leave a loop one by one, and meet again
            "mov.b32 %r1, 0; mov.b32 %r2, 0; L: add.u32 %r1, %r1, %r2; add.u32 %r2, %r2, 1; "
            "setp.le.u32 %p, %r2, %t; @%p bra L; shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1",
            THREAD.cumsum()[THREAD ^ 1],
        ),
        (  # lanes of one warp take a lock in turn
            "L: atom.acquire.cas.b32 %r0, [%a+256], 64, 0; setp.ne.u32 %p, %r0, 64; @%p bra L; "
            "ld.b32 %r0, [%a+260]; add.u32 %r0, %r0, 1; st.b32 [%a+260], %r0; "
            f"st.release.gpu.b32 [%a+256], 64; {SYNC}; ld.b32 %r0, [%a+260]",
            65 + 64,
        ),
        ("shfl.sync.up.b32 %r0|%p, %t, 3, 0, -1", np.where(THREAD % 32 < 3, THREAD, THREAD - 3)),
        ("shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1", THREAD + 2 * (THREAD % 8 < 6)),
        ("vote.sync.ballot.b32 %r0, !%leader, -1", 2**32 - 2),
        ("bar.red.popc.u32 %r0, 0, %leader", 2),
        ("prmt.b32 %r0, 0x04830201, 0x08070605, 0x7a40", 0x08FF0501),
        ("bfe.s32 %r0, 0xf00, 8, 4", 2**32 - 1),
        ("bfi.b32 %r0, 0xab, 0xffffffff, 8, 4", 0xFFFFFBFF),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shr.s32 %r0, -8, 40", 2**32 - 1),
        ("mul.hi.s32 %r0, -2, 0x7fffffff", 2**32 - 1),
        ("mul.hi.u64 %d0, -1, 5; cvt.u32.u64 %r0, %d0", 4),
        ("max.f32 %r0, 0f80000000, 0f00000000", 0),
        ("min.f32 %r0, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 2**31 - 1),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3F802000),
        ("cvt.rm.f32.s32 %r0, -16777217", 0xCB800001),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -1.0; cvt.u32.u16 %r0, %h0", 0x7EB8),
        ("cvt.rn.f32.s64 %r0, 0x1000001000000001", 0x5D800001),
        ("cvt.rn.bf16.s32 %h0, 0x40400001; cvt.u32.u16 %r0, %h0", 0x4E81),
        ("redux.sync.max.u32 %r0, %t, -1", THREAD | 31),
        ("and.b32 %r1, %t, 1; match.any.sync.b32 %r0, %r1, -1", 0x55555555 << THREAD % 2),
        ("dp4a.s32.u32 %r0, 0x01ff0203, 0x80800101, 1", 6),
        ("set.lt.u32.f16x2 %r0, 0x3c000000, 0x00003c00", 0xFFFF),
        (
            "bfind.shiftamt.u32 %r1, 5; clz.b32 %r2, 5; add.u32 %r1, %r1, %r2; brev.b32 %r0, %r1",
            23 << 26,
        ),
        (
            "T: .branchtargets A, B; and.b32 %r0, %t, 1; brx.idx %r0, T; A: add.u32 %r0, %r0, 4; "
            f"B: {SYNC}",
            4 - THREAD % 2 * 3,
        ),
        ("ex2.approx.ftz.f32 %r0, -130.0", 0),
        (".local .b32 x[2]; st.local.b32 [x+4], %t; ld.local.b32 %r0, [x+4]", THREAD),
    ],
    ids=range(30),
)
def test_a_result(body, expected):
    np.testing.assert_array_equal(run(f"{body}; st.global.b32 [%own], %r0")[:64], expected)


def test_deep_rings_have_all_their_mbarriers():
    others = "; ".join(INIT.replace("4088", str(8 * number)) for number in range(300))
    body = f"{others}; {INIT}; {SYNC}; {ARRIVE}; {WAIT}; st.global.b32 [%own], 7"
    np.testing.assert_array_equal(run(body)[:64], 7)


def test_a_bad_launch_is_refused():
    with pytest.raises(SimulationError, match="1 to 1024 threads"):
        run(SYNC, warps=33)
    with pytest.raises(SimulationError, match="strides that are multiples of 16"):
        ptx.tensor_map(0, "f16", [20, 20], [40], [8, 8])
