"""Launchers of the convolution kernels, and the choice between them."""
