"""`Predictor`: applies a trained run to new images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...images.files.atomic import require_place
from ...images.writers.maps import require_writable
from ..data.labels import unlisted_item
from ..data.samples import Sample
from .ensemble import Ensemble
from .runs import Pathlike, open_run

#: One file, or the files of a scene's bands.
Files = Pathlike | Sequence[Pathlike]


class Predictor:
    """Applies a run's "best" or "last" checkpoint, or the ensemble of its folds, to new images.

    Images are brought to the run's resolution. `memory`, `tile` and `scratch` are as for `Stream`.
    `model` is FILE.py:NAME, for a run that was trained with your own. `any_band_names` accepts
    scenes whose bands have other names than the run's.
    """

    def __init__(
        self,
        run: Pathlike,
        checkpoint: str = "best",
        *,
        memory: str | int | None = None,
        tile: int | None = None,
        scratch: Pathlike | None = None,
        model: str | None = None,
        any_band_names: bool = False,
    ) -> None:
        self._run = open_run(run, checkpoint, model, any_band_names)
        self.classes = tuple(self._run.task.classes)
        #: Whether training used mask files, which a new image does not get by itself.
        self.trained_with_masks = self._run.was_masked_by_files
        self._ensemble = Ensemble(self._run, {"memory": memory, "tile": tile, "scratch": scratch})

    def _sample(self, path: Files, mask: Pathlike | None, mpp: float | None) -> Sample:
        files = [path] if isinstance(path, str | os.PathLike) else path
        return self._run.sample(unlisted_item(*map(Path, files), mpp=mpp), mask)

    def predict(
        self,
        path: Files,
        mask: Pathlike | None = None,
        *,
        mpp: float | None = None,
        out: Pathlike | None = None,
        probabilities: bool = False,
    ) -> Any:
        """Predict one image's label, or its segmentation.

        `mask` is a file or "tissue", by default as in training. `mpp` is for a file that states
        none. A segmentation is also written to `out`, and keeps its `probabilities` if asked.
        """
        sample = self._sample(path, mask, mpp)
        if out is not None:
            self._run.task.require("out")
            require_place(Path(out), *sample.item.files, *self._run.own_files)
            require_writable(Path(out), sample.open())
        prediction = self._ensemble.predict(sample, probabilities)
        if out is not None:
            prediction.write(out)
        return prediction

    def pool(self, predictions: Sequence[Any]) -> Any:
        """Combine the predictions for a patient's images into one, in a run with bag="patient"."""
        if self._run.description.settings.bag != "patient" or not predictions:
            raise ValueError(
                "pool takes one prediction or more, of a run trained with --bag patient"
            )
        return self._ensemble.pool(predictions)

    def explain(
        self,
        path: Files,
        label: str | None = None,
        mask: Pathlike | None = None,
        *,
        mpp: float | None = None,
    ) -> Any:
        """Map the parts of an image that support the class `label`, by default the likeliest."""
        chosen = self._run.explained_class(label)
        return self._ensemble.explain(self._sample(path, mask, mpp), chosen)
