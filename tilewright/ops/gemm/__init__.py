"""The matmuls: dense, with quantised operands, and grouped by expert."""
