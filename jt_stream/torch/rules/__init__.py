"""The rules for ATen's operations on maps. Each records PyTorch's meaning in our graph."""

from . import (  # noqa: F401
    activations,
    elementwise,
    indexing,
    losses,
    norms,
    products,
    reductions,
    resizing,
    shapes,
    windows,
)
