"""The HIP launcher against a stand-in library that is compiled from HIP's headers."""

import contextlib
import ctypes
import dataclasses
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime.arrays import Array, Device
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import driver, gpus, hip_library
from tilewright.runtime.signature import Code, Parameter

CODE = Code("k", b"code\0object", 512, 100_000)
Y = Parameter("y", "f32", (None,), (None,), written=True)


@pytest.fixture
def kernel(fake_hip):
    return Artifact("k", "gfx950", (Y, Parameter("scale", "f32"), Parameter("n", "i32")), CODE, "")


def array(ordinal=0, address=0x7F00_0000_1000, kind="rocm"):
    return Array(address, (9,), (-2,), "f32", Device(kind, ordinal), False, None)


def test_a_launch_passes_the_words_and_then_the_block_count(kernel, fake_hip):
    kernel(array(), 1.0, n=-2)
    (launch,) = fake_hip.launches
    assert (launch.geometry, launch.dynamic_lds, launch.stream) == ([3 * 2, 1, 1, 512, 1, 1], 0, 0)
    assert launch.words == [0x7F00_0000_1000, 9, -2, 0x3F800000, 0xFFFFFFFE, 3 * 2]
    (load,) = fake_hip.called("hipModuleLoadData")
    assert ctypes.string_at(load.arguments[0], len(CODE.binary)) == CODE.binary
    assert fake_hip.called("hipModuleGetFunction")[0].entry == "k"
    (sizing,) = fake_hip.called("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor")
    assert sizing.arguments == [512, 0]
    (query,) = fake_hip.called("hipGetDeviceProperties")
    assert query.arguments == [ctypes.sizeof(hip_library.DeviceProperties)]


def test_a_rocm_tensor_launches_on_pytorchs_current_stream(kernel, fake_hip, monkeypatch):
    class OnSecondGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    streams = {0: 0x7E00_0000_0000, 1: 0x7E00_0000_1000}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    tensor = torch.zeros(10)[::2].as_subclass(OnSecondGpu)
    kernel(tensor, 1.0, 0)
    monkeypatch.setattr(torch.version, "hip", None)
    kernel(array(1), 1.0, 0)
    ours, beside_cuda = fake_hip.launches
    assert (ours.device, ours.stream, ours.words[:3]) == (1, streams[1], [tensor.data_ptr(), 5, 2])
    assert beside_cuda.stream == 0


def test_each_gpu_loads_once_and_the_callers_device_stays(kernel, fake_hip):
    for ordinal in (1, 0, 1):
        kernel(array(ordinal), 1.0, 0)
    assert [load.device for load in fake_hip.called("hipModuleLoadData")] == [1, 0]
    assert [(x.device, x.geometry[0]) for x in fake_hip.launches] == [(1, 8), (0, 6), (1, 8)]
    assert gpus.default_for("gfx950").device == Device("rocm", 0)


def test_threads_do_not_mix_their_arguments(kernel, fake_hip):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: kernel(array(n % 2, 16 * n), 1.0, n), range(1, 200)))
    seen = sorted((x.words[-2], x.words[0], x.device) for x in fake_hip.launches)
    assert seen == [(n, 16 * n, n % 2) for n in range(1, 200)]


@pytest.mark.parametrize(
    "name",
    [
        "hipGetDevice",
        "hipGetDeviceProperties",
        "hipMalloc",
        "hipMemcpyHtoD",
        "hipModuleLoadData",
        "hipModuleGetFunction",
        "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
        "hipModuleLaunchKernel",
        "hipStreamSynchronize",
        "hipMemcpyDtoH",
        "hipFree",
    ],
)
def test_every_failure_is_reported_and_not_left_for_pytorch(kernel, fake_hip, name):
    fake_hip.failing = name
    with pytest.raises(tw.Error, match=r"HIP failed to .*: hipErrorLaunchFailure"):
        kernel(np.zeros(4, np.float32), 1.0, 0)
    assert fake_hip.library.hipGetLastError() == 0
    assert name == "hipFree" or not fake_hip.memory


@pytest.mark.parametrize(
    ("target", "abi", "rocm"), [("gfx942", 3, "6.0"), ("gfx942", 4, "6.3"), ("gfx950", 3, "7.0")]
)
def test_code_that_does_not_load_names_the_rocm_that_it_needs(fake_hip, target, abi, rocm):
    fake_hip.configure(architecture=target)
    fake_hip.failing = "hipModuleLoadData"
    code = dataclasses.replace(CODE, binary=b"\x7fELF\2\1\1\x40" + bytes([abi]))
    with pytest.raises(tw.Error, match=f"load k, which needs ROCm {rocm} or later"):
        Artifact("k", target, (Y,), code, "")(array())


