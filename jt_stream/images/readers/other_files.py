"""The error for a file that is no supported image: what it is, and what to do with it."""

from __future__ import annotations

import mimetypes
from pathlib import Path

A_TABLE = "A table of labels goes to `jt-stream train`; here, name one image."
AN_OUTLINE = "Export its shapes as GeoJSON, or draw them into a PNG or TIFF, white on black."
SHAPES = "Name it .geojson, and pass it as a mask, or to open_image with like= its image."
AS_SHAPES = "Pass it as labels or a mask, or to open_image with like= its image."
A_VOLUME = "Open a volume with js.open_volume, or save one plane of it as a TIFF."
CONVERT = "Convert it to one of these, for example with `vips tiffsave IN OUT.tif --tile`."
#: Rows of (offset, bytes found there, kind of file, remedy). The first match counts.
SIGNATURES = (
    (344, (b"n+1\0", b"ni1\0"), "a NIfTI volume", A_VOLUME),
    (4, (b"n+2\0", b"ni2\0"), "a NIfTI volume", A_VOLUME),
    (128, (b"DICM",), "a DICOM file that is no whole-slide image", A_VOLUME),
    (0, (b"NRRD",), "an NRRD volume", A_VOLUME),
    (0, (b"ObjectType",), "a MetaImage volume", A_VOLUME),
    (
        0,
        (b"\x89HDF",),
        "an HDF5 file",
        "Pass features with --features, or save its image as a TIFF.",
    ),
    (0, (b"%PDF",), "a PDF document", CONVERT),
    (8, (b"WEBP",), "a WebP image", CONVERT),
    (0, (b"GIF8",), "a GIF image", CONVERT),
)
SUFFIXES = (
    ((".xlsx", ".xlsm", ".xls"), "an Excel workbook", A_TABLE),
    ((".ods",), "a spreadsheet", A_TABLE),
    ((".csv", ".tsv"), "a CSV table", A_TABLE),
    ((".geojson",), "GeoJSON", SHAPES),
    ((".shp", ".gpkg"), "a file of shapes", AS_SHAPES),
    ((".kml", ".qpdata"), "a file of shapes", AN_OUTLINE),
    ((".xml",), "XML", AN_OUTLINE),
    ((".nii", ".nii.gz"), "a NIfTI volume", A_VOLUME),
    ((".npz",), "an archive of arrays", "Save the image in it as a .npy file."),
    ((".safetensors", ".pt", ".pth", ".pkl"), "a file of weights", "Here, name an image."),
)
#: Rows of (bytes found near the start, kind of file, remedy), for files of any name.
CONTENTS = (
    ((b'"Feature', b'"coordinates"'), "GeoJSON", SHAPES),
    ((b"xl/",), "an Excel workbook", A_TABLE),
)


def not_an_image(path: Path) -> ValueError:
    kind, remedy = _identify(path)
    return ValueError(
        f"{path} is not a PNG, JPEG, TIFF, JPEG 2000, VRT, .npy or whole-slide image. "
        f"It is {kind}. {remedy}"
    )


def _identify(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        start = file.read(4096)
    if not start:
        return "empty", "Copy it again from its source."
    for offset, signatures, kind, remedy in SIGNATURES:
        if start.startswith(signatures, offset):
            return kind, remedy
    for suffixes, kind, remedy in SUFFIXES:
        if path.name.lower().endswith(suffixes):
            return kind, remedy
    for parts, kind, remedy in CONTENTS:
        if any(part in start for part in parts):
            return kind, remedy
    if start.startswith((b"PK\3\4", b"\x1f\x8b")):
        return "an archive", "Unpack it first."
    if min(start) >= ord("\t"):
        return "text, such as a CSV table or a web page", "Here, name an image."
    named = mimetypes.guess_type(path.name)[0]
    if named in (None, "image/png", "image/jpeg", "image/tiff"):
        return "of an unknown format", CONVERT
    return f"named as {named}", CONVERT
