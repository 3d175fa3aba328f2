"""A ResNet-18 step in lightstream, on the CPU."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil


def _watch(limit, peak):
    """A tile that takes too much is given up at once."""
    process = psutil.Process()
    while peak[0] <= limit:
        peak[0] = max(peak[0], process.memory_info().rss)
        time.sleep(0.02)
    print("result:", json.dumps(None), flush=True)
    os._exit(0)


def lightstream_step(folder, tile, limit):
    """On the weights and image that our run left in the folder. None if it passes `limit`."""
    import torch

    with contextlib.suppress(
        RuntimeError
    ):  # torchvision's CUDA build needs these beside CPU PyTorch
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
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
    threading.Thread(target=_watch, args=(limit, peak), daemon=True).start()
    start = time.perf_counter()
    features = stream(image).requires_grad_()
    torch.nn.functional.cross_entropy(model.fc(features.mean((2, 3))), torch.tensor([1])).backward()
    stream.backward(image, features.grad)
    optimizer.step()
    seconds, want = time.perf_counter() - start, np.load(Path(folder, "gradient.npy"))
    error = np.linalg.norm(stream.stream_module[0].weight.grad.numpy() - want) / np.linalg.norm(
        want
    )
    return {"seconds": seconds, "peak": peak[0], "tile": tile, "error": float(error)}
