"""The flags of the commands for items."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

TASKS = ("classes", "multilabel", "regression", "survival", "segmentation")


def between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return whole_number


def _fold(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be K/N, such as 2/5, not {text}")
    return int(number), int(count)


def _nodata(text: str) -> float | str:
    return "none" if text.lower() == "none" else float(text)


def add_device(parser: Any) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="auto takes the GPU if Jittor can use one",
    )


def add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="show Jittor's log")


def _add_resources(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("machine")
    group.add_argument("--memory", metavar="SIZE", help="a budget, such as 4GB, for the process")
    group.add_argument("--tile", type=between(16, 16384), help="side of a tile (from what is free)")
    group.add_argument(
        "--scratch", metavar="FOLDER", help="for what does not fit in memory (TMPDIR)"
    )
    add_device(group)


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        metavar="NAME",
        help="resnet18, resnet50, convnext_tiny, ..., or FILE.py:NAME for your own (resnet18)",
    )
    add("--task", choices=TASKS, help="what a label is (classes)")
    add("--head", choices=("mean", "max", "attention"), help="how the slide is pooled (mean)")
    add(
        "--norms",
        choices=("frozen", "live"),
        help="BatchNorm's statistics (frozen, if there are weights)",
    )
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="of activations (bfloat16 on a GPU that has it, else float32)",
    )
    resolution = parser.add_argument_group("resolution").add_mutually_exclusive_group()
    resolution.add_argument("--mpp", type=float, help="resample to these micrometres per pixel")
    resolution.add_argument("--level", type=int, help="read this level of the pyramid (0)")
    add = parser.add_argument_group("volumes").add_argument
    add("--volumes", action="store_true", default=None, help="read TIFF and .npy files as volumes")
    add(
        "--spacing",
        type=float,
        nargs="+",
        metavar="MM",
        help="resample to this between slices, rows and columns; one number or three",
    )
    add(
        "--intensity",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="clip to this range, such as -1000 400 for a lung CT",
    )
    add, switch = (
        parser.add_argument_group("where files leave doubt").add_argument,
        argparse.BooleanOptionalAction,
    )
    add("--alpha", action=switch, help="the last of 2 or 4 bands is alpha, and is laid on white")
    add("--channel-axis", type=int, choices=(0, -1), help="of a saved array")
    add("--orient", action=switch, help="turn images and masks as their tags ask viewers to")
    add("--nodata", type=_nodata, metavar="VALUE", help="of missing pixels, or none (the file's)")
    add("--raw", action=switch, help="take stored numbers, without a scale, offset or padding")
    add("--stretch", action=switch, help="spread a TIFF's samples of a few bits over their dtype")
    add("--resample", action=switch, help="bring files to one resolution and orientation (yes)")
    add("--guess", action=switch, help="take the likeliest reading, in place of a refusal")


def _add_table(parser: argparse.ArgumentParser, labelled: bool) -> None:
    add = parser.add_argument_group("table").add_argument
    add("--slides", metavar="FOLDER", help="under which its files or ids lie (the table's own)")
    for name in ("file", *(("label", "time", "event") if labelled else ())):
        add(f"--{name}-column", metavar="NAME", help=f"the heading of that column ({name})")
    for name in ("patient", *["split"] * labelled, "mask", "mpp"):
        add(f"--{name}-column", metavar="NAME", help=f"that column's heading, or none ({name})")
    add("--encoding", metavar="NAME", help="of a CSV, such as gbk (Unicode, or else Windows-1252)")
    add("--sheet", metavar="NAME", help="of a workbook that has slides on several")
    add("--hidden-rows", choices=("use", "skip"), help="of a workbook that has some")


def add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "labels", type=Path, metavar="LABELS", help="a CSV or .xlsx with the columns file and label"
    )
    add("--out", type=Path, required=True, metavar="RUN", help="the folder for this run")
    add("--resume", action="store_true", help="continue the run in that folder, if there is one")
    _add_table(parser, labelled=True)
    add = parser.add_argument_group("study").add_argument
    add("--bag", choices=("slide", "patient"), help="what one label covers (slide)")
    add("--folds", type=int, metavar="N", help="train all N folds, and score them out of fold")
    add(
        "--fold",
        type=_fold,
        metavar="K/N",
        help="train the model that holds out fold K of N",
    )
    add(
        "--inner-split",
        action=argparse.BooleanOptionalAction,
        help="slides outside a fold choose its epoch (yes); without, its scores are optimistic",
    )
    add("--split-seed", type=int, metavar="SEED", help="of the split and the folds (--seed)")
    _add_model(parser)
    add = parser.add_argument_group("training").add_argument
    add("--mask", choices=("tissue",), help="leave glass out, where the table names no mask")
    add(
        "--mask-class",
        action="append",
        metavar="NAME",
        help="of GeoJSON masks; may be repeated (all)",
    )
    add(
        "--freeze", metavar="STAGE", help="all, stem, stage1, ...: what does not learn, up to there"
    )
    add("--cache", metavar="FOLDER", help="for the output of frozen stages (RUN/cache)")
    add("--patience", type=int, metavar="EPOCHS", help="stop after so many without a better loss")
    add("--weights", help="imagenet, none, a Hugging Face repository, or safetensors (imagenet)")
    add("--epochs", type=int, help="(10)")
    add("--warmup", type=int, metavar="EPOCHS", help="in which only the head learns (1)")
    add("--batch", type=int, metavar="SLIDES", help="whose gradients add up to one step (4)")
    add("--lr", type=float, help="the backbone's learning rate (1e-4)")
    add("--head-lr", type=float, metavar="LR", help="the head's (3e-3)")
    add("--weight-decay", type=float, metavar="DECAY", help="(0.01)")
    add("--class-weights", choices=("balanced", "none"), help="(balanced)")
    add(
        "--augment",
        metavar="KINDS",
        help="of flips,turns,colour,stain; or none (not stain)",
    )
    add("--seed", type=int, help="(0)")
    add("--checkpoint-every", type=float, metavar="SECONDS", help="within an epoch (60)")
    add = parser.add_argument_group(
        "segmentation", "Its defaults differ: see the manual."
    ).add_argument
    add("--crop", type=int, metavar="SIZE", help="take steps on random crops of this side")
    add("--ignore", nargs="+", metavar="VALUE", help="labels to leave out, besides nodata; or none")
    add("--classes", nargs="+", metavar="VALUE", help="the only labels that count (all)")
    add("--class-property", metavar="NAME", help="that holds a GeoJSON shape's class, or none")
    add("--background", metavar="VALUE", help="the class that mean scores leave out, or none (0)")
    _add_resources(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the folder of a trained run")
    parser.add_argument("--checkpoint", choices=("best", "last"), default="best", help="(best)")
    parser.add_argument("--overwrite", action="store_true", help="replace results that exist")


def _add_applied_run(parser: argparse.ArgumentParser, labelled: bool = False) -> None:
    _add_run(parser)
    add = parser.add_argument
    add("--model", metavar="FILE.py:NAME", help="if the run was trained with your own")
    add("--any-band-names", action="store_true", help="take bands that are named otherwise")
    _add_table(parser, labelled)
    _add_resources(parser)


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_applied_run(parser, labelled=True)
    add = parser.add_argument
    add("table", type=Path, nargs="?", metavar="TABLE", help="of labelled slides (the run's own)")
    add("--split", choices=("test", "validation", "all"), help="(test, if the table has that)")
    add("--keep-seen", action="store_true", help="also score patients that the run has seen")
    add("--out", type=Path, metavar="FOLDER", help="(RUN/evaluation)")


def add_predict(parser: argparse.ArgumentParser) -> None:
    _add_applied_run(parser)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="INPUT", help="a slide, a folder or a table")
    add(
        "--out",
        type=Path,
        metavar="PATH",
        help="(RUN/predictions.csv, or for maps RUN/predictions)",
    )
    add("--embeddings", type=Path, metavar="NPZ", help="also save each slide's pooled features")
    add("--probabilities", action="store_true", help="also save those of a segmentation")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--mask", type=Path, help="tissue, or one file for all (as in training)")
    add("--masks", type=Path, nargs="+", metavar="MASK", help="one for each slide")


def add_explain(parser: argparse.ArgumentParser) -> None:
    _add_applied_run(parser)
    add = parser.add_argument
    add("file", type=Path, metavar="INPUT", help="a slide, a folder or a table")
    add("more", type=Path, nargs="*", default=[], metavar="INPUT", help="more of them")
    add("--class", dest="label", metavar="NAME", help="the class to explain (the likeliest)")
    add("--mask", type=Path, help="tissue, or a file (as in training)")
    add("--out", type=Path, metavar="PATH", help="a picture or a folder (RUN/NAME_explained.png)")
    add("--tiff", action="store_true", help="also save both maps, in colour and as numbers")
    add("--geojson", action="store_true", help="also save the strongest regions, for QuPath")


def add_export(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="(RUN/export)")


def add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--out", type=Path, metavar="PNG", help="for the drawing (FILE_tiles.png, here)"
    )
    _add_model(parser)
    _add_resources(parser)
