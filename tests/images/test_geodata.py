"""Scenes against rasterio's own reading and warping."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio import Affine
from rasterio.warp import Resampling, calculate_default_transform, reproject

import jt_stream as js
from jt_stream.images.readers.geodata import georeference_of
from jt_stream.images.regions.gaps import find_valid
from tests.image_files import valid_of, whole
from tests.scenes import GRID, UTM, land, write_scene

BANDS, LABELS = land(0)


@pytest.mark.parametrize(
    ("driver", "options"),
    [
        ("JP2OpenJPEG", {"reversible": True, "quality": 100}),
        ("VRT", {}),
        ("COG", {"blocksize": 128, "compress": "zstd"}),
    ],
)
def test_formats(driver, options, tmp_path):
    rasterio.shutil.copy(
        write_scene(tmp_path / "a.tif", BANDS), tmp_path / "b", driver=driver, **options
    )
    image = js.open_image(tmp_path / "b")
    np.testing.assert_array_equal(whole(image), BANDS)
    assert (
        georeference_of(image).crs == UTM
        and Affine(*georeference_of(image).matrix[:2].flat) == GRID
    )


def test_a_vrt_whose_source_is_gone_is_named(tmp_path):
    rasterio.shutil.copy(write_scene(tmp_path / "a.tif", BANDS), tmp_path / "b.vrt", driver="VRT")
    (tmp_path / "a.tif").unlink()
    with pytest.raises(ValueError, match=r"b\.vrt is damaged .*a\.tif"):
        whole(js.open_image(tmp_path / "b.vrt"))


@pytest.mark.parametrize("kind", ["zero", "negative", "nan", "mask", "cog", "given"])
def test_missing_pixels(kind, tmp_path):
    want, path = np.ones(LABELS.shape, bool), tmp_path / "a.tif"
    want[10:30, 50:90] = False
    pixels = BANDS.astype({"negative": np.int16, "nan": np.float32}.get(kind, np.uint16))
    pixels[0, 0, 0] = 0  # in one band, this is a value
    if kind in ("negative", "nan"):
        pixels[2, ~want] = -9999 if kind == "negative" else np.nan
    elif kind in ("zero", "given"):
        pixels[:, ~want] = 0
    nodata, mask = (
        {"zero": 0, "negative": -9999}.get(kind),
        want if kind in ("mask", "cog") else None,
    )
    write_scene(path, pixels, nodata=nodata, mask=mask)
    if kind == "cog":
        rasterio.shutil.copy(path, path := tmp_path / "b.tif", driver="COG", blocksize=128)
    image = js.open_image(path, nodata=0 if kind == "given" else None)
    np.testing.assert_array_equal(whole(image), pixels)
    np.testing.assert_array_equal(valid_of(image), want)
    for seed in range(4):
        turned, moved = (
            js.train.augment(own, seed) for own in (image, find_valid(image).open(path))
        )
        np.testing.assert_array_equal(valid_of(turned), whole(moved)[0])


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (UTM, GRID * Affine.translation(17, -9)),
        (UTM, GRID * Affine.scale(3.1)),
        (UTM, GRID * Affine.translation(0, 96) * Affine.scale(1, -1)),
        (UTM, GRID * Affine.rotation(25) * Affine.scale(0.8)),
        ("EPSG:4326", None),
        ("EPSG:3857", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*covers about")
def test_labels_are_warped_as_gdal_warps_them(crs, transform, rng, tmp_path):
    """The scene's own grid is rotated."""
    labels, grid = rng.integers(1, 200, LABELS.shape, np.uint8), GRID * Affine.rotation(-7)
    bounds = rasterio.transform.array_bounds(*labels.shape, GRID)
    transform = transform or calculate_default_transform(UTM, crs, 200, 96, *bounds)[0]
    scene = js.open_image(write_scene(tmp_path / "a.tif", BANDS, grid))
    path = write_scene(tmp_path / "b.tif", labels, transform, crs)
    warped, want = js.open_image(path, labels=True, like=scene), np.full_like(labels, 255)
    places = {"src_transform": transform, "src_crs": crs, "dst_transform": grid, "dst_crs": UTM}
    reproject(labels, want, **places, dst_nodata=255, resampling=Resampling.nearest)
    got = whole(warped)[0]
    # Between two systems, GDAL places a pixel only to an eighth.
    assert (got != want).mean() <= (0 if crs == UTM else 0.01) and (want < 255).mean() > 0.3
    np.testing.assert_array_equal(warped.read(33, 41, 20, 71)[0], got[33:53, 41:112])
    turned = js.open_image(path, labels=True, like=js.train.augment(scene, 1))
    assert (whole(turned) != whole(js.train.augment(warped, 1))).mean() < 1e-3


