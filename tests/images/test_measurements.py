"""Calibrations, missing pixels and positions in space, against GDAL or worked examples."""

import sys

import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
import tifffile
import zarr
from pydicom.fileset import FileSet
from pydicom.uid import ExplicitVRLittleEndian, generate_uid
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

import jt_stream as js
from jt_stream.images.regions.gaps import find_valid
from tests import volume_files
from tests.image_files import valid_of, whole
from tests.scenes import UTM, land, write_scene
from tests.volume_files import write_dicom, write_nifti

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BANDS, LABELS = land(0)
HOLE = LABELS == 10


@pytest.mark.parametrize("bits", [4, 12, 15])
def test_a_scene_of_few_bits_is_not_stretched(bits, tmp_path):
    pixels = (BANDS % 2**bits).astype(np.uint8 if bits < 8 else np.uint16)
    path = write_scene(tmp_path / "a.tif", pixels, nbits=bits, photometric="minisblack")
    np.testing.assert_array_equal(whole(js.open_image(path)), pixels, strict=True)


def test_equal_reflectance_reads_equal(tmp_path):
    for name, shift in (("a.tif", 0), ("b.tif", 1000)):
        path = write_scene(tmp_path / name, np.uint16((BANDS + shift) * ~HOLE), nodata=0)
        with rasterio.open(path, "r+") as file:
            file.scales, file.offsets = [1e-4] * 4, [-shift / 1e4] * 4
        np.testing.assert_allclose(
            whole(image := js.open_image(path)), np.where(HOLE, np.nan, BANDS / 1e4), 1e-6
        )
        np.testing.assert_array_equal(valid_of(image), ~HOLE)
    np.testing.assert_array_equal(whole(js.open_image(path, raw=True)), (BANDS + 1000) * ~HOLE)


@pytest.mark.parametrize("offset", [0, -1000])
def test_a_sentinel_2_products_offset(offset, tmp_path):
    (folder := tmp_path / "S2A.SAFE/GRANULE/L2A/IMG_DATA/R10m").mkdir(parents=True)
    stated = f'<BOA_ADD_OFFSET band_id="3">{offset}</BOA_ADD_OFFSET>' * bool(offset)
    (tmp_path / "S2A.SAFE/MTD_MSIL2A.xml").write_text(
        '<n1:Product xmlns:n1="x"><BOA_QUANTIFICATION_VALUE unit="none">10000'
        f"</BOA_QUANTIFICATION_VALUE>{stated}</n1:Product>"
    )
    lossless = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    stored = np.uint16((BANDS[0] - offset) * ~HOLE)
    path = write_scene(folder / "T33_B04_10m.jp2", stored, **lossless)
    want = np.where(HOLE, np.nan, BANDS[[0, 0]] / 1e4)
    np.testing.assert_allclose(whole(js.open_image([path, path])), want, 1e-6)


