"""What `jt-stream train` learns from one label for each image, on signs planted in real tissue."""

import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import report
from dice import command
from patches import MODEL, SLIDE

import jt_stream as js

BROWN, RADIUS = (120, 70, 30), 4
SPLITS = "train", "validation", "test"


def dots(pixels, rng):
    """Paint brown dots on 1% of the pixels."""
    places, is_dot = np.indices(pixels.shape[:2]).T, np.zeros(pixels.shape[:2], bool)
    while is_dot.mean() < 0.01:
        is_dot |= (((places - rng.integers(pixels.shape[:2])) ** 2).sum(-1) <= RADIUS**2).T
    pixels[is_dot] = BROWN


def stripes(pixels, rng):
    """Add a faint pattern of stripes, two rows apart, to a random half of the image."""
    half = len(pixels) // 2
    part = pixels[rng.integers(2) * half :][:half]
    part += 3 * (-1) ** np.arange(half)[:, None, None] * np.array([1, -1, 1])


def planted(folder, sign, side, counts, seed):
    """Write crops of tissue, with the sign in every other one. Each split has rows of its own."""
    slide, rng, lines = js.open_image(SLIDE), np.random.default_rng(seed), ["file,label,split"]
    whole = slide.read(0, 0, *slide.shape[1:]).transpose(1, 2, 0)
    bands = np.split(whole, [1500, 2100])
    for split, count, band in zip(SPLITS, counts, bands, strict=True):
        for number in range(count):
            while True:
                top, left = rng.integers(np.subtract(band.shape[:2], side))
                pixels = band[top : top + side, left : left + side].astype(int)
                if (pixels.min(2) < 200).mean() > 0.5:
                    break
            if number % 2:
                sign(pixels, rng)
            name = f"{split}{number}.png"
            PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name)
            lines.append(f"{name},{'planted' if number % 2 else 'plain'},{split}")
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def tested(table, run, *flags):
    command("train", table, "--out", run, *flags)
    command("evaluate", run)
    auc = json.loads((run / "evaluation/metrics.json").read_text())["slide"]["measures"]["auc"]
    return "**{:.2f}** ({:.2f} to {:.2f})".format(auc["value"], *auc["interval"])


def convolutional(folder):
    for seed in range(3):
        (own := folder / str(seed)).mkdir()
        table = planted(own, dots, 320, (12, 4, 8), seed)
        yield f"the defaults, seed {seed}", tested(table, own / "run", "--seed", seed)


def encoder(folder):
    table, flags = planted(folder, stripes, 112, (60, 20, 60), 0), ("--model", MODEL)
    flags += "--patch-size", 56, "--augment", "none"
    yield "frozen", tested(table, folder / "frozen", *flags)
    yield "`--lora 8`", tested(table, folder / "tuned", *flags, "--lora", 8)


def main():
    parser, studies = report.parser(__doc__), {"dots": convolutional, "stripes": encoder}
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
