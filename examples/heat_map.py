"""The manual's heat map: a model learns from crops of one H&E slide, and explains the whole of it.

A colour rule labels each crop, as "dark" if much of it is stained like epithelium.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

import jt_stream as js

SIDE, EACH = 256, 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path, help="such as OpenSlide's CMU-1-Small-Region.svs")
    parser.add_argument("--out", type=Path, default=Path("heat-map.jpg"))
    options = parser.parse_args()
    image, rng, rows = js.open_image(options.slide), np.random.default_rng(0), []
    corners = rng.integers(np.array(image.shape[1:]) - SIDE, size=(1000, 2))
    with tempfile.TemporaryDirectory() as folder:
        for number, corner in enumerate(corners):
            crop = image.read(*corner, SIDE, SIDE)
            dark = np.mean((crop[0] < 150) & (crop[2] > crop[0]))
            label = "dark" if dark > 0.2 else "pale" if dark < 0.04 else None
            if label and sum(row.endswith(label) for row in rows) < EACH:
                PIL.Image.fromarray(crop.transpose(1, 2, 0)).save(f"{folder}/{number}.png")
                rows.append(f"{number}.png,{label}")
        Path(folder, "labels.csv").write_text("\n".join(["file,label", *rows]))
        js.train.fit(f"{folder}/labels.csv", f"{folder}/run", epochs=3)
        js.train.Predictor(f"{folder}/run").explain(options.slide, "dark").draw(options.out)


if __name__ == "__main__":
    main()
