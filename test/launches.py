"""Sees what an op would launch, so that tests can compile the library's own configurations."""

from unittest import mock

import tilewright as tw
from tilewright.jit import Kernel


def last_launch(target, op, *arguments, **options):
    """The kernel that the op launches last on this target, and its arguments by name."""
    with mock.patch.object(Kernel, "__call__", autospec=True) as call, tw.simulate(target):
        op(*arguments, **options)
    kernel, *positional = call.call_args.args
    return kernel, dict(zip(kernel.specialiser.names, positional)) | call.call_args.kwargs
