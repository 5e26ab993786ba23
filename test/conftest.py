import gc
import os
import uuid
from contextlib import nullcontext

import pytest

import tilewright as tw
from tilewright.jit import choices


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    whole_run = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["TILEWRIGHT_CACHE"] = str(whole_run / "cache")


@pytest.fixture(autouse=True)
def private_choices(tmp_path_factory):
    """What one test tunes must not change the kernels of another."""
    os.environ["TILEWRIGHT_TUNING"] = str(tmp_path_factory.getbasetemp() / f"{uuid.uuid4()}.json")
    choices.reload()


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # Workers fill the cores already, and PyTorch's and NumPy's spare threads would only spin.
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of PyTorch
    gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--simulate", default="sm_90a", help="the target of the `simulator` cases")
    parser.addoption("--emulate", action="store_true", help="those cases run NVIDIA's final PTX")
    parser.addoption("--gpu-target", help="an older target whose code the `gpu` cases run")
    parser.addoption("--costly", action="store_true", help="also run the cases marked `costly`")
    parser.addoption("--programs", type=int, default=20, help="generated programs to run on a GPU")
    parser.addoption("--mutants", type=int, default=120, help="how many test/robustness tries")
    parser.addoption("--mutant-seed", default="0", help="another seed draws other mutants")


def is_costly(item):
    return not item.get_closest_marker("gpu") and any(
        not mark.args or any(word in item.callspec.id for word in mark.args)
        for mark in item.iter_markers("costly")
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--costly"):
        config.hook.pytest_deselected(items=[item for item in items if is_costly(item)])
        items[:] = [item for item in items if not is_costly(item)]


@pytest.fixture(autouse=True)
def gpu_target(request):
    name = request.config.getoption("--gpu-target")
    with tw.target(name) if name and request.node.get_closest_marker("gpu") else nullcontext():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["cpu", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The PyTorch device for a test that must pass on the CPU, in the simulator and on a GPU."""
    target, emulate = map(request.config.getoption, ("--simulate", "--emulate"))
    with tw.simulate(target, emulate=emulate) if request.param == "simulator" else nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture
def interpreted(request):
    """For tests of what surrounds a launch. Off a GPU, kernels are built but not compiled."""
    with nullcontext() if request.node.get_closest_marker("gpu") else tw.simulate("interpreter"):
        yield
