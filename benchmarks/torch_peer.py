"""PyTorch's answers and times. It runs in a process of its own, away from Jittor's libraries."""

import contextlib
import os
import statistics
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from clock import sample

LAYOUTS = ("contiguous_format", "channels_last")


def import_timm():
    import torch

    with contextlib.suppress(RuntimeError):  # torchvision's CUDA build needs these on a CPU
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import timm

    return timm


class Torch:
    def __init__(self, device="cpu"):
        self.connection, theirs = Pipe()
        # Keep freed memory in the process, as Jittor's allocator does, so no run pays page faults.
        warm = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        command = [sys.executable, __file__, str(theirs.fileno()), device]
        subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | warm)
        theirs.close()

    def _ask(self, request):
        self.connection.send(request)
        return self.connection.recv()

    def load(self, operation, arrays, settings):
        """Set up the job that `sample` times, and return its results."""
        return self._ask((operation, arrays, settings))

    def sample(self, layout):
        return self._ask(layout)

    def describe(self):
        """The GPU's name, and the bytes read plus written per second in a copy of 1 GB."""
        return self._ask("describe")


def serve(connection, device):
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as `js.ops` does not
    torch.set_flush_denormal(True)  # as our kernels do

    def timed(run):
        return sample(lambda: (run(), getattr(torch, device).synchronize()))

    def describe():
        source = torch.rand(2**28, device=device)
        target = torch.empty_like(source)
        seconds = statistics.median(timed(lambda: target.copy_(source)))
        return torch.cuda.get_device_name(), 2 * source.nbytes / seconds

    def depthwise(x, weight, upstream, **settings):
        convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
        y = convolve(x, weight, groups=x.shape[1], **settings)
        return y, *torch.autograd.grad(y, [x, weight], upstream)

    def weight_grad(x, weight, upstream, stride, padding, groups):
        settings = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, [False, True, False]
        with torch.no_grad():
            return [torch.ops.aten.convolution_backward(upstream, x, weight, None, *settings)[1]]

    def max_pool(x, upstream, **settings):
        y = functional.max_pool2d(x, **settings)
        return y, *torch.autograd.grad(y, [x], upstream)

    operations = {"depthwise": depthwise, "weight_grad": weight_grad, "max_pool": max_pool}

    def prepare(layout, operation, arrays, settings):
        layout = getattr(torch, layout + "_3d" * (layout == LAYOUTS[1] and arrays[0].ndim == 5))
        dtype = getattr(torch, (settings := dict(settings)).pop("dtype", "float32"))
        tensors = [torch.from_numpy(a).to(device, dtype, memory_format=layout) for a in arrays]
        tensors = [tensor.requires_grad_() for tensor in tensors]
        return lambda: operations[operation](*tensors, **settings)

    runs = {}
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        if request == "describe":
            connection.send(describe())
        elif request in LAYOUTS:
            connection.send(timed(runs[request]))
        else:
            runs = {layout: prepare(layout, *request) for layout in LAYOUTS}
            results = runs[LAYOUTS[0]]()
            connection.send([result.detach().float().cpu().numpy() for result in results])


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])
