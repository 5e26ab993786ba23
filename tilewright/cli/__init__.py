"""The `tilewright` and `tile-opt` commands."""
