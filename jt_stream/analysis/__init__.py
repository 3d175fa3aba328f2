"""Looks into a model: whether it streams exactly, its saliency, and pictures of both."""
