"""The C++ source of the CPU kernels. The sibling packages launch it."""
