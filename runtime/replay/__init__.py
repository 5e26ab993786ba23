"""Repeated calls without the Python that chose their kernels. `replays` is the way in."""
