"""Streamed steps on a GPU: against PyTorch on the whole image, and the GPU's load on a slide."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import report
import tifffile
import twins
from processes import answer, start_peer

#: Each network's input, our share of the GPU, and the target for our time over PyTorch's.
JOBS = {
    "resnet18": ((8192, 8192), "8GB", 1.0),
    "resnet50": ((6144, 6144), "8GB", 1.0),
    "mobilenet_v2": ((6144, 6144), "8GB", 0.8),
    "convnext_tiny": ((4096, 4096), "8GB", 0.8),
    "unet3d": ((128, 256, 256), "24GB", 1.2),
}
DTYPE, JPEG_TILE = "bfloat16", 256
#: Steps follow each other in a round, as in training, and the clock stops when the GPU is done.
#: A CPU only tries the script, and may take minutes for one step of PyTorch in bfloat16.
WARM_ROUNDS, ROUNDS, STEPS = {"cuda": 1, "cpu": 0}, {"cuda": 3, "cpu": 1}, {"cuda": 4, "cpu": 1}
#: By the number of axes. Under autocast, planar images are never the faster.
LAYOUTS = {2: ["channels_last"], 3: ["channels_last_3d", "contiguous_format"]}
TITLES = (
    *("network", "input", "budget", "PyTorch, ms", "ours, ms", "tile", "time vs PyTorch", "target"),
    *("gradients' distance", "autocast's error"),
)


def pixels_of(size):
    """Make smooth pixels with some grain, which JPEG decodes about as fast as tissue."""
    rng, planes = np.random.default_rng(0), (1, 3 if len(size) == 2 else 1)
    pixels = rng.integers(40, 216, (*planes, *(side // 8 for side in size)), np.uint8)
    for axis in range(2, pixels.ndim):
        pixels = pixels.repeat(8, axis)
    return pixels + rng.integers(0, 24, pixels.shape, np.uint8)


def labels_of(pixels):
    """Make one label for an image, or one for each voxel of a volume."""
    return np.array([1]) if pixels.ndim == 4 else (pixels[:, 0] > 127).astype(np.uint8)


def streamed(pipe, name, image, device, folder):
    """Serve streamed steps. `image` is a size or a path, and its pixels start on the host."""
    import jt_stream as js

    # isort: split
    import jittor as jt

    jt.flags.use_cuda = int(device == "cuda")
    model = js.freeze_norm_stats(getattr(js.models, name)(folder, num_classes=twins.CLASSES))
    stream = js.Stream(model, memory=JOBS[name][1], mean=0.5, std=0.25, dtype=DTYPE)
    pixels = js.open_image(image) if isinstance(image, Path) else pixels_of(image)
    labels = np.array([1]) if isinstance(image, Path) else labels_of(pixels)
    learned = {key: p for key, p in model.named_parameters() if not p.is_stop_grad()}
    grads = []

    def loss():
        if labels.ndim > 1:
            return stream(pixels, target=labels, loss=jt.nn.cross_entropy_loss)
        return jt.nn.cross_entropy_loss(stream(pixels), jt.array(labels))

    def steps():
        for _ in range(STEPS[device]):
            grads[:] = jt.grad(loss(), list(learned.values()), False)
            jt.sync(grads)
        jt.sync_all(True)

    def facts():
        keys = map(getattr(model, "timm_name", str), learned)
        arrays = dict(zip(keys, (grad.numpy() for grad in grads), strict=True))
        return stream.plan(pixels.shape).tile, arrays

    answer(pipe, steps, facts)


def distance(got, want):
    """The relative L2 distance between two sets of gradients."""
    got, want = (np.concatenate([own[key].ravel() for key in want]) for own in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def pytorch(pipe, name, size, device, folder, layout):
    """Serve PyTorch's steps, with the image already on the GPU and cuDNN's fastest algorithms."""
    import torch

    torch.backends.cudnn.benchmark, layout = True, getattr(torch, layout)
    model = twins.create(name, folder).to(device, memory_format=layout)

    def stepper(size, dtype):
        pixels = pixels_of(size)
        image = (torch.tensor(pixels, device=device) / 255 - 0.5) / 0.25
        image = image.to(dtype, memory_format=layout)
        labels = torch.tensor(labels_of(pixels), device=device).long()

        def step():
            model.zero_grad()
            with torch.autocast(device, enabled=dtype != torch.float32, dtype=torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(image), labels)
            loss.backward()

        return step

    def gradients(first=lambda: None):
        first()
        return {key: p.grad.cpu().numpy() for key, p in model.named_parameters()}

    step = stepper(size, torch.bfloat16)

    def steps():
        for _ in range(STEPS[device]):
            step()
        getattr(torch, device).synchronize()

    def facts():
        """The gradients, and their error on an input that is small enough for float32."""
        found, small = gradients(), [min(side, 64 if len(size) == 3 else 1024) for side in size]
        torch.backends.cudnn.benchmark = False
        both = (gradients(stepper(small, dtype)) for dtype in (torch.bfloat16, torch.float32))
        return found, distance(*both)

    answer(pipe, steps, facts)


def timed(ask, device):
    """Return a peer's median time per step and its facts, and end the peer."""
    rounds = [ask("step") for _ in range(WARM_ROUNDS[device] + ROUNDS[device])]
    facts = ask("facts")
    ask(None)
    time.sleep(2)  # for its memory to leave the GPU
    return statistics.median(rounds[WARM_ROUNDS[device] :]) / STEPS[device], facts


