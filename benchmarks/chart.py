"""Draws docs/performance.png from the ratios that the kernel benchmarks left in the page."""

import json
import re

import report
from matplotlib.figure import Figure

PEERS = {"stock Jittor": "#1f77b4", "PyTorch": "#d95f02"}


def draw():
    page = (report.DOCS / "performance.md").read_text()
    families = {}
    for found in re.findall(r"<!-- ratios (.*) -->", page):
        families |= json.loads(found)
    figure = Figure(figsize=(8, 0.9 + 0.8 * len(families)), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(families.values()):
        for (peer, colour), values, shift in zip(PEERS.items(), ratios, (-0.16, 0.16), strict=True):
            label = f"against {peer}" if row == 0 else None
            axes.scatter(
                values, [row + shift] * len(values), s=22, c=colour, alpha=0.55, label=label
            )
            axes.scatter(report.geometric_mean(values), row + shift, s=260, c="black", marker="|")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(families)), [name.replace("_", " ") for name in families])
    axes.set_ylim(len(families) - 0.5, -0.5)
    axes.set_xlabel("our speed-up: a dot per shape, a bar at the geometric mean")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(report.DOCS / "performance.png", dpi=110)
