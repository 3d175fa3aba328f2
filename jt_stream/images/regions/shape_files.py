"""Reads the shapes and attributes in GeoJSON, a GeoPackage or a shapefile."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from ...text import listed
from ..base import damaged
from ..extra import library

MAX_BYTES = 500_000_000
#: How a GeoPackage and a shapefile start. GDAL would open any other format under their names.
SIGNATURES = {".gpkg": b"SQLite format 3", ".shp": (9994).to_bytes(4, "big")}
#: The extensions of the files beside a shapefile that hold its index, attributes, CRS and encoding.
SIDECARS = (".shx", ".dbf", ".prj", ".cpg")


class Features(NamedTuple):
    #: An array of shapely's geometries.
    geometries: Any
    #: Each geometry's attributes, by their names in lower case.
    properties: list[dict[str, Any]]
    #: The CRS of the coordinates, if the file states one.
    system: str | None


def has_shapes(path: Any) -> bool:
    """Return whether a value is the path of a file of shapes, by its extension."""
    suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
    return suffix in (".geojson", ".json", *SIGNATURES)


def sidecars_of(shapefile: Path) -> dict[str, Path]:
    """Return the files that belong to a shapefile, by their extension in lower case."""
    paths = (shapefile.with_suffix(own) for end in SIDECARS for own in (end.upper(), end))
    return {path.suffix.lower(): path for path in paths if path.is_file()}


def read_features(path: Path) -> Features:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that shapes may have")
    return _from_gdal(path) if path.suffix.lower() in SIGNATURES else _from_geojson(path)


def _from_gdal(path: Path) -> Features:
    pyogrio, suffix = library("pyogrio", path), path.suffix.lower()
    with path.open("rb") as file:
        if not file.read(16).startswith(SIGNATURES[suffix]):
            raise damaged(path, f"it does not start as a {suffix} file does")
    if suffix == ".shp" and (absent := sorted({*SIDECARS[:2]} - sidecars_of(path).keys())):
        raise FileNotFoundError(f"{path} lacks its {' and '.join(absent)}. Copy all of its files.")
    try:
        layers = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
        if len(layers) != 1:
            raise ValueError(
                f"{path} has {len(layers)} layers of shapes ({listed(layers)}). Export the one "
                "with the labels as a file of its own."
            )
        about, _, encoded, columns = pyogrio.raw.read(path.absolute(), layers[0], force_2d=True)
        geometries = shapely.from_wkb(encoded, on_invalid="fix")
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise damaged(path, error) from error
    cells = {
        name.casefold(): own.tolist() for name, own in zip(about["fields"], columns, strict=True)
    }
    kept = np.flatnonzero(~shapely.is_missing(geometries) & ~shapely.is_empty(geometries))
    # A column of numbers has NaN for NULL.
    properties = [{name: own[i] for name, own in cells.items() if own[i] == own[i]} for i in kept]
    is_known = about["crs"] and "undefined" not in about["crs"][:40].lower()
    return Features(geometries[kept], properties, about["crs"] if is_known else None)


def _from_geojson(path: Path) -> Features:
    try:
        content = json.loads(path.read_bytes())
        features = [own for own in _features(content) if own["geometry"]]
        properties = [
            {key.casefold(): value for key, value in (own.get("properties") or {}).items()}
            for own in features
        ]
        geometries = np.array([shapely.geometry.shape(own["geometry"]) for own in features], object)
        system = content.get("crs") if isinstance(content, dict) else None
        system = system and system["properties"]["name"]
    except (
        *(ValueError, TypeError, LookupError, AttributeError, RecursionError),
        shapely.errors.ShapelyError,
    ) as error:
        raise ValueError(
            f"{path} is not GeoJSON ({error!r:.120}). Export it again, as a FeatureCollection."
        ) from error
    return Features(geometries, properties, system)


def _features(content: Any) -> Iterator[dict[str, Any]]:
    if isinstance(content, list):
        for part in content:
            yield from _features(part)
    elif content["type"].lower() == "featurecollection":
        yield from _features(content["features"])
    else:
        yield content if content["type"].lower() == "feature" else {"geometry": content}
