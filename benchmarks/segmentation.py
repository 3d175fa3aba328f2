"""`jt-stream predict` on a scene the size of a Sentinel-2 tile, against MONAI's sliding windows."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import rasterio
import report
from scipy import ndimage

os.environ.setdefault("FIX_TORCH_ERROR", "0")  # keeps PyTorch's memory out of our figures
import jt_stream as js

sys.path.append(str(ROOT := Path(__file__).parents[1]))
SLIDE = ROOT.parent / "shared/data/cmu_small_region.svs"
PROFILE = {"driver": "GTiff", "crs": "EPSG:32633", "tiled": True, "compress": "deflate"}
PROFILE |= {
    "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 56e5),
    "blockxsize": 512,
    "blockysize": 512,
}
#: The side of the corners that PyTorch runs whole, and more than half the network's reach.
CORNER, HALO = 2880, 384
WINDOWS = (256, 512, 1024)


def save(path, pixels, **profile):
    count, height, width = pixels.shape
    shape = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    with rasterio.open(path, "w", **PROFILE, **shape, **profile) as file:
        file.write(pixels)


def make_run(folder, side):
    """Make a run on the slide's texture as four 12-bit bands, in three classes by colour."""
    rgb = js.open_image(SLIDE).read(0, 0, 2967, 2220).astype(np.uint16)
    bands = np.vstack([rgb, rgb[:1] // 2 + rgb[2:] // 2]) * 16 + 1
    bands += np.random.default_rng(0).integers(16, size=bands.shape, dtype=np.uint16)
    smooth = ndimage.gaussian_filter(rgb[1].astype(np.float32), 6)
    save(folder / "small.tif", bands, nodata=0)
    save(folder / "labels.tif", np.digitize(smooth, (120, 215)).astype(np.uint8)[None] + 1)
    grown = [(0, 0), *((0, max(side - n, 0)) for n in bands.shape[1:])]
    save(
        folder / "scene.tif",
        np.pad(bands, grown, "symmetric")[:, :side, :side],
        nodata=0,
        predictor=2,
    )
    (folder / "table.csv").write_text("file,label\nsmall.tif,labels.tif")
    js.train.fit(folder / "table.csv", folder / "run", task="segmentation", crop=512, epochs=3)
    js.train.Predictor(folder / "run").predict(folder / "small.tif")  # compiles
    return {}


def ours(folder, _):
    """Time the whole command. Reading overlaps the network, so it counts in processor time."""
    from jt_stream.cli.main import main
    from jt_stream.stream.storage.source import Source
    from jt_stream.study.run.runs import Run
    from jt_stream.study.tasks.segmentation import Segmentation

    spent = {"reading": 0.0, "writing": 0.0}

    def timing(owner, name, job, clock):
        stock = getattr(owner, name)

        def timed(*arguments):
            start, result = clock(), stock(*arguments)
            spent[job] += clock() - start
            return result

        return mock.patch.object(owner, name, timed)

    with (
        timing(Run, "sample", "reading", time.perf_counter),
        timing(Source, "_read", "reading", time.thread_time),
        timing(Segmentation, "write", "writing", time.perf_counter),
    ):
        paths = folder / "run", folder / "scene.tif", "--out", folder / "ours.tif", "--overwrite"
        assert main(["predict", *map(str, paths)]) == 0
    return spent


def network(folder):
    """Rebuild the run's model in PyTorch, taking raw bands."""
    import safetensors.torch
    import torch

    from tests.torch_unet import unet_scores

    torch.set_flush_denormal(True), torch.set_grad_enabled(False)
    weights = safetensors.torch.load_file(folder / "run/best.safetensors")
    preprocessing = json.loads((folder / "run/run.json").read_text())["intake"]
    mean, std = (65535 * torch.tensor(preprocessing[k]).reshape(-1, 1, 1) for k in ("mean", "std"))
    return lambda x: unet_scores(weights, (x - mean) / std)


def read(path, window=None):
    import torch

    with rasterio.open(path) as file:
        return torch.from_numpy(file.read(window=window, out_dtype="float32"))[None]


def peer_model(folder, side, mode):
    import torch

    plain = network(folder)
    if mode == "eager":
        return plain

    class Last(torch.nn.Module):
        def forward(self, x):
            return plain(x.contiguous(memory_format=torch.channels_last))

    if mode == "channels last":
        return Last()
    traced = torch.jit.freeze(torch.jit.trace(Last().eval(), torch.zeros(1, 4, side, side)))
    return torch.jit.optimize_for_inference(traced) if mode == "fused by oneDNN" else traced


def tune_peer(folder, side):
    """Choose the peer's fastest window and mode for the scene, by timing single windows."""
    import torch

    times = {}
    for window in WINDOWS:
        count, x = (
            np.ceil((side - window) / (0.75 * window) + 1) ** 2,
            torch.rand(1, 4, window, window),
        )
        for mode in ("eager", "channels last", "frozen", "fused by oneDNN"):
            model, own = peer_model(folder, window, mode), []
            for _ in range(4 + 2**21 // window**2):
                start = time.perf_counter()
                model(x)
                own.append(time.perf_counter() - start)
            times[window, mode] = count * np.median(own[2:])
    return {"best": min(times, key=times.get)}


def peer(folder, _, window, mode):
    from monai.inferers import SlidingWindowInferer

    inferer = SlidingWindowInferer(window, overlap=0.25, mode="gaussian")
    scores = inferer(read(folder / "scene.tif"), peer_model(folder, window, mode))
    save(folder / "peer.tif", scores.numpy().argmax(1).astype(np.uint8) + 1)
    return {}


def compare(folder, side):
    """Compare two corners of our map with PyTorch's, run whole on all that they depend on."""
    model, start = network(folder), max(side - CORNER, 0) // 32 * 32
    differing, margin, count = 0, 0.0, 0
    for span, inner in (((0, min(CORNER, side)), slice(-HALO)), ((start, side), slice(HALO, None))):
        scores = model(read(folder / "scene.tif", (span, span)))[0, :, inner, inner]
        found = read(folder / "ours.tif", (span, span))[0, :, inner, inner].long() - 1
        gaps = scores.amax(0) - scores.gather(0, found)[0]
        differing, count = differing + int((gaps > 0).sum()), count + gaps.numel()
        margin = max(margin, float(gaps.max() / scores.abs().max()))
    share = float((read(folder / "ours.tif") != read(folder / "peer.tif")).double().mean())
    return {"differing": differing, "count": count, "margin": margin, "share": share}


def in_child(job, *arguments):
    """Run a job in a child process, and add its elapsed time. PyTorch keeps freed memory."""
    request = json.dumps([job.__name__, *arguments], default=str)
    line = [sys.executable, __file__, "--child", request]
    keeps = {"MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
    start, environment = time.perf_counter(), os.environ | (keeps if "peer" in job.__name__ else {})
    output = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True, env=environment)
    return json.loads(output.stdout.splitlines()[-1]) | {"seconds": time.perf_counter() - start}


def main(options):
    if not SLIDE.exists():
        raise SystemExit(f"OpenSlide's CMU-1-Small-Region is not at {SLIDE}")
    with tempfile.TemporaryDirectory() as folder:
        common = folder, options.side
        in_child(make_run, *common)
        window, mode = in_child(tune_peer, *common)["best"]
        # Ours runs before and after the peer, as the machine's speed drifts.
        before, theirs, after = (
            in_child(*job)
            for job in ((ours, *common), (peer, *common, window, mode), (ours, *common))
        )
        found = in_child(compare, *common)
    own = {name: (before[name] + after[name]) / 2 for name in before}
    titles = "", "time, s", "peak, GB", "reading, s", "writing, s"
    rows = [
        (
            "`jt-stream predict`",
            f"{own['seconds']:.0f}",
            f"**{max(before['peak'], after['peak']) / 1e9:.2f}**",
            f"{own['reading']:.1f}",
            f"{own['writing']:.1f}",
        ),
        (
            f"MONAI, windows of {window}, {mode}",
            f"{theirs['seconds']:.0f}",
            f"{theirs['peak'] / 1e9:.2f}",
            "",
            "",
        ),
    ]
    speed, share = (
        theirs["seconds"] / own["seconds"],
        (own["reading"] + own["writing"]) / own["seconds"],
    )
    summary = (
        f"On {options.side} x {options.side} pixels, ours is **{speed:.2f}x** as fast, and reading "
        f"and writing take **{share:.1%}** of its time. Of {found['count']:,} pixels that PyTorch "
        f"ran whole, {found['differing']} have another class in our map, and there the two scores "
        f"are within {found['margin']:.0e} of the largest. MONAI's windows give "
        f"**{found['share']:.3%}** of the scene another class."
    )
    print(
        text := "\n\n".join([report.header("torch", "monai"), report.table(titles, rows), summary])
    )
    if options.write:
        report.publish("segmentation", text)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        name, folder, *arguments = json.loads(sys.argv[2])
        with contextlib.redirect_stdout(sys.stderr):
            result = globals()[name](Path(folder), *arguments)
        print(
            json.dumps(result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024})
        )
    else:
        parser = report.parser(__doc__)
        parser.add_argument("--side", type=int, default=10980)
        main(parser.parse_args())
