"""Brings what earlier releases stored in a run's folder to the current format, as it is read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..data.legend import background_of
from ..encoders.spec import DECODED, LAYOUT

VERSION = 5
#: The formats that releases have written.
RELEASED = 1, 4, VERSION


def migrated_description(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Update the content of run.json, with settings under which the run reads files as it did."""
    if version == VERSION:
        return content
    settings, preprocessing, task = content["settings"], content["intake"], content["objective"]
    if version == 1:
        content |= {"backbone": {}, "fingerprints": {}, "table": None, "patients": None, "mpps": {}}
        content |= {"held_out": None, "model_print": None, "pretrained": None}
        preprocessing |= {"scans": None, "bands": None, "metres": None}
        for name in ("weights",) if task["task"] == "regression" else ("centre", "spread"):
            del task[name]
    # Format 4 marked a run that was begun in format 1.
    began_in_1, _ = preprocessing.pop("by_tags", True), preprocessing.pop("finds_gaps", None)
    settings |= {"raw": True, "guess": True, "split_seed": 0, "inner_split": False}
    settings |= {"hidden_rows": "use", "resample": False}
    preprocessing["resamples"] = False
    if began_in_1:
        settings |= {
            "nodata": "none",
            "mpp_column": "none",
            "alpha": preprocessing["channels"] in (1, 3),
        }
        in_tiffs = not any(name.lower().endswith(".npy") for name, *_ in content["slides"])
        settings["channel_axis"] = 0 if in_tiffs and preprocessing["channels"] > 4 else None
    if not preprocessing["scans"]:
        settings |= {"stretch": not began_in_1, "orient": bool(settings.get("orient"))}
    if content["pretrained"] is None:
        content["pretrained"] = settings["weights"] != "none"
    window = content.pop("held_out")
    content["windows"] = {"validation": window} if window else {}
    if task["task"] == "segmentation":
        task |= {"background": background_of(task["classes"], None), "plain_dice": True}
        if settings["model"] in DECODED:
            content["backbone"][LAYOUT] = {"batch_norms": False}
        del task["orient"]
    return content


def migrated_progress(progress: dict[str, Any], version: int) -> dict[str, Any]:
    """Update a checkpoint's progress. Earlier formats had Dice and IoU over pooled pixels alone."""
    if version == VERSION:
        return progress
    return progress | {"history": list(map(_row, progress["history"]))}


def _row(measures: Mapping[str, float]) -> dict[str, float]:
    pooled = [name for name in measures if name.partition("_")[0] in ("dice", "iou")]
    renamed = {f"pooled_{name}": measures[name] for name in pooled}
    return {**measures, **dict.fromkeys(pooled, math.nan), **renamed}
