"""The exported launchers, with made-up binaries, against stand-ins for the drivers."""

import ctypes
import dataclasses
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import arguments, specialise
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.signature import Code, Parameter, TensorMap

HERE = Path(__file__).parent
ANY = None
PARAMETERS = (
    Parameter("n", "i32"),
    Parameter("x", "bf16", (ANY, ANY, ANY), (ANY, ANY, 1), aligned=True),
    Parameter("y", "f32", (ANY, ANY), (1, ANY), aligned=True, written=True),
    Parameter("scale", "f32"),
)
MAPS = (
    TensorMap(1, (2, 1), (64, 8, 1, 1), 128, clipped=True),
    TensorMap(2, (0, 1), (8, 4), 0),
)
CODE = Code("entry", b"new cubin", 384, 50_000, MAPS)
X, Y, STREAM = 0x10_0000, 0x20_0000, ctypes.c_void_p(0x77)
X_AXES, Y_AXES = ((1, 20, 64), (3, 80, 1)), ((12, 5), (1, 16))
WORDS = [0xFFFFFFFE, X, 1, 20, 64, 16, 80, 1, Y, 12, 5, 1, 16, 0x3F800000]  # 16 addresses nothing


class Library(ctypes.CDLL):
    """An export named k."""

    def __init__(self, path):
        super().__init__(str(path))
        self.k_status_name.restype = self.k_last_error.restype = ctypes.c_char_p

    def load(self):
        kernel = ctypes.c_void_p()
        assert self.k_load(ctypes.byref(kernel)) == 0, self.k_last_error()
        return kernel

    def refusal_to_load(self):
        kernel = ctypes.c_void_p(1)
        status = self.k_load(ctypes.byref(kernel))
        assert kernel.value is None
        return f"{self.k_status_name(status).decode()}: {self.k_last_error().decode()}"

    def set(self, name, value):
        ctypes.c_int.in_dll(self, name).value = value

    def cuda_calls(self):
        buffer = (ctypes.c_char * 65536).in_dll(self, "calls")
        lines, buffer.value = buffer.value.decode().splitlines(), b""
        return lines


@pytest.fixture
def launch(view):
    def launch(library, kernel):
        x, y = view(X, *X_AXES), view(Y, *Y_AXES)
        return library.k_launch(kernel, STREAM, -2, x, y, ctypes.c_float(1))

    return launch


@pytest.fixture
def on_cuda(tmp_path, build, cuda_headers):
    def on_cuda(code, parameters=PARAMETERS):
        _, source = tw.export(Artifact("k", "sm_90a", parameters, code, ""), tmp_path)
        flags = *cuda_headers, "-shared", "-fPIC", "-Wl,-Bsymbolic"
        library = Library(build(tmp_path / "k.so", source, HERE / "cuda_stand_in.c", *flags))
        library.cuCtxPushCurrent_v2(ctypes.c_void_p(100))
        return library

    return on_cuda


def test_a_cuda_launch_builds_tensor_maps_on_the_kernels_own_gpu(on_cuda, launch):
    library, popped = on_cuda(CODE), ctypes.c_void_p()
    first = library.load()
    library.cuCtxPushCurrent_v2(ctypes.c_void_p(101))
    second = library.load()
    assert library.cuda_calls() == [
        *("load new cubin in 100", "find entry", "set 8 of 1 to 50000 on 0"),
        *("load new cubin in 101", "find entry", "set 8 of 1 to 50000 on 1"),
    ]

    library.set("parameter_count", 2 + len(WORDS))
    words = " ".join(map(str, [X, Y, *WORDS]))
    for kernel, blocks, context in ((first, 20, 100), (second, 22, 101)):
        assert launch(library, kernel) == 0
        assert library.cuda_calls() == [
            f"map {X:#x} type 9 swizzle 3 modes 0 2 0"
            f" | 64 0 64 1 | 8 160 8 1 | {2**30} 16 1 1 | {2**30} {2**34} 1 1",
            f"map {Y:#x} type 7 swizzle 0 modes 0 2 0 | 12 0 8 1 | 5 64 4 1",
            f"launch {blocks}x1x1 of 384x1x1 with 50000 on 0x77 in {context}: {words}",
        ]

    library.set("launch_status", 719)
    assert launch(library, first) == 719
    assert library.k_status_name(719) == b"CUDA error 719"
    assert library.k_unload(first) == library.k_unload(None) == 0
    assert library.cuda_calls()[-1] == "unload 1"
    library.cuCtxPopCurrent_v2(ctypes.byref(popped))
    assert popped.value == 101

    library.set("resident", 0)
    assert "TW_ERROR_DEVICE: a block of 384 threads" in library.refusal_to_load()
    assert library.cuda_calls()[-1] == "unload 1"
    library.set("shared_bytes", 49_152)
    assert "50000 bytes of shared memory, and this GPU has 49152" in library.refusal_to_load()
    library.cuCtxPopCurrent_v2(ctypes.byref(popped))
    assert library.refusal_to_load().startswith("CUDA error 201: cuCtxGetDevice")


def test_a_launch_has_the_attributes_of_its_code(on_cuda):
    library = on_cuda(Code("entry", b"new cubin", dependent_launch=True, cluster=2), parameters=())
    assert library.k_launch(library.load(), STREAM) == 0
    expected = "launch 120x1x1 of 1x1x1 with 0 on 0x77 in 100 by 2x1x1 early 1:"
    assert library.cuda_calls()[-1] == expected


