"""Where these tests run the CUDA kernels is chosen with `--cuda`."""

import jittor as jt
import pytest

from tests.cuda.variants import compile_in_parallel
from tests.rig.programs import CudaOnGpu, CudaOnHost


@pytest.fixture(scope="session")
def rig(request, tmp_path_factory):
    where, folder = request.config.getoption("--cuda"), tmp_path_factory.mktemp("rig")
    if where == "jittor":
        compile_in_parallel()
        return None
    if where == "host":
        return CudaOnHost(folder)
    return CudaOnGpu(folder, tool=None if where == "launcher" else where)


@pytest.fixture
def on_cuda(rig):
    """A context manager, inside which our ops and `Stream` take their CUDA path."""
    yield rig.installed if rig else lambda: jt.flag_scope(use_cuda=1)
    if rig:
        rig.close()  # each program holds memory on the GPU, and a sanitiser reports at its end
