"""A training run: its settings, folder and checkpoints, trainer, evaluator and predictor."""
