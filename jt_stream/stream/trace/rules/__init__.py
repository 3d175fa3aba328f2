"""How each Jittor function is streamed. Importing this registers the rules."""

from . import layers, norms, pixels, primitives, reductions, resampling

__all__ = ["layers", "norms", "pixels", "primitives", "reductions", "resampling"]
