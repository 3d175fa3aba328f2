"""Runs an encoder on every patch of an image, with exact gradients and bounded memory."""
