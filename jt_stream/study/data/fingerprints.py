"""Tells whether a file still has its content, whatever its dates or its place."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ...images.files.atomic import write_text
from ...images.readers.geodata import files_behind
from ...images.regions.shape_files import sidecars_of
from ...images.volumes.itk import data_files
from ...runtime.machine import cache_home

#: A quick fingerprint reads a file up to WHOLE bytes whole, and PIECES pieces of a larger one.
WHOLE, PIECES, PIECE = 2**25, 128, 2**15
#: A quick fingerprint reads about this many of a folder's files, at most.
FILES = 64
#: A file that changed within this many nanoseconds may change again with the same timestamp.
RECENT = 3 * 10**9
#: The number of characters in a quick fingerprint.
SAMPLE_LENGTH = 32
Stamp = list[tuple[int, ...]]


def _parts(path: Path) -> list[Path]:
    """List the files that hold an image's pixels or shapes. Some formats have several."""
    if path.suffix.lower() == ".vrt":
        return files_behind(path)
    if path.suffix.lower() in (".mhd", ".nhdr"):
        return [path, *data_files(path)]
    if path.suffix.lower() == ".shp":
        return [path, *sidecars_of(path).values()]
    if path.is_dir():
        return sorted(file for file in path.rglob("[!.]*") if file.is_file())
    folder = path.with_suffix("")
    if path.suffix.lower() == ".mrxs" and folder.is_dir():
        return [path, *sorted(folder.glob("*.[dD][aA][tT]"))]
    return [path]


def _stamp(parts: Sequence[Path]) -> Stamp:
    stats = (part.stat() for part in parts)
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]


def quick_fingerprint(path: Path) -> str:
    """Return the start of a file's `fingerprint`, for which a large file is only sampled."""
    digest, parts = hashlib.sha256(), _parts(path)
    for part in parts[:: len(parts) // FILES + 1 if path.is_dir() else 1]:
        digest.update(b"%d:" % (size := part.stat().st_size))
        with part.open("rb") as file:
            if size <= WHOLE:
                digest.update(file.read())
                continue
            for number in range(PIECES):
                file.seek(number * (size - PIECE) // (PIECES - 1))
                digest.update(file.read(PIECE))
    return digest.hexdigest()[:SAMPLE_LENGTH]


def fingerprint(path: Path) -> str:
    """Return a digest of every byte: the quick fingerprint, then a full one if that skipped any."""
    parts = _parts(path)
    if len(parts) < FILES and all(part.stat().st_size <= WHOLE for part in parts):
        return quick_fingerprint(path)
    return quick_fingerprint(path) + _full_fingerprint(path, parts)


def _full_fingerprint(path: Path, parts: Sequence[Path]) -> str:
    """Hash every byte. The result is cached until a file is touched, as studies have terabytes."""
    stamp, started = _stamp(parts), time.time_ns()
    key = hashlib.sha256(repr((path.resolve(), stamp)).encode()).hexdigest()
    with contextlib.suppress(OSError):
        return (cache_home() / "fingerprints" / key).read_text()
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    found = digest.hexdigest()[:32]
    if stamp == _stamp(parts) and all(status[-1] < started - RECENT for status in stamp):
        with contextlib.suppress(OSError):
            (folder := cache_home() / "fingerprints").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as staging:  # ranks write at once
                write_text(folder / key, found, Path(staging))
    return found


def agree(one: str, other: str) -> bool:
    """Return whether two fingerprints, either of which may be a quick one, match."""
    return one.startswith(other) or other.startswith(one)


class WatchedFile:
    """A file whose fingerprint is taken again only when the system says that it was touched."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp, self.fingerprint = _stamp(_parts(path)), fingerprint(path)

    def require_unchanged(self) -> bool:
        """Refuse changed content. Return whether the file was touched since the last call."""
        is_touched = (stamp := _stamp(_parts(self._path))) != self._stamp
        if is_touched and fingerprint(self._path) != self.fingerprint:
            raise ValueError(
                f"{self._path} was replaced during the run, which stops with its checkpoints as "
                "they were. Restore the file and pass --resume, or start a new run."
            )
        self._stamp = stamp
        return is_touched
