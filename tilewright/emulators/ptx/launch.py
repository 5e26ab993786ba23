"""Checks a launch, lays out its variables, and starts its blocks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.emulators.ptx import clusters
from tilewright.emulators.ptx.clocks import AGENTS_OF_A_WARP, FIRST_AGENT, Clock, History
from tilewright.emulators.ptx.formats import unsigned
from tilewright.emulators.ptx.program import Program
from tilewright.emulators.ptx.spaces import SHARED_START, Global, Local, Parameters, Shared
from tilewright.emulators.ptx.warp import LANES, Block, Warp
from tilewright.errors import SimulationError

_MOST_SHARED = 227 * 1024
_MOST_THREADS = 2**14  # of a grid. All run at once, and each keeps a clock of all the others
_MBARRIERS = 128  # in a block, or one for each `mbarrier.init` if that is more
_REGISTERS = 65536


def start(
    program: Program,
    arguments: Sequence[bytes],
    buffers: Sequence[np.ndarray],
    grid: tuple[int, ...],
    threads: int,
    dynamic_shared: int,
    cluster: int,
) -> list[Block]:
    addresses, sizes, segments = _variables(program)
    parameters = _parameters(program, arguments, addresses)
    shared_bytes = sizes["shared"] + dynamic_shared
    _check(program, grid, threads, shared_bytes)
    if cluster < 1 or grid[0] % cluster or (cluster > 1 and math.prod(grid[1:]) > 1):
        raise SimulationError(f"a grid of {grid} blocks is no row of clusters of {cluster}")
    narrowest, history = program.file.narrowest_write, History()
    memory = Global([*buffers, *segments], narrowest["global"])
    grid, warps = (*grid, 1, 1)[:3], -(-threads // 32)
    inits = sum(x.opcode.startswith("mbarrier.init") for x in program.instructions)
    each_block = AGENTS_OF_A_WARP * warps + max(_MBARRIERS, inits)
    agents = FIRST_AGENT + math.prod(grid) * each_block
    most_registers = min(_REGISTERS // (32 * warps) // 8 * 8, 256)

    waits = any(x.opcode == "griddepcontrol.wait" for x in program.instructions)
    in_shared = [x.name for x in program.variables if x.space == "shared"]
    blocks = []
    for number, place in enumerate(itertools.product(*map(range, grid))):
        first = FIRST_AGENT + number * each_block
        spare = list(range(first + AGENTS_OF_A_WARP * warps, first + each_block))
        shared = Shared(shared_bytes, narrowest["shared"])
        blocks.append(block := Block(number, memory, parameters, shared, spare))
        for index in range(warps):
            values = addresses | _special_registers(grid, place, threads, index)
            values |= {"%cluster_ctarank": number % cluster, "%cluster_nctarank": cluster}
            values |= {"%clusterid.x": place[0] // cluster, "%nclusterid.x": grid[0] // cluster}
            values |= {x: addresses[x] + clusters.window(number % cluster) for x in in_shared}
            registers = program.file.initial.copy()
            for (name, bits), slot in program.file.named.items():
                registers[slot] = np.full(32, values[name]).astype(unsigned(bits).dtype)
            clock = Clock(history, first + AGENTS_OF_A_WARP * index, agents)
            warp = Warp(block, index, clock, program.instructions, registers, Local(sizes["local"]))
            warp.register_limit = program.directives.get("maxnreg", [most_registers])[0]
            warp.is_early = waits
            if threads - 32 * index < 32:
                warp.living = warp.path = warp.mask = threads - 32 * index > LANES
            block.warps.append(warp)
    for block in blocks:
        block.cluster = blocks[block.number - block.number % cluster :][:cluster]
    return blocks


def _check(program: Program, grid: tuple[int, ...], threads: int, shared_bytes: int) -> None:
    required = program.directives.get("reqntid")
    most = math.prod(program.directives.get("maxntid", [1024]))
    if required and required != [threads, 1, 1][: len(required)]:
        raise SimulationError(f"the kernel takes blocks of {required} threads, not {threads}")
    if not 1 <= threads <= most:
        raise SimulationError(f"a block has 1 to {most} threads, not {threads}")
    if not 1 <= len(grid) <= 3 or min(grid) < 0 or math.prod(grid) * threads > _MOST_THREADS:
        raise SimulationError(
            f"a grid has 1 to 3 extents and at most {_MOST_THREADS} threads, not {grid} blocks"
        )
    if not 0 <= shared_bytes <= _MOST_SHARED:
        raise SimulationError(f"a block cannot have {shared_bytes} bytes of shared memory")


def _variables(program: Program) -> tuple[dict[str, Any], dict[str, int], list[np.ndarray]]:
    """Their addresses, the sizes of the spaces on chip, and the arrays that hold the others."""
    addresses, sizes, segments = {}, {"shared": 0, "local": 0, "param": 0}, []
    for each in sorted(program.variables, key=lambda x: not x.size):
        if each.space in sizes:
            offset = sizes[each.space] + -sizes[each.space] % each.alignment
            addresses[each.name] = offset + SHARED_START * (each.space == "shared")
            sizes[each.space] = offset + each.size
        else:
            segments.append(np.array(list(each.initial.ljust(each.size, b"\0")), np.uint8))
            segments[-1].flags.writeable = each.space == "global"
            addresses[each.name] = segments[-1].ctypes.data
    return addresses, sizes, segments


def _parameters(program: Program, arguments: Sequence[bytes], places: dict[str, int]) -> Parameters:
    declared, data = [x for x in program.variables if x.space == "param"], b""
    if len(arguments) != len(declared):
        raise SimulationError(f"the kernel takes {len(declared)} arguments, not {len(arguments)}")
    for each, argument in zip(declared, (memoryview(x).tobytes() for x in arguments)):
        if len(argument) < each.size:
            raise SimulationError(f"{each.name} takes {each.size} bytes, not {len(argument)}")
        data = data.ljust(places[each.name]) + argument[: each.size]
    return Parameters(data)


def _special_registers(
    grid: tuple[int, ...], place: tuple[int, ...], threads: int, warp: int
) -> dict[str, Any]:
    own = 1 << LANES
    values = {"%laneid": LANES, "%warpid": warp, "%nsmid": 1}
    values |= dict.fromkeys(("%smid", "%clock", "%clock64"), 0)
    masks = {"eq": own, "lt": own - 1, "le": 2 * own - 1, "ge": -own, "gt": -2 * own}
    vectors = {
        "tid": (32 * warp + LANES, 0, 0),
        "ntid": (threads, 1, 1),
        "ctaid": place,
        "nctaid": grid,
    }
    values |= {f"%lanemask_{name}": mask for name, mask in masks.items()}
    return values | {
        f"%{name}.{axis}": x for name, xs in vectors.items() for axis, x in zip("xyz", xs)
    }
