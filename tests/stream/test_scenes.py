"""Streams on georeferenced scenes: missing pixels, labels on other grids, and maps as files."""

from unittest import mock

import nibabel
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import torch
import torch.nn.functional as F
from rasterio import Affine

import jt_stream as js

# isort: split
import jittor as jt
from jittor import nn

from tests.compare import TOLERANCE, assert_close
from tests.scenes import GRID, UTM, land, write_scene
from tests.volume_files import AFFINE, write_nifti
from tests.whole import Net

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BANDS, LABELS = land(0, (300, 280))
CLASSES, MEAN, STD = LABELS // 10 - 1, 1500, 700
VALID = np.ones(LABELS.shape, bool)
VALID[40:100, 30:77] = VALID[200, 100] = False


@pytest.fixture
def conv():
    jt.set_global_seed(2)
    return nn.Conv(4, 3, 3, padding=1)


def reference(conv, valid=True, stride=1):
    weight = torch.tensor(conv.weight.numpy(), dtype=torch.float64, requires_grad=True)
    pixels = torch.tensor(np.where(valid, (BANDS - float(MEAN)) / STD, 0))[None]
    return F.conv2d(pixels, weight, torch.tensor(conv.bias.numpy()).double(), stride, 1), weight


def scene(folder, kind):
    """Write a scene, and return it with the arguments that make a Stream normalise it."""
    if kind == "nan":
        path = write_scene(folder / "a.tif", np.where(VALID, BANDS, np.nan).astype(np.float32))
        return js.open_image(path), {"tile": 128, "mean": MEAN, "std": STD}
    path = write_scene(folder / "a.tif", BANDS * VALID, nodata=0)
    return js.open_image(path), {"tile": 128, "mean": MEAN / 65535, "std": STD / 65535}


@pytest.mark.parametrize(("kind", "mask"), [("nan", None), ("nodata", None), ("nodata", "valid")])
def test_gaps_are_filled_and_left_out_of_a_loss_on_warped_labels(kind, mask, conv, tmp_path):
    image, settings = scene(tmp_path, kind)
    larger = np.pad(CLASSES, 9).repeat(2, 0).repeat(2, 1)
    grid = GRID * Affine.translation(-9, -9) * Affine.scale(0.5)
    target = js.open_image(write_scene(tmp_path / "b.tif", larger, grid))
    loss = js.Stream(conv, **settings)(image, target=target, loss=nn.cross_entropy_loss, mask=mask)
    scores, weight = reference(conv, VALID)
    (
        want := F.cross_entropy(
            scores, torch.tensor(np.where(VALID, CLASSES.astype(int), -100))[None]
        )
    ).backward()
    assert loss.item() == pytest.approx(want.item(), 1e-5)
    assert_close(jt.grad(loss, conv.weight).numpy(), weight.grad.numpy(), TOLERANCE["float32"])


def mean_of(*images, **call):
    """Stream the mean of the last image over the positions that count."""
    return js.Stream(Net(lambda _, *x: x[-1].mean()), 128)(*images, **call).item()


def test_gaps_of_any_image_count_nowhere(tmp_path):
    values = np.where(VALID, np.float32(1), -9999)
    first = js.open_image(write_scene(tmp_path / "a.tif", BANDS))
    second = js.open_image(write_scene(tmp_path / "b.tif", values, nodata=-9999))
    masked = np.ma.masked_equal(values, -9999)[None, None]
    assert mean_of(first, second) == mean_of(masked) == mean_of(first, masked) == 1
    assert mean_of(second, mask=np.arange(4).reshape(2, 2) < 1) == 1
    assert mean_of(js.open_image(second.path, nodata="none")) == pytest.approx(values.mean())
    stream = js.Stream(nn.Identity(), 128)
    for target in (second, masked):
        assert stream(0 * masked.data, target=target, loss=nn.mse_loss).item() == 1


def test_gaps_of_a_target_never_change_a_norms_statistics():
    target = np.ma.masked_array(
        BANDS[None].astype(np.float32), np.broadcast_to(~VALID, BANDS.shape)
    )
    with pytest.raises(ValueError, match="statistics that the module takes"):
        js.Stream(nn.GroupNorm(1, 4))(target.data, target=target, loss=nn.mse_loss)


def test_resampling_puts_nan_in_no_valid_pixel(tmp_path):
    fine = write_scene(tmp_path / "a.tif", np.where(VALID, np.float32(1), np.nan))
    coarse = write_scene(tmp_path / "b.tif", BANDS[:, :100, :56], GRID * Affine.scale(5, 3))
    assert mean_of(js.open_image(fine, like=js.open_image(coarse))) == pytest.approx(1)


def test_a_second_scene_is_paired_by_its_place(tmp_path):
    first, ramp = (
        js.open_image(write_scene(tmp_path / "a.tif", BANDS)),
        np.float32(np.indices((300, 280))[1]),
    )
    near, far = (
        js.open_image(write_scene(tmp_path / f"{n}.tif", ramp, GRID * Affine.translation(n, 0)))
        for n in (80, 20_000)
    )
    assert mean_of(first, near) == pytest.approx(ramp[:, :200].mean())
    with pytest.raises(ValueError, match="does not overlap"):
        mean_of(first, far)


