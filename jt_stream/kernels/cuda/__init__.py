"""The CUDA source of the GPU kernels. The sibling packages launch it."""
