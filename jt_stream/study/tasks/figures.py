"""The figures of a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # its submodules load when first used
from numpy.typing import NDArray

from .measures import auc, ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Array = NDArray[Any]
#: The most classes that get a curve, and the most that are named in a confusion matrix.
CURVES, NAMED = 10, 16
#: For each class, whether each case has it, and its probability.
Curves = Mapping[str, tuple[Array, Array]]


def _axes(across: str, up: str) -> tuple[Figure, Any]:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((4.2, 3.8), layout="constrained")
    return figure, figure.subplots(subplot_kw={"xlabel": across, "ylabel": up})


def _square(across: str, up: str) -> tuple[Figure, Any]:
    figure, axes = _axes(across, up)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    return figure, axes


def _short(name: str) -> str:
    """Shorten a name, and put a space first: a legend skips names that start with an underscore."""
    return f" {name}" if len(name) < 24 else f" {name[:22]}\u2026"


def _commonest(curves: Curves) -> Curves:
    mixed = [name for name, (truth, _) in curves.items() if truth.std() > 0]
    chosen = sorted(mixed, key=lambda name: -curves[name][0].sum())[:CURVES]
    return {name: curve for name, curve in curves.items() if name in chosen}


def roc(curves: Curves) -> Figure | str:
    from sklearn.metrics import roc_curve  # slow to import

    if not (curves := _commonest(curves)):
        return "Undefined: it needs cases with a class and cases without it."
    figure, axes = _square("1 - specificity", "sensitivity")
    for name, curve in curves.items():
        axes.plot(*roc_curve(*curve)[:2], label=f"{_short(name)}, AUC {auc(*curve):.3f}")
    axes.legend(loc="lower right", fontsize="small")
    return figure


def calibration(curves: Curves) -> Figure | str:
    from sklearn.calibration import calibration_curve

    if not (curves := _commonest(curves)):
        return "Undefined: it needs cases with a class and cases without it."
    figure, axes = _square("predicted probability", "observed share")
    for name, (truth, chances) in curves.items():
        bins = int(np.clip(len(truth) // 10, 3, 10))
        curve = calibration_curve(truth, chances.clip(0, 1), n_bins=bins, strategy="quantile")
        axes.plot(*curve[::-1], "o-", label=_short(name))
    axes.legend(loc="upper left", fontsize="small")
    return figure


def matrix(
    counts: Array, rows: Sequence[str], columns: Sequence[str], as_shares: bool = False
) -> Figure:
    """Draw a confusion matrix, with each cell coloured by its share of its row."""
    figure, axes = _axes("predicted", "true")
    shares = np.nan_to_num(ratio(counts, counts.sum(1, keepdims=True) + 0 * counts))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    if max(counts.shape) <= NAMED:
        axes.set_xticks(range(len(columns)), list(map(_short, columns)), rotation=30, ha="right")
        axes.set_yticks(range(len(rows)), list(map(_short, rows)))
        for (y, x), share in np.ndenumerate(shares):
            text = f"{share:.1%}" if as_shares else f"{counts[y, x]:.0f}"
            style = {"color": "white" if share > 0.6 else "black", "size": min(50 / len(rows), 10)}
            axes.text(x, y, text, ha="center", va="center", **style)
    return figure


def scatter(truth: Array, predicted: Array) -> Figure:
    figure, axes = _axes("true", "predicted")
    axes.plot(truth, predicted, ".", rasterized=len(truth) > 2000)
    axes.axline((truth[0], truth[0]), slope=1, linestyle=":", color="grey")
    return figure


def density(counts: Array, low: float, high: float) -> Figure:
    """Draw a histogram of pixels, whose rows are true values and whose columns are predicted."""
    figure, axes = _axes("true", "predicted")
    extent = (low, high) * 2
    axes.imshow(np.log1p(counts.T), cmap="Blues", origin="lower", extent=extent, aspect="auto")
    axes.axline((low, low), slope=1, linestyle=":", color="grey")
    return figure


def bars(values: Mapping[str, float], measure: str) -> Figure:
    figure, axes = _axes(measure, "")
    axes.barh(range(len(values)), np.nan_to_num(list(values.values())))
    if len(values) <= 2 * NAMED:
        axes.set_yticks(range(len(values)), list(map(_short, values)))
    axes.set(xlim=(0, 1), ylim=(len(values) - 0.5, -0.5))
    return figure


def _censored(targets: Array) -> Any:
    return scipy.stats.CensoredData.right_censored(targets[:, 0], targets[:, 1] == 0)


def survival_curve(targets: Array) -> Any:
    """Return the Kaplan-Meier estimate, from rows of a time and whether it ended in the event."""
    return scipy.stats.ecdf(_censored(targets)).sf


def kaplan_meier(groups: Mapping[str, Array]) -> Figure:
    """Draw two groups' survival curves, with a mark where a case is censored."""
    figure, axes = _axes("time", "share without the event")
    for name, targets in groups.items():
        curve, censored = survival_curve(targets), targets[targets[:, 1] == 0, 0]
        steps = [0, *curve.quantiles], [1, *curve.probabilities]
        (line,) = axes.step(*steps, where="post", label=f"{name}, n = {len(targets)}")
        axes.plot(censored, curve.evaluate(censored), "|", color=line.get_color())
    with np.errstate(all="ignore"):
        chance = scipy.stats.logrank(*map(_censored, groups.values())).pvalue
    test = f"log-rank p = {chance:.2g}" if np.isfinite(chance) else "log-rank p is undefined"
    axes.set(ylim=(-0.02, 1.02))
    axes.legend(title=test, fontsize="small")
    return figure


def survival_calibration(
    groups: Mapping[str, tuple[Array, Array]], edges: Sequence[float]
) -> Figure:
    """Plot each group's observed survival at the `edges` against its predicted survival."""
    figure, axes = _square("predicted survival", "Kaplan-Meier estimate")
    for name, (targets, chances) in groups.items():
        seen = np.array(edges) <= targets[:, 0].max()
        observed = survival_curve(targets).evaluate(np.array(edges)[seen])
        axes.plot(chances.mean(0)[seen], observed, "o-", label=name)
    axes.legend(loc="upper left", fontsize="small")
    return figure