def test_a_target_elsewhere_is_refused_and_one_for_a_cropped_output_is_not(tmp_path):
    image, stream = (
        js.open_image(write_scene(tmp_path / "a.tif", BANDS)),
        js.Stream(nn.Conv(4, 3, 3), 128),
    )
    inner = CLASSES[1:-1, 1:-1]
    near, far = (
        js.open_image(write_scene(tmp_path / f"{n}.tif", inner, GRID * Affine.translation(n, 1)))
        for n in (1, 300)
    )
    losses = (stream(image, target=own, loss=nn.cross_entropy_loss) for own in (near, inner[None]))
    assert len({loss.item() for loss in losses}) == 1
    with pytest.raises(ValueError, match="does not overlap"):
        stream(image, target=far, loss=nn.cross_entropy_loss)


def test_maps_go_to_geotiffs(conv, tmp_path):
    image, settings = scene(tmp_path, "nodata")
    model = nn.Sequential(conv, lambda x: (x[:, :, ::2, ::2], x.argmax(1)[0]))
    paths = tmp_path / "scores.tif", tmp_path / "classes.tif"
    assert js.Stream(model, **settings)(image, out=(str(paths[0]), paths[1])) == paths
    want = reference(conv, VALID)[0][0].detach().numpy()
    with rasterio.open(paths[0]) as scores, rasterio.open(paths[1]) as classes:
        assert (classes.crs, classes.transform, scores.transform) == (
            UTM,
            GRID,
            GRID * Affine.scale(2),
        )
        assert (classes.nodata, classes.dtypes, classes.overviews(1)) == (255, ("uint8",), [2])
        assert classes.profile["tiled"] and classes.profile["compress"] == "deflate"
        np.testing.assert_array_equal(classes.read(1), np.where(VALID, want.argmax(0), 255))
        kept = scores.read_masks(1) > 0
        np.testing.assert_array_equal(kept, VALID[1::2, 1::2])
        assert_close(scores.read()[:, kept], want[:, ::2, ::2][:, kept], TOLERANCE["float32"])


def test_a_slides_map_is_a_pyramid_and_a_volumes_is_nifti(conv, rng, tmp_path):
    density = {
        "resolution": (2e4, 2e4),
        "resolutionunit": "centimeter",
        "photometric": "minisblack",
    }
    tifffile.imwrite(tmp_path / "a.tif", BANDS, **density)
    stream = js.Stream(conv, 128, mean=MEAN / 65535, std=STD / 65535)
    written = js.open_image(stream(js.open_image(tmp_path / "a.tif"), out=tmp_path / "b.tif"))
    want = reference(conv)[0][0].detach().numpy()
    assert_close(written.read(0, 0, 300, 280), want, TOLERANCE["float32"])
    assert written.mpp == 0.5 and js.open_image(written.path, 1).shape == (3, 150, 140)
    write_nifti(tmp_path / "a.nii", voxels := rng.normal(size=(6, 9, 11)).astype(np.float32))
    js.Stream(nn.ReLU())(js.open_volume(tmp_path / "a.nii"), out=tmp_path / "b.nii.gz")
    np.testing.assert_allclose(
        (saved := nibabel.load(tmp_path / "b.nii.gz")).affine, AFFINE, atol=1e-5
    )
    np.testing.assert_array_equal(saved.get_fdata().T, voxels.clip(0))


def test_a_write_that_fails_leaves_the_old_file(conv, tmp_path):
    image, settings = scene(tmp_path, "nodata")
    (out := tmp_path / "map.tif").write_text("old")
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        js.Stream(conv, **settings)(image, out=out)
    assert out.read_text() == "old" and len(list(tmp_path.iterdir())) == 2
    rasterio.shutil.copy(image.path, tmp_path / "a.vrt", driver="VRT")
    with pytest.raises(ValueError, match="also an input"):
        js.Stream(conv)(js.open_image(tmp_path / "a.vrt"), out=image.path)
    for path, message in ((image.path, "also an input"), (tmp_path / "map.png", r"goes in \.tif")):
        with pytest.raises(ValueError, match=message):
            js.Stream(conv)(image, out=path)


def test_what_a_mask_leaves_out_is_nodata_and_a_rare_crs_is_kept(conv, tmp_path):
    image = js.open_image(write_scene(tmp_path / "a.tif", BANDS, crs="+proj=eqearth"))
    stream = js.Stream(nn.Sequential(conv, lambda x: x.argmax(1)[0]), 128, mask=VALID)
    with rasterio.open(stream(image, out=tmp_path / "b.tif")) as file:
        assert "eqearth" in file.crs.to_proj4() and not list(tmp_path.glob(".*"))
        np.testing.assert_array_equal(file.read_masks(1) > 0, VALID)
