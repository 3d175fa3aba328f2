"""Where a model looks in a volume: drawn on three slices, and written as NIfTI."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..images.files.atomic import replacing
from ..images.volumes.arrays import in_memory
from ..images.volumes.base import Array, Volume, slabs
from ..images.volumes.nifti import write_nifti
from ..images.volumes.views import Resampled, as_stored, on_stored_grid
from .heatmap import SATURATED, ScratchImages


def section(volume: Volume, axis: int, position: int) -> Array:
    """Return the plane across an axis, with each voxel's channel of greatest magnitude."""
    corner, size = [0, 0, 0], list(volume.shape[1:])
    corner[axis], size[axis] = position, 1
    return _strongest(volume.read(*corner, *size)).take(0, axis)


def _strongest(values: Array) -> Array:
    chosen: Array = np.take_along_axis(values, np.abs(values).argmax(0)[None], 0)[0]
    return chosen


class VolumeExplanation:
    """Where a model looks in one volume, with methods to draw and save it.

    `gradient` is the (C, D, H, W) saliency, on disk. `evidence` is as in `Explanation`.
    """

    def __init__(
        self, title: str, volume: Volume, files: ScratchImages, evidence: Any, attends: bool
    ) -> None:
        self.title, self.evidence = title, None if evidence is None else evidence[0]
        self.gradient = files.gradient[0].view(np.ndarray)
        self._volume, self._maps = volume, {"saliency": in_memory(volume.path, self.gradient)}
        if evidence is not None:
            self._maps["attention" if attends else "activation"] = in_memory(volume.path, evidence)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the three planes through the strongest evidence, and each map over them."""
        size, spacing = self._volume.shape[1:], self._volume.spacing or (1, 1, 1)
        evidence = np.ones((1, 1, 1)) if self.evidence is None else self.evidence
        peak = np.unravel_index(evidence.argmax(), evidence.shape)
        figure = Figure((11, 10), layout="constrained")
        for axis, row in enumerate(figure.subplots(3, 1 + len(self._maps))):
            position = int((peak[axis] + 0.5) * size[axis] / evidence.shape[axis])
            down, across = np.delete(spacing, axis)
            grey = section(self._volume, axis, position)
            for axes in row:
                axes.imshow(grey, cmap="gray", aspect=down / across)
                axes.set_axis_off()
            row[0].set_title(f"{('slice', 'row', 'column')[axis]} {position}")
            for axes, (name, own) in zip(row[1:], self._maps.items(), strict=True):
                values = section(Resampled(own, size, nearest=False), axis, position)
                top = float(np.quantile(np.abs(values), 1 - SATURATED)) or 1.0
                signed = name == "activation"
                shown, colours = (values, "RdBu_r") if signed else (abs(values), "inferno")
                limits = -top * signed, top
                axes.imshow(shown, colours, aspect=down / across, alpha=0.6, clim=limits)
                axes.set_title(name)
        figure.suptitle(f"{self._volume.path.name}: {self.title}", parse_math=False)
        figure.savefig(path, dpi=110)

    def write_niftis(self, stem: str | os.PathLike[str]) -> list[Path]:
        """Save each map on the file's own grid, with its affine, as STEM_NAME.nii.gz."""
        paths, original = [], as_stored(self._volume)
        for name, own in self._maps.items():
            paths.append(path := Path(f"{os.fspath(stem)}_{name}.nii.gz"))
            pieces = map(_strongest, slabs(on_stored_grid(own, self._volume, nearest=False)))
            with replacing(path) as draft, draft.open("wb") as file:
                sized = map(np.abs, pieces) if name == "saliency" else pieces
                write_nifti(file, path, 1, np.dtype(np.float32), original, sized)
        return paths
