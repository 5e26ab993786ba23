"""Artifacts on disk: their format, the cache, and writing files whole."""
