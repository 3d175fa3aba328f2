"""Reads CIFAR-10, CIFAR-100 and IDX files, as they are distributed."""

from __future__ import annotations

import gzip
import math
import os
import re
import struct
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The most that one file may unpack to. All of EMNIST takes 0.6 GB.
MAX_BYTES = 4 * 10**9
CIFAR_SHAPE = 3, 32, 32
#: The training files, the test files, and the label bytes before each image, the class last.
CIFAR = {
    "cifar-10": ([f"data_batch_{n}.bin" for n in range(1, 6)], ["test_batch.bin"], 1),
    "cifar-100": (["train.bin"], ["test.bin"], 2),
}
IDX_NAME = re.compile(r"(.*)(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")
DOWNLOADS = {
    "cifar-10": (
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "cifar-100": (
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-100-binary.tar.gz": (
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
            )
        },
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}


class Part(NamedTuple):
    """The training or the test split of a data set."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int32]


@dataclass(frozen=True)
class DataSet:
    """A data set of (N, C, H, W) images. `mean` and `std` are of the training images over 255."""

    name: str
    classes: int
    train: Part
    test: Part
    mean: tuple[float, ...]
    std: tuple[float, ...]


def load_dataset(folder: str | os.PathLike[str], download: str | None = None) -> DataSet:
    """Load CIFAR-10, CIFAR-100 or IDX files, packed or not, from a folder or its subfolders.

    `download` names a data set to fetch into the folder unless its files are there: "cifar-10",
    "cifar-100" or "fashion-mnist".
    """
    folder = Path(folder)
    if download is not None:
        _download(download.lower(), folder)
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    found = _detect(folder)
    if download is not None:
        key = (download.lower() if download.lower() in CIFAR else "idx"), folder
        found = {key: found[key]}
    if len(found) != 1:
        places = " and ".join(f"{kind} in {place}" for kind, place in found)
        raise ValueError(
            f"{folder} holds {places}. Name the folder of one."
            if found
            else f"{folder} has no IDX files, and no CIFAR in its binary version. The Python "
            "version is pickled, and is not read."
        )
    (((name, place), files),) = found.items()
    train, test = _idx(place, files) if name == "idx" else _cifar(name, place, files)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(f"the training and test images in {place} differ in shape")
    highest = int(max(train.labels.max(), test.labels.max()))
    classes = int(name.removeprefix("cifar-")) if name in CIFAR else highest + 1
    return DataSet(name, classes, train, test, *_statistics(train.images))


def _download(name: str, folder: Path) -> None:
    import pooch

    if name not in DOWNLOADS:
        raise ValueError(f"download must be one of {', '.join(DOWNLOADS)}, not {name!r}")
    site, checksums = DOWNLOADS[name]
    for file, checksum in checksums.items():
        if not (folder / file).exists():
            pooch.retrieve(site + file, checksum, file, folder)
        elif not pooch.hashes.hash_matches(folder / file, checksum):  # pooch would replace it
            raise ValueError(
                f"{folder / file} is not the published file of {name}. "
                "Download into another folder."
            )


def _detect(folder: Path) -> dict[tuple[str, Path], dict[str, Path]]:
    """Find the data sets in a folder, as {(kind, place): {role of a file: its path}}."""
    found: dict[tuple[str, Path], dict[str, Path]] = defaultdict(dict)
    for path in filter(Path.is_file, sorted([*folder.glob("*"), *folder.glob("*/*")])):
        name = path.name.lower()
        if (match := IDX_NAME.fullmatch(name)) and name[0] != ".":
            part = f"{'train' if match[2] == 'train' else 'test'} {match[3]}"
            home = path.parent.parent if path.parent.name.lower() == name else path.parent
            found["idx", home / match[1]][part] = path
        for kind, (train, test, _) in CIFAR.items():
            if name in (*train, *test, f"{kind}-binary.tar.gz"):
                found[kind, folder][name] = path
    return found


def _damaged(path: Any, cause: Any) -> ValueError:
    return ValueError(f"{path} is damaged or incomplete ({cause}). Download it again.")


def _idx(place: Path, files: Mapping[str, Path]) -> Iterator[Part]:
    for part in ("train", "test"):
        for content in ("images", "labels"):
            if f"{part} {content}" not in files:
                raise FileNotFoundError(f"{place} has no IDX file of the {part} {content}")
        images = _read_idx(files[f"{part} images"], 3)
        labels = _read_idx(files[f"{part} labels"], 1)
        if len(images) != len(labels):
            raise ValueError(f"{place} has {len(images)} {part} images and {len(labels)} labels")
        yield Part(images[:, None], labels.astype(np.int32))


def _read_idx(path: Path, ndim: int) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as raw:
            # Recognise gzip by its content, since browsers unpack such files and leave the name.
            file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            magic, *shape = struct.unpack(f">{ndim + 1}I", file.read(4 * ndim + 4))
            if magic != 0x800 + ndim:
                raise ValueError(f"{path} is not an IDX file of bytes with {ndim} axes")
            if not 0 < (size := math.prod(shape)) <= MAX_BYTES:
                raise ValueError(f"{path} claims {size:,} bytes. The limit is {MAX_BYTES:,}.")
            content = file.read(size + 1)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise _damaged(path, error) from error
    if len(content) != size:
        raise _damaged(path, f"it does not have the {size:,} bytes that its header states")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


def _cifar(name: str, place: Path, files: Mapping[str, Path]) -> Iterator[Part]:
    *parts, lead = CIFAR[name]
    wanted = {file for part in CIFAR[name][:2] for file in part}
    contents = {file: files[file].read_bytes() for file in wanted & files.keys()}
    if (archive := files.get(f"{name}-binary.tar.gz")) and contents.keys() != wanted:
        contents = _unpack(archive, wanted)
    for missing in sorted(wanted - contents.keys()):
        raise FileNotFoundError(f"{name} in {place} lacks {missing}")
    record, classes = lead + math.prod(CIFAR_SHAPE), int(name.removeprefix("cifar-"))
    for file, content in contents.items():
        if not content or len(content) % record or max(content[lead - 1 :: record]) >= classes:
            raise _damaged(files.get(file, archive), f"it is not whole records of {name}")
    for part in parts:
        joined = b"".join(contents[file] for file in part)
        rows = np.frombuffer(joined, np.uint8).reshape(-1, record)
        images = np.ascontiguousarray(rows[:, lead:]).reshape(-1, *CIFAR_SHAPE)
        yield Part(images, rows[:, lead - 1].astype(np.int32))


def _unpack(path: Path, wanted: set[str]) -> dict[str, bytes]:
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = member.name.rpartition("/")[2]
                if name in wanted and member.isfile() and member.size <= MAX_BYTES:
                    contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise _damaged(path, error) from error
    return contents


def _statistics(images: NDArray[np.uint8]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and standard deviation of each channel, from its histogram."""
    counts = np.zeros((images.shape[1], 256))
    for start in range(0, len(images), 1024):
        channels = images[start : start + 1024].swapaxes(0, 1)
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in channels]
    shares, values = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
    mean = shares @ values
    std = np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1))
    return tuple(mean.tolist()), tuple(np.where(std > 1e-9, std, 1).tolist())
