"""Reads a dataset in the layout of nnU-Net or of the Medical Segmentation Decathlon as a table."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...text import listed
from .cells import normal_form
from .files import LABEL_SUFFIX, SUFFIX, images_in
from .table import MAX_BYTES, Problems, Row

DESCRIPTION = "dataset.json"
#: The end of the stem of a file that holds one of a case's channels.
CHANNEL = re.compile(r"_(\d{4})$")
#: The names of channels that say how they are to be normalised.
SCHEMES = {"ct": "ct", "nonorm": "dataset", "rgb_to_0_1": "dataset", "zscore": "scan"}
IGNORE = "ignore"


class Declared(NamedTuple):
    """What a dataset.json says about its labels and channels."""

    #: The label values of each class, by its name. A *region* has several, and may overlap others.
    classes: Mapping[str, Sequence[int]]
    ignored: Sequence[int]
    channels: Sequence[str]

    @property
    def schemes(self) -> list[str | None]:
        return [SCHEMES.get(normal_form(name)) for name in self.channels]


def description_in(path: Path) -> Path | None:
    """Return the dataset.json that a path names or holds, or None if it names something else."""
    if path.is_dir():
        return _child(path, DESCRIPTION)
    return path if path.suffix.lower() == ".json" else None


def _child(folder: Path, name: str) -> Path | None:
    found = (path for path in sorted(folder.iterdir()) if path.name.casefold() == name.casefold())
    return folder / name if (folder / name).exists() else next(found, None)


def read_dataset(problems: Problems) -> tuple[list[Row], Declared]:
    """Return a row for each case of the dataset.json at `problems.path` that has labels."""
    content = _content(path := problems.path)
    try:
        declared, cases = _declared(content), _listed_cases(content)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f'{path} does not describe a dataset ({error!r}). It needs "labels", which gives '
            'each class its number, and "channel_names", as nnU-Net writes them.'
        ) from error
    found = [(case, files, label, "train") for case, (files, label) in cases.items()]
    found = found or _cases_in(path.parent, "Tr", "train")
    if not found:
        raise ValueError(f"{path.parent} has no images in imagesTr. Put the training cases there.")
    rows = []
    for number, (case, files, label, split) in enumerate(
        [*found, *_cases_in(path.parent, "Ts", "test")], 1
    ):
        problems.names[number] = f"case {case}"
        with problems.noting(number):
            _require_whole(files, label, declared, split)
            cells = {"file": ";".join(files), "label": label, "split": split}
            rows.append(Row(number, cells, []))
    return rows, declared


def _content(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that a table may have")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON in Unicode ({error}). Correct it.") from error


def _declared(given: Mapping[str, Any]) -> Declared:
    content = {key.strip().casefold(): value for key, value in given.items()}
    labels = content["labels"]
    if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
        pairs = [(name, key) for key, name in labels.items()]  # as the Decathlon has them
    else:
        pairs = list(labels.items())
    classes = {
        name.strip(): [_whole(v) for v in (own if isinstance(own, list) else [own])]
        for name, own in pairs
    }
    if len(classes) < len(pairs) or not all(classes.values()):
        raise ValueError("each class needs a name of its own, and a number")
    names = content.get("channel_names") or content["modality"]
    channels = [str(names[key]) for key in sorted(names, key=int)]
    ignored = [
        v for name in list(classes) if normal_form(name) == IGNORE for v in classes.pop(name)
    ]
    return Declared(classes, ignored, channels)


def _whole(value: Any) -> int:
    if float(value) % 1:
        raise ValueError(f"the label {value} is not a whole number")
    return int(float(value))


def _listed_cases(content: Mapping[str, Any]) -> dict[str, tuple[list[str], str]]:
    """Return the training cases that nnU-Net's optional key "dataset" lists with their files."""
    cases = content.get("dataset") or {}
    return {case: (list(map(str, own["images"])), str(own["label"])) for case, own in cases.items()}


def _cases_in(top: Path, ending: str, split: str) -> list[tuple[str, list[str], str, str]]:
    """Pair the images and labels in two folders. Test images need no labels, but then give none."""
    images, labels = (_child(top, f"{kind}{ending}") for kind in ("images", "labels"))
    drawn: dict[str, str] = {}
    for path in images_in(labels, deep=False, suffix=LABEL_SUFFIX) if labels else ():
        if path.suffix.lower() != ".json":  # which nnU-Net keeps beside a TIFF
            name = LABEL_SUFFIX.sub("", path.name)
            if drawn.setdefault(name, own := str(path.relative_to(top))) != own:
                raise ValueError(f"{top / drawn[name]} and {path} label one case. Remove one.")
    cases: dict[str, list[str]] = {name: [] for name in drawn}
    for path in images_in(images, deep=False) if images else ():
        name = SUFFIX.sub("", path.name)
        case = name if name in drawn else CHANNEL.sub("", name)
        cases.setdefault(case, []).append(str(path.relative_to(top)))
    if split == "test" and not drawn:
        return []
    return [(case, files, drawn.get(case, ""), split) for case, files in sorted(cases.items())]


def _require_whole(files: Sequence[str], label: str, declared: Declared, split: str) -> None:
    ending = "Ts" if split == "test" else "Tr"
    if not (files and label):
        raise ValueError(f"has no file in {'labels' if files else 'images'}{ending}")
    if len(files) not in (1, len(declared.channels)):
        raise ValueError(
            f"has {len(files)} files, for the channel(s) {listed(declared.channels)}: "
            + listed(files)
        )
    require_channels_in_order(list(map(Path, files)))


def _channel_of(path: Path) -> int | None:
    found = CHANNEL.search(SUFFIX.sub("", path.name))
    return int(found[1]) if found else None


def require_channels_in_order(files: Sequence[Path]) -> None:
    """Refuse files that start with the channel _0000, but then skip one."""
    numbers = list(map(_channel_of, files))
    if None not in numbers and numbers[0] == 0 and numbers != list(range(len(files))):
        names = listed(path.name for path in files)
        raise ValueError(f"{names} should be the channels from _0000 on, with none left out")


def by_case(files: Sequence[Path]) -> list[list[Path]]:
    """Group the files that are the channels _0000, _0001 and so on of one case."""
    begun = {_case_of(path) for path in files if _channel_of(path) == 0}
    cases: dict[Any, list[Path]] = {}
    for position, path in enumerate(files):
        is_channel = _channel_of(path) is not None and _case_of(path) in begun
        cases.setdefault(_case_of(path) if is_channel else position, []).append(path)
    return [sorted(set(own)) for own in cases.values()]


def _case_of(path: Path) -> Path:
    stem = SUFFIX.sub("", path.name)
    return path.with_name(CHANNEL.sub("", stem) + path.name[len(stem) :])


def case_path(path: Path) -> Path:
    """Return the path of a case's first channel without its _0000, to name results by."""
    return _case_of(path) if _channel_of(path) == 0 else path


def folder_to_predict(description: Path) -> Path:
    """Return the folder of a dataset's test images."""
    if not (folder := _child(description.parent, "imagesTs")):
        raise FileNotFoundError(f"{description.parent} has no imagesTs. Name a folder of images.")
    return folder
