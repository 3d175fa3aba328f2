"""A ResNet-18 step in lightstream, on the CPU."""

import ctypes
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from torch_peer import import_timm

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _watch(peak):
    """Poll the memory in use. The process's own peak would include the set-up."""
    process = psutil.Process()
    while True:
        peak[0] = max(peak[0], process.memory_info().rss)
        time.sleep(0.02)


def lightstream_step(folder, tile):
    """Time a step on the weights and image that our run left in the folder."""
    import torch

    torch.set_flush_denormal(True)  # as our kernels do
    import_timm()  # it makes torchvision import
    from lightstream.core.constructor import StreamingConstructor
    from torchvision.models import resnet18

    model = resnet18(num_classes=2).eval()
    with np.load(Path(folder, "weights.npz")) as saved:
        model.load_state_dict({name: torch.tensor(value) for name, value in saved.items()})
    backbone = torch.nn.Sequential(*list(model.children())[:-2])
    settings = {"mean": [0.5] * 3, "std": [0.25] * 3, "add_keep_modules": [torch.nn.BatchNorm2d]}
    with mock.patch.object(torch.nn.Module, "cuda", lambda self: self):
        stream = StreamingConstructor(backbone, tile, False, **settings).prepare_streaming_model()
    stream.device = torch.device("cpu")
    optimizer = torch.optim.SGD([*stream.stream_module.parameters(), *model.fc.parameters()], 1e-4)
    image, peak = torch.tensor(np.load(Path(folder, "image.npy"))), [0]
    threading.Thread(target=_watch, args=(peak,), daemon=True).start()

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        features = stream(image).requires_grad_()
        scores = model.fc(features.mean((2, 3)))
        torch.nn.functional.cross_entropy(scores, torch.tensor([1])).backward()
        stream.backward(image, features.grad)
        optimizer.step()
        return time.perf_counter() - start

    seconds, memory, want = step(), peak[0], np.load(Path(folder, "gradient.npy"))
    got = stream.stream_module[0].weight.grad.numpy()
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)  # from here on it keeps the memory that it frees
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    return {"seconds": min(seconds, step()), "peak": memory, "tile": tile, "error": error}
