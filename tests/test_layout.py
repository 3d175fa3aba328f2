"""Imports run one way, and the public surface is the one that we mean to keep."""

import ast
import importlib.util
from pathlib import Path

import pytest

import jt_stream as js

ROOT = Path(js.__file__).parent
MAY_IMPORT = {
    "runtime": set(),
    "images": set(),
    "kernels": {"jittor", "runtime"},
    "ops": {"jittor", "kernels"},
    "intercept": {"jittor"},
    "stream": {"jittor", "images", "intercept", "kernels", "ops"},
    "models": {"jittor", "ops"},
    "analysis": {"jittor", "images", "intercept", "kernels", "ops", "stream"},
    "train": {
        "jittor",
        "analysis",
        "images",
        "intercept",
        "kernels",
        "models",
        "ops",
        "runtime",
        "stream",
    },
    "cli": {"jittor", "analysis", "images", "models", "ops", "runtime", "stream", "train"},
}


def imported(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("*/__init__.py")))
def test_imports_run_downwards(folder):
    for path in (ROOT / folder).rglob("*.py"):
        used = {name.removeprefix("jt_stream.").partition(".")[0] for name in imported(path)}
        assert used & {*MAY_IMPORT, "jittor"} <= MAY_IMPORT[folder] | {folder}, path


def test_public_names():
    names = {
        "Stream",
        "StreamingCNN",
        "UnstreamableError",
        "accelerate",
        "check",
        "find_tissue",
        "freeze_norm_stats",
        "open_image",
        "register_layer",
        "saliency",
        "clipped_grads",
        "per_sample_grads",
        "per_sample_norms",
    }
    assert {name for name in js.__all__ if callable(getattr(js, name))} == names
    assert set(js.nn.__all__) == {"AttentionPool", "DepthwiseConv2d", "MaxPool2d"}
    assert set(js.train.__all__) == {
        *("Predictor", "augment", "fit", "read_labels"),
        *("Network", "Add", "Concat", "Flatten", "Identity", "Scale", "WeightedAdd"),
        *("BatchNorm", "GhostBatchNorm", "recompute_norm_stats", "cross_entropy"),
        *("SGD", "LARS", "PiecewiseLinear", "parameter_groups"),
        *("load_dataset", "Batches", "whitening_conv"),
        *("Loop", "Step", "Table", "Forward", "Log", "Backward", "Optimise", "MovingAverage"),
    }
    assert set(js.ops.__all__) == {
        "DepthwiseConv",
        "conv_weight_grad",
        "depthwise_conv1d",
        "depthwise_conv2d",
        "max_pool2d",
    }
