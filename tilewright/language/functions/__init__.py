"""What a kernel's author calls: `tw`'s functions, and those of Python, NumPy and PyTorch."""
