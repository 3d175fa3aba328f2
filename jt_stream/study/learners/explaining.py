"""Maps the parts of an image that support a `PoolingLearner`'s prediction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...analysis.heatmap import Explanation, ScratchImages
from ...analysis.volume_maps import VolumeExplanation
from ...images.volumes.base import Volume
from ..data.samples import Sample
from .pooled import PoolingLearner


def explain(
    ensemble: Sequence[PoolingLearner], sample: Sample, chosen: int | None, scratch: str
) -> Explanation | VolumeExplanation:
    """Explain the class at `chosen`, or else the likeliest. An ensemble's maps are averaged."""
    task, image, attends = ensemble[0].task, sample.open(), bool(ensemble[0].model.head.attention)
    files, maps = ScratchImages(image, scratch, ensemble[0].encoder.has_saliency), []
    # One model's prediction comes with its forward pass.
    known = [PoolingLearner.predict(ensemble, sample, False)] if len(ensemble) > 1 else []
    contrasts = []
    for learner in ensemble:

        def score(result: dict[str, Any], learner: PoolingLearner = learner) -> jt.Var:
            if not known:
                known.append(PoolingLearner.prediction_of(ensemble, [[result]], sample.item.name))
            contrasts.append(task.contrast(task.outcome(known[0]), chosen))
            weights = contrasts[0][0]
            if "map" in result:
                values = learner.encoder.on_image(sample, result["map"].numpy()[0])
                maps.append(_evidence(values, None if attends else weights))
            shares = jt.array(weights[None] / len(ensemble), "float32")
            return learner.model.head(result["embedding"]) * shares

        readout = functools.partial(learner.model.head.pool, mapped=True)
        learner.encoder.add_saliency(sample, readout, score, files.gradient)
    evidence, title = np.mean(maps, 0) if maps else None, contrasts[0][1]
    if isinstance(image, Volume):
        return VolumeExplanation(title, image, files, evidence, attends)
    return Explanation(title, image, files, evidence, attends)


def _evidence(maps: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[np.float32]:
    """Return attention relative to the strongest or, with `weights`, a sum of activations."""
    if weights is not None:
        return np.tensordot(weights, np.nan_to_num(maps), 1)[None].astype(np.float32)
    return np.asarray(np.nan_to_num(np.exp(maps - np.nanmax(maps))), np.float32)
