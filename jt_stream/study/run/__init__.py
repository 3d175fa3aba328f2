"""A training run: its settings, folder and checkpoints, trainer, reports and predictor."""
