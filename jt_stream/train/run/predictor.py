"""A trained run, applied to new slides."""

from __future__ import annotations

import copy
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...analysis.heatmap import Explanation, ScratchImages
from ...analysis.saliency import saliency
from ...analysis.volume_maps import VolumeExplanation
from ...images.opened import Opened
from ...images.volumes.base import Volume
from ...models.config import Config
from ...stream.module import Stream
from ...stream.plan.mask import Mask
from ...stream.plan.regions import Region
from ...stream.storage.masks import mask_from
from ..data.preprocessing import open_mask
from ..tasks.classifier import Classifier
from .folder import BEST, LAST, Folder

Pathlike = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    #: A class, classes joined by ";", or a number.
    label: str | float
    #: The probability of each class. Empty for regression.
    probabilities: dict[str, float]
    embedding: NDArray[np.float32]


class Predictor:
    """The model of the run in a folder, from its "best" or "last" checkpoint.

    Slides are brought to the run's resolution. `memory`, `tile` and `scratch` are as for `Stream`.
    """

    def __init__(
        self,
        run: Pathlike,
        checkpoint: str = "best",
        *,
        memory: str | int | None = None,
        tile: int | None = None,
        scratch: Pathlike | None = None,
    ) -> None:
        if checkpoint not in ("best", "last"):
            raise ValueError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}")
        folder, name = Folder(run), BEST if checkpoint == "best" else LAST
        description = folder.description()
        if not folder.has(name):
            raise FileNotFoundError(f"{folder.path} has no {name} yet. Let it finish an epoch.")
        settings, self._intake = description.settings, description.intake
        self._objective, self._attends = description.objective, settings.head == "attention"
        self.classes = tuple(self._objective.classes)
        self._mask, self._choices = settings.mask, settings.choices
        #: Whether masks from files were used that a new slide does not get by itself.
        self.trained_with_masks = not self._mask and any(mask for *_, mask in description.slides)
        config = Config(**description.backbone)
        model = Classifier(
            settings.model, config, self._intake.channels, settings.head, self._objective.outputs
        )
        model.restore(folder.load(name)[0])
        model.set_live_norms(False)
        self._scratch = os.fspath(scratch or tempfile.gettempdir())
        common: dict[str, Any] = {
            "memory": memory,
            "tile": tile,
            "scratch": scratch,
            "dtype": settings.dtype,
        }
        common |= {"mean": self._intake.mean, "std": self._intake.std}
        mapped = copy.copy(model)
        mapped.mapped = True
        self._plain, self._mapped = Stream(model, **common), Stream(mapped, **common)

    def _open(self, path: Pathlike, mask: Pathlike | None) -> tuple[Opened, Opened | None]:
        image = self._intake.open(Path(path), self._choices)
        source = self._mask if mask is None else os.fspath(mask)
        return image, open_mask(source, image, self._choices.orient)

    def predict(self, path: Pathlike, mask: Pathlike | None = None) -> Prediction:
        """`mask` is a file or "tissue", and by default as in training."""
        image, region = self._open(path, mask)
        with jt.no_grad():
            return self._prediction(path, self._plain(image, mask=region))

    def _prediction(self, path: Pathlike, result: dict[str, Any]) -> Prediction:
        scores = result["scores"].numpy()[0].astype(float)
        if not np.isfinite(scores).all():
            raise ValueError(f"the scores of {path} are not finite. Look for NaN in the image.")
        values = self._objective.values(scores)
        probabilities = dict(zip(self.classes, values.tolist(), strict=False))
        return Prediction(
            self._objective.label(values), probabilities, result["embedding"].numpy()[0]
        )

    def explain(
        self, path: Pathlike, label: str | None = None, mask: Pathlike | None = None
    ) -> Explanation | VolumeExplanation:
        """Where the slide speaks for the class `label`, by default the likeliest."""
        folded = [name.casefold() for name in self.classes]
        if label is not None and label.casefold() not in folded:
            raise ValueError(
                f"this run has no class {label!r}. It has: {', '.join(self.classes) or 'none'}"
            )
        image, region = self._open(path, mask)
        files = ScratchImages(image, self._scratch)
        found: dict[str, Any] = {}

        def score(result: dict[str, Any]) -> jt.Var:
            prediction, scores = self._prediction(path, result), result["scores"].numpy()[0]
            chosen = int(scores.argmax()) if label is None else folded.index(label.casefold())
            # A class is only ever likely against the others.
            weights = np.eye(len(scores))[chosen] - (self._objective.task == "classes") / len(
                scores
            )
            evidence = self._evidence(result, weights, mask_from(region, image) if region else None)
            found.update(prediction=prediction, chosen=chosen, evidence=evidence)
            return result["scores"] * jt.array(weights[None], "float32")

        saliency(self._mapped, image, score, out=files.gradient, mask=region)
        prediction, evidence = found["prediction"], found["evidence"]
        if self.classes:
            name = self.classes[found["chosen"]]
            title = f"{name}, probability {prediction.probabilities[name]:.3f}"
        else:
            title = f"{prediction.label:.4g}"
        if isinstance(image, Volume):
            return VolumeExplanation(title, image, files, evidence, self._attends)
        return Explanation(title, image, files, evidence, self._attends)

    def _evidence(
        self, result: dict[str, Any], weights: NDArray[Any], mask: Mask | None
    ) -> NDArray[np.float32]:
        maps = result["map"].numpy()[0]
        if self._attends:
            size = maps.shape[1:]
            whole = Region.at([0] * len(size), size)
            maps = np.where(mask.kept(size, whole) if mask else True, maps, -np.inf)
            return np.exp(maps - maps.max()).astype(np.float32)
        return np.tensordot(weights, maps, 1)[None].astype(np.float32)
