"""Artifacts, arrays and launchers. Nothing here imports MLIR."""
