"""Transformations from tile IR to tile IR, one to a file."""
