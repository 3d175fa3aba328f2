"""Streams PyTorch modules, unmodified. Jittor and our kernels remain the engine.

`Stream` is a `torch.nn.Module` for PyTorch's own training loops. `from_torch` gives a Jittor module
for `check`, `saliency` and the commands. No other package imports PyTorch.
"""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ImportError('PyTorch models need the extra "torch": pip install "jt_stream[torch]"')

from .guest import from_torch
from .stream import Stream

__all__ = ["Stream", "from_torch"]
