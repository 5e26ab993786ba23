"""From tile IR to machine code."""
