"""Masks and the targets of cross-entropy are a file's numbers, in a Stream and in a run alike."""

import functools
from pathlib import Path

import jittor as jt
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
import torch.nn.functional as F
from jittor import nn

import jt_stream as js
from jt_stream.images import open_at
from jt_stream.images.base import Choices
from jt_stream.images.readers.array import ArrayImage
from jt_stream.study.data.statistics import Masking, open_mask
from tests.image_files import whole, write_leica

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SIZE = 32, 48
INSIDE = np.zeros(SIZE, bool)
INSIDE[:16, 16:32], INSIDE[16:, :8] = True, True
ONES, RED, WHITE = INSIDE.astype(np.uint8), (255, 0, 0), (255, 255, 255)


def picture(pixels, name="PNG", palette=None, **settings):
    def write(path):
        image = PIL.Image.fromarray(np.asarray(pixels, bool if pixels.dtype == bool else np.uint8))
        if palette:
            image.putpalette(palette)
        image.save(path, name, **settings)

    return write


def tiff(pixels, **settings):
    return lambda path: tifffile.imwrite(path, pixels, **settings)


def painted(inside, outside, corner=None):
    pixels = np.where(INSIDE[..., None], inside, outside).astype(np.uint8)
    pixels[-1, -1] = corner or outside
    return pixels


def sparse(bands, **settings):
    def write(path):
        pixels = np.dstack([ONES] * bands)
        tiles = [pixels[y : y + 16, x : x + 16] for y in (0, 16) for x in (0, 16, 32)]
        tiles = (tile if tile.any() or not i else None for i, tile in enumerate(tiles))
        shape = pixels.squeeze().shape
        tifffile.imwrite(path, tiles, shape=shape, dtype="uint8", tile=(16, 16), **settings)

    return write


MASKS = {
    "grey": picture(ONES),
    "one bit": picture(INSIDE),
    "group 4": picture(INSIDE, "TIFF", compression="group4"),
    "boolean TIFF": tiff(INSIDE),
    "white is zero": tiff(ONES * 9, photometric="miniswhite"),
    "palette with white as 0": picture(ONES, palette=[*WHITE, 0, 0, 0]),
    "palette TIFF": picture(ONES, "TIFF", [*WHITE, 0, 0, 0]),
    "palette with 0 transparent": picture(ONES, palette=[*WHITE, *RED], transparency=0),
    "palette with 1 transparent": picture(1 - ONES, palette=[*RED, *WHITE], transparency=1),
    "grey with 0 transparent": picture(ONES * 255, transparency=0),
    "RGB with black transparent": picture(painted(RED, (0, 0, 0)), transparency=(0, 0, 0)),
    "RGB with white transparent": picture(painted(RED, WHITE), transparency=WHITE),
    "red on transparent": picture(painted((*RED, 255), (0, 0, 0, 0))),
    "red on transparent white": picture(painted((*RED, 90), (*WHITE, 0))),
    "black on transparent": picture(painted((0, 0, 0, 255), (*WHITE, 0))),
    "black on transparent grey": picture(painted((0, 255), (0, 0))),
    "black on transparent TIFF": tiff(painted((0, 0, 0, 255), (0, 0, 0, 0))),
    "white on opaque black": picture(painted((*WHITE, 255), (0, 0, 0, 255))),
    "the same with a clear pixel": picture(painted((*WHITE, 255), (0, 0, 0, 255), (*WHITE, 0))),
    "sparse with nodata": sparse(1, extratags=[(42113, "s", 0, "255", True)]),
    "sparse RGB": sparse(3),
    "NaN outside": tiff(np.where(INSIDE, 1, np.nan)),
}


