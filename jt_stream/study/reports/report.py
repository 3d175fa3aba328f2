"""Formats an evaluation for the terminal, and as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ..tasks.base import Task
from .estimates import Scored, arrays

#: The most cells in the caption of a mistake.
CAPTION = 8


class Mistake(NamedTuple):
    cells: Mapping[str, Any]
    thumbnail: NDArray[np.uint8]


def _number(value: Any) -> str:
    if value is None or value != value:
        return "undefined"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3f}" if abs(value) <= 1 else f"{value:.4g}"


def _estimate(measure: Mapping[str, Any]) -> str:
    if measure["value"] is None:
        return f"undefined: {measure['undefined']}"
    interval = measure["interval"]
    within = " to ".join(map(_number, interval)) if interval else measure["undefined"]
    return f"{_number(measure['value'])} ({within})"


def _spread(folds: Mapping[str, Any]) -> str:
    deviation = "" if folds["std"] is None else f" \u00b1 {_number(folds['std'])}"
    return _number(folds["mean"]) + deviation


def summary(
    metrics: Mapping[str, Any], names: Sequence[str], levels: Sequence[str], noun: str
) -> str:
    lines = [f"On the {metrics['cohort']}, with 95% intervals:"]
    for level in levels:
        lines.append(f"  by {level.replace('slide', noun)}, of {metrics[level]['count']}")
        for name in names if metrics[level]["count"] else ():
            folds = metrics[level].get("folds")
            spread = f"; over the folds {_spread(folds[name])}" if folds else ""
            estimate = _estimate(metrics[level]["measures"][name])
            lines.append(f"    {name:<{max(9, *map(len, names))}} {estimate}{spread}")
    return "\n".join(lines)


def _data_url(kind: str, save: Any) -> str:
    """Encode a picture as a data URL, in which no class name can become markup of the page."""
    save(buffer := io.BytesIO(), format=kind)
    media = {"svg": "svg+xml"}.get(kind, kind)
    return f"data:image/{media};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render(
    task: Task,
    run_name: str,
    model: str,
    noun: str,
    metrics: Mapping[str, Any],
    levels: Sequence[str],
    cases: Sequence[Scored],
    mistakes: Sequence[Mistake],
) -> str:
    """Return the report's HTML. Its figures show `cases`, which are of the last of `levels`."""
    style: Any = {"text.parse_math": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
        figures = [
            (title, figure, None)
            if isinstance(figure, str)
            else (title, None, _data_url("svg", figure.savefig))
            for title, figure in task.figures(*arrays(cases)).items()
        ]
    captions = [list(mistake.cells.items())[:CAPTION] for mistake in mistakes]
    pictures = [_data_url("jpeg", PIL.Image.fromarray(m.thumbnail).save) for m in mistakes]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(number=_number, estimate=_estimate, spread=_spread)
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(
        run=run_name,
        table=Path(metrics["table"]).name,
        model=Path(model).name,
        metrics=metrics,
        levels=levels,
        noun=noun,
        figures=figures,
        mistakes=list(zip(captions, pictures, strict=True)),
        key=task.key(),
    )
