"""NRRD and MetaImage as ITK and 3D Slicer save them, and shapes as QGIS saves them."""

import nibabel
import numpy as np
import pyogrio
import pytest
import shapely
import SimpleITK as itk
from rasterio.warp import transform_geom

import jt_stream as js
from jt_stream.images.volumes import itk as reader
from jt_stream.study.data.fingerprints import fingerprint
from jt_stream.study.data.label_files import open_label_values
from tests import image_files
from tests.scenes import GRID, UTM, land, write_scene
from tests.volume_files import whole, write_nifti


def placed(voxels, tmp_path):
    """Return an image of ITK's that lies where nibabel's file of the same voxels does."""
    write_nifti(tmp_path / "same.nii", voxels)
    return itk.ReadImage(tmp_path / "same.nii")


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_voxels_and_place_are_those_of_the_nifti(name, compressed, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 500)
    voxels = rng.integers(-1000, 1000, (9, 10, 11)).astype(np.int16)
    itk.WriteImage(placed(voxels, tmp_path), path := tmp_path / name, compressed)
    volume, before = js.open_volume(path), fingerprint(path)
    np.testing.assert_array_equal(whole(volume)[0], voxels)
    np.testing.assert_allclose(volume.affine, nibabel.load(tmp_path / "same.nii").affine, atol=1e-4)
    data = next(iter(tmp_path.glob("a.*raw*")), path)
    data.write_bytes(data.read_bytes()[:-300])
    assert fingerprint(path) != before
    with pytest.raises(ValueError, match="damaged or incomplete"):
        whole(js.open_volume(path))


def test_channels_come_from_a_vector_a_fourth_axis_or_files(rng, tmp_path):
    voxels = rng.random((2, 9, 10, 11), np.float32)
    parts = [placed(own, tmp_path) for own in voxels]
    itk.WriteImage(itk.Compose(parts), tmp_path / "a.nrrd")
    itk.WriteImage(itk.JoinSeries(parts), tmp_path / "a.mha")
    itk.WriteImage(itk.DICOMOrient(parts[0], "SAL"), tmp_path / "turned.nrrd")
    for name in ("a.nrrd", "a.mha"):
        np.testing.assert_array_equal(whole(js.open_volume(tmp_path / name)), voxels)
    files = [tmp_path / "same.nii", tmp_path / "turned.nrrd"]
    np.testing.assert_array_equal(whole(js.open_volume(files)), voxels[::-1])
    itk.WriteImage(parts[0][1:], files[1])
    with pytest.raises(ValueError, match="differs from that of"):
        js.open_volume(files)


def test_slicers_segments_go_by_name_and_may_be_cropped(tmp_path):
    labels = np.zeros((9, 10, 11), np.uint8)
    labels[2:5, 3:6, 4:9], labels[4, 5, 5] = 2, 1
    image = itk.DICOMOrient(placed(labels, tmp_path)[4:9, 3:6, 2:5], "RAI")
    for number, name in enumerate(("tumour", "liver")):
        image[f"Segment{number}_Name"], image[f"Segment{number}_LabelValue"] = name, f"{number + 1}"
    itk.WriteImage(image, path := tmp_path / "a.seg.nrrd", True)
    values = open_label_values(path, js.open_volume(tmp_path / "same.nii"), None, ())
    np.testing.assert_array_equal(whole(values.opened)[0], labels)
    assert list(map(values.name, range(3))) == ["background", "tumour", "liver"]


def write_shapes(path, crs=UTM, **options):
    boxes = [shapely.box(*GRID * (x, 50), *GRID * (x + 20, 10)) for x in (10, 60)]
    moved = [shapely.geometry.shape(transform_geom(UTM, crs, own)) for own in boxes]
    encoded, names = shapely.to_wkb([*moved, None]), np.array(["Wälder", "See", "See"], object)
    kind = {"geometry_type": "Polygon", "crs": str(crs)}
    pyogrio.raw.write(path, encoded, [names], ["Class"], **kind, **options)
    return path


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:3857")])
def test_shapes_in_any_crs_become_labels(name, crs, tmp_path):
    scene = js.open_image(write_scene(tmp_path / "a.tif", land(0)[0]))
    want = np.zeros(scene.shape[1:])
    want[10:50, 10:30], want[10:50, 60:80] = 2, 1
    labels = js.open_image(write_shapes(tmp_path / name, crs), like=scene)
    np.testing.assert_array_equal(image_files.whole(labels)[0], want)


def test_shapes_that_leave_doubt_are_refused(tmp_path):
    scene = js.open_image(write_scene(tmp_path / "a.tif", land(0)[0]))
    for layer in ("old", "new"):
        write_shapes(tmp_path / "a.gpkg", layer=layer)
    write_shapes(tmp_path / "a.shp").with_suffix(".dbf").unlink()
    (tmp_path / "b.gpkg").write_text("<OGRVRTDataSource/>")
    causes = {"a.gpkg": r"2 layers of shapes \(old, new", "a.shp": "its .dbf", "b.gpkg": "damaged"}
    for name, cause in causes.items():
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            js.open_image(tmp_path / name, like=scene)
