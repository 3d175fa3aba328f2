"""Chooses the encoder for a task that has one label for each item."""

from __future__ import annotations

from .base import Encoder
from .frozen import FrozenEncoder
from .spec import STORED, ModelSpec, is_patch_encoder
from .stored import StoredEncoder
from .streamed import StreamedEncoder


def encoder_for(spec: ModelSpec) -> Encoder:
    if spec.model == STORED:
        return StoredEncoder(spec)
    if is_patch_encoder(spec.model, spec.patch_size):
        from .patches import PatchEncoder  # needs PyTorch

        return PatchEncoder(spec)
    return FrozenEncoder(spec) if spec.freeze else StreamedEncoder(spec)
