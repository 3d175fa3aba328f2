"""Pictures are the stored pixels. An ambiguous file is refused until an argument settles it."""

import gzip
import io
import zipfile

import imagecodecs
import numpy as np
import openslide
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile

import jt_stream as js
from tests.image_files import packed, png, whole, write_aperio, write_packed_tiff

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
H, W = 70, 101


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def assert_is(path, want, **settings):
    np.testing.assert_array_equal(whole(js.open_image(path, **settings)), want, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("fourth", ["varied", "blank", "mostly nodata", "saturated"])
def test_a_fourth_band_that_tifffile_marks_as_alpha(dtype, last, fourth, rng, path):
    want = rng.integers(100, 250, (4, H, W)).astype(dtype)
    want[3, : {"varied": 0, "blank": H}.get(fourth, 50)] = 255 * (fourth == "saturated")
    settings = {"photometric": "rgb", "planarconfig": "contig" if last else "separate"}
    tifffile.imwrite(path, want.transpose(1, 2, 0) if last else want, **settings)
    assert_is(path, want)
    assert_is(path, want, alpha=False)
    assert js.open_image(path, alpha=True).shape == (3, H, W)


def test_true_alpha_is_dropped_quietly_unless_it_hides_something(rng, path):
    pixels = rng.integers(0, 256, (H, W, 4), np.uint8)
    pixels[:9, :, 3], pixels[9:, :, 3] = 0, 255
    want = np.where(pixels[..., 3], pixels.transpose(2, 0, 1)[:3], np.uint8(255))
    tifffile.imwrite(path, pixels)
    with pytest.raises(ValueError, match="the values leave doubt"):
        js.open_image(path)
    assert_is(path, want, alpha=True)
    pixels[:9] = 0
    for name in ("TIFF", "PNG"):
        PIL.Image.fromarray(pixels).save(path, name)
        assert_is(path, want)
        assert_is(path, pixels.transpose(2, 0, 1), alpha=False)


@pytest.mark.parametrize("shape", [(60, 50, 5), (1100, 20, 2), (40, 30, 13)])
@pytest.mark.parametrize("settings", [{}, {"compression": "zlib"}, {"tile": (16, 16)}])
def test_channels_that_tifffile_saved_last(shape, settings, rng, path):
    array = rng.integers(0, 999, shape, np.uint16)
    tifffile.imwrite(path, array, **settings)
    assert_is(path, array.transpose(2, 0, 1))
    assert_is(path, array.transpose(2, 0, 1), channel_axis=-1)
    if shape[0] < 1024:
        assert_is(path, array, channel_axis=0)


@pytest.mark.parametrize("write", [tifffile.imwrite, np.save])
def test_a_cube_of_bands_is_ambiguous(write, rng, tmp_path):
    array, path = rng.random((20, 20 if write is tifffile.imwrite else 24, 30)), tmp_path / "a.npy"
    write(path, array)
    with pytest.raises(ValueError, match="for 20 channels, or -1 for 30"):
        js.open_image(path)
    assert_is(path, array, channel_axis=0)
    assert_is(path, array.transpose(2, 0, 1), channel_axis=-1)


@pytest.mark.parametrize("bands", [(), (3,)])
def test_aperio_levels_between_whole_downsamples(bands, rng, path):
    levels = [
        rng.integers(0, 256, (*size, *bands), np.uint8) for size in ((1203, 1301), (601, 650))
    ]
    write_aperio(path, levels)
    assert openslide.OpenSlide(path).level_downsamples[1] % 1
    want = np.broadcast_to(np.atleast_3d(levels[1]).transpose(2, 0, 1), (3, 601, 650))
    assert_is(path, want, level=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
        {"compression": 33003, "compressionargs": {"codecformat": "j2k", "mct": False}},
    ],
)
def test_aperio_levels_have_the_colours_that_openslide_gives(settings, rng, path):
    fine = rng.integers(60, 200, (4, 4, 3), np.uint8).repeat(64, 0).repeat(64, 1)
    write_aperio(path, [fine, fine[::2, ::2]], **settings)
    want = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 1, (128, 128)))[..., :3]
    np.testing.assert_allclose(whole(js.open_image(path, 1)).transpose(1, 2, 0), want, atol=2)


