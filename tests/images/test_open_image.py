"""`open_image` on a real slide, PNG and JPEG, and its errors."""

import numpy as np
import PIL.Image
import pytest

import jt_stream as js
from tests.image_files import png, whole


@pytest.fixture
def rgb(rng):
    return rng.integers(0, 256, (30, 41, 3), np.uint8)


def test_real_slide(slide_path):
    slide = js.open_image(slide_path)
    pixels = whole(slide)
    assert (slide.shape, pixels.dtype) == ((3, 2967, 2220), np.uint8)
    np.testing.assert_allclose(pixels.mean((1, 2)), [214.011, 194.810, 207.904], atol=1e-3)
    np.testing.assert_array_equal(slide.read(1001, 777, 300, 250), pixels[:, 1001:1301, 777:1027])


def test_a_truncated_slide_is_named(slide_path, tmp_path):
    path = tmp_path / "half.svs"
    path.write_bytes(slide_path.read_bytes()[:600_000])
    with pytest.raises(ValueError, match=r"half\.svs"):
        whole(js.open_image(path))


def test_png_under_any_name(rgb, tmp_path):
    path = tmp_path / "Gewebe Schnitt é.JPG"
    PIL.Image.fromarray(rgb).save(path, "PNG")
    image = js.open_image(str(path))
    image.read(3, 5, 10, 20)[...] = 0  # the caller's own copy
    np.testing.assert_array_equal(image.read(3, 5, 10, 20), rgb[3:13, 5:25].transpose(2, 0, 1))
    assert image.read(30, 0, 0, 7).shape == (3, 0, 7)


@pytest.mark.parametrize(
    ("mode", "want"), [("RGB", [200, 100, 50]), ("CMYK", [200, 100, 50]), ("L", [124])]
)
def test_jpeg(mode, want, tmp_path):
    PIL.Image.new("RGB", (24, 16), (200, 100, 50)).convert(mode).save(
        tmp_path / "a.jpg", quality=100
    )
    pixels = whole(js.open_image(tmp_path / "a.jpg"))
    assert pixels.shape == (len(want), 16, 24)
    np.testing.assert_allclose(pixels[:, 5, 5], want, atol=1)


@pytest.mark.parametrize(("colour_type", "bands"), [(0, 1), (2, 3)])
def test_a_sixteen_bit_png_keeps_its_bits(colour_type, bands, rng, tmp_path):
    want = rng.integers(0, 2**16, (bands, 9, 7), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in want.transpose(1, 2, 0))
    (tmp_path / "a.png").write_bytes(png(7, 9, 16, colour_type, rows))
    np.testing.assert_array_equal(whole(js.open_image(tmp_path / "a.png")), want, strict=True)


def test_an_interlaced_png_is_read_quietly(tmp_path, caplog):
    (tmp_path / "a.png").write_bytes(png(2, 2, 8, 0, bytes([0, 1, 0, 2, 0, 3, 4]), interlaced=True))
    assert whole(js.open_image(tmp_path / "a.png")).tolist() == [[[1, 2], [3, 4]]]
    assert not caplog.records


def test_palette_becomes_rgb_and_alpha_lies_on_white(tmp_path):
    palette = PIL.Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 0, 0, 0])
    palette.putpixel((1, 0), 1)
    palette.save(tmp_path / "palette.png", transparency=1)
    assert whole(js.open_image(tmp_path / "palette.png"))[:, 0].T.tolist() == [
        [10, 20, 30],
        [255] * 3,
    ]
    PIL.Image.new("RGBA", (1, 1), (0, 100, 255, 51)).save(tmp_path / "alpha.png")
    assert whole(js.open_image(tmp_path / "alpha.png")).ravel().tolist() == [204, 224, 255]
    PIL.Image.new("LA", (1, 1), (0, 51)).save(tmp_path / "grey.png")
    assert whole(js.open_image(tmp_path / "grey.png")).ravel().tolist() == [204]


BAD_FILES = {
    "empty": (b"", "is not a PNG, JPEG, TIFF"),
    "text": (b"file,label\n", "is not a PNG, JPEG, TIFF"),
    "a row short": (png(8, 8, 8, 0, bytes(9 * 7)), "damaged or incomplete"),
    "short palette": (png(8, 8, 8, 3, bytes(9 * 7), PLTE=bytes(3)), "damaged or incomplete"),
    "short interlaced": (png(8, 8, 8, 0, bytes(9 * 8), interlaced=True), "damaged or incomplete"),
    "short 16-bit colour": (png(9, 9, 16, 2, bytes(7)), "damaged or incomplete"),
    "no rows": (png(32_000, 32_000, 8, 2), "damaged or incomplete"),
    "truncated": (png(64, 64, 8, 2, bytes(range(256)) * 8)[:-30], "damaged or incomplete"),
    "vast": (png(10**6, 10**6, 8, 2), "must be decoded whole"),
    "too wide": (png(10**6 + 1, 1, 8, 0), "1,000,000 a side"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.png.*{message}"):
        js.open_image(tmp_path / "bad.png")


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.svs"):
        js.open_image(tmp_path / "gone.svs")


@pytest.mark.parametrize("rectangle", [(-1, 0, 5, 5), (0, 0, 31, 5), (0, 40, 1, 2), (5, 5, -1, 1)])
def test_reads_outside_the_image_are_refused(rectangle, rgb, tmp_path):
    PIL.Image.fromarray(rgb).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="30 rows and 41 columns"):
        js.open_image(tmp_path / "a.png").read(*rectangle)
