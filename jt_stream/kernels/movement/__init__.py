"""Launchers of the kernels that move pixels: copies, borders, resampling and batches."""
