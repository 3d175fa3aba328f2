"""Streams PyTorch modules, unmodified. Jittor and our kernels remain the engine.

`Stream` is a `torch.nn.Module` for PyTorch's own training loops. `from_torch` gives a Jittor module
for `check`, `saliency` and the commands. `Patches` runs an encoder in PyTorch itself, patch by
patch. No other package imports PyTorch.
"""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ImportError('PyTorch models need the extra "torch": pip install "jt_stream[torch]"')

from .guest import from_torch
from .patches import Patches
from .stream import Stream

__all__ = ["Patches", "Stream", "from_torch"]
