"""Faults planted in the shipped source, each of which the host rig must catch."""

import contextlib
import re

import jittor as jt
import numpy as np
import pytest

from jt_stream.expressions.tree import of_map
from jt_stream.kernels.calls.operands import Table, View
from jt_stream.kernels.cuda import (
    depthwise,
    depthwise_filter,
    depthwise_patches,
    vectors,
    weight_grad,
)
from jt_stream.kernels.generated.pointwise import Term, evaluate
from tests.compare import assert_equal, integers_from, small_integers, to_var
from tests.cuda.test_kernels import assert_exact
from tests.ops import test_convolution, test_depthwise, test_volumes
from tests.rig.programs import CudaOnHost
from tests.shapes import SAME, Case

CASE = Case(2, (19, 70), (3, 3), (1, 1), SAME, (1, 1), 0)


def run_depthwise():
    assert_exact(test_depthwise.both(CASE, 2, 1, "float32", integers_from(CASE)))


def run_dense():
    case = CASE._replace(size=(9, 11))
    assert_exact(test_convolution.both(case, (1, 8, 40), "float32", integers_from(case)))


def run_volume():
    case = test_volumes.Case(1, (2, 19, 21), (1, 3, 3), (1, 1, 1), (1, 1, 1), (1,) * 6, 0)
    assert_exact(test_volumes.depthwise(case, 9))


def run_sums():
    values = small_integers(np.random.default_rng(0), 1, 11, 13, 8)
    x, total = View.channels_last(to_var(values, "float32"), (1, 8, 11, 13)), jt.empty(8, "float64")
    evaluate([x], terms=[Term(of_map(0, 8), 8, Table.of(total, 8))], add=False)
    assert_equal(total, values.sum((0, 1, 2)))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Runs a job with one piece of one source replaced."""

    def run(job, source, old, new):
        assert source.count(old) == 1
        rig.edit = lambda text: text.replace(source, source.replace(old, new))
        with rig.installed():
            job()

    with contextlib.closing(CudaOnHost(tmp_path_factory.mktemp("rig"))) as rig:
        yield run


@pytest.mark.parametrize("job", [run_depthwise, run_dense, run_volume, run_sums])
def test_without_a_fault_the_jobs_pass(planted, job):
    planted(job, depthwise.TILES, "void forward_tiles", "void forward_tiles")


BARRIERS = {
    line: (job, source)
    for job, source in (
        (run_dense, weight_grad.FILTER_GRAD),
        (run_depthwise, depthwise.TILES),
        (run_depthwise, depthwise_filter.TILES),
        (run_volume, depthwise_patches.FILTER_GRAD),
        (run_sums, vectors.VECTORS),
    )
    for line in re.findall(r"__syncthreads\(\);  // .*", source)
}


@pytest.mark.parametrize("line", BARRIERS, ids=lambda line: line.partition("// ")[2])
def test_every_dropped_barrier_is_caught(planted, line):
    with pytest.raises(
        AssertionError, match=r"order of the threads|not equal|Sanitizer|runtime error"
    ):
        planted(*BARRIERS[line], line, ";")


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (
            "j < o.to;\n            tile[i]",
            "j <= o.to;\n            tile[i]",
            "heap-buffer-overflow",
        ),
        (
            "if (r >= rect.rows) break",
            "if (r > rect.rows) break",
            "Sanitizer|order of the threads|not equal",
        ),
        ("area(s) * s.planes * sizeof(T)", "(area(s) * s.planes - 4) * sizeof(T)", "poison"),
        ("sizeof(T), s.threads())", "sizeof(T), 1025)", "invalid configuration"),
        ("Row<RX> sums[RY];", "Row<RX> sums[RY]; if (t.rank == 1) return;", "miss a barrier"),
        ("- (past + r * row) % V", "", "misaligned"),
    ],
    ids=["bound in a map", "bound in a tile", "shared memory", "block", "early exit", "alignment"],
)
def test_other_faults_are_caught(planted, old, new, report):
    with pytest.raises(AssertionError, match=report):
        planted(run_depthwise, depthwise.TILES, old, new)
