"""The C++ and CUDA kernels, and the functions that launch them. Callers check all shapes."""
