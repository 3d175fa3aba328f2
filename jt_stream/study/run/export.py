"""Writes a run's whole model for PyTorch: its weights, a config.json and code to load them."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, cast

from ...images.files.atomic import replacing, write_text
from ..encoders.spec import LAYOUT, STATE_KEYS, STORED, is_user_model
from ..tasks.catalogue import stored
from .folder import Description, Folder, save_arrays

FILES = MODEL, HEAD, CONFIG, CODE, ENCODER, ENCODER_CODE = (
    "model.safetensors",
    "head.safetensors",
    "config.json",
    "model.py",
    "encoder",
    "encoder.py",
)


def export_member(
    folder: Folder, description: Description, checkpoint: str, model: str, out: Path
) -> None:
    """Export one run or fold. A user's own `model` keeps its names. Only a patch encoder is run."""
    parts: dict[str, dict[str, Any]] = {"backbone": {}, "head": {}, "optimizer": {}}
    for key, array in folder.load(checkpoint)[0].items():
        part, _, name = key.partition(".")
        parts[part][name] = array
    architecture, rename = None, cast(Callable[[str], str], str)
    if description.settings.on_patches:
        _export_encoder(description, model, parts.pop("backbone"), out)
    elif model == STORED:
        del parts["backbone"]
    elif not is_user_model(model):
        from ...models.catalogue import timm_naming  # starts Jittor

        architecture, rename = timm_naming(model)
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / CONFIG, json.dumps(_config(description, architecture), indent=1))
    _copy_code("exported.py", out / CODE)
    keys, files = description.backbone.get(STATE_KEYS, {}), {HEAD: parts["head"]}
    if "backbone" in parts:
        files[MODEL] = {
            key: array.reshape(()) if key.endswith("num_batches_tracked") else array
            for name, array in parts["backbone"].items()
            for key in keys.get(name, [rename(name)])
        }
    for name, arrays in files.items():
        with replacing(out / name) as draft:
            save_arrays(arrays, draft, {"format": "pt"})
            shutil.copymode(out / CONFIG, draft)  # safetensors makes its files private


def _copy_code(name: str, path: Path) -> None:
    write_text(path, (resources.files("jt_stream") / "torch" / name).read_text("utf-8"))


def _export_encoder(description: Description, model: str, learned: Any, out: Path) -> None:
    """Write the whole patch encoder, with what it has learned, in the format that it came in."""
    from ..encoders.sources import source_of  # starts Jittor and PyTorch

    tuned, source, _ = source_of(description.model_spec(model), shared=False)
    tuned.load(learned)
    (out / ENCODER).mkdir(parents=True, exist_ok=True)
    _copy_code("encoder_folders.py", out / ENCODER_CODE)
    with tempfile.TemporaryDirectory(dir=out) as staging:
        tuned.save(source, Path(staging))
        for path in list(Path(staging).iterdir()):
            shutil.copymode(out / ENCODER_CODE, path)
            path.replace(out / ENCODER / path.name)


def _config(description: Description, architecture: str | None) -> Mapping[str, Any]:
    preprocessing, changed = description.preprocessing, description.backbone
    settings, task, scans = description.settings, description.task, preprocessing.scans
    arguments = {"in_chans": preprocessing.channels, "bn_eps": changed.get("norm_eps")}
    arguments["pad_type"] = "same" if changed.get("same_padding") else None
    size = [preprocessing.channels, *[224] * (2 + bool(preprocessing.scans))]
    return {
        "architecture": architecture,
        # timm loads weights that lack their head only for another number of classes than theirs.
        "num_classes": 1,
        "model_args": {"num_classes": 0}
        | {name: value for name, value in arguments.items() if value},
        "pretrained_cfg": {
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "input_size": size,
            "num_classes": 1,
            "classifier": "head",
        },
        "jt_stream": {
            "mpp": preprocessing.mpp or preprocessing.seen_mpp,
            "classes": task.classes,
            "model": None if is_user_model(settings.model) else settings.model,
            "task": stored(task),
            "head": settings.head,
            "volumes": bool(scans),
            "intensity": scans and scans.intensity,
            "scalings": scans and scans.scalings,
            "patch_size": changed.get("patch_size"),
            "layout": changed.get(LAYOUT, {}),
            "spacing": scans and (scans.spacing or scans.seen_spacing),
            "orientation": scans and scans.orientation,
        },
    }
