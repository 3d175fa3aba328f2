"""The Dice that `jt-stream train` reaches, against a plain PyTorch recipe in the same time."""

import csv
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import generated_studies
import numpy as np
import report
from processes import KEEP_MEMORY, dispatch, in_a_process

HIPPOCAMPUS = Path(__file__).parents[2] / "shared/data/hippocampus"
#: For each generated dataset: what draws a case, the cases that train and test, and its classes.
GENERATED = {
    "rare": (generated_studies.scan, 6, 10, ("background", "organ", "tumour")),
    "scenes": (generated_studies.scene, 5, 3, ("background", "forest", "water", "buildings")),
}
#: The generated datasets get 500 steps, to keep this benchmark short.
SHORT = "--epoch-steps", "25"
TITLES = "data", "recipe", "steps", "s", "Dice", "worst image", "by class"


def generate(name, folder):
    """Write a generated dataset in nnU-Net's layout."""
    import nibabel
    import tifffile

    draw, training, testing, classes = GENERATED[name]
    for seed in range(training + testing):
        image, labels = draw(seed)
        for kind, array, end in (("images", image, "_0000"), ("labels", labels, "")):
            (place := folder / f"{kind}{'Tr' if seed < training else 'Ts'}").mkdir(exist_ok=True)
            if labels.ndim == 3:
                nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), place / f"c{seed}{end}.nii")
            else:
                tifffile.imwrite(place / f"c{seed}{end}.tif", array, planarconfig="separate")
    channels = dict.fromkeys(range(1 if labels.ndim == 3 else len(image)), "band")
    content = {"channel_names": channels, "labels": {own: i for i, own in enumerate(classes)}}
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


def command(*arguments):
    """Run `jt-stream`, with its output on stderr, and return the seconds that it took."""
    start, line = time.perf_counter(), [sys.executable, "-m", "jt_stream", *map(str, arguments)]
    subprocess.run(line, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def ours(data, run, *flags):
    """Return a run's steps and seconds, and the Dice of each test image and foreground class."""
    command("train", data, "--out", f"{run}_compiling", *flags, "--epochs", 2, "--epoch-steps", 1)
    seconds = command("train", data, "--out", run, *flags)
    command("evaluate", run, *flags[flags.index("--model") :][:2] if "--model" in flags else ())
    stored = json.loads((run / "run.json").read_text())
    names, rows = stored["objective"]["classes"][1:], rows_of(run / "evaluation/slides.csv")
    scores = [[float(row[f"dice_{name}"] or "nan") for name in names] for row in rows]
    return stored["settings"]["epochs"] * stored["settings"]["epoch_steps"], seconds, scores, names


def plain(data, run, seconds):
    """Train MONAI's DynUNet on the run's training cases for some seconds, and score the tests.

    It has the run's learning rate and crop, and for scans its widths and depth.
    """
    import nibabel
    import tifffile
    import torch
    from torch_peer import import_timm

    import_timm()
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    def load(row):
        paths = Path(data, row["file"]), next(Path(data).glob(f"labels*/{row['label']}"))
        if paths[0].suffix == ".tif":  # whose bands are calibrated
            image, labels = map(tifffile.imread, paths)
            image = (image - 2500.0) / 1000
        else:
            image, labels = (nibabel.load(path).get_fdata().T for path in paths)
            image = ((image - image.mean()) / image.std())[None]
        return torch.tensor(image[None]).float(), torch.tensor(labels[None, None]).long()

    def scores(x):
        added = [side for n in x.shape[:1:-1] for side in (0, -n % 2 ** (levels - 1))]
        return network(torch.nn.functional.pad(x, added))[..., *map(slice, x.shape[2:])]

    torch.manual_seed(0), torch.set_flush_denormal(True)
    stored, split = json.loads(Path(run, "run.json").read_text()), rows_of(f"{run}/split.csv")
    train, test = ([load(r) for r in split if r["split"] == own] for own in ("train", "test"))
    layout, crop = stored["backbone"]["layout"], stored["settings"]["crop"]
    levels, count = len(layout.get("filters", range(3))), len(stored["objective"]["classes"])
    widths = [layout.get("width", 16) << level for level in range(levels)]
    (_, channels, *size), strides = train[0][0].shape, [1, *[2] * (levels - 1)]
    network = DynUNet(len(size), channels, count, [3] * levels, strides, strides[1:], widths)
    rate, rng = stored["settings"]["head_lr" if crop else "lr"], np.random.default_rng(0)
    optimizer = torch.optim.AdamW(network.parameters(), rate, fused=True)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    start, steps = time.perf_counter(), 0
    while (share := (time.perf_counter() - start) / seconds) < 1:
        x, y = train[rng.integers(len(train))]
        if crop:
            corner = rng.integers(np.subtract(x.shape[2:], crop) + 1)
            x, y = (own[..., *map(slice, corner, corner + crop)] for own in (x, y))
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * share)) / 2
        optimizer.zero_grad()
        loss(scores(x), y).backward()
        optimizer.step()
        steps += 1
    with torch.no_grad():
        pairs = [(scores(x).argmax(1, keepdim=True), y) for x, y in test]
    both = [[(a == k, b == k) for k in range(1, count)] for a, b in pairs]
    return steps, [[(2 * (a & b).sum() / (a.sum() + b.sum())).item() for a, b in c] for c in both]


def figures(scores, names):
    means = np.nanmean(scores, 0)
    by_class = ", ".join(f"{name} {mean:.3f}" for name, mean in zip(names, means, strict=True))
    return f"**{means.mean():.3f}**", f"{np.nanmean(scores, 1).min():.2f}", by_class


def compared(name, folder):
    (data := folder / "data").mkdir()
    data, flags = (generate(name, data), SHORT) if name in GENERATED else (HIPPOCAMPUS, ())
    steps, seconds, scores, names = ours(data, run := folder / "run", *flags)
    yield [name, "`jt-stream train`", steps, f"{seconds:.0f}", *figures(scores, names)]
    steps, scores = in_a_process(plain, str(data), str(run), seconds, **KEEP_MEMORY)
    yield [name, "plain", steps, f"{seconds:.0f}", *figures(scores, names)]


def main():
    parser, names = report.parser(__doc__), ("hippocampus", *GENERATED)
    parser.add_argument("--only", choices=names, nargs="+", default=names)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            rows = list(compared(name, Path(folder)))
        print(text := f"{report.header('torch', 'monai')}\n\n{report.table(TITLES, rows)}")
        if options.write:
            report.publish(f"dice {name}", text)


if __name__ == "__main__":
    dispatch(main, plain)
