"""The tile follows from a budget of memory, and the process stays within it."""

import re
import subprocess
import sys
from unittest import mock

import pytest
from jittor import nn

import jt_stream as js
from jt_stream.stream.plan.memory.units import parse_bytes

STEPS = """
import sys
import jt_stream as js, jittor as jt, numpy as np
from jittor import nn
layers = nn.Conv(3, 64, 1), nn.ReLU(), nn.Conv(64, 64, 3, groups=64), nn.BatchNorm(64)
model = nn.Sequential(*layers, nn.Conv(64, 2, 1), nn.AdaptiveAvgPool2d(1))
stream = js.Stream(model, memory=sys.argv[1])
for size in (1100, 1200), (1301, 900):
    jt.sync(jt.grad(stream(np.zeros((1, 3, *size), np.uint8)).sum(), [model[0].weight]))
print(stream.plan((3, *size)).tile[0], open("/proc/self/status").read())
"""


def steps(memory):
    return subprocess.run(
        [sys.executable, "-c", STEPS, memory], capture_output=True, text=True, check=False
    )


def test_the_least_budget_does_and_a_larger_one_gives_a_larger_tile():
    least = re.search(r"least that would do is (\d+MB)", steps("50MB").stderr)[1]
    tiles = []
    for memory in (least, "1.2GB"):
        output = steps(memory).stdout
        assert int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) * 1024 <= parse_bytes(memory)
        tiles.append(int(re.search(r"(\d+) Name", output)[1]))
    assert tiles[0] < tiles[1] < 1100


def test_with_neither_the_tile_follows_from_what_is_free():
    stream, tiles = js.Stream(nn.Sequential(nn.Conv(3, 4096, 1), nn.AdaptiveAvgPool2d(1))), []
    for free in (1e12, 4e9):
        with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=free)):
            tiles.append(stream.plan((3, 5000, 5000)).tile[0])
    assert tiles[0] == 384 > tiles[1]


def test_with_neither_a_heavier_network_gets_a_smaller_tile():
    def tile(width):
        module = nn.Sequential(nn.Conv(3, width, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        return js.Stream(module).plan((3, 5000, 5000)).tile[0]

    assert tile(8) == tile(64) == 1024 > tile(500) > tile(3000) == 384


@pytest.mark.parametrize(
    ("text", "count"),
    [("2GB", 2e9), ("1.5 g", 1.5e9), ("512MiB", 2**29), (3_000_000_000, 3e9), (4e9, 4e9)],
)
def test_sizes(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["lots", "2", "-1GB", "1,5GB"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="such as '2GB'"):
        js.Stream(nn.ReLU(), memory=text)