def test_a_later_gpu_gets_the_ptx(on_cuda):
    library = on_cuda(Code("entry", b"old cubin", assembly="some PTX"), parameters=())
    assert library.k_launch(library.load(), STREAM) == 0
    loads = [call for call in library.cuda_calls() if "load" in call]
    assert loads == ["load old cubin in 100", "unload 2", "load some PTX in 100"]


def test_a_launch_stays_in_the_callers_context(on_cuda):
    library = on_cuda(Code("entry", b"cubin"), parameters=())
    kernel = library.load()

    def launched_in():
        assert library.k_launch(kernel, None) == 0
        return library.cuda_calls()[-1].rpartition(" in ")[2]

    library.cuCtxPushCurrent_v2(ctypes.c_void_p(200))
    assert launched_in() == "200:"
    with ThreadPoolExecutor(1) as without_a_context:
        assert without_a_context.submit(launched_in).result() == "100:"


def test_c_refuses_just_what_python_refuses(on_cuda, view):
    parameters = (
        Parameter("a", "f32", (ANY, ANY), (ANY, 1), aligned=True),
        Parameter("b", "f16", (ANY, 4), (ANY, ANY), written=True, alias=0),
        Parameter("c", "i8", (ANY,), (-1,), alias=0),
    )
    code = Code("entry", b"cubin", stride_limits=((0, 0, 16),))
    library, signature = on_cuda(code, parameters), arguments.Signature(parameters)
    kernel, pick = library.load(), np.random.default_rng(0).choice
    library.set("parameter_count", 13)

    def mostly(usual, *others):
        return int(pick(usual) if pick(10) else pick(others))

    seen = set()
    for _ in range(600):
        starts = [X + 64 * mostly(range(12), 0) for _ in parameters]
        starts[0] += mostly([0], 4)
        axes = (
            (
                (mostly([1, 3], 0), mostly([4, 8], 5)),
                (mostly([8, 16], 4, 6, 20, -8), mostly([1], 2)),
            ),
            (
                (mostly([1, 2, 3], 0), mostly([4], 3)),
                (mostly([8, -9], 0, 1, 3), mostly([1, 2, -1], 0)),
            ),
            ((mostly([1, 30], 0),), (mostly([-1], 1),)),
        )
        values = [
            Array(start, *each, parameter.element, HOST, False, None)
            for start, each, parameter in zip(starts, axes, parameters)
        ]
        try:
            accepted = signature.accept(values)
            signature.refuse_overlaps(accepted)
        except tw.Error:
            accepted = None
        views = (view(start, *each) for start, each in zip(starts, axes))
        status = library.k_launch(kernel, STREAM, *views)
        launches = [x.split(": ")[1].split() for x in library.cuda_calls() if "launch" in x]
        if accepted is None or any(specialise.out_of_reach(code, accepted)):
            assert status < 0 and not launches, values
        else:
            words = np.frombuffer(signature.pack(accepted), np.int64)
            assert (status, launches) == (0, [list(map(str, words))]), values
        seen.add(library.k_status_name(status).decode().removeprefix("TW_ERROR_"))
    assert seen == {"TW_OK", "SIZE", "STRIDE", "ALIGNMENT", "OVERLAP"}


def test_a_hip_launch_ends_with_the_block_count_on_the_kernels_own_device(
    tmp_path, build, hip_headers, launch
):
    code = dataclasses.replace(CODE, binary=b"code\0object", tensor_maps=())
    _, source = tw.export(Artifact("k", "gfx950", PARAMETERS, code, ""), tmp_path)
    launcher = build(tmp_path / "k.o", source, *hip_headers, "-c", "-fPIC")
    flags = "-shared", "-fPIC", "-Wl,-Bsymbolic", "-D__HIP_PLATFORM_AMD__", *hip_headers
    stand_in = HERE / "hip_stand_in.cpp"
    subprocess.run(["g++", *flags, stand_in, launcher, "-o", tmp_path / "k.so"], check=True)
    library, calls, failing = Library(tmp_path / "k.so"), {}, set()

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
    )
    def observe(name, device, given, count):
        name, given = name.decode(), given[:count]
        if name == "hipModuleLaunchKernel":
            given[-2:] = np.frombuffer(ctypes.string_at(*given[-2:]), np.int64).tolist()
        calls[name] = device, given
        return 719 if name in failing else 0

    library.configure(observe, 2, b"gfx950:sramecc+:xnack-", 2)
    library.hipSetDevice(1)
    kernel = library.load()
    assert ctypes.string_at(calls["hipModuleLoadData"][1][0], 11) == code.binary
    library.hipSetDevice(0)
    assert launch(library, kernel) == 0
    assert calls["hipModuleLaunchKernel"] == (1, [8, 1, 1, 384, 1, 1, 0, 0x77, *WORDS, 8])
    assert calls["hipSetDevice"] == (1, [0])

    failing.add("hipModuleLaunchKernel")
    assert library.k_status_name(launch(library, kernel)) == b"hipErrorLaunchFailure"
    assert library.hipGetLastError() == 0
    assert library.k_unload(kernel) == 0
    assert "hipModuleUnload" in calls

    library.configure(observe, 2, b"gfx942", 2)
    assert "for gfx950, but this GPU is a gfx942" in library.refusal_to_load()
