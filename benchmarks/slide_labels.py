"""What `jt-stream train` learns from one label for each image, on signs planted in real tissue."""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import report
from patches import MODEL, SLIDE
from torch_peer import import_timm

import jt_stream as js

BROWN, RADIUS = (120, 70, 30), 4
TINT = 4, 0, -7
SPLITS = "train", "validation", "test"


def dots(pixels, rng):
    """Paint brown dots on 1% of the pixels."""
    places, is_dot = np.indices(pixels.shape[:2]).T, np.zeros(pixels.shape[:2], bool)
    while is_dot.mean() < 0.01:
        is_dot |= (((places - rng.integers(pixels.shape[:2])) ** 2).sum(-1) <= RADIUS**2).T
    pixels[is_dot] = BROWN


def tint(pixels, rng):
    """Shift the hue of a random half of the image a little, in a way that no stain does."""
    half = len(pixels) // 2
    pixels[rng.integers(2) * half :][:half] += TINT


def tissue_in(band, side, rng):
    """Return a random crop that is mostly tissue."""
    while True:
        top, left = rng.integers(np.subtract(band.shape[:2], side))
        if ((crop := band[top : top + side, left : left + side]).min(2) < 200).mean() > 0.5:
            return crop


def planted(folder, sign, side, counts, seed, in_pairs=False):
    """Write crops of tissue, with the sign in every other one. Each split has rows of its own.

    `in_pairs`, each crop comes once without the sign and once with it.
    """
    slide, rng, lines = js.open_image(SLIDE), np.random.default_rng(seed), ["file,label,split"]
    whole = slide.read(0, 0, *slide.shape[1:]).transpose(1, 2, 0)
    bands = np.split(whole, [1500, 2100])
    for split, count, band in zip(SPLITS, counts, bands, strict=True):
        for number in range(count):
            if not (in_pairs and number % 2):
                crop = tissue_in(band, side, rng)
            pixels = crop.astype(int)
            if number % 2:
                sign(pixels, rng)
            name = f"{split}{number}.png"
            PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name)
            lines.append(f"{name},{'planted' if number % 2 else 'plain'},{split}")
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def tested(table, run, **settings):
    with contextlib.redirect_stdout(sys.stderr):
        js.train.fit(table, run, **settings)
        auc = js.train.evaluate(run)["slide"]["measures"]["auc"]
    return "**{:.2f}** ({:.2f} to {:.2f})".format(auc["value"], *auc["interval"])


def convolutional(folder):
    for seed in range(3):
        (own := folder / str(seed)).mkdir()
        table = planted(own, dots, 320, (12, 4, 8), seed)
        yield f"the defaults, seed {seed}", tested(table, own / "run", seed=seed)


def encoder(folder):
    import_timm()
    table = planted(folder, tint, 112, (120, 40, 60), 0, in_pairs=True)
    settings = {"model": MODEL, "patch_size": 56}
    yield "frozen", tested(table, folder / "frozen", **settings)
    yield "`--lora 8`", tested(table, folder / "tuned", lora=8, augment="flips,turns", **settings)


def main():
    parser, studies = report.parser(__doc__), {"dots": convolutional, "tint": encoder}
    parser.add_argument("--only", choices=studies, nargs="+", default=list(studies))
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            table = report.table(("run", "test AUC"), list(studies[name](Path(folder))))
        print(text := f"{report.header('torch', 'transformers')}\n\n{table}")
        if options.write:
            report.publish(f"slide labels {name}", text)


if __name__ == "__main__":
    main()
