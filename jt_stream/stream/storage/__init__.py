"""Buffers that wait between tiles and phases, and the sources of pixels."""
