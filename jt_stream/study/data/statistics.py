"""Dataset statistics: opens every item before the work starts, and keeps what later steps need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ...images import open_at
from ...images.band_files import band_names
from ...images.base import Choices, Image
from ...images.features import FeatureFile
from ...images.opened import Opened, cache_bytes, calibrations_of, coding_of
from ...images.regions.gaps import Valid, find_valid
from ...images.regions.masks import NothingKept, PackedMask, placed
from ...images.regions.shape_files import has_shapes
from ...images.regions.shapes import shapes_mask
from ...images.regions.tissue import find_tissue
from ...images.volumes.base import Volume
from ...images.warp import mask_over
from ...stream.plan.mask import Mask
from .fingerprints import SAMPLE_LENGTH, WatchedFile, fingerprint, quick_fingerprint
from .labels import Item
from .table import Problems
from .volumes import open_scan_mask


class Masking(NamedTuple):
    """The settings that say which pixels a run leaves out."""

    #: "tissue" or a file, for items that have no mask of their own.
    default: str | None = None
    #: The classes of a GeoJSON mask that count. If empty, all count.
    classes: Sequence[str] = ()


class ItemInfo(NamedTuple):
    """What opening an item has shown: its shape, mask, missing pixels and class counts."""

    shape: tuple[int, ...]
    dtype: str
    bands: list[str] | None
    #: The scale and offset of each of the item's files.
    calibrations: list[Any]
    cache_bytes: int
    #: The share of the item that its mask keeps. An item at 0 is left out.
    kept: float
    #: The user's mask, less the missing pixels.
    mask: PackedMask | None
    valid: Valid | None
    #: A watcher for each of `Item.files`.
    files: list[WatchedFile]
    #: What `Task.count_classes` found in the item's labels.
    class_counts: Any = None

    @property
    def fingerprints(self) -> list[str]:
        return [file.fingerprint for file in self.files]


#: The `ItemInfo` of each item, by its row in the table.
Infos = Mapping[int, ItemInfo]


def open_label_image(path: Path, image: Opened) -> Image:
    """Open a raster of labels or a mask, with its image's choices of orient, raw and guess."""
    choices = coding_of(image).choices
    shared = Choices(orient=choices.orient, raw=choices.raw, guess=choices.guess)
    return open_at([path], None, None, shared, labels=True)


def open_mask(source: str | Path, image: Opened, masking: Masking) -> NDArray[np.bool_]:
    """Return a low-resolution mask over the whole image, from "tissue" or from a file."""
    if isinstance(image, Volume):
        return open_scan_mask(source, image)
    if source == "tissue":
        return placed(find_tissue(image), image, image, "its tissue mask")
    if has_shapes(source):
        drawn = shapes_mask(Path(source), image, masking.classes)
        return placed(drawn, image, image, f"the mask {source}")
    return mask_over(open_label_image(Path(source), image), image)


def examine(
    item: Item, image: Opened, masking: Masking, files: Sequence[WatchedFile] = ()
) -> ItemInfo:
    """Find an item's mask and missing pixels. Raises `NothingKept` if no pixel is left."""
    source = item.mask or masking.default
    if source and isinstance(image, FeatureFile):
        raise ValueError(
            f"{image.path} holds features, which take no mask. Pass --mask-column none."
        )
    mask = open_mask(source, image, masking) if source else None
    if valid := find_valid(image):
        coarse = valid.coarse.array()
        mask = coarse if mask is None else coarse & Mask(mask).over(coarse.shape)
        if not mask.any():
            raise NothingKept(f"{image.path} is all background: it has only nodata or NaN")
    kept, packed = (1.0, None) if mask is None else (float(mask.mean()), PackedMask.of(mask))
    return _basic_info(image, files)._replace(kept=kept, mask=packed, valid=valid)


def _basic_info(image: Opened, files: Sequence[WatchedFile]) -> ItemInfo:
    facts = band_names(image), calibrations_of(image), cache_bytes(image)
    return ItemInfo(image.shape, image.dtype.name, *facts, 0.0, None, None, list(files))


def collect_statistics(
    items: Sequence[Item],
    open_item: Callable[[Item], Opened],
    masking: Masking,
    count_classes: Callable[[Item, Opened, ItemInfo], Any],
    problems: Problems,
    noun: str,
) -> dict[int, ItemInfo]:
    """Open every item, mask and label file, and return each item's info by its row."""
    infos = {}
    for item in tqdm(items, f"opening {noun}s", leave=False, delay=2, disable=None):
        with problems.noting(item.row):
            files, image = list(map(WatchedFile, item.files)), open_item(item)
            try:
                info = examine(item, image, masking, files)
            except NothingKept:
                infos[item.row] = _basic_info(image, files)
            else:
                infos[item.row] = info._replace(class_counts=count_classes(item, image, info))
    kinds = [f"{info.shape[0]} channel(s) of {info.dtype}" for info in infos.values()]
    is_partly_scaled = {any(info.calibrations) for info in infos.values()} == {True, False}
    cause = "; only some state a scale and offset" if is_partly_scaled else ""
    for usual, _ in Counter(kinds).most_common(1):
        for row, kind in zip(infos, kinds, strict=True):
            if kind != usual:
                problems.add(row, f"has {kind}, and most {noun}s have {usual}{cause}")
    return infos


def shared_bands(infos: dict[int, ItemInfo], problems: Problems) -> list[str] | None:
    """Return most scenes' band names, and report other scenes. Names that all differ give None."""
    named = {row: info.bands for row, info in infos.items() if info.bands}
    for usual, count in Counter(map(tuple, named.values())).most_common(1):
        is_usual = 2 * count > len(named)
        for row, names in named.items():
            if tuple(names) != usual and (is_usual or sorted(names) == sorted(usual)):
                problems.add(
                    row,
                    f"has the bands {', '.join(names)}, and other scenes have {', '.join(usual)}",
                )
        return list(usual) if is_usual else None
    return None


def report_copies(items: Sequence[Item], infos: Infos, problems: Problems) -> None:
    """Report rows whose files are copies. Only files whose quick fingerprints agree are read."""
    alike: dict[tuple[str, ...], list[Item]] = {}
    for item in items:
        with problems.noting(item.row):
            if not (info := infos.get(item.row)):  # a test item, which training never opens
                alike.setdefault(tuple(map(quick_fingerprint, item.image_files)), []).append(item)
            elif info.kept:
                known = info.fingerprints[: len(item.image_files)]
                alike.setdefault(tuple(full[:SAMPLE_LENGTH] for full in known), []).append(item)
    first: dict[tuple[str, ...], Item] = {}
    for item in (item for group in alike.values() if len(group) > 1 for item in group):
        other = first.setdefault(tuple(map(fingerprint, item.image_files)), item)
        if not other.path.samefile(item.path):  # which is reported as a repeat
            problems.add(
                item.row, f"has {item.name}, a copy of {other.name} in row {other.row}; keep one"
            )
