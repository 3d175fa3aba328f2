"""Training steps, streamed and on the whole image with stock Jittor. Each has its own process."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import report
from processes import dispatch, in_a_process, peak_memory, spend_no_spare_memory

TILE = 768
LIVE = "ResNet-18, live BatchNorm"
LIVE_CHECKED = 2048  # a side at which float64 fits in memory
#: The side for the comparison of gradients, and the side streamed if that is larger.
TABLES = {
    "streaming": {"ResNet-18": (3072,), "MobileNetV2": (3072,)},
    "live_norms": {LIVE: (4096,)},
    "mixing": {"DeepLab-style": (2047,), "token-style": (2048,)},
    "convnext": {"ConvNeXt-T": (1536, 4096)},
}
#: For each network, the tile that is compared with the usual one, on an image of this side.
SMALL_TILES, SMALL_TILE_SIDE = {"MobileNetV2": 128, "ResNet-18": 256}, 1536
FLUSH_SUBNORMALS = """
#if defined(__x86_64__)
#pragma omp parallel
__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
"""
TITLES = (
    "network",
    "image",
    "run",
    "step, s",
    "peak, GB",
    "planned, GB",
    "scratch, GB",
    "time per pixel vs whole",
    "memory vs whole",
    "gradient error",
)


def train(network, size, streamed, steps, gradient_file, tile=TILE):
    import jt_stream as js
    from jt_stream.stream.counters import counting

    # isort: split
    import jittor as jt
    import psutil
    from jittor import models, nn

    if not streamed:  # as our kernels do, on every thread
        jt.code([1], "int32", cpu_src=FLUSH_SUBNORMALS).sync()
    jt.set_global_seed(0)
    if network.startswith("ResNet-18"):
        m = models.resnet18()
        stages = m.layer1, m.layer2, m.layer3, m.layer4
        backbone, width = nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, *stages), 512
    elif network == "ConvNeXt-T":
        m = js.models.convnext_tiny()
        backbone, width = nn.Sequential(m.stem, m.stages), m.num_features
    elif network in TABLES["mixing"]:
        import mixing

        backbone, width = mixing.NETWORKS[network](), mixing.CLASSES
    else:
        backbone, width = models.mobilenet_v2().features, 1280
    rng = np.random.default_rng(0)
    for layer in backbone.modules():  # so that the signal neither dies nor explodes without norms
        if isinstance(layer, nn.Conv):
            shape = tuple(layer.weight.shape)
            layer.weight.assign(jt.array(rng.normal(0, 1.2 / np.sqrt(np.prod(shape[1:])), shape)))
        elif getattr(layer, "gamma", None) is not None:
            layer.gamma.assign(jt.full_like(layer.gamma, 0.5))
    if network != LIVE:
        js.freeze_norm_stats(backbone)
    head = nn.Linear(width, 2)
    parameters = backbone.parameters() + head.parameters()
    # It learns nothing, or the loss would reach 0 and leave the backward pass no work.
    optimizer = jt.optim.SGD(parameters, 0, momentum=0.9)
    initial = [parameter.numpy() for parameter in parameters]
    spend_no_spare_memory()
    stream = js.Stream(backbone, tile, mean=0.5, std=0.25)

    def step(pixels):
        if streamed:
            features = stream(pixels)
        else:
            features = backbone(((jt.array(pixels).float32() / 255 - 0.5) / 0.25).stop_grad())
        optimizer.step(nn.cross_entropy_loss(head(features.mean([2, 3])), jt.array([1])))
        jt.sync_all()

    def image(height, width):
        return rng.integers(0, 256, (1, 3, height, width), np.uint8)

    def compiled():
        return {
            line.split()[-1]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "_op.so" in line
        }

    for _ in range(2):  # the first two steps compile different things
        step(image(128, 256) if network == "token-style" else image(96, 128))  # whole windows
    for parameter in parameters:  # so that the gradients compared are of the very same weights
        parameter.assign(jt.array(initial.pop(0)))
    known, pixels, times, resident = compiled(), image(size, size), [], []
    if network == LIVE and size == LIVE_CHECKED:
        learned = (p.numpy() for p in parameters if not p.is_stop_grad())
        np.savez(Path(gradient_file).with_name("inputs.npz"), pixels, *learned)
    written = psutil.Process().io_counters().write_chars
    for index in range(steps):
        start = time.perf_counter()
        with counting() as done:
            step(pixels)
        times.append(time.perf_counter() - start)
        resident.append(psutil.Process().memory_info().rss)
        if index == 0 and gradient_file:
            learned = [p for p in backbone.parameters() if not p.is_stop_grad()]
            np.savez(gradient_file, *(p.opt_grad(optimizer).numpy() for p in learned))
            written += os.path.getsize(gradient_file)
    return {
        "seconds": statistics.median(times),
        "spread": (max(times) - min(times)) / 2 / statistics.median(times),
        "peak": peak_memory(),
        "planned": stream.plan(pixels.shape).peak_bytes,
        "scratch": stream.plan(pixels.shape).scratch_bytes,
        "written": (psutil.Process().io_counters().write_chars - written) / steps,
        "pixels": size**2,
        "resident": resident,
        "first": times[0],
        "last step": dict(done),
        "new kernels": len(compiled() - known),
    }


def live_resnet_in_float64(folder):
    """Take the reference step in PyTorch. Jittor's float32 statistics are too rough for that."""
    import torch
    import torch.nn.functional as F

    with np.load(f"{folder}/inputs.npz") as saved:
        pixels, *parameters = (torch.tensor(a.astype(float)) for a in saved.values())
    remaining = iter([p.requires_grad_() for p in parameters])

    def layer(x, stride=1):
        weight, scale, shift = (next(remaining) for _ in range(3))
        x = F.conv2d(x, weight, None, stride, weight.shape[2] // 2)
        return F.batch_norm(x, None, None, scale, shift, training=True)

    x = F.max_pool2d(layer((pixels / 255 - 0.5) / 0.25, 2).relu(), 3, 2, 1)
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        x = (layer(layer(x, stride).relu()) + (x if stride == 1 else layer(x, 2))).relu()
    F.cross_entropy(F.linear(x.mean((2, 3)), *remaining), torch.tensor([1])).backward()
    np.savez(f"{folder}/exact.npz", *(p.grad.numpy() for p in parameters[:-2]))


def live_errors():
    """Return the errors of the streamed and of stock Jittor's gradients, against float64."""
    with tempfile.TemporaryDirectory() as folder:
        files = f"{folder}/streamed.npz", f"{folder}/whole.npz"
        for streamed, file in zip((True, False), files, strict=True):
            in_a_process(train, LIVE, LIVE_CHECKED, streamed, 1, file)
        in_a_process(live_resnet_in_float64, folder)
        return [gradient_error(file, f"{folder}/exact.npz") for file in files]


def gradient_error(got, want):
    with np.load(got) as ours, np.load(want) as theirs:
        return max(np.linalg.norm(ours[k] - theirs[k]) / np.linalg.norm(theirs[k]) for k in theirs)


def measure(name, write):
    rows, new_kernels, notes = [], 0, []

    def add(network, size, run, whole=None, error=None):
        spread = f" ±{run['spread']:.0%}" if run["spread"] else ""
        cells = [network, size, "whole" if run is whole else "streamed"]
        cells += f"{run['seconds']:.1f}{spread}", f"{run['peak'] / 1e9:.2f}"
        if run is not whole:
            cells += f"{run['planned'] / 1e9:.2f}", f"{run['scratch'] / 1e9:.2f}"
        if whole and run is not whole:
            time = run["seconds"] / run["pixels"] / (whole["seconds"] / whole["pixels"])
            cells += f"**{time:.2f}x**", f"**{run['peak'] / whole['peak']:.2f}x**"
            cells.append("" if error is None else f"{error:.0e}")
        rows.append([*cells, *[""] * len(TITLES)][: len(TITLES)])
        print(report.line(rows[-1]), flush=True)

    folder = tempfile.gettempdir()
    system = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", folder], text=True).strip()
    if system in ("tmpfs", "ramfs"):
        raise SystemExit(f"{folder} is in memory. Point TMPDIR at a disk.")
    head = f"{report.header()} Tile {TILE}, batch 1, scratch on {system}."
    print(head, report.table(TITLES, []), sep="\n\n")
    for network, (size, *larger) in TABLES[name].items():
        with tempfile.TemporaryDirectory() as folder:
            files = f"{folder}/streamed.npz", f"{folder}/whole.npz"
            streamed = in_a_process(train, network, size, True, 3, files[0])
            whole = in_a_process(train, network, size, False, 3, files[1])
            error = gradient_error(*files)
        add(network, size, whole, whole)
        add(network, size, streamed, whole, error)
        for side in larger:
            add(network, side, in_a_process(train, network, side, True, 1, None), whole)
        new_kernels += streamed["new kernels"]
        if network == LIVE:
            error, stock_error = live_errors()
            notes.append(
                f"A step with live BatchNorm wrote {streamed['written'] / 1e9:.1f} GB. Against "
                f"PyTorch in float64 at {LIVE_CHECKED} x {LIVE_CHECKED}, its gradients erred by "
                f"{error:.0e} streamed and by {stock_error:.0e} in stock Jittor."
            )
        if not error < 1e-2:
            raise SystemExit(f"{network}: the streamed gradients are off by {error:.0e}")
    if name == "streaming":
        large = in_a_process(train, "ResNet-18", 8192, True, 1, None)
        add("ResNet-18", 8192, large)
        resident = in_a_process(train, "ResNet-18", 1024, True, 50, None)["resident"]
        sizes = ", ".join(f"{resident[n - 1] / 1e6:.0f} MB after step {n}" for n in (5, 25, 50))
        notes.append(
            f"Over 50 ResNet-18 steps at 1024 x 1024, resident memory was {sizes}. After a warm-up "
            f"at 96 x 128, the streamed runs loaded {new_kernels + large['new kernels']} new "
            f"kernels."
        )
    print("", *notes, sep="\n")
    if write:
        parts = head, report.table(TITLES, rows), " ".join(notes)
        report.publish(name, "\n\n".join(filter(None, parts)))


def measure_tiles(write):
    titles = "network", "tile", "step, s", "first step, s", f"vs tile {TILE}", "peak, GB"
    titles += "kernel calls", "dispatch per call, µs", "with moving data, µs"
    head, rows = f"{report.header()} {SMALL_TILE_SIDE} x {SMALL_TILE_SIDE}, batch 1.", []
    print(head, report.table(titles, []), sep="\n\n")
    for network, small in SMALL_TILES.items():
        rounds = {TILE: [], small: []}
        for tile in (TILE, small) * 3:  # in turns, as a shared machine's speed drifts
            rounds[tile].append(in_a_process(train, network, SMALL_TILE_SIDE, True, 3, None, tile))
        runs = {
            tile: sorted(own, key=lambda run: run["seconds"])[1] for tile, own in rounds.items()
        }
        for tile, run in runs.items():
            done = run["last step"]
            calls, outside = done["kernel calls"], done["tile seconds"] - done["kernel seconds"]
            each = (f"{s / calls * 1e6:.1f}" for s in (outside - done["host seconds"], outside))
            cells = [network, tile, f"{run['seconds']:.2f}", f"{run['first']:.2f}"]
            cells += (
                f"**{run['seconds'] / runs[TILE]['seconds']:.2f}x**",
                f"{run['peak'] / 1e9:.2f}",
            )
            rows.append([*cells, f"{calls:,}", *each])
            print(report.line(rows[-1]), flush=True)
    if write:
        report.publish("tiles", f"{head}\n\n{report.table(titles, rows)}")


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=[*TABLES, "tiles"])
    options = parser.parse_args()
    for name in [options.only] if options.only else [*TABLES, "tiles"]:
        if name == "tiles":
            measure_tiles(options.write)
        else:
            measure(name, options.write)


if __name__ == "__main__":
    dispatch(main, train, live_resnet_in_float64)
