"""What passes may ask of an op in place of its name."""

import enum


class Trait(enum.Flag):
    """Those of the first three groups define an op. The others only allow better code."""

    __hash__ = object.__hash__  # each combination is one object, and an enum's own hash is slow

    NONE = 0

    # Structure.
    LOOP = enum.auto()  # `Loop` names its parts
    TERMINATOR = enum.auto()
    DOT = enum.auto()  # takes two matrices and then the accumulator, and gives the finished sum
    ASYNCHRONOUS = enum.auto()  # reads its operands at any time until a wait covers it
    PACKED = enum.auto()  # reads elements that are packed along the last axis, so it is not padded

    # Global memory.
    READS = enum.auto()
    WRITES = enum.auto()
    INDEXED = enum.auto()  # has a tile of `indices` for each axis of its view
    ATOMIC = enum.auto()  # reads and writes each element in one step

    # Compilation.
    ELEMENTWISE = enum.auto()  # an `arith` or `math` op, on scalars and on tiles alike
    SAME_LAYOUT = enum.auto()  # all its tiles have one register layout
    COMPOSITE = enum.auto()  # `decompose` rewrites it, so no target lowers it

    # Cost.
    THREAD_LOCAL = enum.auto()  # each thread can compute its own elements alone
    TRANSCENDENTAL = enum.auto()  # runs in a GPU's slower special function unit
    REPEATS = enum.auto()  # its elements share registers, and cost nothing to make again
    REARRANGES = enum.auto()  # gives all or part of its operand's bits, in another place or order
    PERMUTES = enum.auto()  # gives each of its operand's elements exactly once

    # Values. `sign_of` reads those about signs.
    KEEPS_ZERO = enum.auto()  # operands that are all zero give zero
    KEEPS_INFINITY = enum.auto()  # an infinite or huge operand, such as a mask's fill, stays so
    NONNEGATIVE = enum.auto()
    NONNEGATIVE_IF_ANY = enum.auto()  # of its operands is
    NONNEGATIVE_IF_ALL = enum.auto()  # of its operands are
    OVERFLOWS = enum.auto()  # those three hold only while the integer result fits its type
    SHRINKS = enum.auto()  # may make a small negative number of an operand that has overflowed
