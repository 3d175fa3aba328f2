"""One gradient for each sample of a batch, its norm, and the clipped sum of private training."""

from __future__ import annotations

import math
from typing import Any

import jittor as jt
import numpy as np

from ..images import Image
from ..intercept.nests import leaves, substitute
from ..ops.function import Grads, from_numpy, trainable
from ..ops.optimiser import accumulate
from .accumulators import Accumulator, Norms, Sums
from .forward import ForwardPass, map_vars
from .losses import Loss, loss_gradients
from .mixing import require_separate_samples, weighted


def per_sample_grads(
    model: jt.Module, loss_fn: Loss, x: Any, y: Any, *, input_grad: bool = False
) -> Any:
    """Return the gradient of `loss_fn(model(x[n : n + 1]), y[n : n + 1])` for all n, in one pass.

    The result is a dict from the name of each trainable parameter to a Var of shape (N, *its
    shape). With `input_grad`, it is a pair of that dict and each sample's gradient with respect to
    x. `x` may be a tuple of the model's arguments. A layer that mixes samples, or a parameter with
    no rule, raises ValueError.
    """
    with jt.enable_grad():
        if input_grad and not (isinstance(x, jt.Var) and x.dtype.is_float()):
            raise TypeError("input_grad needs x as one float jt.Var")
        targets = [x.detach()] if input_grad else []
        forward, upstream = _start(model, loss_fn, targets[0] if targets else x, y, input_grad)
        accumulator, grads = forward.backward(Accumulator, upstream, targets)
        by_name = accumulator.gradients()
        return (by_name, grads[0].stop_grad()) if input_grad else by_name


def per_sample_norms(model: jt.Module, loss_fn: Loss, x: Any, y: Any) -> jt.Var:
    """Return the L2 norm of each sample's gradient, holding one layer's gradients at a time."""
    with jt.enable_grad():
        forward, upstream = _start(model, loss_fn, x, y)
        norms = forward.backward(Norms, upstream)[0].norms()
        return from_numpy(norms, str(next(iter(forward.parameters.values())).dtype)).stop_grad()


def clipped_grads(
    model: jt.Module,
    loss_fn: Loss,
    x: Any,
    y: Any,
    max_norm: float,
    noise_multiplier: float = 0.0,
    *,
    optimizer: Any = None,
    rng: np.random.Generator | None = None,
) -> dict[str, jt.Var]:
    """Clip each sample's gradient to a norm of `max_norm`, and return their sum, by name.

    Each element gets Gaussian noise of deviation `noise_multiplier * max_norm`, from the system's
    entropy or from `rng`. The result is also added to the gradients that `optimizer` holds, for
    its next `step()`. It takes a second backward pass, and holds one layer's gradients at a time.
    """
    if not (0 < max_norm < math.inf and 0 <= noise_multiplier < math.inf):
        raise ValueError(
            f"max_norm must be positive and noise_multiplier at least 0, not {max_norm} and "
            f"{noise_multiplier}"
        )
    if not isinstance(rng, np.random.Generator | None):
        raise TypeError("rng must be one NumPy Generator for all steps; a seed repeats its noise")
    with jt.enable_grad():
        forward, upstream = _start(model, loss_fn, x, y)
        norms = forward.backward(Norms, upstream, keep=True)[0].norms()
        if not np.isfinite(norms).all():
            raise FloatingPointError(
                f"the gradient of sample {np.isfinite(norms).argmin()} is not finite"
            )
        clipped = weighted(upstream, max_norm / np.maximum(norms, max_norm))
        grads: dict[str, jt.Var] = forward.backward(Sums, clipped)[0].gradients()
        rng = rng or np.random.default_rng()
        for name, grad in grads.items() if noise_multiplier else ():
            noise = rng.normal(0, noise_multiplier * max_norm, tuple(grad.shape))
            grads[name] = (grad + from_numpy(noise, str(grad.dtype))).stop_grad()
        if optimizer is not None:
            accumulate(optimizer, {id(forward.parameters[name]): g for name, g in grads.items()})
        return grads


def _start(
    model: jt.Module, loss_fn: Loss, x: Any, y: Any, input_grad: bool = False
) -> tuple[ForwardPass, Grads]:
    """Check the arguments, and return the forward pass and each sample's loss gradient."""
    if not isinstance(model, jt.Module):
        raise TypeError(f"the model must be a jt.Module, not {type(model).__name__}")
    if not any(map(trainable, model.parameters())):
        raise ValueError("the model has no trainable parameter. In Jittor, eval() stops them all.")
    inputs = x if type(x) is tuple else (x,)
    if isinstance(y, list) and not any(hasattr(part, "shape") for part in leaves(y)):
        y = np.array(y)
    arrays = [part for part in leaves((inputs, y)) if hasattr(part, "shape")]
    counts = {1 if isinstance(part, Image) else part.shape[0] for part in arrays}
    if len(counts) != 1 or not min(counts):
        raise ValueError(
            f"x and y must share a first axis of at least one sample, not {sorted(counts)}"
        )
    require_separate_samples(model, inputs, min(counts))
    if not input_grad:
        inputs = map_vars(inputs, lambda v: v.detach().stop_grad())
    forward = ForwardPass(model, inputs, min(counts))
    jt.sync(forward.outputs, False, False)
    y = substitute(y, lambda part: jt.array(part) if isinstance(part, np.ndarray) else part)
    return forward, loss_gradients(loss_fn, forward, y)
