"""A small study, from a workbook to its report, on crops of one H&E slide.

Each "patient" is one part of the slide, and has up to two crops. A colour rule labels a part as
"dark" if enough of it is stained like epithelium. The margin is narrow, so that some are mistaken.
"""

import argparse
from pathlib import Path

import numpy as np
import openpyxl
import PIL.Image

import jt_stream as js

SIDE = 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path, help="such as OpenSlide's CMU-1-Small-Region.svs")
    parser.add_argument("--out", type=Path, default=Path("study"))
    options = parser.parse_args()
    image, book = js.open_image(options.slide), openpyxl.Workbook()
    (slides := options.out / "slides").mkdir(parents=True)
    book.active.append(["case_id", "slide_id", "label", "split"])
    for row, column in np.ndindex(image.shape[1] // SIDE, image.shape[2] // SIDE // 2):
        part = image.read(row * SIDE, column * 2 * SIDE, SIDE, 2 * SIDE)
        label = "dark" if np.mean((part[0] < 150) & (part[2] > part[0])) > 0.1 else "pale"
        patient, split = f"P{row}-{column}", "test" if row % 3 == 0 else "train"
        for number, crop in enumerate(np.split(part, 2, 2), 1):
            if crop[1].mean() < 200:  # it is not glass
                PIL.Image.fromarray(crop.transpose(1, 2, 0)).save(
                    slides / f"{patient}.{number}.png"
                )
                book.active.append([patient, f"{patient}.{number}", label, split])
    book.save(table := options.out / "study.xlsx")
    settings = {"folds": 3, "freeze": "all", "augment": (), "epochs": 8, "patience": 3}
    js.train.fit(table, options.out / "run", slides=slides, **settings)
    js.train.evaluate(options.out / "run")


if __name__ == "__main__":
    main()
