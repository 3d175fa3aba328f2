"""A streamed PyTorch module's step, against our twin's and PyTorch's on the whole image."""

import statistics
import tempfile

import numpy as np
import report
import rivals
import twins
import whole_image
from processes import answer, peak_memory, start_peer
from torch_peer import LAYOUTS
from whole_image import NETWORKS, TRIAL_SIDE, gradient_error, inputs, pytorch

ROUNDS = 5
TITLES = (
    *("network", "height", "PyTorch's best", "PyTorch, s", "our twin, s", "GB"),
    *("the PyTorch module, s", "GB", "time vs twin", "time vs PyTorch", "gradient error"),
)


def streamed_module(pipe, network, folder):
    import jt_stream.torch as jst

    # isort: split
    import torch
    from torch.nn.functional import cross_entropy

    model = twins.create(name := NETWORKS[network][0], folder)
    stream = jst.Stream(model, mean=0.5, std=0.25)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
    pixels, label = map(torch.tensor, inputs(network))

    def step():
        optimizer.zero_grad()
        if name == "unet":
            stream(pixels, target=label, loss=cross_entropy).backward()
        else:
            cross_entropy(stream(pixels), label).backward()
        optimizer.step()

    def facts():
        gradients = {key: p.grad.numpy() for key, p in model.named_parameters()}
        return {"peak": peak_memory(), "gradients": gradients}

    answer(pipe, step, facts)


def measure(network, folder):
    job = network, "float32", folder
    layout, environment = rivals.fastest_set_up(
        lambda layout, own: start_peer(pytorch, *job, layout, False, TRIAL_SIDE, environment=own),
        LAYOUTS,
    )
    best, how = rivals.eager_or_compiled(
        lambda compiled: start_peer(pytorch, *job, layout, compiled, environment=environment)
    )
    peers = [best]
    for server in ((whole_image.streamed, *job, None), (streamed_module, network, folder)):
        peers.append(start_peer(*server, environment={}))
        rivals.warm(peers[-1])
    times = np.array([[ask("step") for ask in peers] for _ in range(ROUNDS)]).T
    facts = [ask("facts") for ask in peers]
    for ask in peers:
        ask(None)
    if not (error := gradient_error(facts[2], facts[0])) < 1e-2:
        raise SystemExit(f"{network}: our gradients and PyTorch's differ by {error:.0e}")
    cells = [network, NETWORKS[network][1], rivals.described(layout, environment, how)]
    cells.append(rivals.with_spread(times[0]))
    for own, fact in zip(times[1:], facts[1:], strict=True):
        cells += rivals.with_spread(own), f"{fact['peak'] / 1e9:.1f}"
    ratios = (f"**{statistics.median(times[2] / other):.2f}**" for other in times[1::-1])
    return [*cells, *ratios, f"{error:.0e}"]


def main():
    parser = report.parser(__doc__)
    usual = "ResNet-18", "MobileNetV2", "ConvNeXt-T", "U-Net"
    parser.add_argument("--only", choices=NETWORKS, nargs="+", default=usual)
    options = parser.parse_args()
    if options.write and not set(usual) <= set(options.only):
        parser.error("--write needs every row")
    head, rows = report.header("torch", "timm"), []
    print(head, report.table(TITLES, []), sep="\n\n")
    for network in options.only:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(network, folder))
        print(report.line(rows[-1]), flush=True)
    if options.write:
        report.publish("torch_modules", f"{head}\n\n{report.table(TITLES, rows)}")


if __name__ == "__main__":
    main()
