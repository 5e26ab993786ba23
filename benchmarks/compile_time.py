"""Times a cold compile of the library's attention kernel for sm_90a. It needs no GPU."""

import os
import resource
import tempfile
import time
from unittest import mock

import ml_dtypes
import numpy as np


def main() -> None:
    q = np.zeros((1, 128, 1, 128), ml_dtypes.bfloat16)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        started = time.perf_counter()
        import tilewright.lowering.nvvm
        import tilewright.stages
        from tilewright.jit import Kernel
        from tilewright.ops import attention

        def compile_only(kernel: Kernel, *arguments: object, **constants: object) -> None:
            kernel.compile(*arguments, **constants, target="sm_90a")

        imported = time.perf_counter()
        with mock.patch.object(Kernel, "__call__", compile_only), tilewright.simulate("sm_90a"):
            attention(q, q, q, causal=True)
        done = time.perf_counter()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"imports {imported - started:.1f} s, compile {done - imported:.1f} s, {megabytes:.0f} MB"
    )


if __name__ == "__main__":
    main()
