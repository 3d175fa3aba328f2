"""Encoders: what turns an image into features, and the cache of frozen features."""
