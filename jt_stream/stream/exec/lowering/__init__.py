"""Turns a phase and one tile's geometry into a tile program. Importing this registers the rules."""

from . import convolutions, pixels, reducers, replay, resampling, windows

__all__ = ["convolutions", "pixels", "reducers", "replay", "resampling", "windows"]
