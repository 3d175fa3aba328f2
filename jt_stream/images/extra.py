"""Import the optional libraries for volumes, geodata and features, or say how to install them."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

EXTRAS = {"rasterio": "geo", "pyogrio": "geo", "h5py": "patches"}


def library(name: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = EXTRAS.get(name.partition(".")[0], "volumes")
        raise ImportError(
            f'{path} needs {name}. Install the extra "{extra}": pip install "jt_stream[{extra}]"'
        ) from error
