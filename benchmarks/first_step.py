"""The time from a compiled Jittor core to the end of the first step of `jt-stream train`."""

import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import report
from processes import dispatch, in_a_process


class Done(Exception):
    """Ends the run after its first step."""


def first_step(folder):
    start = time.perf_counter()
    import jt_stream as js

    # isort: split
    import jittor as jt

    from jt_stream.study.run.trainer import Training

    for name in ("jit", "tmp"):  # an empty cache of ops
        Path(folder, name).mkdir()
    jt.flags.cache_path = folder
    lines = ["file,label,split"]
    for i in range(4):
        pixels = np.random.default_rng(i).integers(0, 256, (256, 256, 3), np.uint8)
        PIL.Image.fromarray(pixels).save(f"{folder}/{i}.png")
        lines.append(f"{i}.png,{i % 2},{'train' if i < 2 else 'validation'}")
    (table := Path(folder, "labels.csv")).write_text("\n".join(lines))
    try:
        with mock.patch.object(Training, "_record", side_effect=Done):
            js.train.fit(table, f"{folder}/run", weights="none", norms="frozen")
    except Done:
        jt.sync_all()
    return time.perf_counter() - start, len(list(Path(folder, "jit").glob("*.so")))


def main():
    options = report.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds, ops = in_a_process(first_step, folder)
    text = f"{report.header()}\n\nThe step ends after **{seconds:.0f} s**, with {ops} ops compiled."
    print(text)
    if options.write:
        report.publish("first_step", text)


if __name__ == "__main__":
    dispatch(main, first_step)