def kept(image, mask):
    """Return where a streamed map is not zero."""
    with jt.no_grad():
        result = js.Stream(nn.Identity(), 256, mean=-1)(image, mask=mask)
    return result.numpy()[0, 0] != 0


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_what_is_marked(name, tmp_path):
    MASKS[name](path := tmp_path / "mask")
    slide = ArrayImage(Path("a"), np.zeros((3, *SIZE), np.uint8).view)
    for mask in (
        js.open_image(path),
        js.open_image(path, labels=True),
        open_mask(path, slide, Masking()),
    ):
        np.testing.assert_array_equal(kept(slide, mask), INSIDE)
    for seed in range(3):
        image, mask = (js.train.augment(own, seed) for own in (slide, js.open_image(path)))
        turned = js.train.augment(ArrayImage(path, ONES[None].view), seed, ["flips", "turns"])
        np.testing.assert_array_equal(kept(image, mask), whole(turned)[0])


def test_black_beside_other_marks_is_in_doubt(tmp_path):
    def assert_guess(want):
        image, path = np.zeros((1, 3, *SIZE), np.uint8), tmp_path / "mask"
        with pytest.raises(ValueError, match="transparent in places and zero in others"):
            kept(image, js.open_image(path))
        np.testing.assert_array_equal(
            kept(image, open_at([path], None, None, Choices(guess=True))), want
        )

    for colour, want in ((RED, INSIDE), (WHITE, INSIDE & (np.arange(32) < 16)[:, None])):
        pixels = painted((*colour, 255), (0, 0, 0, 0))
        pixels[16:, :, :3] = 0
        picture(pixels)(tmp_path / "mask")
        assert_guess(want)
    indices = np.where(INSIDE, 1, 2 * (np.arange(48) > 40))
    picture(indices, palette=[*RED, *WHITE, 0, 255, 0], transparency=1)(tmp_path / "mask")
    assert_guess(~INSIDE)


@pytest.mark.parametrize("canvas", [(512, 320), (320, 480)], ids=["other", "same proportions"])
def test_a_mask_of_the_scanned_part_lies_at_its_bounds(canvas, tmp_path):
    write_leica(tmp_path / "a.scn", np.zeros((128, 192, 3), np.uint8), (100, 40), canvas)
    picture(ONES)(path := tmp_path / "mask")
    slide, want = js.open_image(tmp_path / "a.scn"), np.zeros(canvas, bool)
    want[100:228, 40:232] = INSIDE.repeat(4, 0).repeat(4, 1)
    for mask in (INSIDE, js.open_image(path), open_mask(path, slide, Masking()), want[::4, ::4]):
        np.testing.assert_array_equal(kept(slide, mask), want)
    for seed in range(4):
        image, mask, turned = (
            js.train.augment(own, seed, ["flips", "turns"])
            for own in (slide, js.open_image(path), ArrayImage(path, want[None].view))
        )
        np.testing.assert_array_equal(kept(image, mask), whole(turned)[0])


CLASSES = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), SIZE)
COLOURS = [*RED, 0, 0, 0, 9, 9, 200, *[7] * 3 * 253]
TARGETS = {
    "palette": (picture(CLASSES, palette=COLOURS), CLASSES),
    "palette TIFF": (picture(CLASSES, "TIFF", COLOURS), CLASSES),
    "grey with 0 transparent": (picture(CLASSES, transparency=0), CLASSES),
    "grey with 255 transparent": (picture(CLASSES, transparency=255), CLASSES),
    "grey as RGB": (picture(np.dstack([CLASSES] * 3)), CLASSES),
    "white is zero": (tiff(CLASSES, photometric="miniswhite"), CLASSES),
    "boolean TIFF": (tiff(INSIDE), ONES),
    "one bit": (picture(INSIDE), ONES),
    "black on transparent": (MASKS["black on transparent"], ONES),
}


@pytest.fixture
def scores(rng):
    return rng.normal(size=(1, 3, *SIZE))


def streamed(scores, target, loss=nn.cross_entropy_loss, **more):
    return js.Stream(nn.Identity(), 20)(scores, target=target, loss=loss, **more).item()


def cross_entropy(scores, labels):
    loss = F.cross_entropy(torch.tensor(scores), torch.tensor(labels).long(), ignore_index=255)
    return pytest.approx(loss.item(), rel=1e-9)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_of_cross_entropy_is_its_numbers(name, scores, tmp_path):
    write, labels = TARGETS[name]
    write(path := tmp_path / "labels")
    for target in (js.open_image(path), js.open_image(path, labels=True)):
        assert streamed(scores, target) == cross_entropy(scores, labels[None])
        assert streamed(scores, js.train.augment(target, 0, ["colour"])) == cross_entropy(
            scores, labels[None]
        )


