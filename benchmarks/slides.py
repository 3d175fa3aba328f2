"""What reading and augmenting add to a ResNet-18 step, and how memory budgets hold."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import report
import tifffile

os.environ.setdefault("FIX_TORCH_ERROR", "0")  # keeps PyTorch's memory out of the figures
import jt_stream as js
from jt_stream.images.augment import KINDS
from jt_stream.images.base import Image

SLIDE = Path(__file__).parents[2] / "shared/data/cmu_small_region.svs"
BUDGETS = [
    ("resnet18", False, "1GB"),
    ("resnet18", False, "2GB"),
    ("resnet18", True, "1GB"),
    ("mobilenet_v2", False, "700MB"),
    ("efficientnet_b0", False, "1GB"),
    ("convnext_tiny", False, "2GB"),
]


def stepper(name, live=False, **settings):
    import jittor as jt

    model = js.models.create(name, num_classes=2)
    stream = js.Stream(model if live else js.freeze_norm_stats(model), **settings)
    optimizer = jt.optim.AdamW(stream.parameters(), 1e-9)

    def step(image):
        start = time.perf_counter()
        optimizer.step(stream(image).sum())
        jt.sync_all()
        return time.perf_counter() - start

    return stream, step


class Timed(Image):
    """Counts the processor time of the thread that reads."""

    def __init__(self, source):
        super().__init__(source.path, source.shape, source.dtype)
        self.source, self.seconds = source, 0.0

    def _read(self, *rectangle):
        start = time.thread_time()
        pixels = self.source.read(*rectangle)
        self.seconds += time.thread_time() - start
        return pixels


def reading(folder):
    pixels = js.open_image(SLIDE).read(0, 0, 2967, 2220).transpose(1, 2, 0)
    tiled = {"tile": (256, 256), "resolutionunit": "centimeter"}
    tifffile.imwrite(folder / "deflate.tif", pixels, compression="zlib", **tiled)
    finer = np.tile(pixels, (2, 2, 1))
    tifffile.imwrite(
        folder / "finer.tif", finer, compression="jpeg", resolution=(4e4, 4e4), **tiled
    )
    cases = {
        "Aperio, JPEG tiles": (SLIDE, None),
        "TIFF, deflate": (folder / "deflate.tif", None),
        "TIFF, JPEG tiles, resampled from twice the resolution": (folder / "finer.tif", 0.5),
    }
    _, step = stepper("resnet18", tile=768)
    for _ in range(2):
        step(pixels.transpose(2, 0, 1)[None, :, :99, :99])
    for name, (path, mpp) in cases.items():
        images = [
            Timed(js.train.augment(js.open_image(path, mpp=mpp), seed, KINDS[:4]))
            for seed in range(3)
        ]
        seconds = [step(image) for image in images]
        read = statistics.median(image.seconds for image in images)
        share = statistics.median(i.seconds / s for i, s in zip(images, seconds, strict=True))
        yield name, f"{statistics.median(seconds):.1f}", f"{read:.2f}", f"**{share:.1%}**"


def within_budget(name, live, memory):
    stream, step = stepper(name, live, memory=memory)
    for mpp in (0.6, 0.75, 0.499):
        step(image := js.open_image(SLIDE, mpp=mpp))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return stream.plan(image.shape).tile[0], f"{peak / 1e9:.2f}"


def budgets():
    for name, live, memory in BUDGETS:
        command = [sys.executable, __file__, "--child", json.dumps([name, live, memory])]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        yield name + ", live BatchNorm" * live, memory, *json.loads(output.splitlines()[-1])


def main(write):
    if not SLIDE.exists():
        raise SystemExit(f"OpenSlide's CMU-1-Small-Region is not at {SLIDE}")
    memory = report.table(("model", "budget", "tile chosen", "peak, GB"), list(budgets()))
    with tempfile.TemporaryDirectory() as folder:
        titles = "file", "step, s", "reading and augmenting, s", "share"
        text = "\n\n".join(
            [report.header(), report.table(titles, list(reading(Path(folder)))), memory]
        )
    print(text)
    if write:
        report.publish("slides", text)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(within_budget(*json.loads(sys.argv[2]))))
    else:
        main(report.parser(__doc__).parse_args().write)
