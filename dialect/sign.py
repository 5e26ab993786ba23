"""What is known of an integer's sign. The front end needs this before it imports MLIR."""

import enum


class Sign(enum.IntEnum):
    """An index that overflows is far below zero, and so out of range like any large one. But a
    hash overflows on purpose, and a shift or a division then makes a small negative number."""

    UNKNOWN = 0
    NONNEGATIVE_OR_OVERFLOWED = 1
    NONNEGATIVE = 2
