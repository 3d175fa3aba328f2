import gc
import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from tests.toolchain import install

install()
os.environ.setdefault("FIX_TORCH_ERROR", "0")  # or Jittor imports PyTorch, where it is installed
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for PyTorch's large tensors

import jt_stream  # noqa: E402, F401  (before any test imports Jittor)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", "150")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        default="host",
        choices=["host", "jittor", "launcher", "memcheck", "racecheck"],
        help="where tests/cuda runs the kernels: imitated on the host, or on a GPU through Jittor "
        "or the rig's launcher, alone or under a tool of compute-sanitizer",
    )


def pytest_collection_modifyitems(items):
    """Put the folders of short tests last, so that all workers finish at about the same time."""
    items.sort(key=lambda item: item.nodeid.startswith(("tests/images/", "tests/study/data/")))


def pytest_collection_finish():
    """Spare the garbage collector the million objects that the imports have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _tight_memory(request, monkeypatch):
    """Make Streams recompute a test's small maps, as they would those of a large image."""
    if not request.node.get_closest_marker("spare_memory"):
        monkeypatch.setattr("jt_stream.stream.plan.memory.policy.SPARE_SHARE", 0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def slide_path():
    path = Path(__file__).parents[2] / "shared/data/cmu_small_region.svs"
    if not path.exists():
        pytest.skip(f"OpenSlide's CMU-1-Small-Region is not at {path}")
    return path


@pytest.fixture(scope="session")
def published_resnet18():
    """The path of ResNet-18's ImageNet weights. Only a hub that cannot be reached skips a test."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def timm():
    from tests.pytorch import import_timm

    return import_timm()
