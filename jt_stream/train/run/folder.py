"""A run's folder. Each file is replaced whole or not at all, and each checkpoint is one file."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import operator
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

from ...images.atomic import replacing, write_text
from ..data.preprocessing import Intake
from ..data.survey import Masking
from ..tasks.base import Task
from ..tasks.blueprint import Blueprint, Cache
from ..tasks.catalogue import restored, stored
from .settings import Settings

VERSION = 4
RUN, LAST, BEST = "run.json", "last.safetensors", "best.safetensors"
#: It marks a folder that has one run for each fold.
FOLDS = "folds.json"
#: What is being written waits in this subfolder.
PARTIAL = ".partial"
Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Description:
    """The content of run.json."""

    settings: Settings
    intake: Intake
    task: Task
    #: Each slide's name, target, side and mask, as the run started with them.
    slides: list[list[Any]]
    #: The tile in use, whether given or chosen: another would round differently.
    tile: int | list[int] | None = None
    #: How the backbone differs from the usual one of its name. Format 1 lacks these two.
    backbone: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: By each slide's name, those of its files as the run started with them.
    fingerprints: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: The rest is new in format 4. The table's path, and by each slide's name, what it says.
    table: str | None = None
    patients: dict[str, str] = dataclasses.field(default_factory=dict)
    mpps: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The corner and the size of the part that validates, if one scene is split in space.
    held_out: list[list[int]] | None = None
    #: The fingerprint of the file that has the user's own model.
    model_print: str | None = None
    #: Whether the backbone had learned before. None leaves that to the setting `weights`.
    pretrained: bool | None = None

    @property
    def masking(self) -> Masking:
        return self.settings.masking._replace(finds_gaps=self.intake.finds_gaps)

    def blueprint(self, model: str, weights: str | None = None) -> Blueprint:
        """`model` is the run's, as this command names it."""
        return self.settings.blueprint(self.intake.channels)._replace(
            model=model, weights=weights, config=self.backbone
        )

    def cache(self, folder: Path, writes: bool) -> Cache:
        return Cache(folder, repr((self.intake.resolution, self.settings.choices)), writes)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def own_files(self) -> list[Path]:
        """What training wrote, and no result may replace."""
        names = FOLDS, RUN, LAST, BEST, "metrics.csv", "split.csv", "curves.png"
        return [self.path / name for name in names]

    def fold(self, number: int) -> Folder:
        return Folder(self.path / f"fold_{number}")

    def fold_count(self) -> int | None:
        """None unless it holds a cross-validation."""
        if not self.has(FOLDS):
            return None
        with self._reading(FOLDS):
            return operator.index(
                self._current(FOLDS, (self.path / FOLDS).read_text("utf-8-sig"))["folds"]
            )

    def mark_folds(self, count: int) -> None:
        self.write_text(FOLDS, json.dumps({"version": VERSION, "folds": count}))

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
        write_text(self.path / name, text, self.path / PARTIAL)

    def describe(self, description: Description) -> None:
        content = {"version": VERSION, **dataclasses.asdict(description)}
        content["objective"] = stored(description.task)
        del content["task"]
        self.write_text(RUN, json.dumps(content, indent=1, ensure_ascii=False))

    def description(self) -> Description:
        if not self.has(RUN):
            raise FileNotFoundError(f"{self.path} has no {RUN}, so it is not a run's folder")
        with self._reading(RUN):
            content = self._current(RUN, (self.path / RUN).read_text("utf-8-sig"))
            content["intake"].setdefault("by_tags", True)  # format 1
            content["task"] = restored(content.pop("objective"))
            parts = {"settings": Settings, "intake": Intake}
            return Description(
                **content | {key: kind(**content[key]) for key, kind in parts.items()}
            )

    def save(self, name: str, arrays: Arrays, progress: Mapping[str, Any]) -> None:
        header = {"progress": json.dumps({"version": VERSION, **progress})}
        header["checksum"] = _checksum(arrays, header["progress"])
        with self.replacing(name) as draft:
            save_arrays(arrays, draft, header)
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


def save_arrays(arrays: Arrays, path: Path, header: dict[str, str]) -> None:
    try:
        safetensors.numpy.save_file(dict(arrays), path, header)
    except safetensors.SafetensorError as error:  # as on a full disk
        raise OSError(error) from error


def _checksum(arrays: Arrays, progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
