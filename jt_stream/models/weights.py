"""Reads weights from the Hugging Face Hub or the disk, and loads all of them or none."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jittor as jt
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..ops.foreign import Foreign
from ..ops.function import from_numpy
from ..text import listed

FILE, CONFIG = "model.safetensors", "config.json"
#: The files that PyTorch saves. Its loader for plain tensors is the only one that opens them.
CHECKPOINTS = ".pth", ".pt", ".bin", ".ckpt"
#: PyTorch's count of a norm's batches, which a model or a file may lack.
_COUNTER = "num_batches_tracked"
Arrays = Mapping[str, NDArray[Any]]


def locate(source: str | os.PathLike[str], with_config: bool) -> Path:
    """Return the path of a file of weights. A repository's is downloaded first."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"weights must be 'imagenet', a repository or a path, not {source!r}")
    path = Path(source)
    named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if named and not path.exists() and path.suffix.lower() not in (".safetensors", *CHECKPOINTS):
        path = _download(str(source), with_config)
    path = path / FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no {path}. Weights are 'imagenet', a repository such as "
            f"'timm/resnet18.a1_in1k', a safetensors file, a PyTorch checkpoint, or a folder "
            f"with a {FILE}."
        )
    return path


def read_weights(path: Path) -> Arrays:
    if path.suffix.lower() in CHECKPOINTS:
        from ..torch.checkpoints import read_checkpoint  # an extra, and slow to import

        return read_checkpoint(path)
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{path} is not a whole safetensors file in float16, float32 or float64 ({error}). "
            f"PyTorch's checkpoints must end in {', '.join(CHECKPOINTS)}. Other pickles are never "
            "opened: save the state with safetensors, as docs/models.md shows."
        ) from error


def _download(repository: str, with_config: bool) -> Path:
    import huggingface_hub  # slow to import
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    with _asking_for(repository):
        path = Path(huggingface_hub.hf_hub_download(repository, FILE))
        try:
            if with_config:
                huggingface_hub.hf_hub_download(repository, CONFIG)
        except EntryNotFoundError as error:  # the repository may have none
            if isinstance(error, LocalEntryNotFoundError):  # or we cannot tell
                raise
    return path


def download_repository(repository: str, revision: str | None) -> Path:
    """Download a model's weights and configuration but no code, to a folder named by its commit."""
    import huggingface_hub

    patterns = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
    with _asking_for(repository):
        fetch = functools.partial(huggingface_hub.snapshot_download, repository, revision=revision)
        folder = Path(fetch(allow_patterns=patterns))
        if any(folder.glob("model*.safetensors")):
            return folder
        return Path(fetch(allow_patterns=[*patterns, "pytorch_model.bin"]))


@contextlib.contextmanager
def _asking_for(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except Warning:
        raise
    except Exception as error:
        if any(isinstance(own, GatedRepoError) for own in (error, error.__cause__)):
            raise PermissionError(
                f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, "
                "and log in with `hf auth login`, or set HF_TOKEN."
            ) from error
        reasons = (" ".join(str(own).split()) for own in (error, error.__cause__) if own)
        raise OSError(
            f"cannot get {repository} from the Hugging Face Hub: {' '.join(reasons)}\nDownload "
            f"its {FILE} and its .json files elsewhere, and pass their folder."
        ) from error


def unwrapped(arrays: Arrays, model: jt.Module, source: str) -> Arrays:
    """Return the part of a checkpoint that has most of a model's keys, without its prefix.

    Lightning, DataParallel and others keep a model under names such as "state_dict.model.".
    """
    keys = set(model.state_names() if isinstance(model, Foreign) else model.state_dict())
    keys |= set(map(getattr(model, "timm_name", str), keys))
    counts = Counter[str]()
    for key in arrays:
        starts = [0, *(match.end() for match in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in keys)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if not best or "" in best:
        return arrays
    parts = [
        {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
        for prefix in best
    ]
    if len(parts) > 1:
        raise ValueError(
            f"{source} holds this model more than once, under {listed(best, 4)}. Save the one that "
            "you want as a file of its own."
        )
    return parts[0]


def load_weights(
    model: jt.Module,
    arrays: Arrays,
    source: str,
    stem: str,
    head: str,
    new_head: bool,
    optional: Collection[str] = (),
) -> None:
    """Load all the arrays into a model, or raise an error that lists what does not fit.

    The keys are the model's own or timm's. The file may lack the `optional` layers.
    """
    parameters = dict(model.named_parameters())
    if isinstance(model, Foreign):
        parameters = {key: parameters[name] for key, name in model.state_names().items()}
    keys = {name: name for name in parameters}
    if f"{stem}.weight" not in arrays and hasattr(model, "timm_name"):
        keys = {name: model.timm_name(name) for name in parameters}
    fresh = {f"{head}.weight", f"{head}.bias"}
    extra = [k for k in arrays if k not in keys.values() and not k.endswith(_COUNTER)]
    wanted = {name: key for name, key in keys.items() if not (new_head and name in fresh)}
    needed = (key for name, key in wanted.items() if name.partition(".")[0] not in optional)
    missing = [key for key in needed if key not in arrays and not key.endswith(_COUNTER)]
    values = {name: np.atleast_1d(arrays[key]) for name, key in wanted.items() if key in arrays}
    if (first := f"{stem}.weight") in values:
        values[first] = _adapted_to_channels(values[first], parameters[first].shape[1])
    values = {name: _inflated(value, parameters[name].shape) for name, value in values.items()}
    misshapen = {n: v for n, v in values.items() if v.shape != tuple(parameters[n].shape)}
    shapes = [
        f"{keys[n]} {v.shape}, not {tuple(parameters[n].shape)}" for n, v in misshapen.items()
    ]
    found = {"The model has no place for": extra, "The file lacks": missing, "The file has": shapes}
    problems = [f"{opening} {listed(items, 4, '; ')}." for opening, items in found.items() if items]
    if misshapen and misshapen.keys() <= fresh:
        problems.append("Pass new_head=True to start that layer at random, or set num_classes.")
    if problems:
        raise ValueError(f"{source} does not fit this model. {' '.join(problems)}")
    for name, value in values.items():
        parameters[name].assign(from_numpy(value, str(parameters[name].dtype)))


def _inflated(filters: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Repeat 2-D filters over a depth, so that a volume of equal slices gets the 2-D response."""
    if (filters.ndim, len(shape)) != (4, 5):
        return filters
    return np.repeat(filters[:, :, None].astype(np.float32), shape[2], 2) / shape[2]


def _adapted_to_channels(filters: NDArray[Any], channels: int) -> NDArray[Any]:
    """Adapt RGB filters to `channels`, keeping about the same response to a grey image."""
    if filters.ndim != 4 or filters.shape[1] != 3 or channels == 3:
        return filters
    if channels == 1:
        return filters.sum(1, np.float32, keepdims=True)
    return filters[:, np.arange(channels) % 3] * np.float32(3 / channels)
