"""The passes, in the order in which they run."""

from dataclasses import dataclass, fields

from tilewright.dialect import targets
from tilewright.errors import CompileError
from tilewright.passes.base import Pass
from tilewright.passes.buffering.allocate import Allocate
from tilewright.passes.buffering.allocate_tensor_memory import AllocateTensorMemory
from tilewright.passes.buffering.bufferize import Bufferize
from tilewright.passes.buffering.expand import Expand
from tilewright.passes.buffering.split_roles import SplitRoles
from tilewright.passes.importing.convert_linalg import ConvertLinalg
from tilewright.passes.importing.convert_upstream import ConvertUpstream
from tilewright.passes.importing.inline_calls import InlineCalls
from tilewright.passes.machine.bound_registers import BoundRegisters
from tilewright.passes.machine.group_instructions import GroupInstructions
from tilewright.passes.machine.guard_back_edges import GuardBackEdges
from tilewright.passes.machine.keep_lines import KeepLines
from tilewright.passes.machine.place_anchors import PlaceAnchors
from tilewright.passes.machine.place_fences import PlaceFences
from tilewright.passes.machine.select_accesses import SelectAccesses
from tilewright.passes.machine.share_barriers import ShareBarriers
from tilewright.passes.machine.take_shortcuts import TakeShortcuts
from tilewright.passes.machine.version_loops import VersionLoops
from tilewright.passes.placement.assign_layouts import AssignLayouts
from tilewright.passes.placement.cut_exponentials import CutExponentials
from tilewright.passes.placement.defer_sums import DeferSums
from tilewright.passes.placement.elect_leader import ElectLeader
from tilewright.passes.placement.persist import Persist
from tilewright.passes.placement.remark_accesses import RemarkAccesses
from tilewright.passes.placement.route_operands import RouteOperands
from tilewright.passes.placement.route_results import RouteResults
from tilewright.passes.placement.share_rings import ShareRings
from tilewright.passes.placement.slice_dots import SliceDots
from tilewright.passes.placement.split_loops import SplitLoops
from tilewright.passes.portable.contract import Contract
from tilewright.passes.portable.convert_integers import ConvertIntegers
from tilewright.passes.portable.decode import Decode
from tilewright.passes.portable.decompose import Decompose
from tilewright.passes.portable.drop_prints import DropPrints
from tilewright.passes.portable.fit_products import FitProducts
from tilewright.passes.portable.fold_masks import FoldMasks
from tilewright.passes.portable.foresee_exits import ForeseeExits
from tilewright.passes.portable.guard_masks import GuardMasks
from tilewright.passes.portable.halve_programs import HalvePrograms
from tilewright.passes.portable.list_rows import ListRows
from tilewright.passes.portable.narrow_fmas import NarrowFmas
from tilewright.passes.portable.order_atomics import OrderAtomics
from tilewright.passes.portable.pad_tiles import PadTiles
from tilewright.passes.portable.shape_accesses import ShapeAccesses
from tilewright.passes.portable.simplify import Simplify
from tilewright.passes.portable.unroll_batches import UnrollBatches
from tilewright.passes.scheduling.balance_phases import BalancePhases
from tilewright.passes.scheduling.check_schedules import CheckSchedules
from tilewright.passes.scheduling.prefetch_loads import PrefetchLoads
from tilewright.passes.scheduling.reload_indices import ReloadIndices
from tilewright.passes.scheduling.schedule import Schedule
from tilewright.passes.scheduling.timetable import MAX_STAGE
from tilewright.passes.scheduling.unroll_loops import UnrollLoops
from tilewright.passes.synchronisation.count_waits import CountWaits
from tilewright.passes.synchronisation.multicast import Multicast
from tilewright.passes.synchronisation.share_exchanges import ShareExchanges
from tilewright.passes.synchronisation.synchronize import Synchronize

_DECISIONS = (
    SelectAccesses,
    TakeShortcuts,
    VersionLoops,
    ShareBarriers,
    PlaceFences,
    GuardBackEdges,
    BoundRegisters,
    PlaceAnchors,
)
PASSES: dict[str, type[Pass]] = {
    kind.name: kind
    for kind in (
        InlineCalls,
        ConvertLinalg,
        ConvertUpstream,
        DropPrints,
        OrderAtomics,
        ForeseeExits,
        Contract,
        NarrowFmas,
        Simplify,
        ConvertIntegers,
        Decompose,
        FitProducts,
        Decode,
        UnrollBatches,
        PadTiles,
        ListRows,
        FoldMasks,
        ShapeAccesses,
        GuardMasks,
        HalvePrograms,
        CheckSchedules,
        CutExponentials,
        SplitLoops,
        Persist,
        AssignLayouts,
        DeferSums,
        RouteOperands,
        ShareRings,
        ElectLeader,
        RouteResults,
        RemarkAccesses,
        SliceDots,
        UnrollLoops,
        Schedule,
        BalancePhases,
        PrefetchLoads,
        ReloadIndices,
        Bufferize,
        SplitRoles,
        Expand,
        ShareExchanges,
        Allocate,
        CountWaits,
        Synchronize,
        AllocateTensorMemory,
        Multicast,
        GroupInstructions,
        KeepLines,
        *_DECISIONS,
    )
}


