"""Launches attention with only the CUDA driver and the launch contract, and no Tilewright.

tilewright compile examples/attention.py --target sm_90a --emit object -o attention.cubin
tilewright compile examples/attention.py --target sm_90a --emit contract -o attention.json
python examples/launch_with_driver.py attention.cubin attention.json
"""

import ctypes
import json
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from cuda.bindings import driver as cu

SCALARS = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "u32": np.uint32}
SCALARS |= {"i64": np.int64, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


class View(NamedTuple):
    address: int
    sizes: tuple
    strides: tuple  # in elements


def call(function, *arguments):
    status, *results = function(*arguments)
    if int(status):
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


def configuration(contract, blocks, stream=0):
    """The kernel is also right without either attribute, but slower."""
    config, attributes, names = cu.CUlaunchConfig(), [], cu.CUlaunchAttributeID
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = contract["block"]
    config.sharedMemBytes, config.hStream = contract["dynamic_shared_bytes"], stream
    if contract["dependent_launch"]:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if contract["cluster"][0] > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
        size.x, size.y, size.z = contract["cluster"]
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def load(binary, contract, device):
    """The kernel, and how many of its blocks can be resident."""
    shared, threads = contract["dynamic_shared_bytes"], contract["block"][0]
    library = call(cu.cuLibraryLoadData, binary, [], [], 0, [], [], 0)
    kernel = call(cu.cuLibraryGetKernel, library, contract["entry"].encode())
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(cu.cuKernelSetAttribute, limit, shared, kernel, device)
    function = call(cu.cuKernelGetFunction, kernel)
    if (size := contract["cluster"][0]) > 1:
        clusters = call(cu.cuOccupancyMaxActiveClusters, function, configuration(contract, size))
        return cu.CUfunction(int(kernel)), size * clusters
    each = call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared)
    count = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return cu.CUfunction(int(kernel)), each * call(cu.cuDeviceGetAttribute, count, device)


def stride(view, axis):
    """An axis of length 1 may have any stride, and TMA needs a multiple of 16 bytes."""
    is_last = axis == len(view.sizes) - 1
    return view.strides[axis] if view.sizes[axis] > 1 or is_last else 16


def tensor_map(spec, view):
    sizes = [x if isinstance(x, int) else view.sizes[x["axis"]] for x in spec["sizes"]]
    steps = [
        x if isinstance(x, int) else stride(view, x["axis"]) * x["times"] for x in spec["strides"]
    ]
    return call(
        cu.cuTensorMapEncodeTiled,
        getattr(cu.CUtensorMapDataType, spec["data_type"]),
        len(sizes),
        view.address,
        [cu.cuuint64_t(x) for x in sizes],
        [cu.cuuint64_t(x) for x in steps or [0]],  # the driver refuses a null pointer
        [cu.cuuint32_t(x) for x in spec["box"]],
        [cu.cuuint32_t(x) for x in spec["element_strides"]],
        getattr(cu.CUtensorMapInterleave, spec["interleave"]),
        getattr(cu.CUtensorMapSwizzle, spec["swizzle"]),
        getattr(cu.CUtensorMapL2promotion, spec["l2_promotion"]),
        getattr(cu.CUtensorMapFloatOOBfill, spec["oob_fill"]),
    )


def word(spec, value):
    match spec["kind"]:
        case "address":
            return value.address
        case "size":
            return value.sizes[spec["axis"]]
        case "stride":
            return stride(value, spec["axis"])
        case "scalar":
            return int.from_bytes(SCALARS[spec["element"]](value).tobytes(), "little")
    raise ValueError(f"unknown kind of argument: {spec['kind']}")


def launch(kernel, blocks, contract, values, stream=0):
    """`values` has a `View` or a number for each parameter's name."""
    held, pointers = [], []
    for spec in contract["arguments"]:
        value = values[spec["parameter"]]
        if spec["kind"] == "tensor_map":
            held.append(tensor_map(spec, value))
            pointers.append(held[-1].getPtr())
        else:
            held.append(ctypes.c_uint64(word(spec, value)))
            pointers.append(ctypes.addressof(held[-1]))
    table = (ctypes.c_void_p * len(pointers))(*pointers)
    config = configuration(contract, blocks, stream)
    call(cu.cuLaunchKernelEx, config, kernel, ctypes.addressof(table), 0)


def uploaded(array):
    address = int(call(cu.cuMemAlloc, array.nbytes))
    call(cu.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)
    return View(address, array.shape, tuple(x // array.itemsize for x in array.strides))


def causal_attention(q, k, v, scale):
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = np.where(np.tri(q.shape[2], dtype=bool), scale * q @ k.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)


def main(binary_file, contract_file, length=1000):
    contract = json.loads(Path(contract_file).read_text())
    if (contract["version"], contract["format"]) != (1, "cubin"):
        raise ValueError("this launcher knows version 1 of the contract, for CUDA")
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, length, 2, 128)).astype(ml_dtypes.bfloat16)
    out, scale = np.zeros_like(q), 128**-0.5

    call(cu.cuInit, 0)
    device = call(cu.cuDeviceGet, 0)
    call(cu.cuCtxPushCurrent, call(cu.cuDevicePrimaryCtxRetain, device))
    kernel, blocks = load(Path(binary_file).read_bytes(), contract, device)
    views = dict(zip(("q", "k", "v", "out"), map(uploaded, (q, k, v, out))))
    launch(kernel, blocks, contract, {**views, "scale": scale})
    call(cu.cuStreamSynchronize, 0)
    call(cu.cuMemcpyDtoH, out.ctypes.data, views["out"].address, out.nbytes)

    error = np.abs(out.astype(np.float64) - causal_attention(q, k, v, scale)).max()
    print(f"{contract['name']} ran on {blocks} blocks, and is within {error:.4f} of NumPy")
    assert error < 2**-5


if __name__ == "__main__":
    main(*sys.argv[1:])
