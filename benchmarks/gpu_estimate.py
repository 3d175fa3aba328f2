"""What a step's programs would move and compute on a GPU, and an estimate of their time on an H100.

It needs no GPU: the programs are lowered and walked, and their kernels do nothing.
"""

import sys
from pathlib import Path

import report

#: NVIDIA's limits for an H100 SXM, per second: bytes, and operations in bfloat16 on the tensor
#: cores and in float32 without them.
BANDWIDTH, TENSOR_CORES, PLAIN_CORES = 3.35e12, 989e12, 67e12
TITLES = (
    *("network", "input", "tile", "program", "runs", "kernel calls", "GB moved"),
    *("TFLOP in cuDNN", "TFLOP in ours", "estimate, ms", "host, ms"),
)


def cells(counts, direction):
    moved, library, own = (counts[k] for k in ("bytes moved", "library operations", "operations"))
    times = moved / BANDWIDTH, library / TENSOR_CORES + own / PLAIN_CORES
    return [
        *(direction, counts[f"{direction} tiles"], counts["kernel calls"]),
        *(f"{moved / 1e9:.0f}", f"{library / 1e12:.1f}", f"{own / 1e12:.2f}"),
        f"{max(times) * 1e3:.0f} to {sum(times) * 1e3:.0f}",
        f"{counts['seconds'] * 1e3:.0f}",
    ]


def main():
    options = report.parser(__doc__).parse_args()
    sys.path.append(str(Path(__file__).parents[1]))
    import jt_stream  # noqa: F401
    from tests.rig.full_size import JOBS, step_of

    head, rows = report.header().replace("float32", "bfloat16"), []
    print(head, report.table(TITLES, []), sep="\n\n")
    for name, (size, _) in JOBS.items():
        step = step_of(name, repeats=4)
        job = [f"`{name}`", *(" x ".join(map(str, own)) for own in (size, step.plan.tile))]
        rows += job + cells(step.forward, "forward"), [""] * 3 + cells(step.backward, "backward")
        print(*map(report.line, rows[-2:]), sep="\n", flush=True)
    if options.write:
        report.publish("gpu_estimate", f"{head}\n\n{report.table(TITLES, rows)}")


if __name__ == "__main__":
    main()
