"""Comparisons, and the tolerances that all tests share.

Errors are relative L2 norms. A sum of n terms of like size errs by about sqrt(n) eps, so with sums
of up to a million terms through tens of layers, float64 (eps 1e-16) stays far under 1e-10 and
float32 (6e-8) under 1e-4. Where rounding can flip a ReLU or a pooling winner, a whole term comes or
goes, so ResNet-18 on a real slide gets 1e-3. A half type is rounded once, on the way out, so it
errs by at most its own eps. Small integers keep every sum exact, and are compared with equality.
"""

import jittor as jt
import numpy as np

TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 2.0**-11, "bfloat16": 2.0**-8}
KINKED_FLOAT32 = 1e-3
#: Of one layer. The transforms of F(4 x 4, 3 x 3) have factors up to 8, and terms that cancel.
WINOGRAD = 5e-6
#: Where Jittor's own ops take part in a float64 comparison with PyTorch. They hold constants such
#: as a mean's factor, GELU's root of two and a norm's eps in float32, each off by up to 6e-8.
JITTOR_CONSTANTS = 1e-6
#: Of a few smooth layers whose maps and their gradients are all rounded to a half type.
HALF_NETWORK = {name: 16 * TOLERANCE[name] for name in ("float16", "bfloat16")}


def to_var(array, dtype):
    if dtype in ("float32", "float64"):
        return jt.array(array, dtype)
    return jt.array(array, "float32").cast(dtype).sync().detach()


def to_array(var):
    if isinstance(var, np.ndarray):
        return var.astype(float)
    return (var if var.dtype in ("float32", "float64") else var.float32()).numpy().astype(float)


def assert_close(got, want, tolerance, name="result"):
    got, want = to_array(got), to_array(want)
    assert got.shape == want.shape, name
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    worst = np.unravel_index(np.argmax(np.abs(got - want)), got.shape)
    # Written so that NaN fails.
    assert error <= tolerance * size, (
        f"{name}: error {error:.2e} against {size:.2e}; at {worst}, {got[worst]} != {want[worst]}"
    )


def assert_equal(got, want, name="result"):
    np.testing.assert_array_equal(to_array(got), to_array(want), name, strict=True)


def gradients(output, upstream, targets):
    """Return the gradients of `targets` when that of `output` is `upstream`."""
    # Synced first, so that Jittor compiles the same small product for every test.
    output.sync()
    return jt.grad((output * to_var(upstream, str(output.dtype))).sum(), list(targets))


def small_integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float64)


def integers_from(case):
    rng = np.random.default_rng(case.seed)
    return lambda *shape: small_integers(rng, *shape)
