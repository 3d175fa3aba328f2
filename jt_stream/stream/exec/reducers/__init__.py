"""Reducers on the host: they merge what the tiles measure, and seed the backward pass."""
