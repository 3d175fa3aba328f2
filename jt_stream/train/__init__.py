"""Training: the pieces of `jt-stream demo`."""
