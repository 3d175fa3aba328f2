"""Prepares Jittor's start, so nothing here may import Jittor or the rest of this package."""
