"""Launchers of the max-pool, unpool and unfold kernels."""
