"""`open_volume`: values, spacing and orientation of each format, and what it refuses."""

import itertools
import sys
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr

import jt_stream as js
from jt_stream.images.volumes import arrays, chunks, nifti
from tests.volume_files import AFFINE, whole, write_dicom, write_nifti

CORNER = [-0.5, -0.5, -0.5, 1]


@pytest.fixture
def voxels(rng):
    return rng.integers(-1000, 1000, (2, 7, 18, 13)).astype(np.int16)


def assert_reads(path, want, spacing):
    volume = js.open_volume(path)
    np.testing.assert_array_equal(whole(volume), want.astype(np.float32), strict=True)
    np.testing.assert_array_equal(volume.read(2, 5, 3, 3, 9, 8), want[:, 2:5, 5:14, 3:11])
    assert volume.spacing == (spacing and pytest.approx(spacing))
    return volume


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_is_scaled_and_keeps_its_orientation(tmp_path, voxels, name, kind):
    path = write_nifti(tmp_path / name, voxels, rescale=(0.5, -3), kind=kind)
    volume = assert_reads(path.rename(tmp_path / "scan"), voxels * 0.5 - 3, (2.5, 0.8, 0.6))
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize("name", ["anatomical.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
def test_real_scans_are_read_as_nibabel_reads_them(name):
    path = Path(nibabel.__file__).parent / "tests/data" / name
    theirs, ours = nibabel.load(path), js.open_volume(path)
    np.testing.assert_array_equal(whole(ours), theirs.get_fdata().T.reshape(ours.shape))
    np.testing.assert_allclose(ours.affine, theirs.affine)


def write_zarr(path, voxels):
    axes = [{"name": name} for name in "czyx"]
    group = zarr.open_group(path, mode="w")
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [{"path": "0"}]}]
    group.create_array("0", data=voxels, chunks=(1, 4, 7, 5))
    return path


def write_tiff(path, voxels):
    tifffile.imwrite(path, voxels[0], compression="zlib", photometric="minisblack")
    return path


COMPRESSED = {
    "a.nii.gz": write_nifti,
    "ct": lambda path, voxels: write_dicom(path, voxels[0]),
    "a.tif": write_tiff,
    "a.zarr": write_zarr,
}


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("room", ["memory", "disk", "a short disk", "a full disk"])
def test_a_sweep_decodes_each_chunk_once_where_there_is_room(tmp_path, voxels, name, room):
    path, decoded, start = COMPRESSED[name](tmp_path / name, voxels[:1]), [], chunks.Chunks.__init__
    whole(js.open_volume(path))  # a checksum is tested once in a process

    def counting(self, shape, chunk, dtype, decode):
        start(self, shape, chunk, dtype, lambda box: decoded.append(str(box)) or decode(box))

    disk = 2000 if room == "a short disk" else 10**6
    refusal = OSError("No space left") if room == "a full disk" else None
    with (
        mock.patch.multiple(chunks, CACHE_BYTES=10**6 * (room == "memory"), DISK_BYTES=disk),
        mock.patch.object(arrays, "CHUNK_BYTES", 1000),
        mock.patch.object(nifti, "CHUNK_BYTES", 1000),
        mock.patch.object(chunks.Chunks, "__init__", counting),
        mock.patch("os.pwrite", wraps=chunks.os.pwrite, side_effect=refusal),
    ):
        volume = js.open_volume(path)
        for x, y, z in itertools.product((0, 4, 8), (0, 6, 12), (0, 3)):
            want = voxels[:1, z : z + 4, y : y + 6, x : x + 5]
            np.testing.assert_array_equal(volume.read(z, y, x, 4, 6, 5), want)
    assert len(set(decoded)) > 2
    assert (len(decoded) == len(set(decoded))) == (room in ("memory", "disk"))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_nifti_that_is_cut_short(tmp_path, voxels, name):
    path = write_nifti(tmp_path / name, voxels)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        whole(js.open_volume(path))


def test_dicom_slices_are_sorted_by_position_and_each_is_rescaled(tmp_path, voxels):
    folder = write_dicom(tmp_path / "ct", voxels[0], [3, 0, 6, 5, 1, 2, 4])
    (folder / "notes.txt").write_text("not a slice")
    volume = assert_reads(folder, voxels[:1], (2, 0.7, 0.5))
    # Column 4, row 10 and slice 3 are 8 mm to the right, 26 mm behind and 23 mm up.
    np.testing.assert_allclose(volume.affine @ [4, 10, 3, 1], [8, -26, 23, 1])


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, 1, 2, 4, 5], "missing or uneven slices: IM2 and IM3 are 4 mm"),
        ([0, 1, 1, 2], "one position"),
    ],
)
def test_dicom_slices_that_are_unevenly_spaced(tmp_path, voxels, order, message):
    with pytest.raises(ValueError, match=message):
        js.open_volume(write_dicom(tmp_path / "ct", voxels[0], order))


def test_mixed_dicom_series(tmp_path, voxels):
    write_dicom(tmp_path, voxels[0])
    with pytest.raises(ValueError, match=r"mixes 2 series: chest \(1.2.3\), 7 slices .*1.2.4"):
        js.open_volume(write_dicom(tmp_path, voxels[1, :2], series="1.2.4", prefix="b"))
    with pytest.raises(ValueError, match="Name the folder"):
        js.open_volume(tmp_path / "IM0")


