"""Device memory, the CUDA runtime, and transfers between the host and a GPU."""
