"""What a row of the benchmark table is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

EXAMPLES = Path(__file__).parent.parent / "examples"

Call = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    operations: float
    ours: Call
    peers: dict[str, Call]
    check: Callable[[Any], float] | None = None  # relative error; default: to the first peer
    note: Callable[[float], str] | None = None  # from our time in seconds
    tolerance: float = 1e-2  # of the relative error

    def error(self) -> float:
        if self.check:
            return self.check(self.ours())
        return relative_error(self.ours(), next(iter(self.peers.values()))())


# Rows are built only when they are run, since their arrays take gigabytes.
Rows = dict[str, Callable[[], Row]]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())
