"""The kernel library. Each op is an ordinary tile program and the code that picks its tiles."""

from tilewright.ops.flash_attention import attention
from tilewright.ops.gemm import matmul

__all__ = ["attention", "matmul"]
