"""What every benchmark prints, and how it gets into docs/performance.md."""

import argparse
import math
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--write", action="store_true", help="put the results in docs/performance.md"
    )
    return result


def header(*packages):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    vectors = " (AVX-512)" if _has("avx512f") else " (AVX2)" * _has("avx2")
    threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jittor", *packages))
    return (
        f"`python benchmarks/{Path(sys.argv[0]).name}` on "
        f"{model[1] if model else platform.machine()}{vectors}, "
        f"{threads} threads, float32; Python {platform.python_version()}, {versions}."
    )


def _has(flag):
    info = Path("/proc/cpuinfo")
    return info.exists() and bool(re.search(rf"\b{flag}\b", info.read_text()))


def has_bfloat16():
    """Whether the processor has dot product instructions for bfloat16."""
    return _has("(avx512_|amx_)?bf16")


def line(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def table(titles, rows):
    return "\n".join([line(titles), line(["---"] * len(titles)), *map(line, rows)])


def geometric_mean(values):
    return math.exp(sum(map(math.log, values)) / len(values))


def publish(name, text):
    """Replace what stands between this benchmark's two markers."""
    page = DOCS / "performance.md"
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{page} has no markers {start} and {end}")
    page.write_text(f"{before}{start}\n{text}\n{end}{after}")
