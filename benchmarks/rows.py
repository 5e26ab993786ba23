"""What a row of the benchmark table is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    operations: float
    ours: Callable[[], torch.Tensor]
    peer_name: str
    peer: Callable[[], torch.Tensor]
    check: Callable[[torch.Tensor], float] | None = None  # relative error; default: to the peer
    note: Callable[[float], str] | None = None  # from our time in seconds
    tolerance: float = 1e-2  # of the relative error


class Unavailable(Exception):
    """A row cannot be built, since its peer is not installed."""


# Rows are built only when they are run, since their arrays take gigabytes.
Rows = dict[str, Callable[[], Row]]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())