def test_sixteen_bit_aperio(rng, path):
    fine = rng.integers(0, 4096, (2 * H, 2 * W), np.uint16)
    write_aperio(path, [fine, fine[::2, ::2]])
    assert_is(path, fine[None])
    assert_is(path, fine[None, ::2, ::2], mpp=0.5)


@pytest.mark.parametrize("bits", [1, 2, 4, 12, 14])
@pytest.mark.parametrize("photometric", [0, 1])
def test_pictures_of_few_bits_fill_their_dtype_and_measurements_do_not(
    bits, photometric, rng, path
):
    numbers, dtype = rng.integers(0, 2**bits, (H, W)), np.uint8 if bits < 8 else np.uint16
    write_packed_tiff(path, numbers, bits, photometric)
    shares = numbers / (2**bits - 1)
    want = np.rint((shares if photometric else 1 - shares) * (255 if bits < 8 else 2**bits - 1))
    assert_is(path, want[None].astype(dtype))
    assert_is(path, numbers[None].astype(dtype), labels=True)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_bit_depths_of_a_png(bits, rng, path):
    numbers = rng.integers(0, 2**bits, (H, W)).astype(np.uint8)
    rows = np.pad(packed(numbers, bits), ((0, 0), (1, 0))).tobytes()
    path.write_bytes(png(W, H, bits, 0, rows, tRNS=b"\0\1"))
    assert_is(path, np.where(numbers == 1, 255, numbers * (255 // (2**bits - 1)))[None])
    assert_is(path, numbers[None], labels=True)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_white_as_the_least_value_needs_a_greatest(dtype, path):
    tifffile.imwrite(path, numbers := np.full((H, W), -1000, dtype), photometric="miniswhite")
    with pytest.raises(ValueError, match="does not say which value is black"):
        js.open_image(path)
    assert_is(path, numbers[None], labels=True)


def test_planar_ycbcr_jpeg(path):
    planes = (imagecodecs.jpeg8_encode(np.full((32, 32), n, np.uint8), 100) for n in (76, 85, 255))
    settings = {"photometric": "ycbcr", "planarconfig": "separate", "subsampling": (1, 1)}
    tifffile.imwrite(
        path,
        planes,
        shape=(3, 32, 32),
        dtype="uint8",
        tile=(32, 32),
        compression="jpeg",
        **settings,
    )
    assert js.open_image(path).read(5, 5, 1, 1).ravel().tolist() == [254, 0, 0]


@pytest.mark.parametrize("name", ["TIFF", "JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation(name, orientation, rng, path):
    picture = PIL.Image.fromarray(rng.integers(0, 256, (9, 14), np.uint8))
    picture.getexif()[274] = orientation
    if name == "TIFF":
        tifffile.imwrite(path, np.asarray(picture), extratags=[(274, "H", 1, orientation, True)])
    else:
        picture.save(path, name, exif=picture.getexif())
        picture = PIL.Image.open(path)
    assert_is(path, np.asarray(picture)[None])
    np.save(labels := path.with_suffix(".npy"), np.asarray(picture))
    with pytest.raises(ValueError, match=r"viewers show .*a\.tif .*orient=True"):
        js.open_image(labels, like=js.open_image(path))
    assert_is(path, np.asarray(picture)[None], orient=False)
    assert_is(path, np.asarray(PIL.ImageOps.exif_transpose(picture))[None], orient=True)


def test_a_jpeg_whose_data_ends_early(rng, path):
    pixels = rng.integers(0, 256, (96, 96, 3), np.uint8)
    pixels[48:] = 128  # as libjpeg would fill it
    PIL.Image.fromarray(pixels).save(path, "JPEG")
    assert whole(js.open_image(path))[:, -1, -1].tolist() == [128] * 3
    path.write_bytes(path.read_bytes()[:1500] + b"\xff\xd9")
    with pytest.raises(ValueError, match="its data ends early"):
        js.open_image(path)


@pytest.mark.parametrize("settings", [{"imagej": True, "metadata": {"axes": "CYX"}}, {}])
def test_planes_behind_one_directory(settings, rng, path):
    want = rng.integers(0, 999, (5, H, W), np.uint16)
    tifffile.imwrite(path, want, truncate=True, byteorder=">", **settings)
    assert_is(path, want)
    path.write_bytes(path.read_bytes()[: -H * W * 3])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        js.open_image(path)


def test_a_stated_channel_axis(rng, path):
    tifffile.imwrite(path, array := rng.random((25, 30, 20)), metadata={"axes": "YXC"})
    assert_is(path, array.transpose(2, 0, 1))


def test_jpeg_2000_under_aperios_number_in_another_file(rng, path):
    want = rng.integers(0, 256, (3, H, W), np.uint8)
    tifffile.imwrite(path, want.transpose(1, 2, 0), compression=33003, photometric="rgb")
    assert_is(path, want)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["PNG", "JPEG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbagegarbage", b"Exif\0\0II*\0\x08"])
def test_bad_exif_spoils_no_picture(name, exif, path):
    PIL.Image.new("L", (W, H)).save(path, name, exif=exif, dpi=(72, 72))
    assert js.open_image(path).shape == (1, H, W)


def test_a_plane_that_kept_the_description_of_its_volume(path):
    description = "ImageJ=1.53\nimages=3\nchannels=3\n"
    tifffile.imwrite(path, np.zeros((H, W), np.uint8), description=description, metadata=None)
    with pytest.raises(ValueError, match="1 of the 3 planes"):
        js.open_image(path)


def test_a_second_image_is_not_dropped_quietly(path):
    for _ in range(2):
        tifffile.imwrite(path, np.zeros((H, W), np.uint8), append=True)
    with pytest.raises(ValueError, match="holds 2 images"):
        js.open_image(path)


@pytest.mark.parametrize("compression", ["group4", "group3", "tiff_ccitt"])
@pytest.mark.parametrize("tags", [{}, {278: 16}, {266: 2}])
def test_fax_compression(compression, tags, rng, path):
    bits = rng.random((H, W)) < 0.3
    PIL.Image.fromarray(bits).save(path, compression=compression, tiffinfo=tags)
    assert_is(path, bits[None] * np.uint8(255))
    assert_is(path, bits[None].astype(np.uint8), labels=True)


@pytest.mark.parametrize("compression", ["JBIG", "THUNDERSCAN", "JETRAW"])
def test_a_codec_that_we_lack_is_no_damage(compression, path):
    tifffile.imwrite(path, np.zeros((H, W), np.uint16), compression="zlib")
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags[259].overwrite(tifffile.COMPRESSION[compression])
    with pytest.raises(ValueError, match=f"is stored with {compression} compression"):
        whole(js.open_image(path))


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return file.getvalue()


NIFTI = bytes(344) + b"n+1\0"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.XLSX", workbook(), "an Excel workbook"),
        ("a", workbook(), "an Excel workbook"),
        ("a.json", b'{"type": "FeatureCollection"}', "GeoJSON"),
        ("a.img", NIFTI, "a NIfTI volume"),
        ("a.nii.gz", gzip.compress(NIFTI), "a NIfTI volume"),
        ("a.csv", "file,label".encode("utf-16"), "a CSV table"),
        ("a.svs", b"<html>Not found", "text"),
        ("a.bmp", b"BM\0\0", "bmp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(name, content, kind, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f" is .*{kind}") as caught:
        js.open_image(tmp_path / name)
    assert not any(word in str(caught.value) for word in ("is damaged", "NumPy"))


def test_a_picture_that_does_not_fit_in_memory(path, monkeypatch):
    def fail(*_):
        raise MemoryError

    PIL.Image.new("RGB", (W, H)).save(path, "PNG")
    monkeypatch.setattr(PIL.Image.core, "new", fail)
    with pytest.raises(MemoryError, match=r"a\.tif is 101 x 70.*not enough memory.*tiled TIFF"):
        js.open_image(path)


@pytest.mark.parametrize("settings", [{"alpha": "keep"}, {"channel_axis": 1}, {"orient": 6}])
def test_bad_choices(settings, path):
    with pytest.raises(ValueError, match=f"{min(settings)} must be"):
        js.open_image(path, **settings)
