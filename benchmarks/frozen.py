"""How much faster epochs are once the output of a frozen backbone is cached."""

import contextlib
import io
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import report
import tifffile

os.environ.setdefault("FIX_TORCH_ERROR", "0")
import jt_stream as js
from jt_stream.study.run.trainer import Training

SLIDE = Path(__file__).parents[2] / "shared/data/cmu_small_region.svs"
SLIDES, EPOCHS = 10, 4


def write_study(folder, count, copies):
    pixels = js.open_image(SLIDE).read(0, 0, 2967, 2220).transpose(1, 2, 0)
    folder.mkdir()
    for i in range(count):
        own = np.tile(np.roll(pixels, 97 * i, 0), (copies, copies, 1))
        tifffile.imwrite(folder / f"{i}.tif", own, tile=(256, 256), compression="jpeg")
    (table := folder / "labels.csv").write_text(
        "file,label\n" + "".join(f"{i},{i % 2}\n" for i in range(count))
    )
    return table


def epoch_seconds(table, head):
    """Return the seconds from each epoch's start to the next one's, or to the run's end."""
    stock, starts = Training._train_epoch, []

    def timed(self):
        starts.append(time.perf_counter())
        stock(self)

    with (
        mock.patch.object(Training, "_train_epoch", timed),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        js.train.fit(
            table, table.with_name(head), freeze="all", augment=(), head=head, epochs=EPOCHS
        )
    return np.diff([*starts, time.perf_counter()])


def main(write):
    if not SLIDE.exists():
        raise SystemExit(f"OpenSlide's CMU-1-Small-Region is not at {SLIDE}")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        warm_up = write_study(Path(folder, "small"), 4, 1)
        table = write_study(Path(folder, "large"), SLIDES, 2)
        for head in ("mean", "attention"):
            epoch_seconds(warm_up, head)
            first, *later = epoch_seconds(table, head)
            size = sum(path.stat().st_size for path in table.with_name(head).glob("cache/*"))
            usual = statistics.median(later)
            rows.append(
                (
                    head,
                    f"{first:.1f}",
                    f"{usual:.2f}",
                    f"**{first / usual:.0f}x**",
                    f"{size / SLIDES / 1e3:,.0f}",
                )
            )
    titles = "head", "first epoch, s", "later epochs, s", "speed-up", "cache, kB a slide"
    print(text := f"{report.header()}\n\n{report.table(titles, rows)}")
    if write:
        report.publish("frozen", text)


if __name__ == "__main__":
    main(report.parser(__doc__).parse_args().write)
