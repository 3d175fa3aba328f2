"""`DenseEncoder`: a streamed network whose output is as large as its input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt
from jittor import nn

from ...images.opened import Opened
from ...images.regions.gaps import complete
from ...models.catalogue import create
from ...models.decoder import levels_of
from ...ops.layers_nd import Upsample
from ...stream.module import Stream
from ...stream.plan.mask import Mask
from ..data.samples import Sample
from .base import Readout
from .spec import DECODED, LAYOUT, UNETS, VOLUME_UNETS, ModelSpec, is_user_model
from .streamed import StreamedEncoder

#: By `ndim`: a user's network gets sides that are multiples of this, as most U-Nets need.
MULTIPLES = {2: 32, 3: 16}


class DenseEncoder(StreamedEncoder):
    """Gives a decoder the levels of a backbone, or else gives a whole network's class scores."""

    def __init__(self, spec: ModelSpec, classes: Sequence[str]) -> None:
        if not (spec.model in (*DECODED, *UNETS) or is_user_model(spec.model)):
            raise ValueError(
                f"{spec.model} does not segment. Choose from {', '.join(DECODED)}; "
                f"{', '.join(UNETS)}; or FILE.py:NAME."
            )
        self.needs_decoder, self._count = spec.model in DECODED, len(classes)
        self._writers: dict[Readout, Stream] = {}
        super().__init__(spec)
        is_whole = spec.model in VOLUME_UNETS  # whose weights may have set their layout
        self.config[LAYOUT] = self.backbone.layout if is_whole else spec.layout
        if is_user_model(spec.model):
            shape, wanted = self._probe(self._scores), (self._count, *[1] * (self._count == 2))
            if len(shape) != len(self._probe_shape) or shape[1] not in wanted:
                raise ValueError(
                    f"{spec.model} gives {shape} for an input of {self._probe_shape}. It must give "
                    f"a map with {self._count} band(s), one for each of: {', '.join(classes)}"
                )

    def _named_model(self) -> jt.Module:
        if self.needs_decoder:
            return super()._named_model()
        model, weights, _, channels, *_ = self.spec
        sizes = {"num_classes": self._count, "in_channels": channels}
        return create(model, weights, new_head=True, **sizes, **self.spec.layout)

    def _scores(self, x: jt.Var) -> Any:
        """Return the main output of a user's network, which may have auxiliary ones after it."""
        y = self.backbone(x)
        if isinstance(y, dict) and "out" in y:  # as torchvision names it
            return y["out"]
        y = y[0] if isinstance(y, list | tuple) else y
        return y[:, 0] if getattr(y, "ndim", 0) == x.ndim + 1 else y  # as MONAI's DynUNet stacks

    def _features(self, x: jt.Var) -> Any:
        if self.needs_decoder:
            return levels_of(self.backbone, x)
        if not is_user_model(self.spec.model):
            return self.backbone(x)
        size = tuple(x.shape)[2:]
        added = [-n % MULTIPLES[len(size)] for n in size]
        padded = nn.pad(x, [side for n in added[::-1] for side in (0, n)]) if any(added) else x
        scores = self._scores(padded)
        if scores.shape[2:] != padded.shape[2:]:
            mode = "bilinear" if len(size) == 2 else "trilinear"
            scores = Upsample(tuple(padded.shape)[2:], mode=mode)(scores)
        if any(added):
            scores = scores[(slice(None), slice(None), *map(slice, size))]
        return jt.concat([scores * 0, scores], 1) if scores.shape[1] < self._count else scores

    def loss(self, sample: Sample, labels: Opened, function: Any, mask: Mask | None) -> Any:
        """Return `function(readout, labels)` for a sample, with neither map whole in memory."""
        image = sample.image(self._mean)
        return self._stream(image, target=complete(labels), loss=function, mask=mask)

    def write(self, sample: Sample, readout: Readout, out: Any) -> Any:
        """Write a readout's maps to `out`, and return its results."""
        if readout not in self._writers:
            self._writers[readout] = self._stream_with(readout)
        return self._writers[readout](sample.image(self._mean), out=out, mask=sample.mask)
