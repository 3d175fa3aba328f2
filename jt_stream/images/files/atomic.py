"""Write files whole or not at all, and never over an input."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..readers.geodata import files_behind


@contextlib.contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    draft = (staging or path.parent) / f".{path.name}.partial"
    try:
        yield draft
        _flush(draft)
        os.replace(draft, path)
        _flush(path.parent)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, staging: Path | None = None) -> None:
    with replacing(path, staging) as draft:
        draft.write_text(text, "utf-8", "backslashreplace", newline="")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_place(path: Path, *inputs: Path) -> None:
    require_places([path], inputs)


def require_places(paths: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs that have no folder, or would overwrite an input or a VRT's source."""
    for path in paths:
        if not path.parent.is_dir() or path.is_dir():
            raise FileNotFoundError(f"cannot write {path}. Name a file in a folder that exists.")
    if existing := {file_identity(path): path for path in paths if path.exists()}:
        for given in filter(os.path.exists, inputs):
            for own in files_behind(given) if given.suffix.lower() == ".vrt" else [given]:
                if found := existing.get(file_identity(own)):
                    raise ValueError(
                        f"{found} is also an input. Choose another name for the result."
                    )


def file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def is_same(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return path.resolve() == other.resolve()
