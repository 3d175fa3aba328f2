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
from .quiet import jittor_filtered

#: Each command's summary, and the function that adds its flags.
COMMANDS = {
    "train": ("train a model on a table of images and labels", flags.add_train),
    "evaluate": ("score a trained run on labelled images, and write a report", flags.add_evaluate),
    "predict": ("apply a trained run to images, and write a CSV or maps", flags.add_predict),
    "explain": ("draw where in an image a trained run looks", flags.add_explain),
    "export": ("write a run's whole model for PyTorch", flags.add_export),
    "plan": ("show the tiles, memory and time that an image would take", flags.add_plan),
    "doctor": ("check the compiler, threads, oneDNN and CUDA", flags.add_doctor),
    "demo": ("train a small network by tiles, and compare with a whole-image run", flags.add_demo),
    "check": ("compare a model's streamed results with those of a whole image", flags.add_check),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jt-stream", description="Train convolutional networks on images too large for memory."
    )
    parser.add_argument("--version", action="version", version=f"jt-stream {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    runners = {"plan": _plan, "doctor": _doctor, "demo": _demo, "check": _check}
    for name, (about, add_flags) in COMMANDS.items():
        description = f"{about[0].upper()}{about[1:]}. Defaults are in brackets."
        command = commands.add_parser(name, help=about, description=description)
        command.set_defaults(run=runners.get(name, _run_study_command), command=name)
        add_flags(command)
        command.add_argument("--verbose", action="store_true", help="show Jittor's log")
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

    settings = settings_for(given := given_settings(options), options.file)
    image = settings.reader.open(unlisted_item(options.file))
    out = options.out or Path(f"{stem_of(options.file)}_tiles.png")
    require_place(out, options.file)
    require_picture(out)
    start(options.device)
    from . import plan

    plan.run(image, settings, out, given)
    return 0


def _check(options: argparse.Namespace) -> int:
    import_jittor()
    from ..analysis.check import check
    from ..models.catalogue import CATALOGUE, create
    from ..models.config import Config
    from ..models.own import from_file
    from ..models.timm_models import from_timm, is_in_timm

    name, shapes = options.model, (options.volume or options.shape, *(options.input or ()))
    if ":" in name:
        module = from_file(name)
    elif name not in CATALOGUE and is_in_timm(name):
        module = from_timm(name, Config(), shapes[0][1])
    else:
        module = create(name, in_channels=shapes[0][1])
    return int(not check(module, *shapes, tile=options.tile, dtype=options.dtype))


def _doctor(options: argparse.Namespace) -> int:
    broken = False
    for subject, state, remedy, fatal in examine():
        print(f"{subject:<14}{state}", flush=True)
        if remedy:
            print(f"{'':<14}to fix: {remedy}")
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
    if launcher.size() > 1 and options.command != "train":
        parser.error("only train shares its work under mpirun. Run this in one process.")
    status = _run(options)
    if status and launcher.size() > 1:
        launcher.abort(status)
    return status


def _run(options: argparse.Namespace) -> int:
    log = contextlib.nullcontext() if options.verbose else jittor_filtered(not launcher.rank())
    shown: set[str] = set()

    def show(warning: object, *_: object) -> None:
        """Print each warning once, though an image is opened in every epoch."""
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
