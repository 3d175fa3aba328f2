"""Encoders, which turn an image into features. Only they know of streams, tiles and caches."""
