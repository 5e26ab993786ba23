from contextlib import nullcontext

import pytest
import torch
from ops.conftest import hardware  # noqa: F401

import tilewright as tw
from tilewright.jit.specialiser import Specialiser


def pytest_addoption(parser):
    parser.addoption("--attention-rounds", type=int, help="random rounds on each target")


@pytest.fixture(autouse=True)
def one_thread():
    """The reference's arrays are so small that more threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def target(request):
    """The CPU, a GPU, or a target that is simulated during the test. Parametrise it indirectly."""
    with nullcontext() if request.param in ("cpu", "gpu") else tw.simulate(request.param):
        yield request.param


@pytest.fixture
def compiled(monkeypatch):
    """A list that gains each kernel for which a variant is built."""
    kernels, build = [], Specialiser._build

    def recording(kernel, *arguments):
        kernels.append(kernel)
        return build(kernel, *arguments)

    monkeypatch.setattr(Specialiser, "_build", recording)
    return kernels


@pytest.fixture
def switch():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
