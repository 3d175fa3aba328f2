"""Tells whether a file still has its content, whatever its dates or its place."""

from __future__ import annotations

import hashlib
from pathlib import Path

from ...images.geodata import files_behind

#: A file up to this size is read whole, and a larger one in this many pieces of this size.
WHOLE, PIECES, PIECE = 2**25, 128, 2**15
#: About the most files of a folder that are looked at.
FILES = 64


def _parts(path: Path) -> list[Path]:
    """A volume may be a folder, and a MIRAX slide and a VRT keep their pixels in other files."""
    if path.suffix.lower() == ".vrt":
        return files_behind(path)
    if path.is_dir():
        files = sorted(own for own in path.rglob("[!.]*") if own.is_file())
        return files[:: len(files) // FILES + 1]
    folder = path.with_suffix("")
    if path.suffix.lower() == ".mrxs" and folder.is_dir():
        return [path, *sorted(folder.glob("*.[dD][aA][tT]"))]
    return [path]


def fingerprint(path: Path) -> str:
    digest = hashlib.sha256()
    for part in _parts(path):
        digest.update(b"%d:" % (size := part.stat().st_size))
        with part.open("rb") as file:
            if size <= WHOLE:
                digest.update(file.read())
                continue
            for number in range(PIECES):
                file.seek(number * (size - PIECE) // (PIECES - 1))
                digest.update(file.read(PIECE))
    return digest.hexdigest()[:32]


class Watched:
    """A file whose fingerprint is taken again only when the system says that it was touched."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp, self.fingerprint = self._stat(), fingerprint(path)

    def _stat(self) -> list[tuple[int, ...]]:
        stats = (part.stat() for part in _parts(self._path))
        return [(own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for own in stats]

    def require_unchanged(self) -> None:
        if (stamp := self._stat()) != self._stamp and fingerprint(self._path) != self.fingerprint:
            raise ValueError(
                f"{self._path} was replaced during the run, which stops with its checkpoints as "
                "they were. Restore the file and pass --resume, or start a new run."
            )
        self._stamp = stamp
