"""A streamed training step against PyTorch's on the whole image. Each has its own process."""

import itertools
import statistics
import tempfile

import numpy as np
import report
import rivals
import twins
from processes import answer, peak_memory, start_peer
from torch_peer import LAYOUTS

#: Each network's name in `js.models`, and the image's height. It is 96 pixels wider.
NETWORKS = {
    "ResNet-18": ("resnet18", 2560),
    "ResNet-34": ("resnet34", 1920),
    "ResNet-50": ("resnet50", 1408),
    "MobileNetV2": ("mobilenet_v2", 2176),
    "ConvNeXt-T": ("convnext_tiny", 1152),
    "U-Net": ("unet", 1024),
}
DTYPES, BUDGET, ROUNDS, TRIAL_SIDE = ("float32", "bfloat16"), "1.5GB", 3, 768
#: For a network whose weights and optimiser leave no room in that budget.
LARGER_BUDGETS = {"ConvNeXt-T": "2GB"}
TITLES = (
    *("network", "height", "dtype", "PyTorch's best", "PyTorch, s", "GB"),
    *("default, s", "GB", "tile", "time vs PyTorch"),
    *(f"{BUDGET}, s", "GB", "tile", "time vs PyTorch", "gradient error", "PyTorch's"),
)


def inputs(network):
    """Make the uint8 image, and its label or map of labels."""
    name, side = NETWORKS[network]
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, side, side + 96), np.uint8)
    return pixels, (pixels[:, 0] > 127).astype(np.uint8) if name == "unet" else np.array([1])


def pytorch(pipe, network, dtype, folder, layout, compiled=False, side=None):
    """Serve PyTorch's steps, and save its weights. With a `side`, use only that corner."""
    import torch

    torch.set_flush_denormal(True)  # as our kernels do
    name, layout = NETWORKS[network][0], getattr(torch, layout)
    model = twins.create(name, folder).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
    pixels, label = map(torch.tensor, inputs(network))
    image = (pixels[..., :side, :side] / 255 - 0.5) / 0.25
    image = image.to(getattr(torch, dtype), memory_format=layout)
    target = (label[:, :side, :side] if name == "unet" else label).long()

    def loss():
        with torch.autocast("cpu", enabled=dtype == "bfloat16"):
            return torch.nn.functional.cross_entropy(model(image), target)

    forward = torch.compile(loss) if compiled else loss

    def step():
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    def facts():
        gradients = {key: p.grad.numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "gradients": gradients}

    answer(pipe, step, facts)


def streamed(pipe, network, dtype, folder, memory):
    import jt_stream as js

    # isort: split
    import jittor as jt

    name = NETWORKS[network][0]
    model = js.freeze_norm_stats(js.models.create(name, folder, num_classes=twins.CLASSES))
    stream = js.Stream(model, memory=memory, mean=0.5, std=0.25, dtype=dtype)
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


def gradient_error(got, want):
    """Return the relative L2 distance of the worst parameter's gradient."""
    pairs = ((got["gradients"][key], own) for key, own in want["gradients"].items())
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def measure(network, dtype, folder, references):
    """Compare one network and dtype. PyTorch's float32 results are kept in `references`."""
    job = network, dtype, folder
    layout, environment = rivals.fastest_set_up(
        lambda layout, own: start_peer(pytorch, *job, layout, False, TRIAL_SIDE, environment=own),
        LAYOUTS,
    )
    ordinary = start_peer(pytorch, *job, layout, environment={})
    theirs = [ordinary(request) for request in ("step", "facts", None)][1]
    want = references.setdefault(network, theirs)
    best, how = rivals.eager_or_compiled(
        lambda compiled: start_peer(pytorch, *job, layout, compiled, environment=environment)
    )
    peers = [best]
    for memory in (None, budget := LARGER_BUDGETS.get(network, BUDGET)):
        peers.append(start_peer(streamed, *job, memory, environment={}))
        rivals.warm(peers[-1])
    times = np.array([[ask("step") for ask in peers] for _ in range(ROUNDS)]).T
    cells = [network, NETWORKS[network][1], dtype, rivals.described(layout, environment, how)]
    cells += rivals.with_spread(times[0]), f"{theirs['peak'] / 1e9:.1f}"
    errors, their_error = [], gradient_error(theirs, want)
    for ask, own in zip(peers[1:], times[1:], strict=True):
        ours = ask("facts")
        errors.append(gradient_error(ours, want))
        cells += rivals.with_spread(own), f"{ours['peak'] / 1e9:.1f}", ours["tile"]
        cells.append(f"**{statistics.median(own / times[0]):.2f}**")
    cells[-3] += f" of {budget}" * (budget != BUDGET)
    for ask in peers:
        ask(None)
    if not max(errors) < 1e-2 + 2 * their_error:
        raise SystemExit(f"{network}: our gradients and PyTorch's differ by {max(errors):.0e}")
    return [*cells, f"{max(errors):.0e}", f"{their_error:.0e}" if their_error else ""]


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=NETWORKS, nargs="+", default=NETWORKS)
    options = parser.parse_args()
    if options.write and len(options.only) < len(NETWORKS):
        parser.error("--write needs every row")
    head, rows, references = report.header("torch", "timm").replace(", float32", ""), [], {}
    dtypes = DTYPES if report.has_bfloat16() else DTYPES[:1]
    head += " The processor has no bfloat16, which is unmeasured." * (dtypes != DTYPES)
    print(head, report.table(TITLES, []), sep="\n\n")
    for network, dtype in itertools.product(options.only, dtypes):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(network, dtype, folder, references))
        print(report.line(rows[-1]), flush=True)
    if options.write:
        report.publish("whole_image", f"{head}\n\n{report.table(TITLES, rows)}")


if __name__ == "__main__":
    main()
