"""Imports run one way, and the public surface is the one that we mean to keep."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import jt_stream as js

ROOT = Path(js.__file__).parent
#: What each folder may import, besides itself. "jittor" is the library.
MAY_IMPORT = {
    "runtime": "",
    "images": "",
    "expressions": "",
    "intercept": "jittor",
    "kernels": "jittor expressions runtime",
    "ops": "jittor kernels",
    "models": "jittor ops torch",
    "torch": "jittor expressions images intercept kernels ops patches stream",
    "patches": "jittor images kernels ops stream",
    "stream": "jittor expressions images intercept kernels ops",
    "analysis": "jittor expressions images intercept kernels ops stream",
    "per_sample": "jittor expressions images intercept kernels ops stream",
    "loop": "jittor intercept ops",
    "recipe": "jittor images intercept kernels loop ops",
    "study": "jittor analysis images kernels loop models ops patches runtime stream torch",
    "train": "images loop recipe study",
    "cli": "jittor analysis images loop models ops recipe runtime stream study",
}
#: The same for subfolders, among their siblings. Files beside them may import them all.
WITHIN = {
    "images": {
        "transforms": "base",
        "values": "base transforms",
        "readers": "base extra transforms values",
        "volumes": "base extra transforms values readers",
        "files": "base opened transforms readers volumes",
        "regions": "base extra opened transforms values readers volumes",
        "writers": "base extra opened transforms readers volumes files",
    },
    "study": {
        "data": "",
        "encoders": "data",
        "learners": "data encoders",
        "tasks": "data encoders learners",
        "reports": "tasks",
        "run": "data encoders learners tasks reports",
    },
    "stream": {
        "ir": "",
        "plan": "ir",
        "trace": "ir",
        "storage": "plan",
        "arguments": "ir plan storage trace",
        "exec": "ir plan storage",
    },
}


def imported(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        yield from ((path, name.removeprefix("jt_stream.").split(".")) for name in imported(path))


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("*/__init__.py")))
def test_imports_run_downwards(folder):
    for path, (first, *_) in imports_of(folder):
        assert first not in (*MAY_IMPORT, "jittor") or first in (
            folder,
            *MAY_IMPORT[folder].split(),
        ), path


@pytest.mark.parametrize("parent", WITHIN)
def test_imports_run_downwards_among_subfolders(parent):
    allowed = WITHIN[parent]
    assert {path.parent.name for path in (ROOT / parent).glob("*/__init__.py")} == allowed.keys()
    for folder in allowed:
        for path, (first, second, *_) in (
            (p, [*n, ""]) for p, n in imports_of(f"{parent}/{folder}")
        ):
            assert first != parent or second in (
                folder,
                *allowed[folder].split(),
                "errors",
                "counters",
            ), path


@pytest.mark.parametrize("folder", ["stream/ir", "stream/plan"])
def test_graphs_and_plans_never_import_jittor(folder):
    for path, (first, *_) in imports_of(folder):
        assert first in ("stream", "expressions") or first not in (*MAY_IMPORT, "jittor"), path


def test_no_files_import_each_other_in_a_circle():
    def name(path):
        return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )

    files = {name(path): path for path in ROOT.rglob("*.py") if path.parent != ROOT}
    needs = {
        own: {n if n in files else n.rpartition(".")[0] for n in imported(path)}
        & files.keys() - {own}
        for own, path in files.items()
    }
    graphlib.TopologicalSorter(needs).prepare()


def test_public_names():
    names = {
        "Patches",
        "Stream",
        "StreamingCNN",
        "UnstreamableError",
        "accelerate",
        "check",
        "find_tissue",
        "freeze_norm_stats",
        "from_torch",
        "open_image",
        "open_volume",
        "register_layer",
        "saliency",
        "clipped_grads",
        "per_sample_grads",
        "per_sample_norms",
    }
    assert {name for name in js.__all__ if callable(getattr(js, name))} == names
    assert set(js.nn.__all__) == {
        *("AttentionPool", "DepthwiseConv2d", "MaxPool2d", "Upsample"),
        *("Conv3d", "ConvTranspose3d", "Dropout3d", "AvgPool1d", "ConvTranspose1d", "MaxPool1d"),
    }
    assert set(js.train.__all__) == {
        *("Predictor", "augment", "evaluate", "export", "fit", "read_labels"),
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
        "depthwise_conv3d",
        "max_pool3d",
        "max_pool2d",
    }
