"""Writes what tests/release compares with. Run it with the released package first on the path:

    PYTHONPATH=RELEASE:CHECKOUT python CHECKOUT/tests/release/record.py NEW_FOLDER

The files of a release are written once, by that release, and never again.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import safetensors.numpy

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

from tests.release import surface

SLIDES = 6
#: Channels of each layer that carry a signal. All others keep zero gradients, and so compress.
LIVE = 4


def write_slides(rng):
    """Coloured squares, with more red in those of odd number."""
    lines = ["file,label,patient,split"]
    for i in range(SLIDES):
        squares = rng.integers(0, 160, (14, 18, 3)) + np.array([90 * (i % 2), 0, 40])
        PIL.Image.fromarray(squares.astype(np.uint8).repeat(5, 0).repeat(5, 1)).save(f"{i}.png")
        lines.append(f"{i}.png,{'red' if i % 2 else 'blue'},P{i},{'train' if i < 4 else 'val'}")
    Path("labels.csv").write_text("\n".join(lines))


def write_weights(path, rng):
    """A ResNet-18 that is LIVE channels wide in effect. A negative bias shuts the others' ReLU."""
    arrays = {}
    for name, parameter in js.models.resnet18().named_parameters():
        arrays[name] = array = np.zeros(tuple(parameter.shape), np.float32)
        if array.ndim == 4:
            live = array[:LIVE, :LIVE]
            live[...] = rng.normal(0, live[0].size ** -0.5, live.shape)
        elif array.ndim == 1:
            positive = name.endswith(("weight", "running_var"))
            array[:] = 1 if positive else -1 if name.endswith("bias") else 0
            array[:LIVE] = rng.uniform(*((0.8, 1.2) if positive else (0, 0.3)), LIVE)
            array[:LIVE] *= -1 if name.endswith("running_mean") else 1
    safetensors.numpy.save_file(arrays, path)


def predictions(folder, checkpoint):
    predictor = js.train.Predictor(folder / "run", checkpoint)
    found = [predictor.predict(folder / f"{i}.png") for i in range(SLIDES)]
    return {
        "labels": [one.label for one in found],
        "probabilities": [[one.probabilities[name] for name in ("blue", "red")] for one in found],
        "embeddings": [one.embedding[:LIVE].tolist() for one in found],
    }


def resume(folder):
    """One more epoch. Returns the measures of all."""
    return js.train.fit(folder / "labels.csv", folder / "run", resume=True, epochs=3)


def small_module():
    return nn.Sequential(nn.Conv(3, 4, 3, padding=1), nn.ReLU(), nn.Conv(4, 2, 3, stride=2))


def step(folder):
    """Restores the StreamingCNN, and returns its tile, its output and its gradients."""
    module, state = small_module(), json.loads((folder / "streaming_cnn.json").read_text())
    module.load_parameters(safetensors.numpy.load_file(folder / "module.safetensors"))
    streamed = js.StreamingCNN(module, (1, 3, 64, 64), state_dict=state)
    image = js.open_image(folder / "0.png").read(0, 0, 41, 53)[None]
    output = streamed.forward(image)
    grads = streamed.backward(image, output)
    return {
        "tile_shape": list(streamed.tile_shape),
        "output": output.numpy()[0, :, ::6, ::6].tolist(),
        **{name: grad.numpy().ravel().tolist() for name, grad in grads.items()},
    }


def write_json(path, content):
    """One line for each entry."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def record(out):
    rng, here = np.random.default_rng(0), Path()
    write_slides(rng)
    write_weights("start.safetensors", rng)
    settings = {"epochs": 2, "batch": 2, "tile": 32, "lr": 0.003, "head_lr": 0.1}
    js.train.fit("labels.csv", "run", weights="start.safetensors", **settings)
    Path("start.safetensors").unlink()

    jt.set_global_seed(0)
    module = small_module()
    state = js.StreamingCNN(module, (1, 3, 16, 24)).state_dict()
    Path("streaming_cnn.json").write_text(json.dumps(state))
    weights = {name: parameter.numpy() for name, parameter in module.named_parameters()}
    safetensors.numpy.save_file(weights, "module.safetensors")

    with tarfile.open("files.tar.xz", "w:xz") as archive:
        for path in sorted(set(here.iterdir()) - {Path("files.tar.xz")}):
            archive.add(path, filter=anonymous)
    shutil.move("files.tar.xz", out)

    write_json(out / "names.json", surface.names(surface.roots(here)))
    write_json(out / "flags.json", surface.flags())
    results = {name: predictions(here, name) for name in ("best", "last")}
    results |= {"history": resume(here), "resumed": predictions(here, "last"), "step": step(here)}
    write_json(out / "results.json", results)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    destination.mkdir()
    print(f"Recording {js.__file__}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(destination)
