"""The manual's Python examples run as they are written, on small stand-ins for their files."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
import tifffile

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

from tests.scenes import land, write_scene
from tests.study import own_models
from tests.volume_files import write_nifti

ROOT, SIDE = Path(__file__).parents[2], 64
#: The examples that cannot run here, by a text of theirs, with what they need.
NEEDS = {"use_cuda = 1": "a GPU", "load_dataset": "Fashion-MNIST", "parameter_groups": "the same"}
#: Pages whose examples train whole networks for minutes.
SLOW = "README.md", "docs/training.md", "docs/segmentation.md", "docs/volumes.md"


def examples(page):
    found = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [code for code in found if not any(text in code for text in NEEDS)]


def write_files(rng):
    """Those that the examples name."""
    slides = [f"{i}.svs" for i in range(12)]
    for name in ("slide.svs", "b.svs", *slides):
        pixels = rng.integers(60, 200, (SIDE, SIDE, 3), np.uint8)
        tifffile.imwrite(name, pixels, resolution=(5000, 5000), resolutionunit="centimeter")
    rows = (f"{name},{i % 2},{'test' if i > 9 else 'train'}" for i, name in enumerate(slides))
    Path("labels.csv").write_text("\n".join(["file,label,split", *rows]))
    PIL.Image.fromarray(rng.integers(0, 3, (SIDE, SIDE), np.uint8)).save("mask.png")
    bands, labels = land(0)
    lossless = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    for name in ("B02", "B03", "B04", "B08", "B04_10m", "B08_10m", "B11_20m"):
        write_scene(f"{name}.jp2", bands[int(name[2]) % 4], **lossless)
    write_scene("cover.tif", labels)
    Path("table.csv").write_text("file,label\nB02.jp2;B03.jp2;B04.jp2;B08.jp2,cover.tif")
    write_nifti("scan.nii.gz", rng.normal(size=(16, 40, 54)).astype(np.float32))
    write_nifti("labels.nii.gz", rng.integers(0, 3, (16, 40, 54), np.uint8))
    jt.save(own_models.features().state_dict("numpy"), "weights.pkl")


def names(rng):
    """What the examples take from the text around them."""
    image, label = rng.integers(0, 256, (1, 3, SIDE, SIDE), np.uint8), jt.array([1])
    backbone, head = own_models.features(), nn.Linear(6, 2)
    model = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    given = {"js": js, "jt": jt, "nn": nn, "np": np, "safetensors": safetensors}
    given |= {"image": image, "label": label, "height": SIDE, "width": SIDE}
    given |= {"model": model, "network": model, "backbone": backbone}
    given |= {"optimizer": jt.optim.SGD(model.parameters(), 0.01), "my_eeg_net": nn.Conv1d(8, 4, 3)}
    given |= {"x": jt.array(image / np.float32(255)), "y": label, "weight": jt.zeros((2, 3, 3, 3))}
    given |= {"grad_output": jt.ones((1, 2, SIDE, SIDE)), "regions": [(0, 0, 32, SIDE)]}
    given |= {"head": lambda x: head(x.mean([2, 3])), "criterion": nn.cross_entropy_loss}
    return given


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize(
    "page",
    [pytest.param(own, marks=[pytest.mark.slow] * (own in SLOW)) for own in PAGES if examples(own)],
)
def test_the_examples_run(page, tmp_path):
    """In a process of their own, since `memory=` counts what earlier tests left in this one."""
    line = [sys.executable, "-m", "tests.release.test_manual", page, tmp_path]
    subprocess.run(line, cwd=ROOT, check=True)


def run_examples(page, folder):
    os.chdir(folder)
    rng = np.random.default_rng(0)
    write_files(rng)
    given = names(rng)
    for code in examples(page):
        if "local-dir:" not in code:  # tests/study/run/test_export.py has timm load an export
            exec(compile(code, page, "exec"), given)


if __name__ == "__main__":
    run_examples(*sys.argv[1:])
