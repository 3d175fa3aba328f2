"""Losses against PyTorch, and measures against values worked out on paper."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from jt_stream.train.tasks.objective import Objective

WEIGHTS = torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64)
LOSSES = {
    "classes": ([0, 1, 0], lambda y, t: F.cross_entropy(y, t.argmax(), WEIGHTS, reduction="sum")),
    "multilabel": (
        [1, 0, 1],
        lambda y, t: F.binary_cross_entropy_with_logits(y, t, pos_weight=WEIGHTS),
    ),
    "regression": ([7.0], lambda y, t: F.mse_loss(y, (t - 3) / 2)),
}


@pytest.mark.parametrize("task", LOSSES)
def test_loss_and_gradient(task, rng):
    target, reference = LOSSES[task]
    scores = torch.tensor(rng.normal(size=len(target)) * 5, requires_grad=True)
    (want := reference(scores, torch.tensor(target, dtype=torch.float64))).backward()
    objective = Objective(task, "abc", WEIGHTS.tolist(), 3, 2)
    loss, grad = objective.loss(scores.detach().numpy(), np.array(target, float))
    np.testing.assert_allclose([loss, *grad], [want.item(), *scores.grad], rtol=1e-10)


def test_measures():
    scores, targets = np.array([[0, -2.0], [0, 1], [0, 0.5], [0, 3]]), np.eye(2)[[0, 0, 1, 1]]
    objective = Objective("classes", "ab", [1, 1])
    assert objective.measures(scores, targets) == {"accuracy": 0.75, "auc": 0.75, "kappa": 0.5}
    assert np.isnan(objective.measures(scores[:2], targets[:2])["auc"])


def test_kappa_is_quadratic_for_grades():
    scores, targets = np.eye(3)[[1, 1, 2]], np.eye(3)
    kappas = [
        Objective("classes", c, [1] * 3).measures(scores, targets)["kappa"] for c in ("abc", "012")
    ]
    assert kappas == pytest.approx([1 / 2, 2 / 3])
