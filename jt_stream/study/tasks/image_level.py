"""What the tasks with one label for a whole image have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...analysis.thumbnails import overview
from ..data.labels import Item, Labels, by_patient
from ..data.preprocessing import Reader
from ..data.samples import Sample
from ..data.statistics import Infos
from ..encoders.spec import ModelSpec, is_user_model
from .base import Array, Configuration, Destinations, Task

VOLUME_MODEL = "resnet18_3d"
#: By default an epoch has at least this many steps.
LEAST_STEPS = 20
#: Measures mean little on fewer patients than these, in all or in one class.
LEAST_VALIDATING, LEAST_OF_A_CLASS = 20, 5


@dataclass(frozen=True)
class Prediction:
    """What a run predicts for one image or one bag."""

    #: A class, classes joined by ";", a number, or a risk from 0 to 1.
    label: str | float
    #: The probability of each class, or of surviving each interval. Empty for regression.
    probabilities: dict[str, float]
    #: The pooled features. An ensemble's are those of its folds, one after the other.
    embedding: NDArray[np.float32]
    #: For each fold, the logarithm of the item's weight in a bag.
    masses: tuple[float, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class ImageLevelTask(Task):
    """A task whose head gives a few *scores*. Its outcome is the `values` of those scores."""

    takes = ("head", "bag", "embeddings", "explain", "patches")

    @classmethod
    def defaults(cls, on_volumes: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {"head": "attention"}
        if given.get("freeze"):  # whose output is cached only for a sample that recurs
            defaults["augment"] = ()
        weights = given.get("weights", "none" if is_user_model(given.get("model", "")) else "any")
        if weights not in (None, "none") and given.get("freeze") != "all":
            # A head that is fast, or starts first, learns a small study by heart, and then leaves
            # the backbone no gradient from which to learn the sign itself.
            defaults |= {"lr": 3e-4, "head_lr": 3e-4, "warmup": 0}
        return defaults | ({"model": VOLUME_MODEL} if on_volumes else {})

    @classmethod
    def configured(
        cls, labels: Labels, infos: Infos, reader: Reader, settings: Any, given: Collection[str]
    ) -> Configuration:
        """Lengthen the epochs of a small study, and vary the stains of what may be tissue."""
        items, chosen = [item for item in labels.slides if item.row in infos], dict[str, Any]()
        steps = math.ceil(
            len(by_patient(items) if settings.bag == "patient" else items) / settings.batch
        )
        if "epochs" not in given and steps < 3 * LEAST_STEPS:  # of which over a third train
            chosen["epoch_steps"] = max(steps, LEAST_STEPS)
        is_rgb = all((info.shape[0], info.dtype) == (3, "uint8") for info in infos.values())
        if settings.augment and is_rgb and reader.noun != "scene":
            chosen["augment"] = *settings.augment, "stain"
        return Configuration(chosen)

    def doubt_about(self, validation: Sequence[Item]) -> str | None:
        first = [validation[group[0]].target for group in by_patient(validation)]
        rarest = np.sum(first, 0).min() if self.classes else len(first)
        if len(first) >= LEAST_VALIDATING and rarest >= LEAST_OF_A_CLASS:
            return None
        each = f", {rarest:.0f} of them in the rarest class" * bool(self.classes)
        return (
            f"Only {len(first)} case(s) validate{each}, so their measures and the choice of the "
            "best epoch are mostly chance. Judge the run by --folds, or by more test cases."
        )

    @property
    def value_names(self) -> Sequence[str]:
        """The names of the values, if they are probabilities."""
        return self.classes

    @property
    def outputs(self) -> int:
        return len(self.value_names) or 1

    @abstractmethod
    def loss(self, scores: Any, target: Array) -> Any:
        """Return the loss of one item or bag, from a Var of its `outputs` scores."""

    @abstractmethod
    def values(self, scores: Array) -> Array:
        """Turn scores into probabilities, or into the predicted number."""

    @abstractmethod
    def label(self, values: Array) -> str | float:
        """Return the predicted label for these values, as the table of predictions shows it."""

    def contrast(self, values: Array, chosen: int | None) -> tuple[Array, str]:
        """Return the weights of the scores whose sum `explain` maps for a class, and a title."""
        return np.ones(self.outputs), f"{self.label(values):.4g}"

    def learner(self, spec: ModelSpec) -> Any:
        from ..learners.pooled import PoolingLearner  # starts Jittor

        return PoolingLearner(spec, self)

    def prediction(self, values: Array, embedding: Any, masses: Sequence[float]) -> Prediction:
        probabilities = dict(zip(self.value_names, values.tolist(), strict=False))
        return Prediction(self.label(values), probabilities, embedding, tuple(masses))

    def outcome(self, prediction: Prediction, sample: Sample | None = None) -> Array:
        return np.array(list(prediction.probabilities.values()) or [float(prediction.label)])

    def pooled(self, outcomes: Array) -> Array:
        return np.asarray(outcomes.mean(0))

    def outcome_cells(self, outcome: Array) -> dict[str, Any]:
        return dict(zip(self.headings, [self.label(outcome), *outcome.tolist()], strict=False))

    def thumbnail(self, prediction: Prediction, sample: Sample) -> NDArray[np.uint8]:
        return overview(sample.open())

    def destinations(
        self, run: Path, out: Path | None, names: Sequence[str], suffix: str, probabilities: bool
    ) -> Destinations:
        return Destinations(out or run / "predictions.csv", [()] * len(names))

    @property
    def headings(self) -> list[str]:
        return ["prediction", *(f"p_{name}" for name in self.value_names)]

    def write(self, prediction: Prediction, maps: Sequence[Path]) -> list[Any]:
        return [prediction.label, *prediction.probabilities.values()]


def softplus(x: Any) -> Any:
    """Return log(1 + exp(x)) of a Var, in a form that neither overflows nor has a kink at 0."""
    top = x.maximum(0).stop_grad()
    return top + ((-top).exp() + (x - top).exp()).log()


def constant(like: Any, values: Any) -> Any:
    """Return numbers as a Var without gradient, in the dtype of the Var `like`."""
    from ...ops.function import from_numpy  # Jittor runs by now

    return from_numpy(np.atleast_1d(values), str(like.dtype)).stop_grad()
