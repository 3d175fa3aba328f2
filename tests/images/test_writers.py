"""A map is written whole or not at all, and nothing of the old one stays."""

import contextlib
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint

import jt_stream as js
from jt_stream.images.files.paged import as_opened
from jt_stream.images.writers.maps import Style, write_map
from tests.scenes import UTM, write_scene


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 200, (1, 600, 700), np.uint8)


def write(path, pixels, scene):
    write_map(path, [as_opened(path, pixels)], js.open_image(scene), Style(pixels.dtype), None)


@contextlib.contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_too_little_room_leaves_no_file(pixels, tmp_path):
    scene = write_scene(tmp_path / "a.tif", pixels)
    write(path := tmp_path / "b.tif", pixels, scene)
    size = path.stat().st_size
    path.unlink()
    for room in (*range(size // 2, size, size // 40), size - 1):
        with room_for(room), pytest.raises(OSError, match=r"cannot write .*b\.tif"):
            write(path, pixels, scene)
        assert list(tmp_path.iterdir()) == [scene]


def test_gdal_shows_the_new_map_at_every_zoom(pixels, tmp_path):
    scene, path = (write_scene(tmp_path / name, pixels) for name in ("a.tif", "b.tif"))
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as file:
        file.build_overviews([2])
    assert (tmp_path / "b.tif.ovr").exists()
    write(path, 0 * pixels[:, :200, :200], scene)
    with rasterio.open(path) as file:
        assert len(file.files) == 1 and not file.read(out_shape=(1, 50, 50)).any()


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_control_points_carry_over(pixels, tmp_path):
    points = [GroundControlPoint(r, c, 4e5 + c, 56e5 - r) for r in (0, 600) for c in (0, 700)]
    write(tmp_path / "b.tif", pixels, write_scene(tmp_path / "a.tif", pixels, None, gcps=points))
    with rasterio.open(tmp_path / "b.tif") as file:
        assert [(p.row, p.x) for p in file.gcps[0]] == [(p.row, p.x) for p in points]
        assert file.gcps[1] == UTM


INTERRUPTED = """
import os, pathlib, signal, sys, time
from jt_stream.cli import main
from jt_stream.images.files.atomic import replacing

def write(options):
    main.start("cpu")
    with replacing(pathlib.Path(sys.argv[1])) as draft:
        draft.write_text("half")
        os.killpg(0, signal.SIGINT)
        time.sleep(60)

main._doctor = write
sys.exit(main.main(["doctor"]))
"""


def test_ctrl_c_leaves_no_draft_once_jittor_runs(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, tmp_path / "map.tif"],
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
    )
    assert (done.returncode, list(tmp_path.iterdir())) == (130, [])
    assert b"Traceback" not in done.stderr
