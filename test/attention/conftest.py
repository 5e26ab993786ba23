from contextlib import nullcontext

import pytest
from ops.conftest import hardware  # noqa: F401

import tilewright as tw
from tilewright.jit import Kernel


def pytest_addoption(parser):
    parser.addoption(
        "--attention-rounds", type=int, help="rounds of random attention cases on each target"
    )


@pytest.fixture
def target(request):
    """The CPU, a GPU, or a target that is simulated during the test. Parametrise it indirectly."""
    with nullcontext() if request.param in ("cpu", "gpu") else tw.simulate(request.param):
        yield request.param


@pytest.fixture
def compiled(monkeypatch):
    """A list that gains each kernel for which a variant is built."""
    kernels, build = [], Kernel._build

    def recording(kernel, *arguments):
        kernels.append(kernel)
        return build(kernel, *arguments)

    monkeypatch.setattr(Kernel, "_build", recording)
    return kernels
