"""CUDA contexts other than the primary one, and a check that a launch keeps its place in one."""

import contextlib

import torch

from tilewright.runtime.devices.driver import api, checked

_SLEEP_CYCLES = 400_000_000  # a fifth of a second, far longer than any launch takes on the host


def this_device():
    torch.zeros(1, device="cuda")  # makes the primary context
    return checked(api().cuDeviceGet(torch.cuda.current_device()), "find the GPU")


@contextlib.contextmanager
def green_context():
    """A part of the GPU's multiprocessors."""
    cu, device = api(), this_device()
    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(cu.cuDeviceGetDevResource(device, kind), "count multiprocessors")
    status, parts, *_ = cu.cuDevSmResourceSplitByCount(1, whole, 0, 16)
    assert not int(status), status
    description = checked(cu.cuDevResourceGenerateDesc([parts[0]], 1), "describe the part")
    flags = int(cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    green = checked(cu.cuGreenCtxCreate(description, device, flags), "make a green context")
    try:
        yield green
    finally:
        cu.cuGreenCtxDestroy(green)


@contextlib.contextmanager
def as_current(green):
    """As `torch.cuda.GreenContext.set_context` does: PyTorch stays on the null stream."""
    cu = api()
    context = checked(cu.cuCtxFromGreenCtx(green), "convert a green context")
    checked(cu.cuCtxPushCurrent(context), "select a green context")
    try:
        yield
        assert int(checked(cu.cuCtxGetCurrent(), "find the context")) == int(context)
    finally:
        cu.cuStreamSynchronize(0)
        cu.cuCtxPopCurrent()


@contextlib.contextmanager
def on_its_stream(green):
    """The primary context stays current."""
    cu = api()
    flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    stream = checked(cu.cuGreenCtxStreamCreate(green, flags, 0), "make a green stream")
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
            yield
    finally:
        cu.cuStreamSynchronize(stream)
        cu.cuStreamDestroy(stream)


def assert_keeps_its_place(launch, a, b, out, entering=as_current):
    """`launch` puts `a @ b` in `out`, exactly. Out of order, it would see `a` before its change."""
    seen = torch.zeros(3, *out.shape, dtype=out.dtype, device=out.device)
    product = a.double() @ b.double()
    torch.cuda.synchronize()
    with green_context() as green, entering(green):
        # The first round may load code into the context, which waits and would hide a fault.
        for each in seen:
            torch.cuda._sleep(_SLEEP_CYCLES)
            a.neg_()
            launch()
            each.copy_(out)
    torch.cuda.synchronize()
    assert product.any()
    assert torch.equal(seen.double(), torch.stack([-product, product, -product]))
