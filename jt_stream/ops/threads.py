"""Lets several threads use Streams, although Jittor's flags belong to the whole process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import jittor as jt

#: The lock that each streamed pass holds: passes share one arena, and each uses every core.
TURN = threading.RLock()
_INFERRING = ContextVar("inferring", default=False)


@contextlib.contextmanager
def inferring() -> Iterator[None]:
    """Turn off gradients for this thread's streamed calls. `jt.no_grad` affects all threads."""
    token = _INFERRING.set(True)
    try:
        yield
    finally:
        _INFERRING.reset(token)


def grad_is_off() -> bool:
    """Return whether the caller is inside `inferring` or `jt.no_grad`."""
    return _INFERRING.get() or bool(jt.flags.no_grad)
