"""Per-sample gradients of an unmodified model, from one forward and one backward pass."""
