"""Kernels whose source is generated from per-pixel expressions."""
