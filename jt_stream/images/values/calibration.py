"""Turn stored numbers into measurements, by the calibrations of GDAL, ImageJ and Sentinel-2."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from ..base import Calibration, Image, damaged

#: The spectral bands of Sentinel-2, in the order in which its metadata numbers them.
SENTINEL_BANDS = "01 02 03 04 05 06 07 08 8A 09 10 11 12".split()  # noqa: SIM905
#: ImageJ saves a signed 16-bit image as unsigned, under this calibration.
SIGNED = ((-32768.0, 1.0),)


def calibrate(calibration: Calibration, numbers: NDArray[Any]) -> NDArray[np.float32]:
    """Apply a calibration to an array whose first axis is the bands."""
    terms = np.transpose(calibration).reshape(len(calibration[0]), -1, *[1] * (numbers.ndim - 1))
    return np.asarray(np.polynomial.polynomial.polyval(numbers, terms, tensor=False), np.float32)


def of_imagej(path: Path, metadata: Mapping[str, Any] | None) -> Calibration | None:
    """Return the calibration in an ImageJ description. Its functions 0 to 3 are polynomials."""
    if not metadata or "c0" not in metadata:
        return None
    if (function := metadata.get("cf", 0)) not in range(4):
        raise ValueError(
            f"{path} has ImageJ's calibration function {function}, which is not applied. Save it "
            "as 32-bit, or pass raw=True (--raw) for the stored numbers."
        )
    return (tuple(float(metadata.get(f"c{power}", 0)) for power in range(function + 2)),)


def of_sentinel(path: Path) -> Calibration | None:
    """Return a Sentinel-2 band's calibration to reflectance, whose offset depends on the year."""
    band = re.search(r"_B(\d\d|8A)(_\d0m)?\.jp2$", path.name)
    products = path.resolve().parents[:5] if band and band[1] in SENTINEL_BANDS else ()
    metadata = next((file for own in products for file in own.glob("MTD_MSIL[12][AC].xml")), None)
    if not (band and metadata):
        return None
    try:
        root, number = ElementTree.parse(metadata), SENTINEL_BANDS.index(band[1])
        white = root.findtext(".//BOA_QUANTIFICATION_VALUE") or root.findtext(
            ".//QUANTIFICATION_VALUE", "10000"
        )
        offsets = (f".//{kind}_ADD_OFFSET[@band_id='{number}']" for kind in ("BOA", "RADIO"))
        offset = next(filter(None, map(root.findtext, offsets)), 0)
        return ((float(offset) / float(white), 1 / float(white)),)
    except (ElementTree.ParseError, ValueError, ZeroDivisionError) as error:
        raise damaged(metadata, error) from error


class Signed(Image):
    """The int16 numbers that ImageJ has stored as uint16."""

    def __init__(self, stored: Image) -> None:
        super().__init__(stored.path, stored.shape, np.dtype(np.int16))
        self._stored, self._cache_bytes = stored, stored._cache_bytes

    def _read(self, top: int, left: int, height: int, width: int) -> NDArray[Any]:
        return (self._stored.read(top, left, height, width) ^ np.uint16(2**15)).view(np.int16)
