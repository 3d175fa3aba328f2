"""The flags of every command. Their help is the reference, so each one states its default."""

from __future__ import annotations

import functools
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path
from typing import Any

TASKS = ("classes", "multilabel", "regression", "survival", "segmentation", "pixel-regression")
DEVICES, DTYPES = ("auto", "cpu", "cuda"), ("float32", "float16", "bfloat16")
#: For each column of a table: what it holds, whether it is optional, and whether only labelled
#: tables have it.
COLUMNS = {
    "file": ("files or ids", False, False),
    "label": ("labels", False, True),
    "time": ("survival times", False, True),
    "event": ("events, with 0 for censored", False, True),
    "patient": ("patients", True, False),
    "split": ("train, validation or test", True, True),
    "mask": ("mask files", True, False),
    "mpp": ("micrometres per pixel, for files that state none", True, False),
}


def between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return whole_number


def _fold(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise ArgumentTypeError(f"must be K/N, such as 2/5, not {text}")
    return int(number), int(count)


def _crop(text: str) -> int | tuple[int, ...] | str:
    if text.lower() == "none":
        return "none"
    if not all(map(str.isdecimal, sides := text.lower().split("x"))):
        raise ArgumentTypeError(f"must be a side, a size such as 64x160x160, or none, not {text}")
    return tuple(map(int, sides)) if len(sides) > 1 else int(text)


def _nodata(text: str) -> float | str:
    return "none" if text.lower() == "none" else float(text)


def flags_of(parser: Any) -> Callable[..., None]:
    """Return a function that adds an argument to a parser or a group.

    Its `value` is the value's name in the help, a tuple of choices, or None for a switch.
    """

    def add(name: str, value: str | tuple[Any, ...] | None, text: str, **more: Any) -> None:
        key = "metavar" if isinstance(value, str) else "choices" if value else "action"
        parser.add_argument(name, help=text, **{key: value or "store_true"} | more)

    return add


def _group(parser: ArgumentParser, title: str, about: str | None = None) -> Callable[..., None]:
    return flags_of(parser.add_argument_group(title, about))


def add_device(add: Callable[..., None]) -> None:
    add("--device", DEVICES, "auto takes a GPU if Jittor can use one (auto)", default="auto")


def _add_resources(parser: ArgumentParser) -> None:
    add = _group(parser, "machine")
    add("--memory", "SIZE", "a memory budget for the process, such as 4GB (what is free)")
    text = "a tile's side in pixels, or a patch encoder's batch (chosen to fit memory)"
    add("--tile", "SIDE", text, type=between(1, 16384))
    add("--scratch", "FOLDER", "where to put what does not fit in memory (TMPDIR)")
    add_device(add)


def _add_model(parser: ArgumentParser) -> None:
    add = _group(parser, "model")
    add(
        "--model",
        "NAME",
        "a name from js.models or timm, such as resnet50; FILE.py:NAME for your own module in "
        "Jittor or PyTorch; or a patch encoder's folder or repository, such as "
        "facebook/dinov2-small (resnet18; for volumes resnet18_3d, or unet3d to segment them)",
    )
    add(
        "--task",
        TASKS,
        "what a label is: a class, several classes, a number, a time with an event, or a file with "
        "a class or a number for each pixel (classes; segmentation for a dataset's folder)",
    )
    add("--head", ("mean", "max", "attention"), "how features are pooled (attention)")
    text = "cut images into patches of this side for the encoder (a repository's own size)"
    add("--patch-size", "SIDE", text, type=int)
    add("--lora", "RANK", "fine-tune a patch encoder by adapters of this rank (frozen)", type=int)
    add(
        "--norms",
        ("frozen", "live"),
        "whether BatchNorm uses its stored statistics or each image's own (frozen; live with "
        "random weights)",
    )
    add("--dtype", DTYPES, "the type of activations (bfloat16 on a GPU that has it, else float32)")
    about = "Without either flag, training brings all images to their median resolution."
    add = flags_of(parser.add_argument_group("resolution", about).add_mutually_exclusive_group())
    add("--mpp", "MPP", "resample images to this many micrometres per pixel", type=float)
    add("--level", "LEVEL", "read this level of each image's pyramid (0)", type=int)
    add = _group(parser, "volumes")
    add("--volumes", None, "read TIFF and .npy files as volumes (as 2-D images)", default=None)
    add(
        "--spacing",
        "MM",
        "resample to this spacing: one number, or three for slices, rows and columns (the median "
        "spacing, for volumes that are more than 5%% from it)",
        type=float,
        nargs="+",
    )
    add(
        "--normalise",
        "SCHEMES",
        "for all channels, or a list with one for each: scan, by each scan's own statistics; "
        "dataset, by all scans'; or ct, by and clipped to those of the labelled foreground (ct for "
        "Hounsfield units, else scan)",
    )
    text = "clip all channels to this range, such as -1000 400, in place of --normalise"
    add("--intensity", None, text, action="store", type=float, nargs=2, metavar=("LOW", "HIGH"))
    add = _group(parser, "reading files", "A file that leaves doubt is refused until these decide.")
    switch = functools.partial(add, action=BooleanOptionalAction)
    switch("--alpha", None, "lay the last of 2 or 4 bands on white, as alpha (as the file says)")
    add("--channel-axis", (0, -1), "a saved array's axis of channels (the short one)", type=int)
    switch("--orient", None, "turn images and masks as their orientation tags ask (as stored)")
    add("--nodata", "VALUE", "the value of missing pixels, or none (the file's)", type=_nodata)
    switch("--raw", None, "take stored numbers, without the file's scale, offset or padding (no)")
    switch("--stretch", None, "scale any TIFF's samples to fill their dtype (only a picture's)")
    switch("--resample", None, "bring all files to one resolution and orientation (yes)")
    switch("--guess", None, "take the likeliest reading of a doubtful file or label (no)")


def _add_table(parser: ArgumentParser, labelled: bool) -> None:
    add = _group(parser, "table")
    add("--slides", "FOLDER", "the folder with the table's files or ids (the table's folder)")
    add("--features", "FOLDER", "in place of slides: .h5 files with features and coords")
    for name, (content, is_optional, is_label) in COLUMNS.items():
        if labelled or not is_label:
            text = f"the heading of the column that has {content}" + "; or none" * is_optional
            add(f"--{name}-column", "NAME", f"{text} ({name}, or a usual synonym)")
    add("--encoding", "NAME", "a CSV file's encoding, such as gbk (Unicode, or else Windows-1252)")
    add("--sheet", "NAME", "the workbook's sheet to read (the one visible sheet that lists images)")
    add("--hidden-rows", ("use", "skip"), "what to do with a workbook's hidden rows (refuse them)")


def add_train(parser: ArgumentParser) -> None:
    add = flags_of(parser)
    text = "a CSV or .xlsx table with the columns file and label, or a folder in nnU-Net's layout"
    add("labels", "LABELS", text, type=Path)
    add("--out", "RUN", "the folder for this run", type=Path, required=True)
    add("--resume", None, "continue the run in that folder with its settings, if there is one")
    _add_table(parser, labelled=True)
    add = _group(parser, "study", "Without folds or a split column, a fifth of patients validate.")
    add("--bag", ("slide", "patient"), "a label covers one image, or all of a patient's (slide)")
    add("--folds", "N", "train all N folds, from 2 to 100, and score them out of fold", type=int)
    add("--fold", "K/N", "train only the model that holds out fold K of N", type=_fold)
    text = "choose the best epoch on images outside the fold (yes); else its scores are optimistic"
    add("--inner-split", None, text, action=BooleanOptionalAction)
    add("--split-seed", "SEED", "the seed of the split and the folds alone (--seed)", type=int)
    _add_model(parser)
    add = _group(parser, "training", "AdamW's learning rates fall to zero along a cosine.")
    text = "keep only stained tissue, where the table names no mask (none; tissue for patches)"
    add("--mask", ("tissue", "none"), text)
    text = "a class of a mask's shapes to keep; may be repeated (all classes)"
    add("--mask-class", "NAME", text, action="append")
    add(
        "--freeze",
        "STAGE",
        "freeze the backbone up to stem, stage1, ..., or all of it (nothing); or a patch encoder "
        "up to stem, block1, ... (all)",
    )
    add("--cache", "FOLDER", "where to keep the output of frozen stages (RUN/cache)")
    add(
        "--weights",
        "SOURCE",
        "the first weights: imagenet, none, a Hugging Face repository, a safetensors file, or "
        "PyTorch's .pth, .pt, .bin or .ckpt (imagenet; none for your own model and the U-Nets)",
    )
    add("--epochs", "N", "the number of epochs, each of which ends in a validation (10)", type=int)
    text = "the steps in an epoch (one pass over the images; without --epochs, at least 20)"
    add("--epoch-steps", "N", text, type=int)
    text = "epochs after which live norms freeze at their averages (they never do)"
    add("--live-epochs", "N", text, type=int)
    add("--patience", "N", "stop after N epochs without a lower validation loss (never)", type=int)
    text = "epochs in which only the head learns (0; 1 for your own model; half for patches)"
    add("--warmup", "N", text, type=int)
    add("--batch", "N", "images, crops or bags whose gradients make one step (4)", type=int)
    add(
        "--lr",
        "LR",
        "the backbone's learning rate (3e-4 with weights, else 1e-4; for a patch encoder 5e-5, or "
        "1e-3 with --lora)",
        type=float,
    )
    add(
        "--head-lr",
        "LR",
        "the head's learning rate (3e-4 while a backbone with weights learns, else 3e-3; 1e-3 on "
        "patches or features)",
        type=float,
    )
    add("--weight-decay", "DECAY", "AdamW's weight decay (0.01)", type=float)
    add("--class-weights", ("balanced", "none"), "weigh rare classes more in the loss (balanced)")
    add(
        "--augment",
        "KINDS",
        "none, or a list from flips,turns,colour,stain,rotation,scaling,gamma,noise "
        "(flips,turns,colour, with stain for 8-bit RGB; none where frozen features are cached; to "
        "segment, all but stain)",
    )
    add(
        "--flip-axes",
        "AXES",
        "none, or a list from slices,rows,columns that flips may reverse; turns need the last two "
        "(all; for segmentation, those along which no class keeps to one side)",
    )
    add("--seed", "SEED", "the seed of new weights, order, augmentation and split (0)", type=int)
    add("--checkpoint-every", "SECONDS", "how often to save within an epoch (60)", type=float)
    add = _group(
        parser,
        "segmentation and pixel-regression",
        "Their defaults are --epochs 20, --live-epochs for half of those, --batch 1, --head-lr "
        "2e-3 and --class-weights none. With weights they are --warmup 1 and --lr 1e-4, and "
        "without, --lr 1e-3, or 3e-3 for unet and unet3d. Unless --epochs is given, an epoch has "
        "from 100 to 12,500 steps.",
    )
    add(
        "--crop",
        "SIZE",
        "train on random crops of a side or a size, such as 512 or 64x160x160; or none (crops of "
        "about 256x256 or 128x128x128, where images are over twice that and the model is ours)",
        type=_crop,
    )
    add("--by-class", "SHARE", "the share of crops whose class is drawn first (2/3)", type=float)
    add(
        "--ignore",
        "VALUE",
        "labels to leave out besides nodata. background leaves out what no shape covers, and none "
        "takes nodata as a class (only nodata is left out)",
        nargs="+",
    )
    add("--classes", "VALUE", "the only labels that count (all that occur)", nargs="+")
    text = "the attribute with a shape's class; none also numbers Slicer's segments (detected)"
    add("--class-property", "NAME", text)
    add("--background", "VALUE", "the class that mean scores leave out, or none (0 or black)")
    _add_resources(parser)


def _add_run(parser: ArgumentParser) -> Callable[..., None]:
    add = flags_of(parser)
    add("folder", "RUN", "the folder of a trained run", type=Path)
    add("--checkpoint", ("best", "last"), "which epoch's weights to use (best)", default="best")
    add("--overwrite", None, "replace results that exist")
    return add


def _add_applied_run(parser: ArgumentParser, labelled: bool = False) -> Callable[..., None]:
    add = _add_run(parser)
    add("--model", "FILE.py:NAME", "your own model, if the run trained one; or a moved encoder")
    add("--any-band-names", None, "accept images whose bands have other names than in training")
    _add_table(parser, labelled)
    _add_resources(parser)
    return add


def add_evaluate(parser: ArgumentParser) -> None:
    add = _add_applied_run(parser, labelled=True)
    add("table", "TABLE", "a table or a dataset's folder (the run's own)", type=Path, nargs="?")
    text = "the rows to score (test; all, if you name a table that has no test rows)"
    add("--split", ("test", "validation", "all"), text)
    text = "the distance that surface Dice allows, in mm, m or \u00b5m (a pixel's longest side)"
    add("--tolerance", "DISTANCE", text, type=float)
    add("--keep-seen", None, "also score patients that trained or validated the run")
    add("--out", "FOLDER", "the folder for the report and its tables (RUN/evaluation)", type=Path)


def add_predict(parser: ArgumentParser) -> None:
    add = _add_applied_run(parser)
    text = "an image, a folder of images, a table, or a dataset's folder for its imagesTs"
    add("files", "INPUT", text, type=Path, nargs="+")
    text = "the table (RUN/predictions.csv), or a segmentation's folder or map (RUN/predictions)"
    add("--out", "PATH", text, type=Path)
    text = "also save pooled features in an .npz, or each patch's in an .h5 or a folder of them"
    add("--embeddings", "PATH", text, type=Path)
    add("--probabilities", None, "also save a segmentation's probability of each class")
    add = flags_of(parser.add_mutually_exclusive_group())
    add("--mask", "MASK", "tissue, or one mask file for all images (as in training)", type=Path)
    add("--masks", "MASK", "one mask for each image, in their order", type=Path, nargs="+")


def add_explain(parser: ArgumentParser) -> None:
    add = _add_applied_run(parser)
    add("file", "INPUT", "an image, a folder of images or a table", type=Path)
    add("more", "INPUT", "more images, folders or tables", type=Path, nargs="*", default=[])
    add("--class", "NAME", "the class to explain (the likeliest)", dest="label")
    add("--mask", "MASK", "tissue, or one mask file for all images (as in training)", type=Path)
    add("--out", "PATH", "a .png, .jpg, .pdf, .svg or folder (RUN/NAME_explained.png)", type=Path)
    add("--tiff", None, "also save both maps as colour pyramids, and as float32 in *_scores.tif")
    add("--geojson", None, "also save up to 20 of the strongest regions, as QuPath's annotations")


def add_export(parser: ArgumentParser) -> None:
    add = _add_run(parser)
    add("--out", "FOLDER", "the folder to write (RUN/export)", type=Path)
    add("--model", "MODEL", "a patch encoder that is your own, or whose folder has moved")


def add_plan(parser: ArgumentParser) -> None:
    add = flags_of(parser)
    add("file", "FILE", "the image or volume to plan for", type=Path)
    add("--out", "PNG", "the drawing of the tiles (FILE_tiles.png, in this folder)", type=Path)
    add("--crop", "SIZE", "a segmentation's crops, or none (as for train)", type=_crop)
    _add_model(parser)
    _add_resources(parser)


def add_doctor(parser: ArgumentParser) -> None:
    flags_of(parser)("--gpu", None, "also check and time each kind of kernel on the GPU")


def add_demo(parser: ArgumentParser) -> None:
    add = flags_of(parser.add_mutually_exclusive_group())
    add("--image", "PATH", "an image to train on (generated images)", type=Path)
    add("--size", "SIDE", "the generated images' side (2048)", type=between(64, 8192), default=2048)
    add = flags_of(parser)
    add("--steps", "N", "training steps (60, or 20 with --image)", type=between(1, 10**6))
    add("--tile", "SIDE", "a tile's side in pixels (512)", type=between(16, 8192), default=512)
    add_device(add)


def add_check(parser: ArgumentParser) -> None:
    add, side = flags_of(parser), between(1, 8192)
    shape = functools.partial(add, action="store", type=side)
    add("model", "MODEL", "a name from js.models, or FILE.py:NAME for your own")
    text = "the random image's shape (2 3 131 163)"
    shape("--shape", None, text, nargs=4, metavar=tuple("NCHW"), default=(2, 3, 131, 163))
    text = "the shape of a random volume, in place of the image"
    shape("--volume", None, text, nargs=5, metavar=tuple("NCDHW"), type=between(1, 1024))
    text = "the shape of a further input, such as 2 1 or 2 3 66 82; may be repeated"
    shape("--input", "N", text, nargs="+", action="append")
    add("--tile", "SIDE", "a tile's side in pixels (chosen to suit the model)", type=side)
    add("--dtype", ("float64", "float32"), "the type to compare in (float64)", default="float64")
