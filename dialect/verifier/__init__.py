"""Decides whether a module is tile IR. What passes is safe to give to passes and the interpreter.

MLIR's own verifier runs first. Then each op's types and attributes are checked, then its own rule,
then the rule of its function's level.
"""

from tilewright.dialect.verifier.modules import from_diagnostics, verify

__all__ = ["from_diagnostics", "verify"]
