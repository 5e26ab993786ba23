"""What a build reads, changes and captures outside the kernel, to tell when it must be redone."""
