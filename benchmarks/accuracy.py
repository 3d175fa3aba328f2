"""The error of a whole ResNet's float32 gradients on the real slide, against PyTorch in float64."""

import tempfile
from pathlib import Path

import numpy as np
import report
import synthetic_slide
from processes import dispatch, in_a_process
from torch_peer import import_timm

MEAN, STD, LABEL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 3
TITLES = "float32 run", "scores", "all gradients", "median parameter", "worst parameter"


def streamed(folder, name):
    import jt_stream as js

    # isort: split
    import jittor as jt

    model, slide = js.models.resnet18("imagenet"), js.open_image(synthetic_slide.REAL)
    learned = {k: p for k, p in model.named_parameters() if not p.is_stop_grad()}
    scores = js.Stream(js.freeze_norm_stats(model), mean=MEAN, std=STD)(slide)
    grads = jt.grad(jt.nn.cross_entropy_loss(scores, jt.array([LABEL])), list(learned.values()))
    arrays = dict(zip(learned, jt.fetch_sync(grads), strict=True))
    np.savez(Path(folder, name), scores=scores.numpy(), **arrays)
    np.save(Path(folder, "pixels.npy"), slide.read(0, 0, *slide.shape[1:]))


def whole(folder, dtype):
    import torch

    model = import_timm().create_model("resnet18.a1_in1k", pretrained=True).eval()
    pixels = (np.load(Path(folder, "pixels.npy")).T / 255 - MEAN) / STD
    scores = model.to(getattr(torch, dtype))(torch.tensor(pixels.T[None].astype(dtype, order="C")))
    torch.nn.functional.cross_entropy(scores, torch.tensor([LABEL])).backward()
    arrays = {key: p.grad.numpy() for key, p in model.named_parameters()}
    np.savez(Path(folder, dtype), scores=scores.detach().numpy(), **arrays)


def errors(folder, name):
    with np.load(f"{folder}/{name}.npz") as got, np.load(f"{folder}/float64.npz") as want:
        sizes = {k: (np.linalg.norm(got[k] - v), np.linalg.norm(v)) for k, v in want.items()}
    scores, (off, size) = sizes.pop("scores"), np.transpose(list(sizes.values()))
    together = np.linalg.norm(off) / np.linalg.norm(size)
    return (
        f"{e:.0e}" for e in (np.divide(*scores), together, np.median(off / size), max(off / size))
    )


def main():
    options = report.parser(__doc__).parse_args()
    names = {"1": "streamed", "0": "streamed, `JT_STREAM_WINOGRAD=0`", "float32": "PyTorch, whole"}
    with tempfile.TemporaryDirectory() as folder:
        for switch in "10":
            in_a_process(streamed, folder, switch, JT_STREAM_WINOGRAD=switch)
        for dtype in ("float32", "float64"):
            in_a_process(whole, folder, dtype, THP_MEM_ALLOC_ENABLE="1")
        rows = [(title, *errors(folder, name)) for name, title in names.items()]
    print(text := f"{report.header('torch', 'timm')}\n\n{report.table(TITLES, rows)}")
    if options.write:
        report.publish("accuracy", text)


if __name__ == "__main__":
    dispatch(main, streamed, whole)
