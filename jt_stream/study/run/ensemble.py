"""The models of a trained run or of its folds, loaded and ready to predict."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...images.features import write_features
from ..data.samples import Sample
from .runs import Run


class Ensemble:
    """Loads all members, or those `chosen`. `resources` are the memory, tile and scratch."""

    def __init__(
        self, run: Run, resources: Mapping[str, Any], chosen: Sequence[int] | None = None
    ) -> None:
        self.scratch = os.fspath(resources.get("scratch") or tempfile.gettempdir())
        self._learners: list[Any] = []
        self._task: Any = run.task
        for folder, description in [run.members[i] for i in chosen] if chosen else run.members:
            settings, given = description.settings, description.preprocessing
            learner = description.task.learner(description.model_spec(run.model))
            learner.restore(folder.load(run.checkpoint)[0])
            cache = description.cache(Path(settings.cache or run.folder.path / "cache"), False)
            learner.bind(given.mean, given.std, cache, dtype=settings.dtype, **resources)
            self._learners.append(learner)

    def predict(self, sample: Sample, probabilities: bool = False) -> Any:
        return self._learners[0].predict(self._learners, sample, probabilities)

    def write_features(self, sample: Sample, path: Path) -> None:
        """Write each patch's features. Those of folds that differ come one after the other."""
        found = [learner.encoder.patch_features(sample) for learner in self._learners]
        first, positions, size = found[0]
        others = [own for own, _, _ in found[1:] if not np.array_equal(own, first)]
        image: Any = sample.open()
        write_features(path, np.hstack([first, *others]), positions, size, image)

    def pool(self, predictions: Sequence[Any]) -> Any:
        """Return one prediction for a bag, from the predictions for its items."""
        return self._learners[0].pool(self._learners, predictions)

    def patient_outcome(self, predictions: Sequence[Any], outcomes: Sequence[Any]) -> Any:
        """Return a patient's outcome: that of their bag, or else their items' outcomes pooled."""
        if self._learners[0].spec.bagged:
            return self._task.outcome(self.pool(predictions))
        return self._task.pooled(np.array(outcomes))

    def explain(self, sample: Sample, chosen: int | None) -> Any:
        from ..learners.explaining import explain  # needs Matplotlib, which is slow to import

        return explain(self._learners, sample, chosen, self.scratch)
