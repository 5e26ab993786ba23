"""What an export holds for the CPU, for CUDA and for HIP: a launcher, and the binary."""

from typing import NamedTuple

from tilewright.dialect.targets import back_end_of
from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.signature import DIGIT_SIZE, DIGIT_STRIDES, TensorMap
from tilewright.tools.export import objects, spelling

_SYSTEM = "Linux x86_64"


class Platform(NamedTuple):
    header: str  # the template that declares loading and launching
    place: tuple[str, str]  # the C type and name of the parameter that says where a launch runs
    launcher: str
    binary: str


def platform_of(artifact: Artifact, name: str) -> Platform:
    if artifact.target == "cpu":
        return _cpu(artifact, name)
    return (
        _hip(artifact, name) if back_end_of(artifact.target) == "rocdl" else _cuda(artifact, name)
    )


def _cpu(artifact: Artifact, name: str) -> Platform:
    code, host = artifact.code, artifact.host
    assert host is not None
    if host.system != _SYSTEM:
        raise Error(
            f"{artifact.name} was compiled for {host.system}, but CPU code is exported only for "
            f"{_SYSTEM}; use artifact.save and tilewright.load"
        )
    features = spelling.string(f" {' '.join(host.features)} ")
    launcher = spelling.filled(
        "cpu.c", name=name, scratch_bytes=code.scratch_bytes, features=features
    )
    directives = objects.directives(code.binary, code.entry, f"{name}_code")
    lines = "\n".join(rf'"{directive}\n"' for directive in directives)
    binary = spelling.filled("cpu_code.c", lines=lines)
    return Platform("cpu.h", ("int ", "worker"), launcher, binary)


def _cuda(artifact: Artifact, name: str) -> Platform:
    code = artifact.code
    ptx = code.portable_ptx.encode() + b"\0"
    launcher = spelling.filled(
        "cuda.c",
        **_gpu_fields(artifact, name),
        scratch_bytes=code.scratch_bytes,
        cluster=code.cluster,
        dependent_launch=int(code.dependent_launch),
        ptx_bytes=len(ptx),
        digit_size=DIGIT_SIZE,
        low_stride=DIGIT_STRIDES[0],
        high_stride=DIGIT_STRIDES[1],
        map_count=len(code.tensor_maps),
        tensor_maps="".join(f"    {_tensor_map(artifact, x)},\n" for x in code.tensor_maps),
    )
    binary = spelling.byte_array("binary", code.binary) + spelling.byte_array("ptx", ptx)
    return Platform("cuda.h", ("struct CUstream_st *", "stream"), launcher, binary)


def _tensor_map(artifact: Artifact, layout: TensorMap) -> str:
    views_before = sum(x.shape is not None for x in artifact.parameters[: layout.parameter])
    return spelling.braced(
        [
            f"&views[{views_before}]",
            *layout.driver_names(artifact.parameters[layout.parameter].element),
            len(layout.box),
            spelling.braced(layout.axes),
            spelling.braced(layout.box),
            int(layout.clipped),
        ]
    )


def _hip(artifact: Artifact, name: str) -> Platform:
    if not artifact.code.binary:
        raise Error(f"{artifact.name} is not linked; compile it without link=False to export it")
    launcher = spelling.filled("hip.c", **_gpu_fields(artifact, name))
    binary = spelling.byte_array("binary", artifact.code.binary)
    return Platform("hip.h", ("struct ihipStream_t *", "stream"), launcher, binary)


def _gpu_fields(artifact: Artifact, name: str) -> dict[str, object]:
    return {
        "name": name,
        "target": artifact.target,
        "entry": spelling.string(artifact.code.entry),
        "threads": artifact.code.threads,
        "binary_bytes": len(artifact.code.binary),
        "gpu_handle": spelling.filled("gpu_handle.c", name=name).rstrip(),
    }
