"""Trains a run, or each fold of a cross-validation, which it then scores out of fold."""

from __future__ import annotations

import contextlib
import gc

import jittor as jt

from ...kernels.device.cuda_runtime import has_bfloat16
from ...ops import ranks
from .evaluation import run_evaluation
from .prepare import Study
from .runs import open_run
from .selection import validation_of
from .trainer import Training

OUT_OF_FOLD = "cross-validation"


def fastest_dtype() -> str:
    """Return the dtype of a new run's activations, for a user who chooses none."""
    return "bfloat16" if all(ranks.gather(has_bfloat16())) else "float32"


def train(study: Study) -> list[dict[str, float]]:
    """Train a study, and return each epoch's measures, with its "fold" if there are folds."""
    if study.device_picks_dtype and (dtype := fastest_dtype()) != "float32":
        study = study.in_dtype(dtype)
        if not jt.rank:
            print(f"Activations are {dtype} on this GPU. Pass --dtype float32 for more digits.")
    if len(study.runs) == 1:
        return Training(study.runs[0]).run()
    history = []
    first = study.runs[0].description
    if not study.folder.fold_count():  # a model that is refused leaves the folder empty
        first.task.learner(first.model_spec(first.settings.model, with_weights=True))
    ranks.gather(None)  # no rank writes before all have seen the folder as it was
    with contextlib.nullcontext() if jt.rank else study.folder.held():
        if not jt.rank:
            study.folder.mark_folds(len(study.runs))
        for number, prepared in enumerate(study.runs, 1):
            if not jt.rank:
                print(f"Fold {number} of {len(study.runs)}", flush=True)
            if number > 1:
                prepared = prepared.with_backbone_of(study.runs[0].folder.description())
            history += [{"fold": number, **row} for row in Training(prepared).run()]
            gc.collect()  # a model and its streams refer to each other
        if not jt.rank:
            run = open_run(study.folder.path, "best", first.settings.model)
            out = study.folder.path / OUT_OF_FOLD
            run_evaluation(run, validation_of(study), out, first.settings.resources)
        ranks.gather(None)
    return history
