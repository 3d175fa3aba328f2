"""Guards a user's model file: a run records it, but runs it only if the user names it again."""

from __future__ import annotations

import os
from pathlib import Path

from ..data.fingerprints import fingerprint
from ..encoders.spec import is_user_model, model_named
from .folder import Description, Folder


def model_fingerprint(model: str) -> str | None:
    """Return the fingerprint of a user's model file, or None for a model from `js.models`."""
    if not is_user_model(model):
        return None
    if not (path := Path(model.rpartition(":")[0])).is_file():
        raise FileNotFoundError(f"there is no file {path}. Name your own model as FILE.py:NAME.")
    return fingerprint(path)


def require_named(description: Description, given: str | None, folder: Folder) -> str:
    """Return the model to build. A path in run.json is never followed, as it could be anyone's."""
    stored = description.settings.model
    if not is_user_model(stored):
        given = given and model_named(given)
        if given and os.path.isabs(stored) and os.path.isdir(given):  # its weights are checked
            return given
        if given not in (None, stored):
            raise ValueError(f"{folder.path} was trained with {stored}, not {given}. Leave it out.")
        return stored
    if given is None or not is_user_model(given):
        raise ValueError(
            f"{folder.path} was trained with a model from a file, {stored!r}, which is run only if "
            "you name it. If you trust that file, pass it with --model FILE.py:NAME."
        )
    if given.rpartition(":")[2] != stored.rpartition(":")[2]:
        raise ValueError(f"{folder.path} was trained with {stored!r}, and {given} has another name")
    if model_fingerprint(given) != description.model_print:
        raise ValueError(
            f"the file of {given} has changed since {folder.path} was started, and may compute "
            "otherwise with the same weights. Restore it, or if the network is the same, set "
            f'"model_print" to "{model_fingerprint(given)}" in each run.json there.'
        )
    return given
