"""The CUDA source of the kernels. The modules one level up launch it."""
