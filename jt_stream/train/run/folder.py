"""A run's folder. Each file is replaced whole or not at all, and each checkpoint is one file."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ..data.preprocessing import Intake
from ..tasks.objective import Objective
from .settings import Settings

VERSION = 3
RUN, LAST, BEST = "run.json", "last.safetensors", "best.safetensors"
#: What is being written waits in this subfolder.
PARTIAL = ".partial"
Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Description:
    """The content of run.json."""

    settings: Settings
    intake: Intake
    objective: Objective
    #: Each slide's name, target, side and mask, as the run started with them.
    slides: list[list[Any]]
    #: The tile in use, whether given or chosen: another would round differently.
    tile: int | list[int] | None = None
    #: How the backbone differs from the usual one of its name. Format 1 lacks these two.
    backbone: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: By each slide's name, those of its files as the run started with them.
    fingerprints: dict[str, list[str]] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def replacing(path: Path, workshop: Path | None = None) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    draft = (workshop or path.parent) / f".{path.name}.partial"
    try:
        yield draft
        _flush(draft)
        os.replace(draft, path)
        _flush(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def own_files(self) -> list[Path]:
        """What training wrote, and no result may replace."""
        names = RUN, LAST, BEST, "metrics.csv", "split.csv", "curves.png"
        return [self.path / name for name in names]

    def is_empty(self) -> bool:
        return not self.path.exists() or set(os.listdir(self.path)) <= {PARTIAL}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out, and clears what a killed one was writing."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor, workshop = os.open(self.path, os.O_RDONLY), self.path / PARTIAL
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(
                    f"another process is training in {self.path}. Stop it first."
                ) from None
            shutil.rmtree(workshop, ignore_errors=True)
            workshop.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(workshop, ignore_errors=True)
        finally:
            os.close(descriptor)

    def replacing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return replacing(self.path / name, self.path / PARTIAL)

    def write_text(self, name: str, text: str) -> None:
        with self.replacing(name) as draft:
            draft.write_text(text, "utf-8", newline="")

    def describe(self, description: Description) -> None:
        content = {"version": VERSION, **dataclasses.asdict(description)}
        self.write_text(RUN, json.dumps(content, indent=1, ensure_ascii=False))

    def description(self) -> Description:
        if not self.has(RUN):
            raise FileNotFoundError(f"{self.path} has no {RUN}, so it is not a run's folder")
        with self._reading(RUN):
            content = self._current(RUN, (self.path / RUN).read_text("utf-8-sig"))
            content["intake"].setdefault("by_tags", True)  # format 1
            parts = {"settings": Settings, "intake": Intake, "objective": Objective}
            return Description(
                **content | {key: kind(**content[key]) for key, kind in parts.items()}
            )

    def save(self, name: str, arrays: Arrays, progress: Mapping[str, Any]) -> None:
        header = {"progress": json.dumps({"version": VERSION, **progress})}
        header["checksum"] = _checksum(arrays, header["progress"])
        with self.replacing(name) as draft:
            safetensors.numpy.save_file(dict(arrays), draft, header)
            shutil.copymode(self.path / RUN, draft)  # safetensors makes its files private

    def load(self, name: str) -> tuple[Arrays, dict[str, Any]]:
        with self._reading(name), safetensors.safe_open(self.path / name, "numpy") as file:
            header = file.metadata()
            progress = self._current(name, header["progress"])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            has_none = json.loads(header["progress"])["version"] == 1 and "checksum" not in header
            if not has_none and header["checksum"] != _checksum(arrays, header["progress"]):
                raise self._damaged(name, "its checksum does not match")
        return arrays, progress

    def _current(self, name: str, text: str) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(text)
        if (version := content.pop("version")) not in range(1, VERSION + 1):
            raise ValueError(
                f"{self.path / name} is in format {version}, and this jt_stream reads up to "
                f"{VERSION}. Update jt_stream."
            )
        return content

    def _damaged(self, name: str, cause: str) -> ValueError:
        return ValueError(
            f"{self.path / name} is damaged ({cause}). Copy it again from its source."
        )

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (
            AttributeError,
            KeyError,
            TypeError,
            UnicodeError,
            json.JSONDecodeError,
            safetensors.SafetensorError,
        ) as error:
            raise self._damaged(name, repr(error)) from error


def _checksum(arrays: Arrays, progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
