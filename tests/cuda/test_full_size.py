"""What steps at full size ask of a GPU, counted on the dry GPU and planned by the real cuDNN."""

import functools
import itertools
import math
import warnings

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.kernels.convolution import cudnn_trials
from jt_stream.kernels.convolution.cudnn import TILE_ROOM, Problem, room_for
from jt_stream.kernels.device import cuda_runtime
from jt_stream.stream.counters import counting
from jt_stream.stream.ir import ops
from tests.rig import planner
from tests.rig.dry_gpu import dry_gpu
from tests.rig.full_size import step_of

NETWORKS = "resnet50", "convnext_tiny", "convnextv2_tiny", "mobilenet_v3_large", "unet", "unet3d"

step = functools.cache(step_of)


def kinds_in(graph):
    return {type(node.op) for node in graph.nodes}


@pytest.mark.parametrize("name", NETWORKS)
def test_nothing_is_replayed_or_reordered(name):
    assert not kinds_in(step(name).plan.graph) & {ops.Replay, ops.Opaque, ops.Reorder}


def test_activations_of_ones_own_are_not_replayed():
    def mish(x):
        return x * jt.tanh(jt.log(1 + jt.exp(x)))

    module = nn.Sequential(nn.Conv(3, 8, 3), nn.PReLU(8), nn.Conv(8, 8, 3), mish)
    with dry_gpu():
        kinds = kinds_in(js.Stream(module).plan((3, 99, 99)).graph)
    assert ops.Pointwise in kinds and not kinds & {ops.Replay, ops.Opaque, ops.Reorder}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_tile_is_one_native_call(name):
    for direction in ("forward", "backward"):
        counts = getattr(step(name), direction)
        assert counts["native calls"] == counts[f"{direction} tiles"] > 0


@pytest.mark.parametrize("name", NETWORKS)
def test_the_pixels_go_up_once_and_nothing_comes_down(name):
    moved, pixels = step(name).gpu.moved, step(name).pixels
    given = pixels.nbytes + pixels[:, 0].nbytes * ("unet" in name)
    assert moved[cuda_runtime.DOWN] == 0 and given <= moved[cuda_runtime.UP] <= 1.05 * given


def test_only_the_output_comes_down_when_it_is_asked_for():
    module, out = nn.Sequential(nn.Conv(3, 8, 3, 1, 1), nn.Conv(8, 2, 1)), np.zeros((1, 2, 99, 90))
    with dry_gpu() as runtime, counting() as done:
        js.Stream(module, 32)(np.zeros((1, 3, 99, 90), np.uint8), out=out.astype(np.float32))
    assert runtime.moved[cuda_runtime.DOWN] == 4 * out.size
    assert done["native calls"] == done["forward tiles"]


def least_elements_of_resnet50():
    """Count the elements per pixel that ResNet-50 must move, with norms and ReLUs fused."""
    total, ins, area = (3 + 64 / 4) + (64 / 4 + 64 / 16), 64, 1 / 16  # the stem and its pool
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for _ in range(blocks):
            outs, after = 4 * width, area / stride**2
            total += (ins + width) * area + width * (area + after) + (width + 2 * outs) * after
            total += (ins * area + outs * after) * (ins != outs)  # the shortcut's convolution
            ins, area, stride = outs, after, 1
    return total + ins * area  # the mean


def test_resnet50_moves_little_more_than_its_layers_must():
    found = step("resnet50")
    least = 2 * least_elements_of_resnet50() * found.pixels[0, 0].size
    assert least <= found.forward["bytes moved"] <= 1.2 * least


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not planner.library_home():
        pytest.skip("there is no cuDNN 9 from the cuda extra")
    return planner.Planner(tmp_path_factory.mktemp("planner"))


@pytest.mark.parametrize(
    ("dtype", "tf32"), [("float32", False), ("float32", True), ("float16", 0), ("bfloat16", 0)]
)
def test_cudnn_plans_the_trials_and_steps_on_a_whole_gpu(library, dtype, tf32):
    model, trial = js.freeze_norm_stats(js.models.resnet18()), cudnn_trials.is_sound.__wrapped__
    with dry_gpu() as runtime, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for form in itertools.product(cudnn_trials.TRIALS, (2, 3), (False, True)):
            trial(*form, dtype, bool(tf32))
        stream = js.Stream(model, dtype=dtype, tf32=bool(tf32))
        jt.grad(stream(np.zeros((1, 3, 8192, 8192), np.uint8)).sum(), model.conv1.weight)
    problems = list(map(planner.problem_of, runtime.problems))
    assert problems
    for gpu in planner.GPUS:
        assert not [own for own in problems if library.workspace(gpu, own, room_for(own)) is None]


@pytest.fixture(scope="module")
def copies_a_map(library):
    """A function that tells whether cuDNN's plan copies a map. It fails without a plan."""

    def copies(gpu, problem):
        workspace = library.workspace(gpu, problem, TILE_ROOM)
        assert workspace is not None, problem
        sizes = problem.ins * math.prod(problem.x), problem.outs * math.prod(problem.y)
        least, samples = 2 * min(sizes), max(2**29 // max(sizes), 1)
        if workspace < problem.samples * least:
            return False
        # Sums that are split among blocks take workspace too, but unlike copies, not on large maps.
        # Only an A100 keeps some forward sums there whatever the size, in float32.
        larger = library.workspace(gpu, problem._replace(samples=samples), 2**40)
        are_sums = (gpu, problem.pass_) == ("A100", 0) and larger >= 4 * samples * sizes[1]
        return larger >= samples * least and not are_sums

    return copies


@pytest.mark.parametrize("gpu", planner.GPUS)
@pytest.mark.parametrize("name", NETWORKS)
def test_cudnn_plans_every_call_without_copying_a_map(copies_a_map, name, gpu):
    problems = list(map(planner.problem_of, step(name).gpu.problems))
    assert {problem.pass_ for problem in problems} == {0, 1, 2}
    assert not [problem for problem in problems if copies_a_map(gpu, problem)]


@pytest.mark.parametrize("gpu", planner.GPUS)
def test_planar_maps_would_be_copied(copies_a_map, gpu):
    size, ones = (1, 768, 768), (1, 1, 1)
    window = (1, 3, 3), ones, ones, (0, 1, 1), (0, 1, 1)
    problem = Problem(0, 2, 2, False, False, 1, 32, 64, 1, size, size, *window)
    assert copies_a_map(gpu, problem)
