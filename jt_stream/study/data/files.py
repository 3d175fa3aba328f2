"""Finds the files that a table's cells name, by path or by id, and the images in a folder."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...images.files.atomic import is_same
from ...images.readers.dicom_slides import is_one_slide
from ...images.volumes import is_volume_folder

#: The extensions that may follow an id in the name of an image or a volume.
SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|ndpi|mrxs|scn|bif|vms|vmu|svslide|czi|dcm|btf|tf[28]|qptiff"
    r"|png|jpe?g|jp2|vrt|npy|nii|nii\.gz|zarr|(seg\.)?nrrd|nhdr|mh[ad])$",
    re.IGNORECASE,
)
#: The extensions that may follow an id in the name of a mask or a label file.
LABEL_SUFFIX = re.compile(rf"{SUFFIX.pattern}|\.((geo)?json|gpkg|shp)$", re.IGNORECASE)
#: The extension of a file of features.
FEATURE_SUFFIX = re.compile(r"\.(h5|hdf5)$", re.IGNORECASE)
#: What separates several files in one cell.
SEPARATOR = re.compile(r"\s*[;|\n]\s*")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def is_image_folder(path: Path, volumes: bool) -> bool:
    """Return whether a folder is one image: a DICOM slide or, with `volumes`, a volume."""
    return is_volume_folder(path) if volumes else is_one_slide(path, SUFFIX)


def images_in(
    folder: Path, deep: bool = True, volumes: bool = False, suffix: re.Pattern[str] = SUFFIX
) -> Iterator[Path]:
    """Yield the images in a folder by name, and with `deep` those in its subfolders too."""
    for path in sorted(folder.glob("[!.]*")):
        if suffix.search(path.name) or is_image_folder(path, volumes):
            yield path
        elif deep and path.is_dir() and _may_hold_images(path):
            yield from images_in(path, deep, volumes, suffix)


def _may_hold_images(folder: Path) -> bool:
    """Return False for a run's folder, a MIRAX slide's data folder, and a link that loops."""
    is_run = any((folder / name).is_file() for name in ("last.safetensors", "folds.json"))
    return not (is_run or _mirax_file_of(folder) or _links_to_ancestor(folder))


def _mirax_file_of(folder: Path) -> Path | None:
    """Return the .mrxs file that keeps its pixels in this folder, if there is one."""
    named = (Path(f"{folder}{suffix}") for suffix in (".mrxs", ".MRXS"))
    return next(filter(os.path.isfile, named), None)


def _links_to_ancestor(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents))


class FileFinder:
    """Finds files by name or id in a folder. With `deep`, an id may lie in any subfolder."""

    def __init__(self, folder: Path, deep: bool = False, suffix: re.Pattern[str] = SUFFIX) -> None:
        self._folder, self._deep, self._suffix = folder, deep, suffix
        self._indexes: dict[Path, dict[str, list[Path]]] = {}

    def find(self, name: str, other_than: Sequence[Path] = ()) -> Path:
        """Return the one file that a name or id means. An id never matches one of `other_than`."""
        if not name:
            raise ValueError("names no file")
        path = self._as_written(name)
        if path and (not path.is_dir() or _mirax_file_of(path) or is_volume_folder(path)):
            return _mirax_file_of(path) or path
        wanted = self._folder / os.path.expanduser(name.replace("\\", "/"))
        found = self._index(wanted.parent).get(_folded(wanted.name), [])
        if path and not found:  # as in ID/ID.svs
            found = self._index(path).get(_folded(wanted.name), [path])
        found = [file for file in found if not any(is_same(file, other) for other in other_than)]
        exact = [file for file in found if file.name.startswith(wanted.name)]
        if len(found := exact or found) > 1:
            raise ValueError(
                f"{name} could be {' or '.join(map(str, found))}; write which, with its extension"
            )
        if not found:
            raise ValueError(f"there is no file {self._folder / name}")
        return found[0]

    def find_all(self, cell: str) -> list[Path]:
        """Return the file that has the cell's whole text as its name, or else the files listed."""
        names = [] if self._as_written(cell) else list(filter(None, SEPARATOR.split(cell)))
        return list(map(self.find, names or [cell]))

    def _as_written(self, name: str) -> Path | None:
        """Find a path that may have Windows' backslashes, or macOS's decomposed accents."""
        for spelling in (name, name.replace("\\", "/")):
            for form in (spelling, unicodedata.normalize("NFD", spelling)):
                if os.path.exists(path := self._folder / os.path.expanduser(form)):
                    return path
        return None

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._indexes:
            index = self._indexes[folder] = {}
            paths = images_in(folder, self._deep, False, self._suffix)
            for path in paths if os.path.isdir(folder) else ():
                for key in {path.name, stem_of(path), self._suffix.sub("", path.name)}:
                    index.setdefault(_folded(key), []).append(path)
        return self._indexes[folder]


def stem_of(path: Path) -> str:
    return Path(Path(os.path.abspath(path)).name.removesuffix(".gz")).stem


def result_names(paths: Sequence[Path]) -> list[str]:
    """Return a distinct name for each file's results: its stem, or else enough of its path."""
    groups = defaultdict(list)
    for path in paths:
        groups[_folded(stem_of(path))].append(os.path.abspath(path))
    shared = {key: os.path.commonpath(map(os.path.dirname, paths)) for key, paths in groups.items()}
    names, taken = [], Counter[str]()
    for path in paths:
        if len(groups[key := _folded(name := stem_of(path))]) > 1:
            name = re.sub(r"[/.]", "_", os.path.relpath(path, shared[key]))[-150:]
        first = name
        while taken[_folded(name)]:
            taken[_folded(first)] += 1
            name = f"{first}_{taken[_folded(first)]}"
        taken[_folded(name)] = 1
        names.append(name)
    return names
