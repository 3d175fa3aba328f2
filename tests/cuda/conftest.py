"""Where these tests run the CUDA kernels is chosen with `--cuda`."""

import contextlib

import pytest


@pytest.fixture(scope="session")
def on_cuda(request, tmp_path_factory):
    """A context manager, inside which our ops and `Stream` take their CUDA path."""
    import jittor as jt

    from tests.cuda.variants import compile_in_parallel
    from tests.rig.programs import CudaOnCard, CudaOnHost

    where = request.config.getoption("--cuda")
    if where == "jittor":
        with jt.flag_scope(use_cuda=1):
            compile_in_parallel()
        yield lambda: jt.flag_scope(use_cuda=1)
        return
    folder = tmp_path_factory.mktemp("rig")
    if where == "host":
        rig = CudaOnHost(folder)
    else:
        rig = CudaOnCard(folder, tool=None if where == "launcher" else where)
    with contextlib.closing(rig):
        yield rig.installed
