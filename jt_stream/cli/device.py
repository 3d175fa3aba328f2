"""Starts Jittor on the device that a command was given."""

from __future__ import annotations

import contextlib
from typing import Any

from ..runtime.diagnosis import why_no_gpu


def import_jittor() -> Any:
    """Import Jittor, and send the progress of a first start to stderr with the rest of its log."""
    with open(2, "w", buffering=1, closefd=False) as log, contextlib.redirect_stdout(log):
        import jittor
    return jittor


def start(device: str) -> None:
    if device == "cuda" and (reason := why_no_gpu()):
        raise ValueError(f"--device cuda: {reason}")
    jt = import_jittor()
    # Jittor raises if it is given a GPU that it cannot find.
    jt.flags.use_cuda = int({"auto": jt.has_cuda, "cpu": False, "cuda": True}[device])
