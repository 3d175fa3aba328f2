"""`fit`, which prepares a run and then trains it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .folder import Folder
from .prepare import prepare


def fit(
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train on the slides of a table, in the folder `out`. Returns each epoch's measures.

    The settings are the flags of `jt-stream train`. With `resume`, a run in that folder goes on
    with its own settings, and an empty folder starts one.
    """
    prepared = prepare(Path(labels), Folder(out), resume, settings)
    from .trainer import Training  # starts Jittor

    return Training(prepared).run()
