"""The models of a trained run or of its folds, loaded and ready to predict."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.samples import Sample
from .runs import Run


class Ensemble:
    """`resources` are the `memory`, `tile` and `scratch` of `Stream`. `chosen` picks members."""

    def __init__(
        self, run: Run, resources: Mapping[str, Any], chosen: Sequence[int] | None = None
    ) -> None:
        self.scratch = os.fspath(resources.get("scratch") or tempfile.gettempdir())
        self._learners: list[Any] = []
        for folder, description in [run.members[i] for i in chosen] if chosen else run.members:
            learner, settings = (
                description.task.learner(description.model_spec(run.model)),
                description.settings,
            )
            learner.restore(folder.load(run.checkpoint)[0])
            cache = description.cache(Path(settings.cache or run.folder.path / "cache"), False)
            preprocessing = description.preprocessing
            learner.bind(
                preprocessing.mean, preprocessing.std, cache, dtype=settings.dtype, **resources
            )
            self._learners.append(learner)

    def predict(self, sample: Sample, probabilities: bool = False) -> Any:
        return self._learners[0].predict(self._learners, sample, probabilities)

    def pool(self, predictions: Sequence[Any]) -> Any:
        """For a bag, from the predictions for its items."""
        return self._learners[0].pool(self._learners, predictions)

    def explain(self, sample: Sample, chosen: int | None) -> Any:
        from ..learners.explaining import explain  # needs Matplotlib, which is slow to import

        return explain(self._learners, sample, chosen, self.scratch)
