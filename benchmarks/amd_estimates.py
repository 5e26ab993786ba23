"""Rates the library's steady loops on AMD chips, and Triton's, by a timing model. Needs no GPU.

Triton's figure is its best among configurations that fit LDS and do not spill. It is given twice:
for a kernel that masks a ragged last step, as Tilewright's do, and for one that assumes there is
none. Its first run compiles for many minutes; Triton caches the results.
"""

import argparse
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import amd_loops
from triton_peers import Config, compile_peer

from tilewright.emulators.amdgcn import lds, listing, timing

_ATTENTION = [
    Config((256, 64), 32, 8, 1),
    Config((256, 64), 32, 8, 2),
    Config((256, 64), 32, 8, 4),
    Config((256, 32), 32, 8, 2),
    Config((128, 64), 32, 4, 1),
    Config((128, 64), 32, 4, 2),
    Config((128, 32), 32, 4, 2),
    Config((128, 64), 16, 8, 2),
]
_MATMUL = [
    Config((256, 256, 64), 16, 8, 2),
    Config((256, 256, 64), 32, 8, 2),
    Config((256, 256, 64), 16, 4, 2),
    Config((256, 256, 32), 16, 8, 3),
    Config((256, 128, 64), 16, 8, 2),
    Config((128, 256, 64), 16, 8, 3),
    Config((128, 128, 64), 16, 4, 2),
]
_SCALED = [
    Config((256, 256, 256), 16, 8, 2),
    Config((256, 256, 256), 32, 8, 2),
    Config((256, 256, 128), 32, 8, 2),
    Config((256, 128, 256), 16, 8, 2),
    Config((256, 128, 128), 16, 8, 2),
    Config((128, 128, 256), 16, 4, 2),
    Config((128, 128, 128), 16, 4, 2),
    Config((128, 128, 64), 32, 4, 2),
]
# Triton's kernel and sweep for a case. Its experts gather no rows, so they do less than ours.
PEERS = {
    "attention": ("attention", _ATTENTION),
    "attention_256": ("attention", [replace(x, head=256) for x in _ATTENTION[4:]]),
    "matmul": ("matmul", [replace(x, transposed=True) for x in _MATMUL]),
    "experts_mx_mx": ("scaled_matmul", [replace(x, operands=("e2m1", "e2m1")) for x in _SCALED]),
    "experts_bf16_mx": ("scaled_matmul", [replace(x, operands=("bf16", "e2m1")) for x in _SCALED]),
}
_ROW = "{:7}{:24}{:17}{:>7}{:>6}{:>6}{:>6}{:>7}{:>7}{:>7}{:>8}  {}"
_HEADINGS = "chip case kernel cycles share waves MFMAs others narrow spills B/cycle busiest"


def spills(assembly: str) -> int:
    return int(re.findall(r"\.vgpr_spill_count: +(\d+)", assembly)[0])


def bytes_a_cycle(loop: list[listing.Instruction], rated: timing.Estimate) -> float:
    """That a compute unit's four SIMDs load from global memory, in words or more for each lane."""
    loads = (re.search(r"dwordx?(\d?)", x.opcode) for x in loop if x.kind == "memory_read")
    words = sum(int(x[1] or 1) for x in loads if x)
    return words * 4 * 64 * rated.waves * 4 / rated.cycles


def always_rescaling(assembly: str) -> str:
    """The model leaves out the block that factors of 1 skip. This puts it into the loop."""
    parsed, lines = listing.parse(assembly), assembly.split("\n")
    for each in listing.steady_loop(assembly)[:-1]:
        if each.kind == "branch" and each.operands[0] in parsed.labels:
            rest = parsed.instructions[parsed.labels[each.operands[0]] :]
            block = list(itertools.takewhile(lambda x: x.kind != "branch", rest))
            if any("v_pk_mul_f32" in x.text for x in block) and "mfma" not in listing.mix(block):
                lines[each.line - 1] += "".join(f"\n\t{x.text}" for x in block)
    return "\n".join(lines)


def row(chip: str, case: str, kernel: str, assembly: str, rated: timing.Estimate) -> str:
    loop = listing.steady_loop(assembly)
    mfmas = listing.mix(loop)["mfma"]
    narrow = sum(bool(re.search(r"load_[us](byte|short)|load_short", x.opcode)) for x in loop)
    units = sorted(rated.busy, key=rated.busy.__getitem__, reverse=True)[:2]
    busiest = ", ".join(f"{unit} {rated.busy[unit] / rated.cycles:.0%}" for unit in units)
    figures = f"{rated.cycles:.0f}", f"{rated.share:.0%}", rated.waves, mfmas, len(loop) - mfmas
    loaded = f"{bytes_a_cycle(loop, rated):.0f}"
    return _ROW.format(chip, case, kernel, *figures, narrow, spills(assembly), loaded, busiest)


def triton_rows(chip: str, case: str, even: bool) -> Iterator[tuple[float, str]]:
    kernel, sweep = PEERS[case]
    # kpack widens LDS reads on gfx942, and has no meaning on gfx950.
    for config in (replace(x, even=even, kpack=2 if chip == "gfx942" else 1) for x in sweep):
        peer = compile_peer(kernel, chip, config)
        if peer.lds <= lds.CAPACITY[chip] and not spills(peer.assembly):
            rated = timing.estimate(peer.assembly, peer.lds)
            label = "Triton, unmasked" if even else "Triton, masked"
            yield rated.share, f"{row(chip, case, label, peer.assembly, rated)}; {config}"


def print_stalls(assembly: str, rated: timing.Estimate) -> None:
    for each in listing.steady_loop(assembly):
        print(f"{rated.stalls[each.line] or '':>7}  {each.text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--chip", choices=lds.CAPACITY, help="default: both")
    parser.add_argument("--no-triton", action="store_true")
    parser.add_argument(
        "--stalls", action="store_true", help="list each loop, with the idle cycles before an MFMA"
    )
    chosen = parser.parse_args()
    names = list(amd_loops.cases("gfx950"))
    if unknown := set(chosen.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(names)}")
    print(_ROW.format(*_HEADINGS.split()))
    chips = [chosen.chip] if chosen.chip else lds.CAPACITY
    for chip, case in itertools.product(chips, chosen.cases or names):
        for kernel, code in amd_loops.compiled(chip, amd_loops.cases(chip)[case]):
            rated = timing.estimate(code.assembly)
            print(row(chip, case, kernel, code.assembly, rated), flush=True)
            if (text := always_rescaling(code.assembly)) != code.assembly:
                print(row(chip, case, "  and a rescale", text, timing.estimate(text)), flush=True)
            if chosen.stalls:
                print_stalls(code.assembly, rated)
        for even in (False, True) if case in PEERS and not chosen.no_triton else ():
            best = max(triton_rows(chip, case, even), default=(0, "  no Triton configuration fits"))
            print(best[1], flush=True)


if __name__ == "__main__":
    main()
