"""Parses the command line. Jittor is not imported until a command needs it."""

from __future__ import annotations

import argparse
import contextlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..runtime import launcher
from ..runtime.diagnosis import examine, why_no_gpu
from . import options as flags
from .device import import_jittor, start
from .errors import describe
from .options import between
from .quiet import jittor_filtered


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jt-stream", description="Train convolutional networks on images too large for memory."
    )
    parser.add_argument("--version", action="version", version=f"jt-stream {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, about, add_flags in (
        ("train", "train a model on a table of slides and labels", flags.add_train),
        (
            "evaluate",
            "score a trained run on labelled slides, and write a report",
            flags.add_evaluate,
        ),
        ("predict", "apply a trained run to slides, and write a CSV or maps", flags.add_predict),
        ("explain", "draw where in a slide a trained run looks", flags.add_explain),
        ("export", "write a run's backbone for timm and PyTorch", flags.add_export),
        ("plan", "show the tiles, memory and time that a slide would take", flags.add_plan),
    ):
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(run=_plan if name == "plan" else _run_study_command, command=name)
        add_flags(command)

    doctor = commands.add_parser("doctor", help="check the compiler, threads, oneDNN and CUDA")
    doctor.set_defaults(run=_doctor)
    doctor.add_argument(
        "--gpu", action="store_true", help="also run each kind of kernel on the GPU, and time it"
    )

    about = "train a small network tile by tile, and compare it with a whole-image run"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.set_defaults(run=_demo)
    images = demo.add_mutually_exclusive_group()
    images.add_argument(
        "--image", type=Path, metavar="PATH", help="a slide or other image to train on"
    )
    images.add_argument(
        "--size", type=between(64, 8192), default=2048, help="side of the generated images (2048)"
    )
    demo.add_argument(
        "--steps", type=between(1, 10**6), help="training steps (60, or 20 with --image)"
    )
    demo.add_argument("--tile", type=between(16, 8192), default=512, help="side of a tile (512)")
    flags.add_device(demo)

    about = "compare a model's streamed outputs and gradients with those of a whole image"
    check = commands.add_parser("check", help=about, description=about)
    check.set_defaults(run=_check)
    check.add_argument(
        "model", metavar="MODEL", help="a name from js.models, or FILE.py:NAME for your own"
    )
    check.add_argument(
        "--shape",
        type=between(1, 8192),
        nargs=4,
        default=(2, 3, 131, 163),
        metavar=("N", "C", "H", "W"),
        help="of the random image (2 3 131 163)",
    )
    check.add_argument(
        "--volume",
        type=between(1, 1024),
        nargs=5,
        metavar=("N", "C", "D", "H", "W"),
        help="the shape of a random volume, in place of the image",
    )
    check.add_argument(
        "--input",
        type=between(1, 8192),
        nargs="+",
        action="append",
        metavar="N",
        help="the shape of a further input, such as 2 1 or 2 3 66 82; may be repeated",
    )
    check.add_argument("--tile", type=between(1, 8192), help="side of a tile (to suit the model)")
    check.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    for command in commands.choices.values():
        flags.add_verbose(command)
    return parser


def _run_study_command(options: argparse.Namespace) -> int:
    from . import explain, predict, study

    commands = {"predict": predict.run, "explain": explain.run}
    return int((commands.get(options.command) or getattr(study, options.command))(options))


def _plan(options: argparse.Namespace) -> int:
    from ..images.files.atomic import require_place
    from ..study.data.files import stem_of
    from ..study.data.labels import unlisted_item
    from ..study.run.settings import settings_for
    from .explain import require_picture
    from .study import given_settings

    settings = settings_for(given_settings(options), options.file)
    image = settings.reader.open(unlisted_item(options.file))
    out = options.out or Path(f"{stem_of(options.file)}_tiles.png")
    require_place(out, options.file)
    require_picture(out)
    start(options.device)
    from . import plan

    plan.run(image, settings, out, options.dtype)
    return 0


def _check(options: argparse.Namespace) -> int:
    import_jittor()
    from . import check

    shapes = options.volume or options.shape, *(options.input or ())
    return check.run(options.model, shapes, options.tile, options.dtype)


def _doctor(options: argparse.Namespace) -> int:
    broken = False
    for subject, state, remedy, fatal in examine():
        print(f"{subject:<14}{state}", flush=True)
        if remedy:
            print(f"{'':<14}to mend: {remedy}")
        broken |= fatal
    if broken or not options.gpu:
        return int(broken)
    if reason := why_no_gpu():
        raise ValueError(f"--gpu: {reason}")
    import_jittor()
    from . import gpu

    return gpu.run()


def _demo(options: argparse.Namespace) -> int:
    from ..images import open_image

    image = open_image(options.image) if options.image else None  # fails before Jittor compiles
    start(options.device)
    from .demo import command as demo

    if image:
        demo.on_file(image, options.steps or 20, options.tile)
    else:
        demo.on_generated_images(options.size, options.steps or 60, options.tile)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if launcher.size() > 1 and getattr(options, "command", None) != "train":
        parser.error("only train shares its work under mpirun. Run this in one process.")
    status = _run(options)
    if status and launcher.size() > 1:
        launcher.abort(status)
    return status


def _run(options: argparse.Namespace) -> int:
    log = contextlib.nullcontext() if options.verbose else jittor_filtered(not launcher.rank())
    shown: set[str] = set()

    def show(warning: object, *_: object) -> None:
        """Once, though an item is opened in every epoch."""
        if str(warning) not in shown:
            shown.add(str(warning))
            print(f"jt-stream: {warning}", file=sys.stderr)

    try:
        with log, warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            # Ops that Jittor compiled without jt_stream may leave the process flushing subnormals.
            warnings.filterwarnings("ignore", "The value of the smallest subnormal")
            return int(options.run(options))
    except (OSError, ValueError, MemoryError, ImportError, FloatingPointError) as error:
        print(f"jt-stream: {describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
