"""What lets several threads use Streams, though Jittor's flags belong to the whole process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import jittor as jt

#: Held for each streamed pass: passes share one arena, and each uses every core.
TURN = threading.RLock()
_INFERRING = ContextVar("inferring", default=False)


@contextlib.contextmanager
def inferring() -> Iterator[None]:
    """Inside, this thread's streamed calls have no gradient. `jt.no_grad` would also freeze
    whatever other threads compute meanwhile."""
    token = _INFERRING.set(True)
    try:
        yield
    finally:
        _INFERRING.reset(token)


def grad_is_off() -> bool:
    """Whether the caller is inside `inferring` or `jt.no_grad`."""
    return _INFERRING.get() or bool(jt.flags.no_grad)
