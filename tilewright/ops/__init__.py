"""The kernel library. Each op is an ordinary tile program and the code that picks its tiles."""

from tilewright.ops.flash_attention import attention
from tilewright.ops.gemm import matmul
from tilewright.ops.moe import moe_matmul
from tilewright.ops.mx import MXTensor
from tilewright.ops.quantize import quantize_mx
from tilewright.ops.scaled_gemm import scaled_matmul

__all__ = ["MXTensor", "attention", "matmul", "moe_matmul", "quantize_mx", "scaled_matmul"]
