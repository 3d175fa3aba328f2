"""Keeps the output of a backbone's frozen stages on disk, under a key of all that it depends on."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import __version__
from ...images.files.atomic import replacing
from ...images.files.paged import paged
from ..data.samples import Sample
from .spec import CacheSpec

#: The entries' format. It is part of each key, so a new one leaves old entries unused.
VERSION = 2
#: The bytes that must stay free on the cache's disk, for checkpoints and scratch.
RESERVE = 4_000_000_000


class _Discarded(Exception):
    """Raised to abandon an entry that is being written."""


class FeatureCache:
    """A folder of features, with one .npy file of float32 for each sample."""

    def __init__(
        self, cache: CacheSpec, weights: Iterable[NDArray[Any]], facts: Sequence[Any]
    ) -> None:
        """The keys cover the frozen `weights`, and the `repr` of other `facts` that matter."""
        self._cache = cache
        self._digest = hashlib.sha256(repr((VERSION, __version__, cache.reader, facts)).encode())
        for array in weights:
            self._digest.update(np.ascontiguousarray(array).data)

    def _path(self, sample: Sample) -> Path | None:
        if (identity := sample.identity) is None:
            return None
        (digest := self._digest.copy()).update(identity.encode())
        return self._cache.folder / f"{digest.hexdigest()[:40]}.npy"

    def read(self, sample: Sample) -> NDArray[np.float32] | None:
        """Return a sample's features, or None if their entry is missing or cut short."""
        if path := self._path(sample):
            with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                np.lib.format.read_magic(file)
                return paged(file, np.lib.format.read_array_header_1_0(file)[0], np.float32)
        return None

    def takes(self, sample: Sample) -> bool:
        return self._cache.writes and sample.identity is not None

    def write(self, sample: Sample, shape: Sequence[int], fill: Callable[[Any], Any]) -> None:
        """Store the array of this shape that `fill` writes, unless the disk is too full for it."""
        folder, path = self._cache.folder, self._path(sample)
        assert path
        folder.mkdir(parents=True, exist_ok=True)
        if 4 * np.prod(shape, dtype=float) + RESERVE > shutil.disk_usage(folder).free:
            warnings.warn(
                f"{folder} has too little room, so some frozen features are computed in every "
                "epoch. Pass --cache with a folder on a larger disk.",
                stacklevel=2,
            )
            return
        # Runs may share the folder, so each draft has a place of its own.
        with (
            contextlib.suppress(_Discarded),
            tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as staging,
            replacing(path, Path(staging)) as draft,
            draft.open("w+b") as file,
        ):
            descr = np.dtype(np.float32).str
            header = {"descr": descr, "fortran_order": False, "shape": tuple(shape)}
            np.lib.format.write_array_header_1_0(file, header)
            file.flush()
            fill(paged(file, shape, np.float32))
            if sample.was_touched():  # the features may be of a file that stood there meanwhile
                raise _Discarded
