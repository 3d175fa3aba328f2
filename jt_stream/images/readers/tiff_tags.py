"""What a TIFF's tags say about its numbers: colours, alpha, nodata and the size of a pixel."""

from __future__ import annotations

import dataclasses
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from ..base import Choices, Coding, Image, possible_nodata, spacing_from_density
from ..values.colours import stored_white

GDAL_METADATA, GDAL_NODATA = 42112, 42113
TRANSFORM_TAGS = 33922, 34264
#: Alpha is judged from this many pieces of this side, or more until one is not blank.
PIECES, PIECE = 16, 256
#: In a true alpha band, at most this fraction of the visible pixels is partly opaque.
SOFT_EDGES = 0.1
MICROMETRES = {
    name: length
    for length, names in {
        1e-6: "pm",
        1e-4: "å \\u00c5 angstrom",
        1e-3: "nm nanometer nanometre",
        1: "μm um \\u00b5m \\u03bcm micron micrometer micrometre",
        1e3: "mm millimeter millimetre",
        1e4: "cm centimeter centimetre",
        1e5: "dm",
        1e6: "m meter metre",
        25_400: "in inch inches",
    }.items()
    for name in names.split()
}
UNITS: dict[int, float] = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}


def coding_from_tags(key: Any, coarsest: Image, choices: Choices) -> Coding:
    """Return the coding that the first page, `key`, states. Alpha is judged on the `coarsest`."""
    kind, dtype = key.photometric, key.dtype
    packed = isinstance(key.bitspersample, int) and key.bitspersample < 8 * dtype.itemsize
    is_picture = packed and key.bitspersample < 8 and not is_georeferenced(key)
    coding = Coding(
        palette=_palette(key.colormap) if kind == PHOTOMETRIC.PALETTE else None,
        bits=key.bitspersample if packed and dtype.kind in "bu" else None,
        stretched=dtype.kind == "b" or (is_picture if choices.stretch is None else choices.stretch),
        inverted=kind == PHOTOMETRIC.MINISWHITE,
        premultiplied=tuple(key.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,),
        nodata=nodata_of(key),
        lossy=key.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG),
    )
    has_alpha = coarsest.shape[0] in (2, 4) and kind != PHOTOMETRIC.SEPARATED
    if choices.alpha is not None:
        has_alpha &= choices.alpha
    elif has_alpha:
        marked = len(key.extrasamples) == 1 and key.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED
        has_alpha = marked and coarsest.shape[0] == key.samplesperpixel
        has_alpha = has_alpha and _judge_alpha(key, coarsest, coding, choices)
    problem = _problem(key, coarsest.shape[0] - has_alpha, packed)
    keeps = key.is_geotiff and choices.alpha is None
    return dataclasses.replace(coding, alpha=has_alpha, keeps_alpha=keeps, problem=problem)


def nodata_of(key: Any) -> float | None:
    """Parse GDAL's nodata tag. tifffile reads many usual values, such as float32's least, as 0."""
    try:
        return possible_nodata(float(key.tags[GDAL_NODATA].value.replace(",", ".")), key.dtype)
    except (KeyError, ValueError):
        return None


def is_georeferenced(key: Any) -> bool:
    """Return whether a page has a CRS or a transform."""
    return bool(key.is_geotiff) or any(tag in key.tags for tag in TRANSFORM_TAGS)


def _palette(table: NDArray[Any]) -> NDArray[np.uint8]:
    return (table >> (8 if table.max() > 255 else 0)).astype(np.uint8)


