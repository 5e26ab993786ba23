"""Lowering buffered IR to code for one thread: the part that all GPUs share."""
