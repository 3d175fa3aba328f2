"""Finds a patch encoder on the Hugging Face Hub, in a folder or in the user's file."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any, NamedTuple

from ...models.config import IMAGENET_MEAN, IMAGENET_STD
from ...models.own import build_from_file
from ...models.weights import download_repository
from ...ops.foreign import is_pytorch_module
from ...torch.backbones import seeded
from ...torch.encoder_folders import Encoder
from ...torch.tuning import Tuned, digest_of, from_folder
from .spec import REVISION, ModelSpec, is_user_model, tuned_after


class Source(NamedTuple):
    tuned: Tuned
    #: The folder that it was loaded from, or None for the user's own.
    folder: Path | None
    revision: str


#: The encoders in use, so that an ensemble holds one.
_LOADED = weakref.WeakKeyDictionary[Tuned, tuple[Any, Path | None, str]]()


def source_of(spec: ModelSpec, shared: bool = True) -> Source:
    """Load a run's encoder at the revision that the run has recorded, or else at the latest."""
    wanted, key = spec.config.get(REVISION), (spec.model, spec.patch_size, spec.lora, spec.freeze)
    for tuned, (own, folder, revision) in _LOADED.items() if shared else ():
        if (own, revision) == (key, wanted):
            return Source(tuned, folder, revision)
    folder, commit = None, None
    if is_user_model(spec.model):
        encoder = _own(spec)
    else:
        if not (folder := Path(spec.model)).is_absolute():
            commit = (folder := download_repository(spec.model, wanted)).name
        elif not folder.is_dir():
            raise FileNotFoundError(
                f"there is no folder {folder}. Name the encoder's with --model."
            )
        encoder = from_folder(folder, spec.model, spec.patch_size)
    if (revision := commit or digest_of(encoder, folder)) != (wanted or revision):
        raise ValueError(
            f"{spec.model} has other weights or settings than when the run was started, and "
            "checkpoints hold only what learns. Restore them."
        )
    tuned = Tuned(encoder, spec.lora, tuned_after(spec.lora, spec.freeze))
    if shared:
        _LOADED[tuned] = key, folder, revision
    return Source(tuned, folder, revision)


def _own(spec: ModelSpec) -> Encoder:
    with seeded(0):  # weights that it leaves random must come out the same in every command
        network = build_from_file(spec.model)
    if not is_pytorch_module(network):
        raise ValueError(f"{spec.model} must be a PyTorch module, to go with --patch-size")
    stated = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} | getattr(network, "pretrained_cfg", {})
    mean, std = (getattr(network, name, stated[name]) for name in ("mean", "std"))
    assert spec.patch_size
    return Encoder(network, spec.patch_size, mean, std).float().eval()
