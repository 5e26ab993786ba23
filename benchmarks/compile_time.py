"""Times a cold compile of the library's attention kernel for sm_90a. It needs no GPU."""

import os
import resource
import tempfile
import time

import ml_dtypes
import numpy as np


def main() -> None:
    q, k, v, out = np.zeros((4, 1, 128, 1, 128), ml_dtypes.bfloat16)
    lse = np.zeros((1, 1, 128, 1), np.float32)
    constants = {"BM": 128, "BN": 128, "D": 128, "DV": 128, "causal": True, "fuse_scale": True}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        started = time.perf_counter()
        import tilewright.lowering.nvvm
        import tilewright.stages  # noqa: F401
        from tilewright.ops.flash_attention import flash_attention

        imported = time.perf_counter()
        flash_attention.compile(q, k, v, out, lse, 1.0, target="sm_90a", **constants)
        done = time.perf_counter()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"imports {imported - started:.1f} s, compile {done - imported:.1f} s, {megabytes:.0f} MB"
    )


if __name__ == "__main__":
    main()
