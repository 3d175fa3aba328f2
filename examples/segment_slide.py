"""The README's segmentation: a U-Net learns from one H&E slide, and maps the whole of it.

A colour rule draws the labels: glass, stroma, and what is stained like epithelium. A fifth of the
slide is held out.
"""

import argparse
from pathlib import Path

import numpy as np
import PIL.Image
from matplotlib.figure import Figure
from scipy import ndimage

import jt_stream as js

COLOURS = np.array([[255, 255, 255], [250, 190, 90], [60, 70, 170]], np.uint8)
MPP = 1


def labels_of(pixels):
    red, green, blue = ndimage.gaussian_filter(pixels.astype(np.float32), (0, 3, 3))
    is_dark = ndimage.gaussian_filter(((red < 160) & (blue > red)).astype(np.float32), 6) > 0.3
    return np.where(is_dark, 2, ndimage.gaussian_filter(green, 3) < 215)


def whole(image):
    return image.read(0, 0, *image.shape[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path, help="such as OpenSlide's CMU-1-Small-Region.svs")
    parser.add_argument("--out", type=Path, default=Path("segmentation"))
    options = parser.parse_args()
    out, pixels = options.out, whole(js.open_image(options.slide, mpp=MPP))
    out.mkdir()
    PIL.Image.fromarray(labels := COLOURS[labels_of(pixels)]).save(out / "labels.png")
    (out / "table.csv").write_text(f'file,label\n"{options.slide.absolute()}",labels.png\n')

    js.train.fit(
        out / "table.csv",
        out / "run",
        task="segmentation",
        mpp=MPP,
        crop=256,
        epochs=12,
        background="#ffffff",
    )
    js.train.evaluate(out / "run", split="validation")
    js.train.Predictor(out / "run").predict(options.slide, out=out / "map.tif")

    found = whole(js.open_image(out / "map.tif", labels=True)).transpose(1, 2, 0)
    panels = {"slide": pixels.transpose(1, 2, 0), "labels": labels, "prediction": found}
    figure = Figure((10, 4.7), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(picture)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(out / "segmentation.jpg", dpi=100)


if __name__ == "__main__":
    main()
