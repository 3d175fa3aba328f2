"""`PoolingLearner`: an encoder, and a head that pools its features over an item or a bag."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...ops.threads import inferring
from ..data.samples import Sample
from ..encoders.catalogue import encoder_for
from ..encoders.frozen import constant
from ..encoders.spec import ModelSpec
from .base import Learner
from .head import Head


class PoolingLearner(Learner):
    """Predicts one label for an item or a bag. `task` is an `ImageLevelTask`."""

    def __init__(self, spec: ModelSpec, task: Any) -> None:
        self.task, encoder = task, encoder_for(spec)
        features, is_map = encoder.feature_shape()
        super().__init__(spec, encoder, Head(spec.head if is_map else None, features, task.outputs))

    def _readout(self, features: jt.Var) -> dict[str, Any]:
        return self.model.head.pool(features, self.spec.bagged)

    def _scores(self, items: Sequence[dict[str, Any]]) -> jt.Var:
        return self.model.head(self.model.head.merge(items)).reshape([-1])

    def _values(self, scores: jt.Var) -> NDArray[np.float64]:
        """Return the task's values for these scores, or all NaN if any score is not finite."""
        numbers = scores.numpy().astype(float)
        return self.task.values(numbers) if np.isfinite(numbers).all() else numbers * np.nan

    def assess(self, case: Sequence[Sample]) -> tuple[jt.Var, NDArray[np.float64]]:
        scores = self._scores(list(map(self.encoder.encode, case)))
        return self.task.loss(scores, np.array(case[0].item.target)), self._values(scores)

    @classmethod
    def predict(cls, ensemble: Sequence[Self], sample: Sample, probabilities: bool) -> Any:
        with inferring():
            bags = [[member.encoder.encode(sample)] for member in ensemble]
            return cls.prediction_of(ensemble, bags, sample.item.name)

    @classmethod
    def pool(cls, ensemble: Sequence[Self], predictions: Sequence[Any]) -> Any:
        """Return one prediction for a bag, from the predictions for its items."""
        bags: list[list[dict[str, Any]]] = [[] for _ in ensemble]
        for prediction in predictions:
            embeddings = prediction.embedding.reshape(len(ensemble), 1, -1)
            for bag, embedding, mass in zip(bags, embeddings, prediction.masses, strict=True):
                bag.append({"embedding": constant(embedding), "mass": constant(np.array([[mass]]))})
        with inferring():
            return cls.prediction_of(ensemble, bags, "the bag")

    @classmethod
    def prediction_of(
        cls, ensemble: Sequence[Self], bags: Sequence[Sequence[dict[str, Any]]], name: str
    ) -> Any:
        """Average an ensemble's predictions. `bags` has each member's pooling of each item."""
        pairs = list(zip(ensemble, bags, strict=True))
        values = np.mean([member._values(member._scores(bag)) for member, bag in pairs], 0)
        if not np.isfinite(values).all():
            raise ValueError(f"the scores of {name} are not finite. Look for NaN in the image.")
        embedding = np.concatenate(
            [member.model.head.merge(bag).numpy()[0] for member, bag in pairs]
        )
        weighed = [[item["mass"].item() for item in bag] for bag in bags if "mass" in bag[0]]
        masses = [float(np.logaddexp.reduce(logarithms)) for logarithms in weighed]
        return ensemble[0].task.prediction(values, embedding, masses)
