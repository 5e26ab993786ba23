"""The tiles and schedules of attention's backward programs."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dialect.targets import Target
from tilewright.ops.flash.tiles import MANY_REGISTERS, WIDE, Tiles, padded_head
from tilewright.ops.flash.variant import Variant


class Place(NamedTuple):
    """Where an op goes in its loop. With no settings, the compiler decides."""

    stage: int | None = None
    order: int | None = None
    wait: tuple[int, int] | None = None

    def __call__(self) -> Any:
        return tw.schedule(stage=self.stage, order=self.order, wait=self.wait)


class Steps(NamedTuple):
    """The schedule of a backward loop: its dots, and its loads of the rows' terms."""

    scores: Place = Place()
    dp: Place = Place()
    dv: Place = Place()
    dqk: Place = Place()  # the dot that gives dQ or dK
    lse: Place = Place()
    delta: Place = Place()
    stagger: str | None = None


_WIDEST_TOGETHER = 320  # columns of dK and dV that one program can add up
# For each column of a head, the keys from which five dots beat seven; fewer if scores cost more.
_KEYS_FOR_FIVE_DOTS, _KEYS_FOR_A_VARIANT = 5, 2
_AUTOMATIC = Steps()
# Ping-pong: a warpgroup issues the last iteration's gradient dots and this one's scores, then does
# its arithmetic under the other's dots. The scores and dP reuse the registers of those operands.
PING_PONG = Steps(
    delta=Place(0, 0),
    dv=Place(1, 1, (1, 3)),
    dqk=Place(1, 2, (1, 5)),
    scores=Place(0, 4, (0, 8)),
    lse=Place(0, 6),
    dp=Place(0, 7, (0, 9)),
    stagger="turns",
)
# The loop carries only the accumulators, which leaves the most registers for a variant.
IN_ORDER = Steps(
    delta=Place(0, 0),
    lse=Place(0, 0),
    scores=Place(0, 1, (0, 3)),
    dp=Place(0, 2, (0, 4)),
    dv=Place(0, 5, (0, 7)),
    dqk=Place(0, 6, (0, 7)),
)


class Plan(NamedTuple):
    """What the backward programs are compiled for. A program owns BM rows, and steps by BN."""

    dq: Tiles  # BM queries by BN keys
    dkv: Tiles  # BM keys by BN queries
    dq_steps: Steps
    dkv_steps: Steps
    apart: bool = False  # whether dK and dV take a launch each, since both do not fit in registers
    adds_dq: bool = False  # whether the program for dK and dV adds to dQ too, in no fixed order
    from_delta: bool = True  # whether its dP starts from -delta, which frees delta's registers

    def by_queries(self) -> Tiles:
        """The tiles of dK and dV, with the queries first."""
        return self.dkv._replace(BM=self.dkv.BN, BN=self.dkv.BM)


def choose_plan(
    target: Target | None,
    element: str,
    size: int,
    value_size: int,
    variant: Variant,
    precision: str,
    keys: int,
) -> Plan:
    """`keys` is how many a query usually sees, or 0 if dQ must be added in a fixed order."""
    d, dv = (padded_head(x, element) for x in (size, value_size))
    widest = max(d, dv)

    def plan(dq: tuple[int, int], dkv: tuple[int, int], steps: Steps = _AUTOMATIC) -> Plan:
        first, second = (Tiles(*x, d, dv, precision=precision) for x in (dq, dkv))
        return Plan(first, second, steps, steps)

    if target is None:
        return plan((64, 64), (64, 64))
    if precision != "exact":
        is_tight = precision == "tf32x3" or widest > 128  # for registers
        rows = 64 if target.asynchronous_mma or not is_tight else 32 if widest <= 64 else 16
        tile = rows, 16 if is_tight or widest > 64 else 32
        return plan(tile, tile)._replace(apart=is_tight)
    if widest > WIDE:
        tile = 64 if target.asynchronous_mma and element != "f32" else 16, 16
        return plan(tile, tile)._replace(apart=True)
    if element == "f32":  # 64 KiB of shared memory holds Q, K, V and dO
        return plan((32, 32), (32, 32)) if widest <= 64 else plan((16, 16), (16, 16))
    if not target.asynchronous_mma:
        wide_rows = 64 if target.thread_registers >= MANY_REGISTERS else 32  # kept in registers
        tile = (64, 32) if widest <= 128 else (wide_rows, 16)
        if target.buffer_accesses and widest <= 128:
            # Where operands are staged through registers, a taller tile shares that work.
            large = (64, 64) if target.transposing_reads else (128, 32)
            return plan((128, 32), large if variant.dropout is None else tile)
        if target.thread_registers >= MANY_REGISTERS or widest > 128:
            return plan(tile, tile)._replace(apart=not target.async_copy)
        # The widest head whose dQ leaves registers for steps of 32. dK and dV need more.
        roomy = 128 if target.async_copy else 96 if target.ldmatrix else 64
        return plan((64, 32 if widest <= roomy else 16), (64, 32 if widest < roomy else 16))
    mask, scoring, dropout = variant
    extras = scoring.softcap, scoring.bias, scoring.alibi_slopes, scoring.score_mod, dropout
    has_extras = mask.is_irregular() or any(x is not None for x in extras)
    is_tight = has_extras or bool(target.tensor_columns)
    if widest > 128:
        # A `wgmma` of under 64 columns waits for shared memory, so steps are as long as fit.
        step = 32 if is_tight else 64 if widest <= 192 else 48
        if not is_tight and d + dv <= _WIDEST_TOGETHER:
            return plan((128, step), (128, 32), IN_ORDER)
        return plan((128, step), (128, step), IN_ORDER)._replace(apart=True)
    # Two warpgroups must be able to halve dQ, and its sums take two more passes through memory.
    least_keys = widest * (_KEYS_FOR_A_VARIANT if is_tight else _KEYS_FOR_FIVE_DOTS)
    has_room = widest <= 64 or scoring.bias is None or len(scoring.bias.shape) < 4
    if d in (64, 128) and keys >= least_keys and has_room and not target.tensor_columns:
        step = 128 if widest <= 64 and not is_tight else 64
        from_delta = step == 64 and not is_tight  # else it is read when the most is live
        return plan((128, 64), (128, step))._replace(adds_dq=True, from_delta=from_delta)
    if is_tight:
        return plan((128, 64), (128, 64 if widest <= 64 else 32), IN_ORDER)
    return plan((128, 128), (128, 96 if widest <= 64 else 64), PING_PONG)