def test_tiff_volumes(tmp_path, voxels):
    sizes = {
        "PhysicalSizeZ": 4,
        "PhysicalSizeY": 2,
        "PhysicalSizeX": 500,
        "PhysicalSizeXUnit": "nm",
    }
    described = {"ome": True, "metadata": {"axes": "CZYX", **sizes}}
    tifffile.imwrite(
        path := tmp_path / "a.tif", voxels, tile=(16, 16), compression="zlib", **described
    )
    assert_reads(path, voxels, (4e-3, 2e-3, 5e-4))
    described = {"axes": "ZCYX", "spacing": 3, "unit": "micron"}
    tifffile.imwrite(
        path, voxels.swapaxes(0, 1), imagej=True, resolution=(2, 4), metadata=described
    )
    assert_reads(path, voxels, (3e-3, 2.5e-4, 5e-4))
    tifffile.imwrite(path, voxels[0], metadata=None)
    assert_reads(path, voxels[:1], None)
    tifffile.imwrite(path, voxels, imagej=True, metadata={"axes": "TZYX"})
    with pytest.raises(ValueError, match="each time point"):
        js.open_volume(path)


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr(tmp_path, voxels, version):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=version)
    group.create_array("s0", data=voxels[None], chunks=(1, 1, 4, 8, 8))
    axes = [{"name": "t"}, {"name": "c"}, *({"name": n, "unit": "micrometer"} for n in "zyx")]
    level = {
        "path": "s0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 5, 2, 1]}],
    }
    described = {"multiscales": [{"axes": axes, "datasets": [level]}]}
    group.attrs.update({"ome": described} if version == 3 else described)
    assert_reads(tmp_path / "a.zarr", voxels, (5e-3, 2e-3, 1e-3))


def test_npy(tmp_path, voxels):
    for array, want in (
        (voxels, voxels),
        (voxels[0], voxels[:1]),
        (np.asfortranarray(voxels), voxels),
    ):
        np.save(tmp_path / "a.npy", array)
        assert_reads(tmp_path / "a.npy", want, None)
    with pytest.raises(ValueError, match="does not say how large its voxels are"):
        js.open_volume(tmp_path / "a.npy", 1)


def test_spacing_resamples_over_the_same_box_and_never_blends_labels(tmp_path, voxels):
    path, given = write_nifti(tmp_path / "a.nii", voxels), torch.tensor(voxels[None]).double()
    volume, labels = (js.open_volume(path, (1.25, 0.4, 0.2), labels=own) for own in (False, True))
    assert (volume.shape, volume.spacing) == ((2, 14, 36, 39), pytest.approx((1.25, 0.4, 0.2)))
    np.testing.assert_allclose(volume.affine @ CORNER, AFFINE @ CORNER, atol=1e-5)
    for own, mode in ((volume, "trilinear"), (labels, "nearest-exact")):
        want = torch.nn.functional.interpolate(given, own.shape[1:], mode=mode)[0].numpy()
        np.testing.assert_allclose(whole(own), want, atol=1e-3)
        np.testing.assert_array_equal(own.read(3, 7, 9, 5, 11, 13), whole(own)[:, 3:8, 7:18, 9:22])


def test_a_missing_library_names_the_extra(tmp_path, voxels, monkeypatch):
    path = write_nifti(tmp_path / "a.nii", voxels)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ImportError, match=r"jt_stream\[volumes\]"):
        js.open_volume(path)


def test_tiff_volumes_with_planes_missing(tmp_path, voxels):
    path = tmp_path / "a.tif"
    for settings in ({"compression": "zlib", "metadata": None}, {"imagej": True}):
        tifffile.imwrite(path, voxels[0], **settings)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
        with pytest.raises(ValueError, match="damaged or incomplete"):
            js.open_volume(path)
    tifffile.imwrite(path, voxels[0], ome=True, metadata={"axes": "ZYX"})
    path.write_bytes(path.read_bytes().replace(b'SizeZ="7"', b'SizeZ="9"'))
    with pytest.raises(ValueError, match="damaged or incomplete"):
        js.open_volume(path)


def test_a_tiff_that_was_written_page_by_page(tmp_path, voxels):
    for plane in voxels[0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    assert_reads(tmp_path / "a.tif", voxels[:1], None)


def test_axes_without_names(tmp_path, voxels):
    tifffile.imwrite(tmp_path / "a.tif", voxels, photometric="minisblack")
    assert_reads(tmp_path / "a.tif", voxels, None)
    np.save(tmp_path / "a.npy", np.zeros((40, 30, 20, 6), np.uint8))
    assert js.open_volume(tmp_path / "a.npy").shape == (6, 40, 30, 20)


@pytest.mark.parametrize("length", [0, 200, 420])
def test_a_last_dicom_slice_that_is_cut_short(tmp_path, voxels, length):
    last = write_dicom(tmp_path, voxels[0]) / "IM6"
    last.with_suffix(".dcm").write_bytes(last.read_bytes()[:length])
    last.unlink()
    with pytest.raises(ValueError, match=r"IM6\.dcm"):
        js.open_volume(tmp_path)


def test_a_flipped_bit_in_a_compressed_nifti(tmp_path, rng):
    path = write_nifti(tmp_path / "a.nii.gz", rng.integers(0, 256, (40, 256, 256), np.uint8))
    content = bytearray(path.read_bytes())
    content[2_000_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        js.open_volume(path).read(0, 0, 0, 1, 1, 1)


def test_labels_that_float32_would_merge(tmp_path):
    path = write_nifti(tmp_path / "a.nii", np.full((2, 2, 2), 614454277, np.uint32))
    with pytest.raises(ValueError, match="labels beyond"):
        whole(js.open_volume(path, labels=True))
