"""Reads PyTorch's checkpoints as arrays, without running anything that they contain."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

#: A checkpoint keeps a model's weights at most this many dictionaries deep.
DEEPEST = 3


def read_checkpoint(path: Path) -> dict[str, NDArray[Any]]:
    """Return a checkpoint's tensors, with their nested keys joined by dots."""
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a whole checkpoint of plain tensors. One that holds other objects, "
            "such as a whole model, could run code, and is never opened. If you trust it, load it "
            "yourself and save `model.state_dict()`."
        ) from error
    if not (arrays := dict(_flattened(content, "", DEEPEST))):
        raise ValueError(f"{path} holds no named tensors. Save `model.state_dict()`.")
    return arrays


def _flattened(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, NDArray[Any]]]:
    for key, value in content.items() if isinstance(content, Mapping) and depth else ():
        if isinstance(value, torch.Tensor):
            is_half = value.dtype == torch.bfloat16
            yield f"{prefix}{key}", (value.float() if is_half else value).detach().numpy()
        else:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
