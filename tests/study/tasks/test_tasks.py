"""Losses against PyTorch, and measures against scikit-learn and lifelines."""

import lifelines
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lifelines.statistics import logrank_test
from sklearn import metrics

import jt_stream  # noqa: F401

# isort: split
import jittor as jt

from jt_stream.study.reports.estimates import Scored, estimates
from jt_stream.study.tasks.classes import Classes, Multilabel
from jt_stream.study.tasks.regression import Regression
from jt_stream.study.tasks.survival import Survival
from tests.compare import TOLERANCE, assert_close

WEIGHTS = torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64)
SURVIVAL = Survival([], [10, 20, 40])


def likelihood(outlived, ended=None):
    def loss(scores, _):
        hazards = scores.sigmoid()
        return -((1 - hazards[:outlived]).prod() * (1 if ended is None else hazards[ended])).log()

    return loss


LOSSES = {
    "classes": (
        Classes("abc", WEIGHTS.tolist()),
        [0, 1, 0],
        lambda y, t: F.cross_entropy(y, t.argmax(), WEIGHTS, reduction="sum"),
    ),
    "multilabel": (
        Multilabel("abc", WEIGHTS.tolist()),
        [1, 0, 1],
        lambda y, t: F.binary_cross_entropy_with_logits(y, t, pos_weight=WEIGHTS),
    ),
    "regression": (Regression([], 3, 2), [7], lambda y, t: F.mse_loss(y, (t - 3) / 2)),
    "an event at once": (SURVIVAL, [0, 1], likelihood(0, 0)),
    "an event on an edge": (SURVIVAL, [20, 1], likelihood(1, 1)),
    "an event after all": (SURVIVAL, [41, 1], likelihood(3)),
    "censored early in an interval": (SURVIVAL, [29, 0], likelihood(2)),
    "censored late in an interval": (SURVIVAL, [16, 0], likelihood(2)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient(name):
    task, target, reference = LOSSES[name]
    values = np.array([0, -3.5, 6][: task.outputs], np.float32)
    scores = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    (want := reference(scores, torch.tensor(target, dtype=torch.float64))).backward()
    loss = task.loss(ours := jt.array(values), np.array(target, float))
    got = np.append(loss.numpy(), jt.grad(loss, ours).numpy())
    assert_close(got, np.append(want.item(), scores.grad), TOLERANCE["float32"])


@pytest.mark.parametrize(("classes", "weights"), [("abc", None), ("012", "quadratic")])
def test_measures_of_classes(classes, weights, rng):
    truth, task = rng.integers(3, size=60), Classes(classes, [1] * 3)
    values = task.values(np.eye(3)[truth] + rng.integers(3, size=(60, 3)))  # with ties
    got, guesses = task.measures(values, np.eye(3)[truth]), values.argmax(1)
    want = {
        "accuracy": metrics.accuracy_score(truth, guesses),
        "auc": metrics.roc_auc_score(truth, values, multi_class="ovr"),
        "kappa": metrics.cohen_kappa_score(truth, guesses, weights=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, guesses),
        "f1": metrics.f1_score(truth, guesses, average="macro"),
        f"recall_{classes[1]}": metrics.recall_score(truth, guesses, average=None)[1],
    }
    assert {name: got[name] for name in want} == pytest.approx(want)


def test_measures_of_labels_and_numbers(rng):
    truth = rng.integers(2, size=(50, 3))
    values = 0.3 * truth + 0.7 * rng.random((50, 3))
    got = Multilabel("abc", [1] * 3).measures(values, truth)
    assert got["auc"] == pytest.approx(metrics.roc_auc_score(truth, values))
    assert got["f1"] == pytest.approx(metrics.f1_score(truth, values > 0.5, average="macro"))
    assert got["accuracy"] == pytest.approx(1 - metrics.hamming_loss(truth, values > 0.5))
    got = Regression([], 0, 1).measures(values[:, :1], values[:, 1:2])
    assert got["r2"] == pytest.approx(metrics.r2_score(values[:, 1], values[:, 0]))
    assert got["mae"] == pytest.approx(metrics.mean_absolute_error(values[:, 1], values[:, 0]))


@pytest.mark.parametrize("seed", range(5))
def test_survival_against_lifelines(seed):
    """The data have ties in time, between events and censoring, and in risk."""
    rng = np.random.default_rng(seed)
    times, events = rng.integers(1, 15, 80) * 4.0, rng.random(80) < 0.6
    values = SURVIVAL.values((rng.integers(4, size=80) - times // 20)[:, None] * np.ones(3))
    targets, risks = np.transpose([times, events]), np.array(list(map(SURVIVAL.label, values)))
    want = lifelines.utils.concordance_index(times, -risks, events)
    assert SURVIVAL.measures(values, targets)["c_index"] == pytest.approx(want) and want > 0.5
    (axes,) = next(iter(SURVIVAL.figures(values, targets).values())).axes
    high = risks > np.median(risks)
    for line, own in zip(axes.lines[::2], (~high, high), strict=True):
        fitted = lifelines.KaplanMeierFitter().fit(times[own], events[own])
        np.testing.assert_allclose(line.get_ydata(), fitted.predict(line.get_xdata()), atol=1e-12)
    chance = logrank_test(times[high], times[~high], events[high], events[~high]).p_value
    assert axes.get_legend().get_title().get_text() == f"log-rank p = {chance:.2g}"


def test_intervals_resample_patients_and_not_slides(rng):
    """Copies of a patient's slide say nothing new."""
    task, right = Classes("ab", [1, 1]), rng.random(200) < 0.8
    cases = [Scored({}, np.eye(2)[int(not own)], (1, 0), i, None) for i, own in enumerate(right)]
    once, thrice = (estimates(task, own) for own in (cases, cases * 3))
    error = 1.96 * right.std() / 200**0.5
    assert once["accuracy"]["interval"] == pytest.approx(
        right.mean() + np.array([-error, error]), abs=0.01
    )
    assert thrice["accuracy"] == once["accuracy"]
    assert once["auc"]["value"] is None and "another" in once["auc"]["undefined"]
    assert estimates(task, cases[:1])["accuracy"]["interval"] is None
