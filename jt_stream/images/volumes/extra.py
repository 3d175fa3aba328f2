"""The libraries for volumes, which are an extra."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any


def library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{path} needs {name}. Install the extra "volumes": pip install "jt_stream[volumes]"'
        ) from error