def _problem(key: Any, bands: int, packed: bool) -> str | None:
    kind, dtype = key.photometric, key.dtype
    decoded = key.compression in (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)
    if (kind == PHOTOMETRIC.PALETTE and bands == 1) or (kind == PHOTOMETRIC.YCBCR and decoded):
        return None
    if kind > PHOTOMETRIC.RGB:
        name = getattr(kind, "name", kind)
        return f"has its colours as {name}. Save it as grey, RGB or separate bands."
    if kind == PHOTOMETRIC.MINISWHITE and dtype.kind in "if":
        return (
            f"has white as its least value, and {dtype} does not say which value is black. Save it "
            "as min-is-black."
        )
    if packed and dtype.kind == "i":
        return f"has signed numbers of {key.bitspersample} bits. Save it as {dtype}."
    return None


def _judge_alpha(key: Any, image: Image, coding: Coding, choices: Choices) -> bool:
    """Decide whether a band marked as alpha is one. tifffile and GDAL mark any fourth band so."""
    colours, band = _sample(image)
    visible = band[band != 0]
    partial = np.mean(visible != stored_white(coding, image.dtype)) if visible.size else 1
    by_default = key.parent.is_shaped or key.software.startswith("tifffile")
    by_default = by_default or GDAL_METADATA in key.tags or GDAL_NODATA in key.tags
    is_opaque = bool(partial < (SOFT_EDGES if by_default or key.is_geotiff else 0.5))
    is_sure = is_opaque and not (by_default and partial) and not _varies(colours[:, band == 0])
    if is_sure or key.is_geotiff:
        return is_opaque
    is_uniform = visible.size > 0 and not _varies(visible[None]) and visible[0] > 15
    meant = coding.premultiplied or (image.dtype == np.uint8 and (is_uniform or not by_default))
    is_alpha = bool(is_opaque or (meant and (visible.size or not _varies(colours))))
    if is_alpha and by_default and not coding.premultiplied:
        choices.doubt(
            f"{image.path} marks band {image.shape[0]} as alpha, as its writer does with any last "
            "band, and the values leave doubt. Pass alpha=True (--alpha) to lay the picture on "
            "white, or False (--no-alpha) to keep the band."
        )
    return is_alpha


def _sample(image: Image) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sample pixels from all over an image, and return their other bands and their last band."""
    channels, height, width = image.shape
    across = -(-width // PIECE)
    kept: list[NDArray[Any]] = []
    for place in np.random.default_rng(0).permutation(-(-height // PIECE) * across):
        top, left = place // across * PIECE, place % across * PIECE
        piece = image.read(top, left, min(PIECE, height - top), min(PIECE, width - left))
        piece = piece.reshape(channels, -1)
        is_blank = not (piece[-1].any() or _varies(piece))
        if len(kept) < PIECES or not is_blank:
            kept.append(piece[:, :1] if is_blank else piece)
        if len(kept) >= PIECES and any(own.shape[1] > 1 for own in kept):
            break
    pixels = np.concatenate(kept, 1)
    return pixels[:-1], pixels[-1]


def _varies(pixels: NDArray[Any]) -> bool:
    return bool((pixels != pixels[:, :1]).any())


def _micrometres(unit: object) -> float:
    """Return a unit's length in micrometres, or 0 if it is no unit of length."""
    name = str(unit).strip().casefold()
    return MICROMETRES.get(name, MICROMETRES.get(name[:-1], 0) if name[3:].endswith("s") else 0)


def spacing_of(file: tifffile.TiffFile, number: int) -> tuple[float, float] | None:
    """Return the micrometres between a series' rows and columns, if the file states them."""
    if file.ome_metadata:
        described = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")
        stated = described[number].attrib if number < len(described) else {}
        down, across = (
            float(stated.get(f"PhysicalSize{axis}", 0))
            * _micrometres(stated.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "YX"
        )
        if down > 0 and across > 0:
            return down, across
    key, imagej = file.series[number].keyframe, file.imagej_metadata or {}
    unit = _micrometres(imagej.get("unit")) or UNITS.get(key.resolutionunit, 0)
    across, down = key.resolution
    if unit and (own := _micrometres(imagej.get("yunit"))):
        down *= unit / own
    return spacing_from_density((across, down), unit)
