"""Parses the command line. Jittor is not imported until a command needs it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from ..runtime.diagnosis import examine, why_no_gpu


def _between(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return whole_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jt-stream", description="Train convolutional networks on images too large for memory."
    )
    parser.add_argument("--version", action="version", version=f"jt-stream {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check the compiler, threads, oneDNN and CUDA")
    doctor.set_defaults(run=_doctor)

    about = "train a small network tile by tile, and compare it with a whole-image run"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.set_defaults(run=_demo)
    images = demo.add_mutually_exclusive_group()
    images.add_argument(
        "--image", type=Path, metavar="PATH", help="a slide, PNG or JPEG to train on"
    )
    images.add_argument(
        "--size", type=_between(64, 8192), default=2048, help="side of the generated images (2048)"
    )
    demo.add_argument(
        "--steps", type=_between(1, 10**6), help="training steps (60, or 20 with --image)"
    )
    demo.add_argument("--tile", type=_between(16, 8192), default=512, help="side of a tile (512)")
    demo.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="auto takes the GPU if Jittor can use one",
    )

    about = "compare a model's streamed outputs and gradients with those of a whole image"
    check = commands.add_parser("check", help=about, description=about)
    check.set_defaults(run=_check)
    check.add_argument(
        "model", metavar="MODEL", help="a name from js.models, or FILE.py:NAME for your own"
    )
    check.add_argument(
        "--shape",
        type=_between(1, 8192),
        nargs=4,
        default=(2, 3, 131, 163),
        metavar=("N", "C", "H", "W"),
        help="of the random image (2 3 131 163)",
    )
    check.add_argument(
        "--tile", type=_between(1, 8192), help="side of a tile (a third of the image)"
    )
    check.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    return parser


def _check(options: argparse.Namespace) -> int:
    from . import check

    return check.run(options.model, options.shape, options.tile, options.dtype)


def _doctor(_: argparse.Namespace) -> int:
    broken = False
    for subject, state, mend, fatal in examine():
        print(f"{subject:<14}{state}", flush=True)
        if mend:
            print(f"{'':<14}to mend: {mend}")
        broken |= fatal
    return int(broken)


def _demo(options: argparse.Namespace) -> int:
    from ..images import open_image

    image = open_image(options.image) if options.image else None  # fails before Jittor compiles
    if options.device == "cuda" and (reason := why_no_gpu()):
        raise ValueError(f"--device cuda: {reason}")
    import jittor as jt

    from . import demo

    # Jittor raises if it is given a GPU that it cannot find.
    jt.flags.use_cuda = int({"auto": jt.has_cuda, "cpu": False, "cuda": True}[options.device])
    if image:
        demo.on_file(image, options.steps or 20, options.tile)
    else:
        demo.on_generated_images(options.size, options.steps or 60, options.tile)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (OSError, ValueError, MemoryError, ImportError) as error:
        print(f"jt-stream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
