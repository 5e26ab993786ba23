"""Rules for how a block's warps divide the work and meet again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.targets import Sync
from tilewright.lowering.nvvm import tma
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt.emitter import Registers, Rule, when

# The numbers of named barriers. 0 is the whole block's.
_ROLE_BARRIER = 1
_GROUP_BARRIERS = 4  # the first of one for each warpgroup
_TURN_BARRIERS = 8  # likewise, for ping-pong


def check_groups(function: ir.Operation) -> None:
    most = (_TURN_BARRIERS - _GROUP_BARRIERS) * inspect.target_of(function).group_warps
    if (warps := inspect.threads_of(function).warps) > most:
        raise inspect.error_at(function, f"there are barriers for {most} math warps, not {warps}")


def _groups(emitter: NvvmEmitter) -> int:
    return emitter.threads.warps // emitter.target.group_warps


def _meet(barrier: Expr | int, threads: int) -> None:
    nvvm.barrier(None, barrier_id=value_of(barrier), number_of_threads=value_of(threads))


def _barrier(emitter: NvvmEmitter, op: ir.Operation) -> None:
    meet(emitter, attributes.get(op, "scope"))


def meet(emitter: NvvmEmitter, scope: str) -> None:
    match scope:
        case "warp":
            emitter.join_warp()
        case _ if Sync.NAMED_BARRIER not in emitter.target.sync:
            nvvm.barrier0()
        case "group":
            _meet(emitter.group + _GROUP_BARRIERS, emitter.group_threads)
        case _:
            _meet(_ROLE_BARRIER, _groups(emitter) * emitter.group_threads)


def _take_turn(emitter: NvvmEmitter, op: ir.Operation | None = None) -> None:
    if _groups(emitter) > 1:
        _meet(emitter.group + _TURN_BARRIERS, 2 * emitter.group_threads)


def _pass_turn(emitter: NvvmEmitter, op: ir.Operation | None = None) -> None:
    if _groups(emitter) > 1:
        barrier = (emitter.group + 1) % _groups(emitter) + _TURN_BARRIERS
        nvvm.barrier_arrive(value_of(2 * emitter.group_threads), barrier_id=barrier.value)


@contextmanager
def math_role(emitter: NvvmEmitter) -> Iterator[None]:
    """In ping-pong, warpgroup 0 gets the first turn and takes back the last."""
    if has_turns := any(map(ops.take_turn.matches, inspect.walk(emitter.function))):
        with when(emitter.group.equals(_groups(emitter) - 1)):
            _pass_turn(emitter)
    yield
    if has_turns:
        with when(emitter.group.equals(0)):
            _take_turn(emitter)
    if emitter.tensor_memory:
        emitter.tensor_memory.free()


def _in_role(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    is_math = emitter.warp < emitter.threads.warps
    return [(is_math ^ 1 if attributes.get(op, "role") == "load" else is_math).value]


def branch(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    """The branch on `in_role`, with a role in each block."""
    test = op.operands[0].owner
    lowered = scf.IfOp(emitter.scalar(op.operands[0]).value, has_else=True)
    roles = ("load", "math") if attributes.get(test, "role") == "load" else ("math", "load")
    for body in inspect.blocks(lowered):
        with ir.InsertionPoint(body):
            scf.yield_([])
    for role, block, body in zip(roles, inspect.blocks(op), inspect.blocks(lowered)):
        with ir.InsertionPoint.at_block_begin(body):
            _role(emitter, role, block)
    return []


def _role(emitter: NvvmEmitter, role: str, block: ir.Block) -> None:
    body = inspect.children(block)
    actions = nvvm.SetMaxRegisterAction
    for op in filter(ops.set_registers.matches, body):
        action = actions.decrease if role == "load" else actions.increase
        nvvm.setmaxregister(attributes.get(op, "count"), action)
    copies = filter(ops.copy_in.matches, (x for op in body for x in (op, *inspect.walk(op))))
    emitter.role_start = emitter.threads.warps if role == "load" else 0
    emitter.is_one_warp = role == "load" and all(map(tma.uses_tma, copies))
    with ExitStack() as scopes:
        if role == "math":
            scopes.enter_context(math_role(emitter))
        elif emitter.is_one_warp:
            scopes.enter_context(when(emitter.warp.equals(emitter.role_start)))
        emitter.emit(block)
        if role == "load" and not emitter.is_one_warp:  # its copies must not outlive a thread
            nvvm.cp_async_commit_group()
            nvvm.cp_async_wait_group(0)
    emitter.is_one_warp = False


def _worker(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    return [[nvvm.read_ptx_sreg_ctaid_x(types.i32())], [nvvm.read_ptx_sreg_nctaid_x(types.i32())]]


RULES: dict[str, Rule] = {
    ops.worker.name: _worker,
    ops.in_role.name: _in_role,
    ops.is_leader.name: lambda emitter, op: [emitter.group.equals(0).value],
    ops.set_registers.name: lambda emitter, op: None,  # the whole role runs it first: see `_role`
    ops.barrier.name: _barrier,
    ops.take_turn.name: _take_turn,
    ops.pass_turn.name: _pass_turn,
}