def divided(output, target):
    return nn.cross_entropy_loss(output, target // 255)


def test_a_picture_stays_one_under_another_loss_and_is_in_doubt_under_arithmetic(scores, tmp_path):
    TARGETS["palette"][0](path := tmp_path / "a")
    colours = np.reshape(COLOURS, (-1, 3))[CLASSES].transpose(2, 0, 1)
    want = ((scores - colours) ** 2).mean()
    assert streamed(scores, js.open_image(path), nn.mse_loss) == pytest.approx(want)
    for name in ("one bit", "boolean TIFF", "palette"):
        TARGETS[name][0](path)
        with pytest.raises(ValueError, match="Open it with labels=True"):
            streamed(scores, js.open_image(path), divided)


def test_labels_are_only_flipped_turned_and_picked(scores, tmp_path):
    density = {"resolution": (10_000, 10_000), "resolutionunit": "centimeter"}
    numbers = np.where(CLASSES == 255, CLASSES, 10 + 10 * CLASSES)
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(numbers, subifds=1, **density)
        writer.write(np.full((16, 24), 17, np.uint8), subfiletype=1)  # an average
    symmetries = [np.rot90(own, k) for own in (numbers, numbers.T) for k in range(4)]
    for seed in range(4):
        got = whole(js.train.augment(js.open_image(path, labels=True), seed, ["turns", "stain"]))
        assert any(np.array_equal(got[0], own) for own in symmetries)
    for mpp, want in ((2, numbers[1::2, 1::2]), (0.5, numbers.repeat(2, 0).repeat(2, 1))):
        np.testing.assert_array_equal(whole(js.open_image(path, mpp=mpp, labels=True))[0], want)
    tifffile.imwrite(path, CLASSES[::2, ::2], **density)
    want = CLASSES[None, ::2, ::2].repeat(2, 1).repeat(2, 2)
    assert streamed(scores, js.open_image(path, mpp=0.5)) == cross_entropy(scores, want)


def test_values_that_name_no_class(scores):
    target, stream = ONES[None] * 255, js.Stream(nn.Identity(), 20)
    with pytest.raises(ValueError, match=r"holds 0, 255, and the 3 classes.*1, 2 never occurs"):
        stream(scores, target=target, loss=nn.CrossEntropyLoss())
    for own in (CLASSES[None], target):  # beside other classes, 255 marks what to leave out
        assert stream(scores, target=own, loss=nn.CrossEntropyLoss()).item() == cross_entropy(
            scores, own
        )
    with pytest.raises(ValueError, match="0 never occurs, and 3 would be left out"):
        streamed(scores, CLASSES[None] % 3 + 1)
    streamed(scores, target, functools.partial(nn.cross_entropy_loss, ignore_index=255))
    streamed(scores, target * 0)
    with pytest.raises(ValueError, match=r"holds 10, 20, 30, 255, .* no pixel counts"):
        streamed(scores, np.where(CLASSES == 255, CLASSES, 10 + 10 * CLASSES)[None])
    with pytest.raises(ValueError, match=r"holds 255, .* no pixel counts"):
        streamed(scores, target, lambda y, t: nn.cross_entropy_loss(y, t.int32()), mask=INSIDE)
    summed = functools.partial(nn.cross_entropy_loss, reduction="sum")
    assert streamed(scores, target | 255, summed) == 0


def test_labels_in_a_jpeg(scores, tmp_path):
    picture(ONES, "JPEG", quality=100)(tmp_path / "a")
    with pytest.raises(ValueError, match="JPEG compression"):
        streamed(scores, js.open_image(tmp_path / "a"))
    picture(ONES * 255, "JPEG", quality=80)(tmp_path / "a")
    np.testing.assert_array_equal(kept(scores, js.open_image(tmp_path / "a")), INSIDE)
