"""Words an error for someone at the command line."""

from __future__ import annotations


def describe(error: Exception) -> str:
    if isinstance(error, MemoryError) and not str(error):
        return "out of memory. Pass a smaller --tile or a --memory budget, or raise the limit."
    return str(error) or type(error).__name__
