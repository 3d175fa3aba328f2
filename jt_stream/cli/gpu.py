"""`jt-stream doctor --gpu`: a table of errors and speeds, in Markdown for a report."""

from __future__ import annotations

from collections.abc import Iterable

import jittor as jt

from .. import __version__
from ..analysis.gpu_check import CHANNELS, SIDES, Row, check_gpu
from ..runtime import machine, toolkit


def run() -> int:
    gpus = machine.output_of(
        "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    )
    found, cudnn = toolkit.find(), machine.version_of("nvidia-cudnn-cu13") or "of the system"
    print(
        f"\njt_stream {__version__} on {gpus.partition(chr(10))[0] or 'an unnamed GPU'}; CUDA "
        f"{found.release if found else 'unknown'}, cuDNN {cudnn if jt.cudnn else 'off'}. Errors "
        f"are against float64 on the CPU. Times are for both passes at a side of {SIDES[1]}, "
        f"in single layers with {CHANNELS} channels. A first run compiles for minutes.\n",
        flush=True,
    )
    jt.flags.use_cuda = 0
    return print_table(check_gpu(lambda: jt.flag_scope(use_cuda=1)))


def print_table(rows: Iterable[Row]) -> int:
    """Print a row for each check, and return the exit status."""

    def line(*cells: str) -> None:
        padded = (f"{cell:<{n}}" for cell, n in zip(cells, (20, 8, 7, 7, 8, 7), strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)

    line("job", "dtype", "kernels", "error", "ms", "verdict")
    line(*["---"] * 6)
    faults = []
    for row in rows:
        verdict = "ok" if row.agrees else "FAILS" if row.failure else "DIFFERS"
        line(
            row.job, row.dtype, row.kernels, f"{row.error:.1e}", f"{row.seconds * 1e3:.2f}", verdict
        )
        if not row.agrees:
            faults.append(row)
    for row in (row for row in faults if row.failure):
        print(f"\n{row.job} in {row.dtype}: {row.failure}")
    if faults:
        print("\nDo not train on this GPU until that is fixed. Please report this output.")
    return int(bool(faults))