@dataclass(frozen=True)
class Options:
    """What a user may decide about a GPU kernel. None of it changes the result."""

    warps: int | None = None  # that do math; by default, as many as the dots can use
    stages: int | None = None  # slots in the ring of each load in a loop; by default, what fits
    roles: bool | None = None  # load with warps that do nothing else; by default, if that pays
    overlap: bool = True  # leave dots in flight under other work
    turns: bool = True  # ping-pong: warpgroups take turns at their dots, or run a phase apart
    groups: bool = True  # order a loop's instructions, where the compiler is the one to do that
    multicast: bool = False  # pairs of blocks share the loads that they have in common
    pairs: bool | None = None  # two blocks divide each program's rows; by default, by size
    line_info: bool = False  # record each instruction's source line, for profilers
    candidate: int | None = None  # take the modulo scheduler's n-th best schedule, not a recipe

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool or (field.type == bool | None and value is not None):
                valid, rule = isinstance(value, bool), "true or false"
            else:
                valid = value is None or (type(value) is int and 1 <= value <= MAX_STAGE + 1)
                rule = f"a whole number from 1 to {MAX_STAGE + 1}"
            if not valid:
                raise CompileError(f"option {field.name} is {value!r}; it must be {rule}")


def importing_passes(target: str) -> list[Pass]:
    """From other MLIR to portable IR."""
    return [InlineCalls(), ConvertLinalg(target), ConvertUpstream()]


def portable_passes(target: str = "cpu", options: Options = Options()) -> list[Pass]:
    """For every target. CPU code leaves after these."""
    passes: list[Pass] = [
        NarrowFmas(target),
        ConvertIntegers(target),
        Decompose(),
        Simplify(),
        FitProducts(target),
        Decode(target),
        GuardMasks(),
    ]
    if targets.table_for(target):
        passes[:0] = ListRows(), FoldMasks(), ShapeAccesses(target)
        passes.append(HalvePrograms(target, options.pairs))
        later = *passes, *scheduling_passes(target, options), *_storage_passes()
        passes[:0] = UnrollBatches(), ForeseeExits(), PadTiles(target, later)
    return [DropPrints(), OrderAtomics(), Contract(), *passes]


def scheduling_passes(target: str, options: Options) -> list[Pass]:
    """From portable IR to placed IR with a schedule."""
    schedule = Schedule(
        options.stages, options.roles, options.overlap, options.turns, options.candidate
    )
    orders_instructions = targets.gpu_target(target).issue_costs is not None
    return [
        CheckSchedules(),
        CutExponentials(fp8_only=not orders_instructions),
        SplitLoops(targets.gpu_target(target).clusters),
        Persist(),
        AssignLayouts(target, options.warps),
        DeferSums(),
        RouteOperands(options.stages, options.roles),
        ShareRings(),
        ElectLeader(options.stages),
        RouteResults(),
        RemarkAccesses(),
        SliceDots(),
        UnrollLoops(options.stages),
        schedule,
        BalancePhases(),
        PrefetchLoads(options.stages),
        ReloadIndices(),
    ]


def _storage_passes() -> list[Pass]:
    return [Bufferize(), SplitRoles(), Expand(), ShareExchanges(), Allocate()]


def buffering_passes(options: Options) -> list[Pass]:
    """From a schedule to buffered IR that is ready to lower or simulate."""
    passes = [*_storage_passes(), CountWaits(), Synchronize(), AllocateTensorMemory()]
    passes.append(Multicast(options.multicast))
    if options.groups:
        passes.append(GroupInstructions())
    if options.line_info:
        passes.append(KeepLines())
    return [*passes, *decisions()]


def decisions() -> list[Pass]:
    """What lowering is to do. These also run on buffered IR that is read back, whose fences may be
    missing or out of date."""
    return [kind() for kind in _DECISIONS]


def by_stage(target: str, options: Options) -> dict[str, list[Pass]]:
    """All of a target's passes, under the stage that they lead to."""
    if target == "cpu":
        return {"portable": portable_passes()}
    return {
        "portable": portable_passes(target, options),
        "scheduled": scheduling_passes(target, options),
        "buffered": buffering_passes(options),
    }
