"""Looking into a model: whether it streams exactly."""
