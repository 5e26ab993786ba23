"""Loading and launching code on the CPU and on GPUs, and moving arrays to and from them."""
