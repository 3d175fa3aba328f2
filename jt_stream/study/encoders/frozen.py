"""`FrozenEncoder`: a streamed backbone whose frozen stages run once for each sample."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
import scipy
from numpy.typing import NDArray

from ...models.stages import Layers
from ...ops.function import from_numpy
from ...ops.threads import inferring
from ...stream.module import Stream
from ...stream.plan.mask import Mask
from ..data.samples import Sample
from .cache import FeatureCache
from .spec import is_user_model
from .streamed import ModelFunction, StreamedEncoder

#: A head on cached features takes tiles this wide, with this many values for each pixel of the
#: backbone's tile, as a stem's map has. At the backbone's own tile it takes twice as long.
HEAD_WIDTH, HEAD_VALUES = 256, 16


class FrozenEncoder(StreamedEncoder):
    """Caches the output of the frozen stages on disk, and streams the later ones over it."""

    @functools.cached_property
    def _caches_embedding(self) -> bool:
        """Whether nothing learns before the embedding, which is then all that need be kept."""
        return self.spec.freeze == "all" and self._model.head.attention is None

    def _frozen_part(self, x: jt.Var) -> Any:
        return self._features(x) if self.spec.freeze == "all" else _chain(self._frozen_layers, x)

    def _later_part(self, x: jt.Var) -> Any:
        return self._readout(_chain(self._later_layers or (), x))

    @functools.cached_property
    def _cache(self) -> FeatureCache | None:
        if not self._cache_spec or self._later_layers is None:
            return None

        def cached_part(x: jt.Var) -> Any:
            y = self._frozen_part(x)
            return self._readout(y) if self._caches_embedding else y

        graph = Stream(ModelFunction(self._model, cached_part)).plan(self._probe_shape).graph
        name, normalisation = self.spec.model, (list(self._mean), list(self._std))
        source = is_user_model(name) and Path(name.rpartition(":")[0]).read_bytes()
        facts = str(graph), source, self.config, *normalisation, self.resources["dtype"]
        weights = (p.numpy() for module in self.frozen for p in module.parameters())
        return FeatureCache(self._cache_spec, weights, facts)

    @functools.cached_property
    def _halves(self) -> tuple[Stream, Stream]:
        """The frozen part's stream, and the later part's, whose tile counts cached positions."""
        frozen = self._stream_of(self._frozen_part)
        plan = frozen.plan(self._probe_shape)
        tile = self.resources["tile"] or plan.tile
        sides = np.maximum(np.floor_divide(tile, plan.stride), 1).astype(int).tolist()
        if not self._later_layers and len(sides) == 2:
            area = HEAD_VALUES * np.broadcast_to(tile, 2).prod() // plan.output_shape[1]
            sides = [max(int(area) // HEAD_WIDTH, 1), HEAD_WIDTH]
        later = ModelFunction(self._model, self._later_part)
        return frozen, Stream(later, **self.resources | {"tile": sides})

    def _fill_cache(self, cache: FeatureCache, sample: Sample) -> None:
        if self._caches_embedding:
            values = np.hstack([part.numpy() for part in super().encode(sample).values()])
            cache.write(sample, values.shape, lambda array: array.__setitem__(..., values))
            return
        image, mask = sample.image(self._mean), sample.mask
        frozen, shape = self._halves[0], (1, *image.shape)
        plan = frozen.plan(shape)
        if len(plan.output_shape) != len(shape):
            return
        if mask and self._later_layers:
            # Later stages read a margin around the mask, which no statistic may count.
            if plan.phases > 1:
                return
            whole = self._stream.plan(shape)
            mask = _dilated(mask, np.add(whole.receptive_field, whole.stride) / shape[2:])
        cache.write(sample, plan.output_shape, lambda array: frozen(image, out=array, mask=mask))

    def encode(self, sample: Sample) -> Any:
        cached = cache.read(sample) if (cache := self._cache) else None
        if cache and cached is None and cache.takes(sample):
            with inferring():
                self._fill_cache(cache, sample)
            cached = cache.read(sample)
        if cached is None:
            return super().encode(sample)
        if not self._caches_embedding:
            return self._halves[1](cached, mask=sample.mask)
        if not self.spec.bagged:
            return {"embedding": constant(cached)}
        return {"embedding": constant(cached[:, :-1]), "mass": constant(cached[:, -1:])}


def constant(array: NDArray[Any]) -> jt.Var:
    """Copy an array to a float32 Var that takes no gradient."""
    return from_numpy(np.array(array), "float32").stop_grad()


def _chain(layers: Layers, x: jt.Var) -> jt.Var:
    return functools.reduce(lambda y, layer: layer(y), layers, x)


def _dilated(mask: Mask, shares: NDArray[np.float64]) -> Mask:
    """Grow a mask along each axis by a share of that axis's length."""
    reach = np.ceil(np.minimum(shares, 1) * mask.pixels.shape).astype(int) + 1
    return Mask(scipy.ndimage.maximum_filter(mask.pixels, 2 * reach + 1, mode="constant"))