@pytest.mark.parametrize(
    "kind", ["aux.xml", "NODATA_VALUES", "alpha", "lerc", "lerc_deflate", "lerc_zstd"]
)
def test_missing_pixels_that_gdal_knows_of(kind, tmp_path):
    path = tmp_path / "a.tif"
    if kind.startswith("lerc"):
        pixels = np.where(HOLE, np.nan, BANDS).astype(np.float32)
        write_scene(path, pixels, compress=kind, interleave="band" if kind == "lerc" else "pixel")
        np.testing.assert_array_equal(whole(js.open_image(path)), pixels)
    elif kind == "alpha":
        write_scene(path, np.uint16([*BANDS, BANDS[0], 255 * ~HOLE]))
        with rasterio.open(path, "r+") as file:
            file.colorinterp = [*file.colorinterp[:5], ColorInterp.alpha]
    else:
        write_scene(path, np.where(HOLE, 7, BANDS).astype(np.uint16))
    if kind == "NODATA_VALUES":
        with rasterio.open(path, "r+") as file:
            file.update_tags(NODATA_VALUES="7 7 7 7")
    elif kind == "aux.xml":
        bands = (
            f'<PAMRasterBand band="{n}"><NoDataValue>7</NoDataValue></PAMRasterBand>'
            for n in "1234"
        )
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")
    np.testing.assert_array_equal(valid_of(js.open_image(path)), ~HOLE)
    assert find_valid(js.open_image(path, nodata="none")) is None


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("tiled", [False, True])
def test_a_jpeg_scene_whose_bands_are_planar(count, tiled, tmp_path):
    pixels = (BANDS[:count] // 16).astype(np.uint8)
    path = write_scene(tmp_path / "a.tif", pixels, compress="jpeg", interleave="band", tiled=tiled)
    with rasterio.open(path) as file:
        np.testing.assert_allclose(whole(js.open_image(path)), file.read(), atol=1)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_what_cannot_be_placed_is_refused(tmp_path, monkeypatch):
    points = [
        GroundControlPoint(r, c, 4e5 + 10 * c, 56e5 - 10 * r) for r in (0, 96) for c in (0, 200)
    ]
    scene = js.open_image(write_scene(tmp_path / "a.tif", BANDS, None, UTM, gcps=points))
    with pytest.raises(ValueError, match=r"a\.tif is placed by control points"):
        js.open_image(write_scene(tmp_path / "b.tif", LABELS), like=scene)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(ImportError, match=r"jt_stream\[geo\]"):
        js.open_image(tmp_path / "b.tif")


def test_imagej_calibrations(tmp_path):
    path, stored = tmp_path / "a.tif", np.full((5, 40, 40), 31768, np.uint16)
    for terms, want in (({"c0": -32768.0, "c1": 1.0}, -1000), ({"c0": 4.0, "c1": 0.5}, 15888)):
        tifffile.imwrite(path, stored, imagej=True, metadata={"axes": "ZYX", "cf": 0, **terms})
        assert (volume_files.whole(js.open_volume(path)) == want).all()
        tifffile.imwrite(path, stored[0], imagej=True, metadata={"cf": 0, **terms})
        assert (whole(js.open_image(path)) == want).all()


def test_nifti_labels_are_whole_or_refused(tmp_path):
    classes = np.arange(27).reshape(3, 3, 3) % 3
    path = tmp_path / "a.nii"
    write_nifti(path, np.uint16(classes * 32767), rescale=(1.000015 / 32767, 0))
    np.testing.assert_array_equal(volume_files.whole(js.open_volume(path, labels=True))[0], classes)
    write_nifti(path, np.float32(classes * 0.988))
    np.testing.assert_array_equal(volume_files.whole(js.open_volume(path, labels=True))[0], classes)
    write_nifti(path, np.float32(classes * 0.7))
    with pytest.raises(ValueError, match=r"labels such as 0\.7, which is no class"):
        volume_files.whole(js.open_volume(path, labels=True))


def item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return [dataset]


def edit(folder, pixels=None, photometric="MONOCHROME2", **attributes):
    for path in folder.iterdir():
        (own := pydicom.dcmread(path)).update(attributes)
        if pixels is not None:
            own.set_pixel_data(pixels, photometric, 12 + 4 * (pixels.dtype.kind == "i"))
        if "PixelPaddingValue" in attributes:
            own["PixelPaddingValue"].VR = "SS"
        own.save_as(path)


@pytest.fixture
def voxels(rng):
    return rng.integers(-900, 900, (4, 9, 11))


def test_dicom_padding_is_missing_and_monochrome_1_is_inverted(voxels, tmp_path):
    folder, stored = write_dicom(tmp_path, voxels), np.int16([[-2000, 24], [1024, 1124]])
    edit(folder, stored, PixelPaddingValue=-2000, RescaleSlope=1, RescaleIntercept=-1024)
    got = volume_files.whole(js.open_volume(folder))[0, 0]
    np.testing.assert_array_equal(got, [[np.nan, -1000], [0, 100]])
    folder = write_dicom(tmp_path / "b", voxels)
    edit(folder, np.uint16([[0, 95]]), "MONOCHROME1", RescaleSlope=1, RescaleIntercept=0)
    assert volume_files.whole(js.open_volume(folder))[0, 0].tolist() == [[4095, 4000]]


def test_a_disc_with_a_dose_and_a_localiser(voxels, tmp_path):
    (tmp_path / "DICOM/S1").mkdir(parents=True)
    series = write_dicom(tmp_path / "DICOM/S1/CT", voxels)
    edit(
        write_dicom(tmp_path / "DICOM/S2", voxels[:1], series="1.5"),
        ImageType=["ORIGINAL", "LOCALIZER"],
    )
    edit(
        write_dicom(tmp_path / "DICOM/S3", voxels[:1], series="1.6"),
        Modality="RTDOSE",
        NumberOfFrames=9,
    )
    (tmp_path / "DICOM/S3/IM0").rename(series / "RD.dcm")
    FileSet().write(tmp_path)
    for path in (series, tmp_path, tmp_path / "DICOMDIR"):
        np.testing.assert_array_equal(volume_files.whole(js.open_volume(path))[0], voxels)


def test_enhanced_ct_reads_as_its_slices_do(voxels, tmp_path):
    order, folder = [2, 0, 3, 1], write_dicom(tmp_path / "ct", voxels)
    slices = [pydicom.dcmread(folder / f"IM{n}") for n in order]
    own = pydicom.dcmread(folder / "IM0")
    own.set_pixel_data(np.stack([one.pixel_array for one in slices]), "MONOCHROME2", 16)
    own.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=own.ImageOrientationPatient),
        PixelMeasuresSequence=item(PixelSpacing=own.PixelSpacing),
    )
    own.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=one.ImagePositionPatient),
            PixelValueTransformationSequence=item(
                RescaleSlope=0.5, RescaleIntercept=one.RescaleIntercept
            ),
        )[0]
        for one in slices
    ]
    del own.ImageOrientationPatient, own.PixelSpacing, own.ImagePositionPatient, own.RescaleSlope
    own.save_as(tmp_path / "one.dcm")
    volume = js.open_volume(tmp_path / "one.dcm")
    np.testing.assert_array_equal(volume_files.whole(volume)[0], voxels)
    np.testing.assert_array_equal(volume.affine, js.open_volume(folder).affine)


