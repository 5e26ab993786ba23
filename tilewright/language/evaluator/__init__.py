"""Walks a function's syntax tree. What is known at compile time runs as Python."""
