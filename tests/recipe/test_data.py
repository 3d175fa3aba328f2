"""Data sets from files written in their formats, and augmented batches."""

import functools
import gzip
import hashlib
import http.server
import struct
import tarfile
import threading

import numpy as np
import pytest

import jt_stream as js
from jt_stream.recipe import datasets

kit = js.train
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_idx(
    folder, name="{}-{}-idx{}-ubyte.gz", pack=gzip.compress, images=IMAGES, labels=LABELS
):
    folder.mkdir(exist_ok=True)
    for part, rows in (("train", slice(-2)), ("t10k", slice(-2, None))):
        for kind, array in (("images", images[rows, 0]), ("labels", labels[rows])):
            (folder / name.format(part, kind, array.ndim)).write_bytes(pack(idx(array)))


def write_cifar(folder, hundred=False):
    folder.mkdir(exist_ok=True)
    columns = [LABELS[::-1, None]] * hundred + [LABELS[:, None], IMAGES.reshape(12, -1)]
    names = (
        ["train.bin", "test.bin"]
        if hundred
        else [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    )
    for name, rows in zip(names, np.split(np.hstack(columns), [10] if hundred else 6), strict=True):
        (folder / name).write_bytes(rows.tobytes())


def assert_holds(data, name, channels):
    assert (data.name, data.classes) == (name, 100 if name == "cifar-100" else 10)
    for part, rows in ((data.train, slice(10)), (data.test, slice(10, 12))):
        assert np.array_equal(part.images, IMAGES[rows, :channels])
        assert np.array_equal(part.labels, LABELS[rows])
    scaled = IMAGES[:10, :channels] / 255
    np.testing.assert_allclose(
        [data.mean, data.std], [scaled.mean((0, 2, 3)), scaled.std((0, 2, 3))]
    )


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("{}-{}.IDX{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte", bytes),
    ],
)
def test_idx(name, pack, tmp_path):
    write_idx(tmp_path / "raw", name, pack)
    assert_holds(kit.load_dataset(tmp_path), "idx", 1)


@pytest.mark.parametrize("name", ["cifar-10", "cifar-100"])
def test_cifar(name, tmp_path):
    write_cifar(tmp_path / "unpacked", name == "cifar-100")
    assert_holds(kit.load_dataset(tmp_path), name, 3)


def test_a_download_is_checked(tmp_path, monkeypatch):
    write_cifar(tmp_path / "files")
    with tarfile.open(archive := tmp_path / "cifar-10-binary.tar.gz", "w:gz") as file:
        file.add(tmp_path / "files", "cifar-10-batches-bin")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checksums = {archive.name: "0" * 64}
        monkeypatch.setitem(
            datasets.DOWNLOADS, "cifar-10", (f"http://127.0.0.1:{server.server_port}/", checksums)
        )
        with pytest.raises(ValueError, match="does not match"):
            kit.load_dataset(tmp_path / "got", "CIFAR-10")
        assert not list((tmp_path / "got").iterdir())
        checksums[archive.name] = hashlib.sha256(archive.read_bytes()).hexdigest()
        assert_holds(kit.load_dataset(tmp_path / "got", "cifar-10"), "cifar-10", 3)
        server.shutdown()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda old: old[:-50], "train-images.* is damaged"),
        ("train-images-idx3-ubyte.gz", lambda _: idx(IMAGES[:, 0])[:-1], "damaged"),
        ("train-images-idx3-ubyte.gz", lambda _: b"<html>not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte.gz", lambda _: b"\0\0\x08\x03" + b"\xff" * 12, "The limit is"),
        ("t10k-labels-idx1-ubyte.gz", lambda _: idx(LABELS), "2 test images and 12 labels"),
        ("data_batch_2.bin", lambda old: old[:-1], "data_batch_2.bin is damaged"),
        ("test_batch.bin", lambda old: b"\x0a" + old[1:], "test_batch.bin is damaged"),
    ],
)
def test_damaged_files(file, change, message, tmp_path):
    (write_cifar if file.endswith("bin") else write_idx)(tmp_path)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        kit.load_dataset(tmp_path)


def test_no_set_or_two(tmp_path):
    with pytest.raises(ValueError, match="binary version"):
        kit.load_dataset(tmp_path)
    write_cifar(tmp_path / "a"), write_idx(tmp_path / "b")
    with pytest.raises(ValueError, match="Name the folder of one"):
        kit.load_dataset(tmp_path)


def passes(batches):
    return [
        np.concatenate([part.numpy() for part in column]) for column in zip(*batches, strict=True)
    ]


def test_plain_batches_are_the_normalised_set():
    mean, std = np.array([[0.5, 0.25, 0], [1, 0.5, 2]])
    images, labels = passes(kit.Batches(IMAGES, LABELS, 5, mean=mean, std=std))
    np.testing.assert_allclose(
        images, (IMAGES / 255 - mean[:, None, None]) / std[:, None, None], atol=1e-6
    )
    assert np.array_equal(labels, LABELS)


def test_each_image_is_one_crop_flip_and_cutout_of_its_own(rng):
    source = rng.integers(1, 256, (203, 2, 7, 9), np.uint8)
    make = functools.partial(
        kit.Batches,
        source,
        np.arange(203),
        50,
        std=1 / 255,
        shuffle=True,
        crop=2,
        flip=True,
        cutout=3,
    )
    batches, seen = make(), set()
    images, labels = passes(batches)
    assert len(set(labels)) == len(labels) == 200
    for image, label in zip(images, labels, strict=True):
        rows, columns = np.nonzero((image == 0).all(0))
        assert (len(rows), np.ptp(rows), np.ptp(columns)) == (9, 2, 2)
        padded = np.pad(source[label], ((0, 0), (2, 2), (2, 2)), "reflect")
        (draw,) = (
            (y, x, flip)
            for y, x, flip in np.ndindex(5, 5, 2)
            if (padded[:, y : y + 7, x : x + 9][..., :: 1 - 2 * flip] == image)[image > 0].all()
        )
        seen.add(draw)
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [5, 5, 2]
    assert np.array_equal(passes(make())[0], images)
    assert not any(np.array_equal(passes(other)[1], labels) for other in (batches, make(seed=1)))


@pytest.mark.parametrize(
    "changes",
    [
        {"crop": 32},
        {"size": 13, "shuffle": True},
        {"mean": (0, 0)},
        {"labels": LABELS[1:]},
        {"images": IMAGES[:, 0]},
    ],
)
def test_bad_batches(changes):
    with pytest.raises(ValueError):
        kit.Batches(**{"images": IMAGES, "labels": LABELS, "size": 4} | changes)