def write_dicom_level(path, pixels, mpp):
    side, own = len(pixels), pydicom.Dataset()
    own.file_meta = pydicom.dataset.FileMetaDataset()
    own.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    own.SOPClassUID, own.SOPInstanceUID = (
        pydicom.uid.VLWholeSlideMicroscopyImageStorage,
        generate_uid(),
    )
    own.SeriesInstanceUID, own.DimensionOrganizationType = "1.2.3", "TILED_FULL"
    own.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    own.TotalPixelMatrixRows = own.TotalPixelMatrixColumns = side
    own.TotalPixelMatrixFocalPlanes = own.NumberOfOpticalPaths = 1
    own.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=[mpp / 1e3] * 2)
    )
    tiles = pixels.reshape(side // 256, 256, side // 256, 256, 3).swapaxes(1, 2)
    own.set_pixel_data(tiles.reshape(-1, 256, 256, 3), "RGB", 8)
    own.save_as(path, enforce_file_format=True)


def test_a_dicom_slide_with_a_padded_level_opens_by_its_folder(rng, tmp_path):
    coarse = rng.integers(0, 256, (384, 384, 3), np.uint8)
    write_dicom_level(tmp_path / "0.dcm", coarse.repeat(2, 0).repeat(2, 1), 0.5)
    write_dicom_level(tmp_path / "1.dcm", np.pad(coarse, ((0, 128), (0, 128), (0, 0))), 1)
    for level in (js.open_image(tmp_path, 1), js.open_image(tmp_path / "0.dcm", mpp=1)):
        assert level.mpp == 1
        np.testing.assert_array_equal(whole(level), coarse.transpose(2, 0, 1))


def test_an_ome_zarr_with_a_transform_for_all_levels(voxels, tmp_path):
    def moved(scale, shift):
        steps = (
            {"type": "scale", "scale": [scale] * 3},
            {"type": "translation", "translation": [0, 0, shift]},
        )
        return {"coordinateTransformations": steps}

    (group := zarr.open_group(tmp_path / "a.zarr")).create_array("0", data=voxels)
    axes = [{"name": name, "unit": "millimeter"} for name in "zyx"]
    group.attrs["multiscales"] = [
        {"axes": axes, "datasets": [{"path": "0", **moved(3, 1)}], **moved(2, 9)}
    ]
    assert js.open_volume(tmp_path / "a.zarr").affine[0].tolist() == [6, 0, 0, 11]


def test_a_map_keeps_its_scans_qform_sform_and_unit(voxels, tmp_path):
    scan = nibabel.Nifti1Image(np.float32(voxels.T), None)
    scan.set_qform(np.diag([-2, 3, 4, 1]), 2), scan.set_sform(volume_files.AFFINE, 4)
    scan.header.set_xyzt_units("micron")
    scan.to_filename(tmp_path / "a.nii")
    js.Stream(js.nn.Upsample(scale_factor=1))(
        js.open_volume(tmp_path / "a.nii"), out=tmp_path / "b.nii"
    )
    given, written = (nibabel.load(tmp_path / name).header for name in ("a.nii", "b.nii"))
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(written, form)(True), getattr(given, form)(True))
    assert written.get_xyzt_units()[0] == "micron"
