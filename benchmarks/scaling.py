"""A gigapixel in flat memory, with and without its glass; two ranks; and lightstream beside us."""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import report
import synthetic_slide
from lightstream_peer import lightstream_step
from processes import dispatch, in_a_process, peak_memory, spend_no_spare_memory

import jt_stream as js

SMALL, LARGE, TILE = 10_240, 32_768, 1024
SHARED_SIDE, SLIDE_SIDE, SLIDES = 3072, 1280, 4
PEER_SIDE, PEER_TILES = 3072, (1536, 2048, 3072)


def timed_step(model, image, **settings):
    """Time one step, after two small ones that compile. The optimiser is returned too."""
    import jittor as jt

    from jt_stream.stream.counters import counting

    spend_no_spare_memory()
    stream = js.Stream(model, mean=0.5, std=0.25, **settings)
    optimizer, label = jt.optim.SGD(model.parameters(), 0), jt.array([1])
    patch = np.random.default_rng(0).integers(0, 256, (1, 3, 256, 256), np.uint8)
    for pixels, mask in ((patch, np.tri(8)), (patch, np.tri(8)), (image, None)):
        start = time.perf_counter()
        with counting() as done:
            optimizer.step(jt.nn.cross_entropy_loss(stream(pixels, mask=mask), label))
            jt.sync_all()
    seconds, plan = time.perf_counter() - start, stream.plan(image.shape)
    return {
        "seconds": seconds,
        "peak": peak_memory(),
        "tile": plan.tile[0],
        "tiles": int(np.prod(plan.tiles)),
        "scratch": plan.scratch_bytes,
        "recomputed": done["backward tiles"],
    }, optimizer


def small_step(path, head, mask):
    import jittor as jt

    from jt_stream.cli.demo.network import WIDTHS, small_backbone

    jt.set_global_seed(0)
    pool = jt.nn.AdaptiveMaxPool2d(1) if head == "max" else jt.nn.AdaptiveAvgPool2d(1)
    model = jt.nn.Sequential(small_backbone(3), pool, jt.nn.Flatten(), jt.nn.Linear(WIDTHS[-1], 2))
    image = js.open_image(path)
    run = timed_step(model, image, tile=TILE, mask=mask)[0]
    return run | {"kept": float(js.find_tissue(image).mean()) if mask else 1}


def resnet_step(side, settings, folder=None):
    import jittor as jt

    jt.set_global_seed(0, different_seed_for_mpi=False)
    model = js.freeze_norm_stats(js.models.resnet18(num_classes=2))
    image = np.random.default_rng(0).integers(0, 256, (1, 3, side, side), np.uint8)
    run, optimizer = timed_step(model, image, **settings)
    if folder:
        np.savez(Path(folder, "weights.npz"), **{k: p.numpy() for k, p in model.named_parameters()})
        np.save(Path(folder, "image.npy"), image)
        np.save(Path(folder, "gradient.npy"), model.conv1.weight.opt_grad(optimizer).numpy())
    return run


def train_epoch(table, out):
    """Time the second epoch of `jt-stream train`, without validation and checkpoints."""
    from jt_stream.study.run.trainer import Training

    stock, times = Training._train_epoch, []

    def timed(self):
        start = time.perf_counter()
        stock(self)
        times.append(time.perf_counter() - start)

    with mock.patch.object(Training, "_train_epoch", timed):
        js.train.fit(table, out, weights="none", norms="frozen", epochs=2, batch=SLIDES, tile=768)
    return {"seconds": times[-1]}


