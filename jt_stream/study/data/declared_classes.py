"""Joins the classes and regions that a dataset.json declares to the values in its label files."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

from ...text import listed
from .cells import normal_form
from .datasets import DESCRIPTION, Declared
from .legend import Legend
from .statistics import Infos
from .table import Problems


def value_of(declared: Declared | None, name: str) -> str:
    """Return the label value of the class that a flag names, or else the flag's own text."""
    for title, values in declared.classes.items() if declared else ():
        if len(values) == 1 and normal_form(title) == normal_form(name):
            return str(values[0])
    return name


def declared_legend(
    declared: Declared,
    infos: Infos,
    ignore: Sequence[str],
    classes: Sequence[str],
    problems: Problems,
) -> Legend:
    """Return the legend of a dataset's labels. Values that it does not declare are refused."""
    ignore, classes = ([value_of(declared, name) for name in own] for own in (ignore, classes))
    known = {str(v) for values in (*declared.classes.values(), declared.ignored) for v in values}
    for row, info in infos.items():
        found = {count.name for count in info.class_counts or ()}
        if (unknown := sorted(found - known - set(ignore))) and not classes:
            problems.add(row, f"has the labels {listed(unknown)}, which {DESCRIPTION} lacks")
        if info.shape[0] != len(declared.channels):
            wanted = f"{DESCRIPTION} names {listed(declared.channels)}"
            problems.add(row, f"has {info.shape[0]} channel(s), and {wanted}")
    problems.report()
    counts = [count for info in infos.values() for count in info.class_counts or ()]
    found = {count.name for count in counts}
    if absent := [n for n, own in declared.classes.items() if found.isdisjoint(map(str, own))]:
        warnings.warn(f"left out, as no training case has them: {listed(absent)}", stacklevel=2)
    ignore += sorted(found.intersection(map(str, declared.ignored)))
    legend = Legend.of(counts, ignore, classes, guess=False)
    titles = {str(own[0]): name for name, own in declared.classes.items() if len(own) == 1}
    ignored = sorted({*legend.ignored, *map(str, declared.ignored)})  # which a test case may have
    named = [titles.get(name, name) for name in legend.names]
    return dataclasses.replace(legend, titles=named, ignored=ignored)


def regions_of(declared: Declared, legend: Legend) -> dict[str, list[int]] | None:
    """Return the positions of the classes in each region, or None if the dataset has no regions."""
    if all(len(values) == 1 for values in declared.classes.values()):
        return None
    regions = {
        name: [number for number, own in enumerate(legend.names) if own in map(str, values)]
        for name, values in declared.classes.items()
    }
    return {name: numbers for name, numbers in regions.items() if numbers}


def require_same_numbers(declared: Declared, legend: Legend, path: Path) -> None:
    """Refuse a dataset that gives one of a run's classes another value."""
    for title, value in zip(legend.titles or (), legend.names, strict=False):
        if title != value and (stated := value_of(declared, title)) not in (title, value):
            raise ValueError(
                f"{path} has {title} as {stated}, and the run was trained with it as {value}. "
                "Number the labels as in training."
            )
