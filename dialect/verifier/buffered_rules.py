"""What rings, work in flight, roles and phases require of their operands and of the target."""

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.targets import Sync
from tilewright.dialect.verifier.access_rules import check_window
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rules,
    Site,
    check_allocated,
    expect,
    expect_index,
    expect_like,
    expect_registers,
    expect_shared,
)

RULES = Rules()


@RULES.on(ops.ring)
def _ring(site: Site) -> None:
    if not site.top_level:
        raise Violation("must be outside any loop or branch")
    if site.result.sort != Sort.RING:
        raise Violation(f"the result must be !tile.slots, not {site.result}")
    if not (tile := site.kernel.forms[site["tile"]]).shared:
        raise Violation(f"a slot holds a tile with a shared layout, not {tile}")


@RULES.on(ops.acquire, ops.copy_in, ops.multicast, ops.fill, ops.publish, ops.await_, ops.release)
def _slot(site: Site) -> None:
    expect(site.operands[0], "the first operand", Sort.RING)
    expect_index(site.operands[1], "the sequence number")


@RULES.on(ops.copy_in)
def _copy_in(site: Site) -> None:
    check_window(_slot_tile(site), site.operands[2:], site)


@RULES.on(ops.multicast)
def _multicast(site: Site) -> None:
    ring, block = site.op.operands[0].owner, inspect.children(site.op.block)
    if str(site.op.operands[2].type) != "i1":
        raise Violation(f"is_same must be i1, not {site.operands[2]}")
    if attributes.get(inspect.function_of(site.op), attributes.CLUSTER) != 2:
        raise Violation(f"the function needs {attributes.CLUSTER} = 2")
    if attributes.get(ring, "route") != "tma" or "invitations" not in ring.attributes:
        raise Violation("the ring needs the route tma, and invitations")
    if attributes.get(ring, "depth") > 32:
        raise Violation("the ring may have at most 32 slots")
    copy = block[block.index(site.op) + 1]
    if not ops.copy_in.matches(copy) or list(copy.operands)[:2] != list(site.op.operands)[:2]:
        raise Violation("a copy_in of the same ring and sequence number must follow at once")


@RULES.on(ops.copy_in, ops.fill)
def _filled_by_its_route(site: Site) -> None:
    route = site.op.operands[0].owner.attributes["route"].value
    if ops.fill.matches(site.op) != (route == "registers"):
        raise Violation(f'cannot fill a ring whose route is "{route}"')


@RULES.on(ops.fill)
def _fill(site: Site) -> None:
    tile = _slot_tile(site)
    expect_like(site.operands[2], "the tile", tile.shape, tile.element)


@RULES.on(ops.await_)
def _await(site: Site) -> None:
    if site.result != (tile := _slot_tile(site)):
        raise Violation(f"the ring holds {tile}, not {site.result}")


def _slot_tile(site: Site) -> Form:
    # Only `tile.ring` makes a value of the ring's type, and it has been verified by now.
    return site.kernel.forms[site.op.operands[0].owner.attributes["tile"].value]


@RULES.on(ops.dot_issue, ops.scaled_dot_issue)
def _dot_issue(site: Site) -> None:
    for use in site.op.result.uses:
        user = use.owner.operation.name
        chained = user in ops.ISSUES and use.operand_number == 2
        if not chained and user not in (ops.dot_wait.name, ops.for_.name, ops.yield_.name):
            raise Violation(f"{user} uses the result while it is in flight; tile.dot_wait first")


@RULES.on(ops.hold)
def _hold(site: Site) -> None:
    expect(site.operands[0], "the operand", Sort.TILE)


@RULES.on(ops.in_role)
def _in_role(site: Site) -> None:
    for user in inspect.users(site.op.result):
        if user.name != "scf.if" or any(inspect.ancestors(user)):
            raise Violation("may only be the condition of an scf.if outside any loop or branch")


# Layouts and hardware.


@RULES.at([Level.BUFFERED], ops.fill)
def _fills_from_registers(site: Site) -> None:
    expect_registers(site.operands[2], "the tile")


@RULES.at([Level.BUFFERED], ops.copy_out)
def _copy_out(site: Site) -> None:
    expect_shared(tile := site.operands[0], "the tile")
    if tile.shape[0] % (warps := site.kernel.threads.warps):
        raise Violation(f"{tile.shape[0]} rows do not divide into a slab for each of {warps} warps")


@RULES.at([Level.BUFFERED], ops.ring)
def _ring_fits(site: Site) -> None:
    size = types.bytes_of(site["tile"])
    if (pitch := site["pitch"] or size) < size:
        raise Violation(f"slots of {size} bytes overlap at a pitch of {pitch}")
    if site["halves"] is not None:
        (axis, lines), shape, kernel = site["halves"], site["tile"].shape, site.kernel
        is_pair = kernel.target.paired_dots and kernel.values.get(attributes.CLUSTER) == 2
        divides = axis < len(shape) and lines and not (lines % 32 or shape[axis] % lines)
        if not (is_pair and divides and site["route"] == "tma"):
            raise Violation("halves need TMA, dots that span two blocks, and runs of 32 lines")
    if site["offset"] is not None:
        check_allocated(site, site["offset"] + (site["depth"] - 1) * pitch + size)


@RULES.at([Level.BUFFERED], ops.ring, ops.move)
def _addressed(site: Site) -> None:
    kernel = site.kernel
    if attributes.SHARED_BYTES not in kernel.values:
        return
    if ops.ring.matches(site.op):
        needed = ["offset", "pitch", *["barriers"] * (Sync.MBARRIER in kernel.target.sync)]
    else:
        needed = ["offset"] * site.result.shared
    for name in needed:
        if site[name] is None:
            raise Violation(f"needs {name}, since its function has {attributes.SHARED_BYTES}")


@RULES.at(
    [Level.BUFFERED],
    ops.in_role,
    ops.take_turn,
    ops.pass_turn,
    ops.copy_out,
    ops.copy_wait,
    ops.fence,
)
def _needs_hardware(site: Site) -> None:
    target = site.kernel.target
    if ops.in_role.matches(site.op):
        has, what = "load" in target.roles, "roles"
    elif site.op.name in (ops.take_turn.name, ops.pass_turn.name):
        has, what = Sync.NAMED_BARRIER in target.sync, "named barriers for ping-pong"
    else:
        has, what = target.bulk_copy is not None, "bulk copies"
    if not has:
        raise Violation(f"{target.name} has no {what}")


@RULES.at([Level.BUFFERED], ops.phase, ops.skew, ops.interleave)
def _needs_issue_order(site: Site) -> None:
    if Sync.PHASE not in site.kernel.target.sync:
        raise Violation(f"{site.kernel.target.name} orders its own instructions, and has no phases")


@RULES.at([Level.BUFFERED], ops.set_registers)
def _set_registers(site: Site) -> None:
    if site["count"] > (most := site.kernel.target.thread_registers):
        raise Violation(f"a thread has up to {most} registers, not {site['count']}")
