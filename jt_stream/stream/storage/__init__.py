"""Holds the buffers that wait between tiles and phases, and reads the input pixels."""
