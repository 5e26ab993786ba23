"""Tilewright inside other frameworks. None of them is imported before it is needed."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.jit import Kernel


def torch_op(kernel: "Kernel") -> Callable[..., None]:
    """A function that launches `kernel`, and that PyTorch traces as a custom op.

    The arrays that the kernel writes are declared as mutated.
    """
    from tilewright.integrations.pytorch import kernels

    return kernels.torch_op(kernel)


def register_with_transformers() -> None:
    """Let Hugging Face models take `attn_implementation="tilewright"`."""
    from tilewright.integrations.huggingface import register

    register()