def test_labels_that_lie_elsewhere_are_refused(tmp_path):
    scene = js.open_image(write_scene(tmp_path / "a.tif", BANDS))
    path = write_scene(tmp_path / "b.tif", LABELS, GRID * Affine.translation(300, 0))
    with pytest.raises(ValueError, match=r"b\.tif does not overlap .* x 403000 to 405000"):
        js.open_image(path, labels=True, like=scene)


def test_band_files_are_put_on_the_finest_grid(tmp_path):
    ramp = np.add.outer(np.arange(48) * 8, np.arange(100) * 4).astype(np.uint16) + 1
    ramp[20, 30] = 0
    files = [
        write_scene(tmp_path / "B11.tif", ramp, GRID * Affine.scale(2), nodata=0),
        write_scene(tmp_path / "B04.tif", BANDS[:2], nodata=0),
        write_scene(
            tmp_path / "later.tif", BANDS[2, :, 5:], GRID * Affine.translation(5, 0), nodata=0
        ),
    ]
    bands = js.open_image(files)
    got, valid = whole(bands), valid_of(bands)
    np.testing.assert_array_equal(got[1:, :, 5:], BANDS[:3, :, 5:])
    inner = np.s_[1:-1, 1:-1]
    want = np.add.outer(np.arange(96) * 4, np.arange(200) * 2) - 2
    np.testing.assert_array_equal(got[0][inner][valid[inner]], want[inner][valid[inner]])
    assert not valid[:, :5].any() and (~valid[:, 5:]).sum() == 16 and not got[0, 39:43, 59:63].any()


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("float32", -3.4028234663852886e38), ("float32", -3.4e38), ("int16", 32767), ("int16", 9999)],
)
def test_nodata_of_any_size_is_not_taken_for_zero(dtype, nodata, tmp_path):
    pixels = np.where(LABELS == 10, nodata, LABELS - 20.0).astype(dtype)
    image = js.open_image(write_scene(tmp_path / "a.tif", pixels, nodata=nodata))
    np.testing.assert_array_equal(valid_of(image), LABELS != 10)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_place_without_a_crs_or_from_a_world_file(tmp_path):
    write_scene(tmp_path / "a.tif", LABELS, crs=None)
    write_scene(tmp_path / "b.tif", LABELS, None, None)
    np.save(tmp_path / "b.npy", LABELS)
    (tmp_path / "b.TFW").write_text("10\n0\n0\n-10\n400005\n5599995\n")
    for name in ("a.tif", "b.tif"):
        assert Affine(*georeference_of(js.open_image(tmp_path / name)).matrix[:2].flat) == GRID
    assert georeference_of(js.open_image(tmp_path / "b.npy")) is None


def test_a_larger_but_coarser_file_does_not_set_the_grid_of_band_files(tmp_path):
    heights = write_scene(
        tmp_path / "a.tif", np.ones((300, 300), np.float32), GRID * Affine.scale(3)
    )
    bands = js.open_image([heights, write_scene(tmp_path / "b.tif", BANDS)])
    assert (bands.shape, bands.dtype) == ((5, 96, 200), np.float32)
