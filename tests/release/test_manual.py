"""The manual's examples run on small files and networks, and its commands and links are valid."""

import contextlib
import multiprocessing
import re
import shlex
import shutil
import struct
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import tifffile

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

from jt_stream.cli.main import _parser, main
from jt_stream.study.reports import estimates
from tests.pytorch import import_timm
from tests.scenes import land, write_scene
from tests.study import own_models
from tests.volume_files import write_nifti

ROOT, SIDE = Path(__file__).parents[2], 64
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
#: The pages whose commands are run, and the small network that each trains.
GUIDES = {"docs/slides.md": "features", "docs/scenes.md": "pixels", "docs/scans.md": "voxels"}
#: Small networks that run in place of those of `js.models`.
STAND_INS = {
    "resnet18": own_models.Pooled,
    "unet": partial(own_models.pixels, 3),
    "unet3d": own_models.voxels,
}


def blocks(page, language):
    found = CODE_BLOCK.findall((ROOT / page).read_text())
    return [code for kind, code in found if kind == language]


def commands(page):
    """Return the arguments of each `jt-stream` line in the page's shell blocks."""
    lines = [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]
    return [words[words.index("jt-stream") + 1 :] for words in lines if "jt-stream" in words]


def prose(path):
    return CODE_BLOCK.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_parser_accepts_the_commands(page):
    for arguments in commands(page):
        _parser().parse_args(arguments)


@pytest.fixture(scope="module")
def fresh_process():
    """A process for the examples, since `memory=` counts what earlier tests left in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, tmp_path, fresh_process):
    fresh_process.submit(run_examples, page, tmp_path).result()


def run_examples(page, folder):
    rng = np.random.default_rng(0)
    with contextlib.chdir(folder), contextlib.ExitStack() as patches:
        write_files(rng)
        for name, small in STAND_INS.items():
            build = partial(build_stand_in, getattr(js.models, name), small)
            patches.enter_context(mock.patch.object(js.models, name, build))
        if page in GUIDES:
            model = f"my_model.py:{GUIDES[page]}"
            patches.enter_context(mock.patch.object(estimates, "RESAMPLES", 10))  # for speed
            for arguments in commands(page):
                assert main(shortened(arguments, model)) == 0, arguments
            for name, settings in (("fit", {"epochs": 1}), ("evaluate", {}), ("Predictor", {})):
                call = partial(getattr(js.train, name), model=model, **settings)
                patches.enter_context(mock.patch.object(js.train, name, call))
        if any("torch" in code for code in blocks(page, "python")):
            timm = import_timm()
            small = partial(build_timm_stand_in, timm.create_model)
            patches.enter_context(mock.patch.object(timm, "create_model", small))
        if page == "docs/results.md":
            js.train.fit(
                "study.csv", "run", slides="slides", weights="none", freeze="all", epochs=1
            )
            js.train.export("run")
        names = assumed_names(rng)
        for code in blocks(page, "python"):
            exec(compile(code, page, "exec"), names)


def build_stand_in(build, small, *arguments, **settings):
    """Build the real model, which checks the arguments, and return a small one to run."""
    real, model = build(*arguments, **settings), small()
    model.mean, model.std = real.mean, real.std
    return model


def build_timm_stand_in(create, name, **settings):
    """Give one of timm's smallest models in place of one that it knows by name."""
    if name.startswith("vit_"):
        return create(name, depth=1, **settings)
    return create("test_resnet" if import_timm().is_model(name) else name, **settings)


def shortened(arguments, model):
    """Give a command the small model, one epoch and two folds. The last value of a flag counts."""
    extra = ["--model", model] * (arguments[0] != "export")
    extra += ["--epochs", "1"] * (arguments[0] == "train")
    extra += ["--folds", "2"] * ("--folds" in arguments)
    return arguments + extra


def assumed_names(rng):
    """Return the variables that the examples use without defining them."""
    image, label = rng.integers(0, 256, (1, 3, SIDE, SIDE), np.uint8), jt.array([1])
    backbone, head = own_models.features(), nn.Linear(6, 2)
    model = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    names = {"js": js, "jt": jt, "nn": nn, "np": np, "image": image, "label": label}
    names |= {"model": model, "network": model, "backbone": backbone}
    names |= {"optimizer": jt.optim.SGD(model.parameters(), 0.01)}
    names |= {"x": jt.array(image / np.float32(255)), "y": label}
    return names | {"head": lambda x: head(x.mean([2, 3])), "criterion": nn.cross_entropy_loss}


def write_files(rng):
    """Write the files that the examples name into the working folder."""
    for folder in ("slides", "new", "scenes", "scans", "labels", "fashion-mnist"):
        Path(folder).mkdir()
    write_slides(rng)
    write_scenes()
    write_scans(rng)
    shutil.copy(own_models.__file__, "my_model.py")
    jt.save(own_models.features().state_dict("numpy"), "weights.pkl")
    arrays = {"images": rng.integers(0, 256, (256, 28, 28)), "labels": np.arange(256) % 10}
    for kind, array in arrays.items():
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        for part in ("train", "t10k"):
            path = Path(f"fashion-mnist/{part}-{kind}-idx{array.ndim}-ubyte")
            path.write_bytes(header + array.astype(np.uint8).tobytes())


def write_table(path, header, rows):
    Path(path).write_text("\n".join([header, *rows]))


def write_slides(rng):
    for name in ("slide.svs", "image.tif", "new/b.svs", *(f"slides/s{i}.svs" for i in range(16))):
        pixels = np.full((SIDE, SIDE, 3), 240, np.uint8)
        pixels[8:-8, 8:-8] = rng.integers(60, 200, (SIDE - 16, SIDE - 16, 3))
        tifffile.imwrite(name, pixels, resolution=(5000, 5000), resolutionunit="centimeter")
    labels, splits = ["tumour", "normal"] * 8, ["train"] * 12 + ["test"] * 4
    rows = (f"P{i},s{i},{labels[i]},{splits[i]}" for i in range(16))
    write_table("study.csv", "case_id,slide_id,label,split", rows)
    PIL.Image.fromarray(rng.integers(0, 3, (SIDE, SIDE), np.uint8)).save("labels.png")


def write_scenes():
    names = "B02", "B03", "B04", "B08"
    lossless = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    bands, labels = land(0)
    for name, band in zip(names, bands, strict=True):
        write_scene(f"{name}.jp2", band, **lossless)
    write_scene("labels/b.tif", labels)
    bands, labels = land(1)
    write_scene("scenes/a.tif", bands, names=names)
    write_scene("labels/a.tif", labels)
    write_scene("new.tif", land(2)[0], names=names)
    rows = "scenes/a.tif,labels/a.tif", "B02.jp2;B03.jp2;B04.jp2;B08.jp2,labels/b.tif"
    write_table("scenes.csv", "file,label", rows)


def write_scans(rng):
    names, labels = "abcdef", np.zeros((16, 40, 54), np.uint8)
    labels[4:12, 10:30, 12:42] = 1
    for path in ("new", *(f"scans/{name}" for name in names)):
        write_nifti(f"{path}.nii.gz", rng.normal(300.0 * labels, 100).astype(np.float32))
    for name in names[:2]:
        write_nifti(f"labels/{name}.nii.gz", labels)
    rows = (f"scans/{name}.nii.gz,labels/{name}.nii.gz" for name in names[:2])
    write_table("scans.csv", "file,label", rows)
    rows = (f"scans/{name}.nii.gz,{i % 2}" for i, name in enumerate(names))
    write_table("diagnoses.csv", "file,label", rows)
