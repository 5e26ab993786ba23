"""The CUDA launcher against a driver that only records what it is asked."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver.targets import table_on, target_on
from tilewright.runtime import arrays as arrays_module
from tilewright.runtime.arrays import HOST, Array, Device
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import gpus
from tilewright.runtime.signature import Code, Parameter, TensorMap

X = Parameter("x", "bf16", (None, None, None), (None, None, 1), aligned=True)
Y = Parameter("y", "f32", (None,), (None,), written=True)
MAP = TensorMap(0, (2, 1, 0), (64, 8, 1), 128)


@pytest.fixture
def kernel(fake_driver, monkeypatch):
    monkeypatch.setattr(arrays_module, "current_stream", lambda device: 77)
    fake_driver.parameter_count = 1 + 7 + 3 + 2
    parameters = X, Y, Parameter("scale", "f32"), Parameter("n", "i32")
    return Artifact("k", "sm_90a", parameters, Code("k", b"cubin", 384, 100_000, (MAP,)), "")


def arrays(ordinal=0, address=0x10000):
    device = Device("cuda", ordinal)
    x = Array(address, (1, 5, 64), (3, 72, 1), "bf16", device, False, None)
    return x, Array(0x9000000, (9,), (-2,), "f32", device, False, None)


def test_a_launch_passes_tensor_maps_and_then_words(kernel, fake_driver):
    kernel(*arrays(), 1.0, n=-2)
    (launch,) = fake_driver.launches
    assert launch.geometry == [132 * 2, 1, 1, 384, 1, 1]
    assert (launch.shared, fake_driver.shared_limit, launch.stream) == (100_000, 100_000, 77)
    x_words, y_words = [0x10000, 1, 5, 64, 16, 72, 1], [0x9000000, 9, -2]
    assert launch.words == [0x10000, *x_words, *y_words, 0x3F800000, 0xFFFFFFFE]


def test_only_code_that_waits_is_launched_early(kernel, fake_driver):
    fake_driver.clusters = 60
    for code in kernel.code, replace(kernel.code, dependent_launch=True, cluster=2):
        replace(kernel, code=code)(*arrays(), 1.0, 0)
    found = [(x.is_early, x.cluster, x.geometry[0]) for x in fake_driver.launches]
    assert found == [(False, [1, 1, 1], 264), (True, [2, 1, 1], 120)]


def test_there_are_no_more_blocks_than_programs(kernel, fake_driver):
    grid = ("word", 32, (11,)), ("grid", 32, (0,))
    kernel = replace(kernel, code=replace(kernel.code, grid=grid, cluster=2))
    for programs in 5, 1000, 0:
        kernel(*arrays(), 1.0, programs)
    assert [x.geometry[0] for x in fake_driver.launches] == [6, 132, 2]


def test_code_with_no_dot_gets_more_blocks_than_fit_at_once(kernel, fake_driver):
    grid = ("word", 32, (11,)), ("grid", 32, (0,))
    kernel = replace(kernel, code=replace(kernel.code, grid=grid, has_dots=False))
    for programs in 1000, 100_000:
        kernel(*arrays(), 1.0, programs)
    assert [x.geometry[0] for x in fake_driver.launches] == [1000, 16 * 264]


def test_the_count_of_multiprocessors_is_the_devices(fake_driver):
    fake_driver.multiprocessors = 114
    assert table_on(Device("cuda", 0)).multiprocessors == 114
    with tw.target("sm_80"):
        table = table_on(Device("cuda", 0))
        assert (table.name, table.multiprocessors) == ("sm_80", 114)
    with tw.simulate("sm_80"):
        assert table_on(HOST).multiprocessors == 108


def test_a_tensor_map_is_in_bytes_with_a_valid_stride_for_a_lone_row(kernel, fake_driver):
    kernel(*arrays(), 1.0, 0)
    kind, swizzle = "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", "CU_TENSOR_MAP_SWIZZLE_128B"
    assert fake_driver.maps == [
        (kind, 3, 0x10000, [64, 5, 1], [144, 32], [64, 8, 1], [1, 1, 1], swizzle)
    ]


def test_a_bounded_map_starts_at_its_array(kernel, fake_driver):
    """A load wholly out of range faults if nothing is mapped at the start."""
    clipped = TensorMap(0, (2, 1), (64, 8, 1, 1), 128, clipped=True)
    replace(kernel, code=replace(kernel.code, tensor_maps=(clipped,)))(*arrays(), 1.0, 0)
    assert [x[1:-1] for x in fake_driver.maps] == [
        (4, 0x10000, [64, 8, 2**30, 2**30], [144, 16, 2**34], [64, 8, 1, 1], [1, 1, 1, 1])
    ]


def test_maps_are_reused_only_for_the_same_view(kernel, fake_driver):
    for address in (0x10000, 0x20000, 0x10000):
        kernel(*arrays(address=address), 1.0, 0)
    assert len(fake_driver.maps) == 2
    assert [launch.words[0] for launch in fake_driver.launches] == [0x10000, 0x20000, 0x10000]


def test_each_gpu_loads_once_and_the_callers_context_stays(kernel, fake_driver):
    fake_driver.contexts.append(100)
    for ordinal in (1, 0, 1):
        kernel(*arrays(ordinal), 1.0, 0)
    assert fake_driver.loads == [(b"cubin", 101), (b"cubin", 100)]
    assert [launch.context for launch in fake_driver.launches] == [101, 100, 101]
    assert fake_driver.contexts == [100]


def test_a_launch_stays_in_the_callers_context_if_that_is_on_its_gpu(kernel, fake_driver):
    fake_driver.contexts.append(100)
    bound = kernel.bind(*arrays(), 1.0, 0)
    fake_driver.contexts.append(200)
    kernel(*arrays(), 1.0, 0)
    bound()
    kernel(*arrays(1), 1.0, 0)
    on_host = Artifact("staged", "sm_90a", (Y,), Code("staged", b"cubin", 32), "")
    fake_driver.parameter_count = 3
    on_host(np.zeros(4, np.float32))
    assert [launch.context for launch in fake_driver.launches] == [200, 200, 101, 200]
    assert fake_driver.contexts == [100, 200]


def test_threads_do_not_mix_their_arguments(kernel, fake_driver):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: kernel(*arrays(address=16 * n), 1.0, n), range(1, 400)))
    seen = sorted((x.words[-1], x.words[0], x.words[1]) for x in fake_driver.launches)
    assert seen == [(n, 16 * n, 16 * n) for n in range(1, 400)]
    assert len(fake_driver.loads) == 1


def test_a_launch_after_a_trap_names_its_likely_cause(kernel, fake_driver):
    fake_driver.launch_status = fake_driver.CUresult.CUDA_ERROR_LAUNCH_FAILED
    with pytest.raises(tw.Error, match=r"LAUNCH_FAILED; an earlier kernel stopped.*2\^31 programs"):
        kernel(*arrays(), 1.0, 0)


def test_a_failed_launch_is_named_and_restores_the_context(kernel, fake_driver):
    fake_driver.launch_status = fake_driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(tw.Error, match="launch k: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        kernel(*arrays(), 1.0, 0)
    assert fake_driver.contexts == []


def test_another_gpu_is_refused_and_never_becomes_the_cpu(kernel, fake_driver):
    fake_driver.capability = (6, 1)
    with pytest.raises(tw.Error, match=r"compute capability 6\.1"):
        kernel(*arrays(), 1.0, 0)
    with pytest.raises(tw.Error, match=r"compute capability 6\.1"):
        gpus.present_target()


@pytest.mark.parametrize(
    ("capability", "kibibytes", "target"),
    [
        ((7, 0), 96, "sm_70"),
        ((7, 5), 64, "sm_75"),
        ((8, 0), 163, "sm_80"),
        ((8, 9), 99, "sm_86"),
        ((10, 0), 227, "sm_100f"),
        ((10, 3), 227, "sm_100f"),
        ((11, 0), 227, "sm_80"),
        ((12, 0), 99, "sm_120f"),
        ((12, 1), 99, "sm_120f"),
        ((13, 0), 99, "sm_86"),
    ],
)
def test_each_gpu_gets_the_code_that_fits_it(kernel, fake_driver, capability, kibibytes, target):
    fake_driver.capability, fake_driver.shared_bytes = capability, kibibytes * 1024
    assert gpus.present_target() == target
    with pytest.raises(tw.Error, match=f"compiled for sm_90a, but cuda:0 is {target}"):
        kernel(*arrays(), 1.0, 0)


def test_older_code_runs_from_its_ptx_if_it_fits(fake_driver, monkeypatch):
    monkeypatch.setattr(arrays_module, "current_stream", lambda device: 0)
    fake_driver.capability, fake_driver.shared_bytes = (12, 0), 99 * 1024

    def launch(shared_bytes):
        code = Code("k", b"old cubin", 128, shared_bytes, assembly="ptx")
        Artifact("k", "sm_80", (X, Y), code, "")(*arrays())

    launch(65536)
    assert [image for image, _ in fake_driver.loads] == [b"old cubin", b"ptx\0"]
    with pytest.raises(tw.Error, match=r"needs 147456 bytes .* has 101376; compile it for sm_120f"):
        launch(147456)


@pytest.mark.parametrize(("version", "ending"), [(12080, "580 or later.*"), (13000, "FOR_GPU")])
def test_an_old_driver_is_named_when_code_does_not_load(fake_driver, version, ending):
    fake_driver.version = version
    with pytest.raises(tw.Error, match=f"failed to load k: .*{ending}$"):
        Artifact("k", "sm_90a", (X, Y), Code("k", b"old cubin", 128), "")(*arrays())


def test_a_chosen_target_holds_for_gpu_arrays_within_its_block(fake_driver):
    gpu = arrays()[0].device
    with tw.target("sm_75"):
        assert (target_on(gpu), target_on(HOST)) == ("sm_75", "cpu")
    assert target_on(gpu) == "sm_90a"
    for name in ("cpu", "sm_60"):
        with pytest.raises(tw.Error, match="target"), tw.target(name):
            pass


def test_arrays_must_share_a_device_that_fits_the_target(kernel):
    with pytest.raises(tw.Error, match="'x' is on cuda:0, 'y' is on cuda:1"):
        kernel(arrays(0)[0], arrays(1)[1], 1.0, 0)
    for_cpu = Artifact("k", "cpu", (X, Y), Code("k", b""), "")
    with pytest.raises(tw.Error, match="compiled for cpu, but its arrays are on cuda:0"):
        for_cpu(*arrays())


def test_host_arrays_are_staged_and_only_written_elements_return(fake_driver):
    source = Parameter("x", "f32", (None,), (None,), alias=0)
    result = Parameter("y", "f32", (None,), (None,), alias=0, written=True)
    kernel = Artifact("k", "sm_90a", (source, result), Code("k", b"cubin", 32, 64), "")
    data = np.arange(8, dtype=np.float32)

    def add_ten_everywhere(words):
        assert words[0] != data.ctypes.data and words[0] % 256 == data.ctypes.data % 256
        assert words[1:] == [4, 2, words[0] + 28, 4, -2]
        np.ctypeslib.as_array((ctypes.c_float * 8).from_address(words[0]))[:] += 10

    fake_driver.parameter_count, fake_driver.on_launch = 6, add_ten_everywhere
    kernel(data[::2], data[::-2])
    assert data.tolist() == [0, 11, 2, 13, 4, 15, 6, 17]
    assert not fake_driver.memory and not fake_driver.contexts
