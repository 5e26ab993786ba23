"""The interpreter, which defines the meaning of tile IR at every level."""

from tilewright.dialect.interpreter.running import load, run, run_loaded

__all__ = ["load", "run", "run_loaded"]
