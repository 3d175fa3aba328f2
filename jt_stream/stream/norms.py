"""Norms that stay on their running statistics."""

from __future__ import annotations

from typing import TypeVar

import jittor as jt

from ..ops.retrofit import retrofit

Model = TypeVar("Model", bound=jt.Module)


def freeze_norm_stats(module: Model) -> Model:
    """Put every BatchNorm of the module on its running statistics for good, and return the module.

    Unlike `module.eval()`, this leaves scale and shift trainable, and `train()` does not undo it.
    """
    retrofit(module, FrozenBatchNorm)
    return module


class FrozenBatchNorm(jt.nn.BatchNorm):
    """A BatchNorm that uses its running statistics in every mode."""

    @property
    def is_train(self) -> bool:
        return False

    @is_train.setter
    def is_train(self, value: bool) -> None:
        """Ignore the mode that `train()` and `eval()` set on every layer."""
