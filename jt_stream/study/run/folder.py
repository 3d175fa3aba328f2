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

from ...images.files.atomic import replacing, write_text
from ..data.preprocessing import Preprocessing
from ..encoders.spec import CacheSpec, ModelSpec
from ..tasks.base import Task
from ..tasks.catalogue import restored, stored
from .migration import RELEASED, VERSION, migrated_description, migrated_progress
from .settings import Settings

RUN, LAST, BEST = "run.json", "last.safetensors", "best.safetensors"
#: This file marks a folder that has one run for each fold.
FOLDS = "folds.json"
#: What is being written waits in this subfolder.
PARTIAL = ".partial"
#: The fields of `Description` that have another key in run.json.
STORED_KEYS = {"preprocessing": "intake", "task": "objective"}
Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Description:
    """The content of run.json."""

    settings: Settings
    preprocessing: Preprocessing
    task: Task
    #: Each item's name, target, split and mask, as the run started with them.
    slides: list[list[Any]]
    #: By each item's name, the fingerprints of its files as the run started with them.
    fingerprints: dict[str, list[str]]
    #: The table's path, and each item's patient and mpp by its name. None means not recorded.
    table: str | None
    patients: dict[str, str] | None
    mpps: dict[str, float]
    #: By split, the corner and size of each part that does not train, if one scene is split.
    windows: dict[str, list[list[int]]]
    #: The fingerprint of the file that has the user's own model.
    model_print: str | None
    #: The tile in use, whether given or chosen: another would round differently.
    tile: int | list[int] | None
    #: How the backbone differs from the usual one of its name.
    backbone: dict[str, Any]
    #: Whether the backbone started from trained weights.
    pretrained: bool

    @property
    def noun(self) -> str:
        return self.preprocessing.reader(self.settings.choices).noun

    def model_spec(self, model: str, with_weights: bool = False) -> ModelSpec:
        """Return the spec of the run's model, which the current command names `model`."""
        settings = self.settings
        weights = settings.weights if with_weights and settings.weights != "none" else None
        spec = settings.model_spec(self.preprocessing.features or self.preprocessing.channels)
        return spec._replace(model=model, weights=weights, config=self.backbone)

    def cache(self, folder: Path, writes: bool) -> CacheSpec:
        return CacheSpec(folder, repr(self.preprocessing.reader(self.settings.choices)), writes)


class Folder:
    """Reads and writes the files of one run, or of a cross-validation's top folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def own_files(self) -> list[Path]:
        """The files that training writes, which no result may replace."""
        names = FOLDS, RUN, LAST, BEST, "metrics.csv", "split.csv", "curves.png"
        return [self.path / name for name in names]

    def fold(self, number: int) -> Folder:
        return Folder(self.path / f"fold_{number}")

    def fold_count(self) -> int | None:
        """Return the number of folds, or None unless the folder holds a cross-validation."""
        if not self.has(FOLDS):
            return None
        with self._reading(FOLDS):
            content, _ = self._parsed(FOLDS, (self.path / FOLDS).read_text("utf-8-sig"))
            return operator.index(content["folds"])

    def mark_folds(self, count: int) -> None:
        self.write_text(FOLDS, json.dumps({"version": VERSION, "folds": count}))

    def is_empty(self) -> bool:
        return not self.path.exists() or set(os.listdir(self.path)) <= {PARTIAL}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder against other runs, and clear what a killed run was writing."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor, staging = os.open(self.path, os.O_RDONLY), self.path / PARTIAL
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another process is training in {self.path}. Stop it first."
                raise OSError(message) from None
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            yield

    def replacing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return replacing(self.path / name, self.path / PARTIAL)

    def write_text(self, name: str, text: str) -> None:
        write_text(self.path / name, text, self.path / PARTIAL)

    def describe(self, description: Description) -> None:
        fields = dataclasses.asdict(description) | {"task": stored(description.task)}
        content = {"version": VERSION} | {STORED_KEYS.get(k, k): v for k, v in fields.items()}
        self.write_text(RUN, json.dumps(content, indent=1, ensure_ascii=False))

    def description(self) -> Description:
        if not self.has(RUN):
            raise FileNotFoundError(f"{self.path} has no {RUN}, so it is not a run's folder")
        with self._reading(RUN):
            text = (self.path / RUN).read_text("utf-8-sig")
            content = migrated_description(*self._parsed(RUN, text))
            content["settings"] = Settings(**content["settings"])
            content["preprocessing"] = Preprocessing(**content.pop(STORED_KEYS["preprocessing"]))
            content["task"] = restored(content.pop(STORED_KEYS["task"]))
            return Description(**content)

    def save(self, name: str, arrays: Arrays, progress: Mapping[str, Any]) -> None:
        header = {"progress": json.dumps({"version": VERSION, **progress})}
        header["checksum"] = _checksum(arrays, header["progress"])
        with self.replacing(name) as draft:
            save_arrays(arrays, draft, header)
            shutil.copymode(self.path / RUN, draft)  # safetensors makes its files private

    def load(self, name: str) -> tuple[Arrays, dict[str, Any]]:
        with self._reading(name), safetensors.safe_open(self.path / name, "numpy") as file:
            header = file.metadata()
            progress, version = self._parsed(name, header["progress"])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if version > 1 and header["checksum"] != _checksum(arrays, header["progress"]):
                raise self._damaged(name, "its checksum does not match")
            return arrays, migrated_progress(progress, version)

    def _parsed(self, name: str, text: str) -> tuple[dict[str, Any], int]:
        """Parse a file's JSON, and return its content and the version of its format."""
        content: dict[str, Any] = json.loads(text)
        if (version := content.pop("version")) not in RELEASED:
            remedy = (
                "Update jt_stream." if version > VERSION else "No release wrote it: train again."
            )
            raise ValueError(
                f"{self.path / name} is in format {version}, and this jt_stream reads formats "
                f"{', '.join(map(str, RELEASED))}. {remedy}"
            )
        return content, version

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
