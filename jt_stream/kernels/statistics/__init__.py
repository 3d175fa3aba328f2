"""Launchers of the kernels that take statistics of a map, and of the norms that use them."""
