"""Import the optional libraries for volumes and geodata, or say how to install them."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any


def library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = "geo" if name.startswith(("rasterio", "pyogrio")) else "volumes"
        raise ImportError(
            f'{path} needs {name}. Install the extra "{extra}": pip install "jt_stream[{extra}]"'
        ) from error
