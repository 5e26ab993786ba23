"""Tilewright: a tile compiler that derives GPU pipelines from short programs."""

from tilewright.errors import Error

__all__ = ["Error"]
