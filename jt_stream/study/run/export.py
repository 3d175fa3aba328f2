"""Writes a run's whole model for PyTorch: its weights, a config.json and code to load them."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, cast

from ...images.files.atomic import replacing, write_text
from ..encoders.spec import LAYOUT, STATE_KEYS, is_user_model
from ..tasks.catalogue import stored
from .folder import Description, Folder, save_arrays

FILES = MODEL, HEAD, CONFIG, CODE = (
    "model.safetensors",
    "head.safetensors",
    "config.json",
    "model.py",
)


def export_member(folder: Folder, description: Description, checkpoint: str, out: Path) -> None:
    """Export one run or fold. A user's own model keeps its names, and its file is not run."""
    parts: dict[str, dict[str, Any]] = {"backbone": {}, "head": {}, "optimizer": {}}
    for key, array in folder.load(checkpoint)[0].items():
        part, _, name = key.partition(".")
        parts[part][name] = array
    architecture, rename = None, cast(Callable[[str], str], str)
    if not is_user_model(model := description.settings.model):
        from ...models.catalogue import timm_naming  # starts Jittor

        architecture, rename = timm_naming(model)
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / CONFIG, json.dumps(_config(description, architecture), indent=1))
    write_text(out / CODE, (resources.files("jt_stream") / "torch/exported.py").read_text("utf-8"))
    keys = description.backbone.get(STATE_KEYS, {})
    backbone = {
        key: array.reshape(()) if key.endswith("num_batches_tracked") else array
        for name, array in parts["backbone"].items()
        for key in keys.get(name, [rename(name)])
    }
    for name, arrays in ((MODEL, backbone), (HEAD, parts["head"])):
        with replacing(out / name) as draft:
            save_arrays(arrays, draft, {"format": "pt"})
            shutil.copymode(out / CONFIG, draft)  # safetensors makes its files private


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
            "layout": changed.get(LAYOUT, {}),
            "spacing": scans and (scans.spacing or scans.seen_spacing),
            "orientation": scans and scans.orientation,
        },
    }
