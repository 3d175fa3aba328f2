"""A streamed training step against PyTorch's on the whole image. Each has its own process."""

import statistics
import tempfile
import timeit

import numpy as np
import report
import twins
from processes import KEEP_MEMORY, answer, peak_memory, start_peer
from torch_peer import LAYOUTS

#: Each network's name in `js.models`, and the image's side.
NETWORKS = {
    "ResNet-18": ("resnet18", 2560),
    "ResNet-50": ("resnet50", 1536),
    "MobileNetV2": ("mobilenet_v2", 2048),
    "ConvNeXt-T": ("convnext_tiny", 1280),
    "U-Net": ("unet", 1024),
}
BUDGET, ROUNDS, TRIAL_SIDE = "4GB", 3, 768
TITLES = (
    "network",
    "side",
    "PyTorch's layout",
    "PyTorch, s",
    "PyTorch, GB",
    "default, s",
    "GB",
    "tile",
    "time vs PyTorch",
    f"{BUDGET}, s",
    "GB",
    "tile",
    "time vs PyTorch",
    "gradient error",
)


def inputs(network):
    """The uint8 image, and its label or map of labels."""
    name, side = NETWORKS[network]
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (1, 3, side, side), np.uint8)
    return pixels, (pixels[:, 0] > 127).astype(np.uint8) if name == "unet" else np.array([1])


def pytorch(pipe, network, folder, layout=None):
    """Leaves its weights in the folder. With no layout, it tries both on a corner."""
    import torch

    torch.set_flush_denormal(True)  # as our kernels do
    name = NETWORKS[network][0]
    model = twins.create(name, folder)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
    pixels, label = map(torch.tensor, inputs(network))

    def stepper(layout, side=None):
        model.to(memory_format=getattr(torch, layout))
        optimizer.state.clear()
        image = (pixels[..., :side, :side] / 255 - 0.5) / 0.25
        image = image.contiguous(memory_format=getattr(torch, layout))
        target = (label[:, :side, :side] if name == "unet" else label).long()

        def step():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(image), target).backward()
            optimizer.step()

        return step

    if not layout:  # in turns, as a shared machine's speed drifts
        trials = [
            (min(timeit.repeat(stepper(own, TRIAL_SIDE), number=1, repeat=2)), own)
            for own in LAYOUTS * 2
        ]
        layout = min(trials)[1]

    def facts():
        gradients = {key: p.grad.numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "layout": layout, "gradients": gradients}

    answer(pipe, stepper(layout), facts)


def streamed(pipe, network, folder, memory):
    import jt_stream as js

    # isort: split
    import jittor as jt

    name = NETWORKS[network][0]
    model = js.freeze_norm_stats(js.models.create(name, folder, num_classes=2))
    stream = js.Stream(model, memory=memory, mean=0.5, std=0.25)
    # It learns nothing, or the loss would reach 0 and leave the backward pass no work.
    optimizer = jt.optim.SGD(model.parameters(), 0, momentum=0.9)
    pixels, label = inputs(network)

    def step():
        if name == "unet":
            optimizer.step(stream(pixels, target=label, loss=jt.nn.cross_entropy_loss))
        else:
            optimizer.step(jt.nn.cross_entropy_loss(stream(pixels), jt.array(label)))
        jt.sync_all()

    def facts():
        peak, timm_name = peak_memory(), getattr(model, "timm_name", str)
        learned = ((k, p) for k, p in model.named_parameters() if not p.is_stop_grad())
        gradients = {timm_name(key): p.opt_grad(optimizer).numpy() for key, p in learned}
        return {"peak": peak, "tile": stream.plan(pixels.shape).tile[0], "gradients": gradients}

    answer(pipe, step, facts)


def gradient_error(ours, theirs):
    """The relative L2 distance, for the worst parameter."""
    pairs = ((ours["gradients"][key], want) for key, want in theirs["gradients"].items())
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)


def measure(network, folder):
    warm = KEEP_MEMORY | {"THP_MEM_ALLOC_ENABLE": "1"}  # we ask for huge pages too
    peers = [start_peer(pytorch, network, folder, environment=warm)]
    peers[0]("step")  # by now it has written the weights
    layout = peers[0]("facts")["layout"]
    ordinary = start_peer(pytorch, network, folder, layout, environment={})
    theirs = [ordinary(request) for request in ("step", "facts", None)][1]
    for memory in (None, BUDGET):
        peers.append(start_peer(streamed, network, folder, memory, environment={}))
        peers[-1]("step")
    peers[0]("step")  # its heap settles in the second
    times = np.array([[ask("step") for ask in peers] for _ in range(ROUNDS)]).T

    def seconds(own):
        return f"{statistics.median(own):.1f} ±{np.ptp(own) / 2 / statistics.median(own):.0%}"

    cells = [network, NETWORKS[network][1], "NHWC" if layout == "channels_last" else "NCHW"]
    cells += seconds(times[0]), f"{theirs['peak'] / 1e9:.2f}"
    errors = []
    for ask, own in zip(peers[1:], times[1:], strict=True):
        ours = ask("facts")
        errors.append(gradient_error(ours, theirs))
        cells += seconds(own), f"{ours['peak'] / 1e9:.2f}", ours["tile"]
        cells.append(f"**{statistics.median(own / times[0]):.2f}**")
    for ask in peers:
        ask(None)
    if not max(errors) < 1e-2:
        raise SystemExit(f"{network}: our gradients and PyTorch's differ by {max(errors):.0e}")
    return [*cells, f"{max(errors):.0e}"]


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=NETWORKS, nargs="+", default=NETWORKS)
    options = parser.parse_args()
    if options.write and len(options.only) < len(NETWORKS):
        parser.error("--write needs every row")
    head, rows = report.header("torch", "timm"), []
    print(head, report.table(TITLES, []), sep="\n\n")
    for network in options.only:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(network, folder))
        print(report.line(rows[-1]), flush=True)
    if options.write:
        report.publish("whole_image", f"{head}\n\n{report.table(TITLES, rows)}")


if __name__ == "__main__":
    main()