def test_hip_is_found_in_a_rocm_from_pip(hip_stand_in, tmp_path):
    library = tmp_path / "_rocm_sdk_core/lib/libamdhip64.so.7"
    library.parent.mkdir(parents=True)
    shutil.copy(hip_stand_in._name, library)
    script = f"""import sys; sys.path.append({str(tmp_path)!r})
from tilewright.runtime.devices import hip_library
print(hip_library._open()._name)"""
    found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert found.strip() == str(library)


@pytest.mark.parametrize("name", ["hipSetDevice", "hipModuleLaunchKernel"])
def test_a_failure_leaves_the_callers_device(kernel, fake_hip, name):
    fake_hip.failing = name
    with pytest.raises(tw.Error, match=r"HIP failed to (select rocm:1|launch k)"):
        kernel(array(1), 1.0, 0)
    assert gpus.default_for("gfx950").device == Device("rocm", 0)


@pytest.mark.parametrize(
    "machine, message",
    [
        ({"architecture": "gfx942:xnack-"}, "compiled for gfx950, but rocm:0 is gfx942"),
        ({"architecture": "gfx90a"}, "rocm:0 is a gfx90a, but only gfx942 and gfx950"),
        ({"occupancy": 0}, r"512 threads, 100000 bytes of LDS\) does not fit rocm:0"),
        ({"devices": 0}, "needs an AMD GPU, but HIP reports hipErrorNoDevice.*simulate"),
    ],
)
def test_a_gpu_that_cannot_run_the_kernel_is_named(kernel, fake_hip, machine, message):
    fake_hip.configure(**machine)
    with pytest.raises(tw.Error, match=message):
        kernel(array(), 1.0, 0)
    assert not fake_hip.launches


def test_one_makers_code_is_refused_on_the_others_gpu(kernel, fake_driver):
    with pytest.raises(tw.Error, match="compiled for gfx950, but cuda:0 is sm_90a"):
        kernel(array(kind="cuda"), 1.0, 0)
    with pytest.raises(tw.Error, match="compiled for sm_90a, but rocm:0 is gfx950"):
        Artifact("k", "sm_90a", (Y,), CODE, "")(array())


def test_a_machine_without_rocm_is_told_so(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(hip_library, "_candidates", lambda: [str(tmp_path / "libamdhip64.so")])
    with pytest.raises(tw.Error, match=r"libamdhip64\.so could not be loaded.*simulate"):
        kernel(array(), 1.0, 0)


def test_the_default_target_is_the_amd_gpu_if_there_is_no_other(fake_hip, monkeypatch):
    def absent():
        raise tw.errors.LaunchError("no CUDA driver")

    monkeypatch.setattr(driver, "default_gpu", absent)
    assert gpus.present_target() == "gfx950"
    fake_hip.configure(devices=0)
    assert gpus.present_target() == "cpu"


def test_host_arrays_are_staged_and_only_written_elements_return(kernel, fake_hip):
    data = np.arange(8, dtype=np.float32)

    def add_ten_everywhere(launch):
        assert launch.words[0] != data.ctypes.data
        np.ctypeslib.as_array((ctypes.c_float * 7).from_address(launch.words[0]))[:] += 10

    fake_hip.on_launch = add_ten_everywhere
    kernel(data[::2], 1.0, 0)
    assert data.tolist() == [10, 1, 12, 3, 14, 5, 16, 7]
    assert not fake_hip.memory


def test_a_stride_past_the_codes_limit_is_refused_after_saving_too(fake_hip, tmp_path):
    code = dataclasses.replace(CODE, stride_limits=((0, 0, 2),))
    Artifact("k", "gfx950", (Y,), code, "").save(tmp_path / "k.tw")
    kernel, data = tw.load(tmp_path / "k.tw"), np.zeros(9, np.float32)
    kernel(data[::2])
    kernel(data[::9])  # one element, so its stride addresses nothing
    for where in (contextlib.nullcontext(), tw.simulate("gfx950")):
        with where, pytest.raises(tw.Error, match=r"'y' has a stride of 3 elements.*at most 2"):
            kernel(data[::3])
    assert len(fake_hip.launches) == 2
