"""Looking into a model: whether it streams exactly, and where in an image it looks."""
