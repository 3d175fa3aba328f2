"""Wording that the messages of every package share."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 10, separator: str = ", ") -> str:
    """Join the first `most` names, and say how many more there are."""
    names = list(names)
    return separator.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
