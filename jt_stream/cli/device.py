"""Starts Jittor on the device that a command was given."""

from __future__ import annotations

from ..runtime.diagnosis import why_no_gpu


def start(device: str) -> None:
    if device == "cuda" and (reason := why_no_gpu()):
        raise ValueError(f"--device cuda: {reason}")
    import jittor as jt

    # Jittor raises if it is given a GPU that it cannot find.
    jt.flags.use_cuda = int({"auto": jt.has_cuda, "cpu": False, "cuda": True}[device])
