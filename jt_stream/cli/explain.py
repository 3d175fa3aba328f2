"""`jt-stream explain`: draws where in each image a trained run looks."""

from __future__ import annotations

import argparse
import gc
import sys
from pathlib import Path
from typing import Any

from ..study.data.files import result_names
from ..study.run.commands import require_results
from ..study.run.ensemble import Ensemble
from ..study.run.settings import Settings
from .device import start
from .errors import describe
from .inputs import input_files, items_of, resources_of, run_of, warn_if_unmasked

PICTURES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def run(options: argparse.Namespace) -> int:
    trained, given = run_of(options), [options.file, *options.more]
    chosen, settings = trained.explained_class(options.label), trained.description.settings
    if options.geojson and settings.on_volumes:
        raise ValueError("--geojson is for 2-D images. A scan's maps are written as NIfTI.")
    items = items_of(given, trained, options)
    if len(items) == 1 and options.out and options.out.suffix and not options.out.is_dir():
        folder, pictures = None, [options.out]
        require_picture(options.out)
    else:
        folder = options.out or options.folder
        if folder.suffix.lower() in PICTURES:
            raise ValueError(f"{len(items)} pictures cannot go in {folder}. Name a folder.")
        names = result_names([item.path for item in items])
        pictures = [folder / f"{name}_explained.png" for name in names]
    results = [path for picture in pictures for path in _results(picture, settings, options)]
    inputs = input_files(given, items, [options.mask], trained)
    require_results(results, folder, options.overwrite, inputs)
    # A single item is opened now, so that its faults show before Jittor starts.
    single = trained.sample(items[0], options.mask) if len(items) == 1 else None
    warn_if_unmasked(trained, items, options.mask)
    start(options.device)
    ensemble, failures = Ensemble(trained, resources_of(options)), 0
    pictures[0].parent.mkdir(parents=True, exist_ok=True)
    for item, picture in zip(items, pictures, strict=True):
        try:
            explanation = ensemble.explain(single or trained.sample(item, options.mask), chosen)
            written = _write(explanation, picture, settings, options)
        except (OSError, ValueError, MemoryError) as error:
            print(f"jt-stream: skipped {item.name}: {describe(error)}", file=sys.stderr)
            failures += 1
        else:
            print(explanation.title, *(f"Wrote {path}" for path in written), sep="\n", flush=True)
        explanation = None
        gc.collect()  # this frees the scratch files before the next image needs as much
    return int(failures > 0)


def require_picture(path: Path) -> None:
    if path.suffix.lower() not in PICTURES:
        raise ValueError(f"{path} must end in .png, .jpg, .pdf or .svg")


def _results(picture: Path, settings: Settings, options: argparse.Namespace) -> list[Path]:
    stem = picture.with_suffix("")
    maps = "saliency", "attention" if settings.head == "attention" else "activation"
    ends = [".nii.gz"] if settings.on_volumes else [".tif", "_scores.tif"] * options.tiff
    regions = [Path(f"{stem}.geojson")] * options.geojson
    return [picture, *(Path(f"{stem}_{name}{end}") for name in maps for end in ends), *regions]


def _write(
    explanation: Any, picture: Path, settings: Settings, options: argparse.Namespace
) -> list[Path]:
    stem, written = picture.with_suffix(""), [picture]
    explanation.draw(picture)
    if settings.on_volumes:
        return written + explanation.write_niftis(stem)
    if options.tiff:
        written += explanation.write_tiffs(stem) + explanation.write_scores(stem)
    if options.geojson:
        explanation.write_geojson(path := Path(f"{stem}.geojson"))
        written.append(path)
    return written