def against_pytorch(name, options, folder):
    size, budget, target = JOBS[name]
    size = tuple(max(side // options.shrink // 32, 1) * 32 for side in size)
    job = name, size, options.device, folder
    found = [
        timed(start_peer(pytorch, *job, layout), options.device) for layout in LAYOUTS[len(size)]
    ]
    theirs, (want, their_error) = min(found, key=lambda result: result[0])
    ours, (tile, got) = timed(start_peer(streamed, *job), options.device)
    if not (apart := distance(got, want)) < 3 * their_error + 0.02:  # both sides round
        raise SystemExit(f"{name}: our gradients and PyTorch's differ by {apart:.0e}")
    size, tile = (" x ".join(map(str, own)) for own in (size, tile))
    times = f"{theirs * 1e3:.0f}", f"{ours * 1e3:.0f}", tile, f"**{ours / theirs:.2f}**", target
    return [f"`{name}`", size, budget, *times, f"{apart:.0e}", f"{their_error:.0e}"]


def on_a_slide(options, folder):
    path, side, step = folder / "slide.tif", 32768 // options.shrink, JPEG_TILE
    patch = pixels_of((2 * step, 2 * step))[0].transpose(1, 2, 0)
    tiles = (patch[n % step :, n % 251 :][:step, :step] for n in range((-(-side // step)) ** 2))
    settings = {"tile": (step, step), "photometric": "rgb", "compression": "jpeg", "bigtiff": True}
    tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype="uint8", **settings)
    ask = start_peer(streamed, "resnet18", path, options.device, folder / "resnet18")
    ask("step")
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-i0"]
    with tempfile.TemporaryFile("w+") as log:
        watcher = options.device == "cuda" and subprocess.Popen([*query, "-lms", "100"], stdout=log)
        seconds = ask("step") / STEPS[options.device]
        if watcher:
            watcher.terminate()
            watcher.wait()
        log.seek(0)
        loads = list(map(float, log.read().split()))
    ask(None)
    busy = f", and nvidia-smi finds the GPU busy for {np.mean(loads):.0f}% of it" if loads else ""
    return f"A ResNet-18 step on a JPEG-tiled file of side {side:,} takes {seconds:.2f} s{busy}."


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu, to try it")
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    parser.add_argument("--only", choices=JOBS, nargs="+", default=JOBS)
    options = parser.parse_args()
    if options.write and (options.device, options.shrink, options.only) != ("cuda", 1, JOBS):
        parser.error("--write needs a GPU, and every row at full size")
    head, rows = report.header("torch", "timm").replace("float32", DTYPE), []
    print(head, report.table(TITLES, []), sep="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            (folder := Path(scratch, name)).mkdir()
            rows.append(against_pytorch(name, options, folder))
            print(report.line(rows[-1]), flush=True)
        if "resnet18" in options.only:
            print(f"\n{(slide := on_a_slide(options, Path(scratch)))}")
    if options.write:
        report.publish("gpu_steps", "\n\n".join([head, report.table(TITLES, rows), slide]))


if __name__ == "__main__":
    main()
