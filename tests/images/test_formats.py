"""TIFF in its layouts, .npy, and slides with several levels, against the arrays that were saved."""

import numpy as np
import openslide
import pytest
import tifffile

import jt_stream as js
from jt_stream.images.readers import blocks, tiff_pages

H, W = 70, 101


def values(rng, channels, dtype):
    return (rng.random((channels, H, W)) * (250 if dtype == "uint8" else 30_000)).astype(dtype)


def assert_reads(path, want, **settings):
    image = js.open_image(path, **settings)
    assert image.shape == want.shape and image.dtype.isnative
    for top, left, height, width in ((0, 0, *want.shape[1:]), (15, 31, 18, 2), (3, 5, 30, 40)):
        part = want[:, top : top + height, left : left + width]
        np.testing.assert_array_equal(image.read(top, left, height, width), part, strict=True)


GEO = [(34735, "H", 4, (1, 1, 0, 0), True), (33550, "d", 3, (10.0, 10.0, 0.0), True)]
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
PLANES = {"photometric": "minisblack", "planarconfig": "separate"}
LAYOUTS = {
    "tiled": (3, "uint8", {"tile": (32, 16), "compression": "lzw"}),
    "tiled grey, 16 bits": (
        1,
        "uint16",
        {"tile": (16, 16), "compression": "zlib", "predictor": True},
    ),
    "striped": (3, "uint8", {"rowsperstrip": 9, "compression": "packbits"}),
    "one raw strip, big-endian": (3, "uint16", {"byteorder": ">", "photometric": "rgb"}),
    "big-endian tiles": (2, "float32", {"byteorder": ">", "tile": (16, 16), **BANDS}),
    "planar tiles": (5, "int16", {"tile": (32, 32), "compression": "zstd", **PLANES}),
    "planar raw": (4, "float64", PLANES),
    "planar strips": (3, "uint8", {"rowsperstrip": 16, "compression": "zlib", **PLANES}),
    "big": (13, "uint16", {"bigtiff": True, "tile": (48, 48), **BANDS}),
    "ome": (6, "uint16", {"ome": True, "tile": (32, 32), "metadata": {"axes": "CYX"}}),
    "imagej": (2, "float32", {"imagej": True, "metadata": {"axes": "CYX"}}),
    "geo, with a band marked alpha": (4, "uint8", {"extratags": GEO, "photometric": "rgb"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_tiff(name, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_pages, "RAW_SIDE", 32)
    channels, dtype, settings = LAYOUTS[name]
    want, path = values(rng, channels, dtype), tmp_path / "Schnitt é 1.TIFF"
    first = settings.get("planarconfig") == "separate" or "metadata" in settings
    tifffile.imwrite(path, want if first else want.transpose(1, 2, 0).squeeze(), **settings)
    assert_reads(path, want)


def test_colours_become_plain(rng, tmp_path):
    path, grey = tmp_path / "a.tif", values(rng, 1, "uint8")
    table = rng.integers(0, 256, (3, 256), np.uint8)
    tifffile.imwrite(path, grey[0], colormap=table.astype(np.uint16) * 257)
    assert_reads(path, table[:, grey[0]])
    tifffile.imwrite(path, grey[0], photometric="miniswhite")
    assert_reads(path, 255 - grey)
    tifffile.imwrite(path, grey[0] > 99, photometric="minisblack")
    assert_reads(path, (grey > 99) * np.uint8(255))
    for alpha, stored in (("unassalpha", (0, 100, 255, 51)), ("assocalpha", (0, 20, 51, 51))):
        tifffile.imwrite(path, np.full((H, W, 4), stored, np.uint8), extrasamples=[alpha])
        assert js.open_image(path, alpha=True).read(5, 5, 1, 1).ravel().tolist() == [204, 224, 255]


def test_jpeg_tiles_are_rgb(tmp_path):
    pixels = np.full((H, W, 3), (200, 100, 50), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32), compression="jpeg")
    got = js.open_image(tmp_path / "a.tif").read(20, 20, 20, 20)
    np.testing.assert_allclose(got.mean((1, 2)), (200, 100, 50), atol=2)


def test_jpeg_2000_aperio_and_its_levels(rng, tmp_path):
    fine, path = rng.integers(0, 256, (3, 2 * H, 2 * W), np.uint8), tmp_path / "a.svs"
    with tifffile.TiffWriter(path) as writer:
        for level in (fine, fine[:, ::2, ::2]):
            writer.write(
                level.transpose(1, 2, 0),
                tile=(64, 64),
                compression=33005,
                compressionargs={"codecformat": "j2k", "reversible": True},
                description="Aperio Image Library v11\n|MPP = 0.25",
                metadata=None,
            )
    assert openslide.OpenSlide.detect_format(path) == "aperio"
    assert_reads(path, fine)
    assert_reads(path, fine[:, ::2, ::2], level=1)
    assert_reads(path, fine[:, ::2, ::2], mpp=0.499)
    assert [js.open_image(path, level).mpp for level in (0, 1)] == [0.25, 0.5]
    with pytest.raises(ValueError, match="has levels 0 to 1, and no level 2"):
        js.open_image(path, 2)


def test_an_ome_pyramid_and_its_resolution(rng, tmp_path):
    fine, path = rng.integers(0, 999, (2, 2 * H, 2 * W), np.uint16), tmp_path / "a.ome.tif"
    sizes = {
        f"PhysicalSize{a}{key}": value for a in "XY" for key, value in (("", 325), ("Unit", "nm"))
    }
    with tifffile.TiffWriter(path) as writer:
        writer.write(fine, subifds=1, tile=(32, 32), metadata={"axes": "CYX", **sizes})
        writer.write(fine[:, ::2, ::2], subfiletype=1, tile=(32, 32))
    assert js.open_image(path).mpp == pytest.approx(0.325)
    assert_reads(path, fine[:, ::2, ::2], mpp=0.65)


def in_ome(size, unit):
    sizes = {f"PhysicalSize{a}{k}": v for a in "XY" for k, v in (("", size), ("Unit", unit))}
    return {"ome": True, "metadata": sizes}


@pytest.mark.parametrize(
    ("settings", "mpp"),
    [
        ({"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "um"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "microns"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "Micrometers"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "\\u00B5m"}}, 0.5),
        ({"resolution": (2e6, 2), "imagej": True, "metadata": {"unit": "m", "yunit": "um"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "pixels"}}, None),
        (in_ome(2**-21, "m"), 1e6 * 2**-21),
        (in_ome(5000, "Å"), 0.5),
        (in_ome(0.5, "µm"), 0.5),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({}, None),
    ],
)
def test_stated_resolution(settings, mpp, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((H, W), np.uint8), **settings)
    assert js.open_image(tmp_path / "a.tif").mpp == mpp
    if mpp is None:
        with pytest.raises(ValueError, match=r"a\.tif does not say how large its pixels are"):
            js.open_image(tmp_path / "a.tif", mpp=1)


@pytest.mark.parametrize("order", ["chw", "hwc", "nchw", "hw", "fortran"])
def test_npy(order, rng, tmp_path):
    want = values(rng, 1 if order == "hw" else 5, "float32")
    forms = {
        "hwc": want.transpose(1, 2, 0),
        "nchw": want[None],
        "hw": want[0],
        "fortran": np.asfortranarray(want),
    }
    np.save(tmp_path / "a.npy", forms.get(order, want).astype(">f4"))
    assert_reads(tmp_path / "a.npy", want)


def test_only_what_is_read_is_decoded_and_the_cache_is_bounded(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "CACHE_BYTES", 4 * 16 * 16)
    tifffile.imwrite(tmp_path / "a.tif", values(rng, 1, "uint8")[0], tile=(16, 16))
    image = js.open_image(tmp_path / "a.tif")
    image.read(10, 10, 10, 5)
    assert image._decode.cache_info().misses == 2
    image.read(0, 0, H, W)
    assert image._decode.cache_info().currsize == 4


def cut(path):
    path.write_bytes(path.read_bytes()[:-500])


def garble(path):
    data = path.read_bytes()
    path.write_bytes(data[:-3000] + bytes(3000))


@pytest.mark.parametrize(
    ("settings", "damage"),
    [
        ({}, cut),
        ({"tile": (32, 32), "compression": "zlib"}, cut),
        ({"tile": (32, 32), "compression": "zlib"}, garble),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:20])),
        (None, cut),
    ],
)
def test_damage_is_named(settings, damage, rng, tmp_path):
    path, pixels = tmp_path / "bad.npy", values(rng, 1, "uint16")[0]
    np.save(path, pixels) if settings is None else tifffile.imwrite(path, pixels, **settings)
    damage(path)
    with pytest.raises(ValueError, match=r"bad\.npy is damaged or incomplete"):
        js.open_image(path).read(0, 0, H, W)


def test_files_that_are_not_one_flat_image(rng, tmp_path, monkeypatch):
    path, pixels = tmp_path / "a.npy", values(rng, 5, "uint16")
    tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(ValueError, match="has planes along Z"):
        js.open_image(path)
    monkeypatch.setattr(tiff_pages, "MAX_BLOCK_BYTES", 1000)
    tifffile.imwrite(path, pixels[0], rowsperstrip=H, compression="zlib")
    with pytest.raises(ValueError, match=r"must be decoded 14,140 bytes at a time.*vips"):
        js.open_image(path)
    np.save(path, np.zeros((8, 9, 8)))
    with pytest.raises(ValueError, match="fewer channels than rows"):
        js.open_image(path)
    np.save(path, np.array([[{}]]))
    with pytest.raises(ValueError, match="Python objects"):
        js.open_image(path)


def test_the_scan_is_found_behind_its_overview(rng, tmp_path):
    want = values(rng, 1, "uint8")
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(want[0, :9, :9], metadata={"PhysicalSizeX": 9, "PhysicalSizeY": 9})
        writer.write(want[0], metadata={"PhysicalSizeX": 2, "PhysicalSizeY": 2})
    assert_reads(tmp_path / "a.ome.tif", want, mpp=2)


def test_a_tile_that_was_never_scanned_is_white(tmp_path):
    tiles = iter([np.zeros((16, 16, 3), np.uint8), None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(16, 32, 3), dtype="uint8", tile=(16, 16))
    assert js.open_image(tmp_path / "a.tif").read(0, 15, 1, 2)[0, 0].tolist() == [0, 255]
