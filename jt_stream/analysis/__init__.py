"""Looking into a model: whether it streams exactly, saliency, and per-sample gradients."""