def gigapixel(folder):
    runs, rows = {}, []
    for side in (SMALL, LARGE):
        synthetic_slide.write(f"{folder}/{side}.tif", side)
    for case in (
        (SMALL, "mean", None),
        (LARGE, "mean", None),
        (LARGE, "mean", "tissue"),
        (LARGE, "max", None),
    ):
        side, head, mask = case
        run = runs[case] = in_a_process(small_step, f"{folder}/{side}.tif", head, mask)
        figures = (
            f"{run['seconds']:.1f}",
            f"{run['seconds'] / side**2 * 1e9:.0f}",
            f"{run['peak'] / 1e9:.2f}",
        )
        rows.append(
            (side, head, mask or "none", *figures, f"{run['recomputed']} of {run['tiles']}")
        )
    small, large, masked, peaked = runs.values()
    time_growth = large["seconds"] / small["seconds"] * (SMALL / LARGE) ** 2 - 1
    titles = "side", "head", "mask", "step, s", "ns per pixel", "peak, GB", "tiles recomputed"
    return (
        f"{report.table(titles, rows)}\n\nFrom {SMALL} to {LARGE} pixels a side, time per pixel "
        f"changes by **{time_growth:+.0%}** and peak memory by "
        f"**{large['peak'] / small['peak'] - 1:+.0%}**, with {large['scratch'] / 1e9:.2f} GB of "
        f"scratch. The tissue mask keeps {masked['kept']:.1%}, and its step costs "
        f"**{masked['seconds'] / large['seconds']:.0%}** of the unmasked one. The max head's "
        f"backward pass skips **{1 - peaked['recomputed'] / peaked['tiles']:.1%}** of the tiles."
    )


def ranks(folder):
    def on(count, job, *arguments):
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(count)]
        launcher += ["--allow-run-as-root"] * (os.geteuid() == 0)
        return in_a_process(job, *arguments, launcher=launcher, OMP_NUM_THREADS="1")["seconds"]

    lines = ["file,label,split"]
    for i in range(SLIDES + 1):
        side = SLIDE_SIDE if i < SLIDES else 64
        PIL.Image.fromarray(
            np.random.default_rng(i).integers(0, 256, (side, side, 3), np.uint8)
        ).save(f"{folder}/{i}.png", compress_level=0)
        lines.append(f"{i}.png,{i % 2},{'train' if i < SLIDES else 'validation'}")
    Path(table := f"{folder}/labels.csv").write_text("\n".join(lines))
    settings = {"tile": 768, "distribute": "blocks"}
    times = {
        f"one image of {SHARED_SIDE}, in blocks": [
            on(n, resnet_step, SHARED_SIDE, settings) for n in (1, 2)
        ],
        f"`jt-stream train`, {SLIDES} slides of {SLIDE_SIDE}": [
            on(n, train_epoch, table, f"{folder}/run{n}") for n in (1, 2)
        ],
    }
    rows = [
        (name, f"{one:.1f}", f"{two:.1f}", f"**{one / two:.2f}x**")
        for name, (one, two) in times.items()
    ]
    apart, alone = on(2, resnet_step, SHARED_SIDE, {"tile": 768}), next(iter(times.values()))[0]
    rows.append(
        (
            "the machine's limit: an image each",
            f"{2 * alone:.1f}",
            f"{apart:.1f}",
            f"{2 * alone / apart:.2f}x",
        )
    )
    return report.table(("ResNet-18 step", "1 rank, s", "2 ranks, s", "speed-up"), rows)


def lightstream(folder):
    ours = [in_a_process(resnet_step, PEER_SIDE, own, folder) for own in ({}, {"memory": "4GB"})]
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"}
    theirs = [in_a_process(lightstream_step, folder, tile, **huge_pages) for tile in PEER_TILES]
    best, error = min(theirs, key=lambda run: run["seconds"]), max(run["error"] for run in theirs)
    if not error < 1e-2:
        raise SystemExit(f"our gradient and lightstream's differ by {error:.0e}")
    names = "jt_stream", 'jt_stream, `memory="4GB"`', *["lightstream"] * len(theirs)
    rows = [
        (name, run["tile"], f"{run['seconds']:.1f}", f"{run['peak'] / 1e9:.2f}")
        for name, run in zip(names, ours + theirs, strict=True)
    ]
    return (
        f"{report.table((f'ResNet-18 at {PEER_SIDE}', 'tile', 'step, s', 'peak, GB'), rows)}\n\n"
        f"With nothing retained we are **{best['seconds'] / ours[0]['seconds']:.1f}x** as fast as "
        f"lightstream at its best tile, in {ours[0]['peak'] / best['peak']:.2f} of the memory. The "
        f"first layer's gradients differ by at most {error:.0e}."
    )


PARTS = {gigapixel: (), ranks: (), lightstream: ("torch", "lightstream")}


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS])
    options = parser.parse_args()
    for part, packages in PARTS.items():
        if options.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                print(text := f"{report.header(*packages)}\n\n{part(folder)}", flush=True)
            if options.write:
                report.publish(part.__name__, text)


if __name__ == "__main__":
    dispatch(main, small_step, resnet_step, train_epoch, lightstream_step)
