"""`PatchEncoder`: a pretrained encoder that sees each patch alone, frozen or fine-tuned."""

from __future__ import annotations

import dataclasses
import math
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.features import Layout
from ...images.opened import Opened, read_middle
from ...ops.function import from_numpy, trainable
from ...ops.threads import TURN, grad_is_off, inferring
from ...patches.grid import positions_in
from ...patches.sweep import COPIES, WORKING
from ..data.fingerprints import fingerprint
from ..data.samples import Sample
from .base import Model, Readout, StepPlan
from .cache import FeatureCache
from .sources import source_of
from .spec import REVISION, CacheSpec, ModelSpec, is_user_model
from .stored import StoredEncoder

#: The features of the samples in use, by what computed them, so that frozen folds share them.
_COMPUTED = weakref.WeakKeyDictionary[Sample, dict[Any, NDArray[Any]]]()


class PatchEncoder(StoredEncoder):
    """Its backbone has a Var for each tensor that learns. Until one has changed, it caches."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        if spec.channels != 3:
            raise ValueError(
                f"{spec.model} takes RGB, and the images have {spec.channels} channel(s)"
            )
        self._tuned, _, revision = source_of(spec)
        encoder, self._width = self._tuned.encoder, self._tuned.features
        self._size, self.normalisation = encoder.size, (encoder.mean, encoder.std)
        self.config = {REVISION: revision, "patch_size": encoder.size}
        file, _, name = spec.model.rpartition(":")
        self._code = is_user_model(spec.model) and (fingerprint(Path(file)), name)
        self._variables = {n: from_numpy(own, "float32") for n, own in self._tuned.initial.items()}
        vars(self.backbone).update(self._variables)

    def bind(self, model: Model, readout: Readout, cache: CacheSpec | None, **options: Any) -> None:
        super().bind(model, readout, cache, **options)
        self._mean, self._dtype, self._options = options["mean"], options["dtype"], options
        self._use_batch(options["tile"])
        self._facts = self.config, self._code, list(self._mean), list(options["std"]), self._dtype
        self._cache = cache and FeatureCache(cache, (), self._facts)

    def _use_batch(self, batch: int | None) -> None:
        settings = (self._options[name] for name in ("memory", "mean", "std"))
        self._patches = self._tuned.patches(batch, *settings)

    def reserve(self, shape: tuple[int, ...], held: int, share: float) -> int | list[int]:
        self._use_batch(batch := self._patches.plan(held=held).batch)
        return batch

    def _embed(self, image: Any, mask: Any, learns: bool) -> jt.Var:
        variables = list(self._variables.values()) * learns
        with TURN:  # other runs' predictors may share the module
            self._tuned.load({name: own.numpy() for name, own in self._variables.items()})
            return self._tuned.embed(self._patches, image, mask, self._dtype, variables)

    def _features(self, sample: Sample) -> Any:
        if not grad_is_off() and any(map(trainable, self._variables.values())):
            return self._embed(sample.image(self._mean), sample.mask, learns=True)
        if self._variables and sample.augmentation:  # the head warms up on cached features
            sample = dataclasses.replace(sample, augmentation=None)
        pairs = zip(self._variables.values(), self._tuned.initial.values(), strict=True)
        is_pretrained = all(np.array_equal(own.numpy(), initial) for own, initial in pairs)
        cache, known = is_pretrained and self._cache, _COMPUTED.setdefault(sample, {})
        if (key := repr(self._facts) if is_pretrained else id(self)) not in known:
            values = cache.read(sample) if cache else None
            if values is None:
                values = self._embed(sample.image(self._mean), sample.mask, learns=False).numpy()
                if cache and cache.takes(sample):
                    cache.write(sample, values.shape, lambda array: array.__setitem__(..., values))
            known[key] = values
        return known[key]

    def _positions(self, sample: Sample) -> NDArray[Any]:
        return positions_in(sample.size, self._size, sample.mask)

    def on_image(self, sample: Sample, values: NDArray[Any]) -> NDArray[Any]:
        return Layout(self._positions(sample), self._size, sample.size).painted(values[:, 0])

    def patch_features(self, sample: Sample) -> tuple[NDArray[Any], NDArray[Any], int]:
        with inferring():
            return self._features(sample)[0, :, 0].T, self._positions(sample), self._size

    def plan(self, image: Opened, size: Sequence[int]) -> StepPlan:
        batch, batch_bytes, _ = self._patches.plan()
        learned = sum(own.nbytes for own in self._tuned.initial.values())
        count = len(positions_in(size, self._size, None))
        summary = (
            f"{'patches':<17}{count:,} of {self._size} pixels, {batch} at a time, with no mask"
        )
        edges = [np.arange(self._size, n, self._size) for n in size]
        return StepPlan(summary, WORKING * batch_bytes + COPIES * learned, edges)

    def time_step(self, image: Opened) -> tuple[float, float]:
        pixels, times = read_middle(image, 3 * self._size)[None], []
        for learns in (False, False, True)[: 2 + bool(self._variables)]:
            start, result = time.perf_counter(), self._embed(pixels, None, learns)
            jt.sync(jt.grad(result.sum(), list(self._variables.values())) if learns else [result])
            times.append((time.perf_counter() - start) * math.prod(image.shape) / pixels.size)
        return times[1], sum(times[1:])
