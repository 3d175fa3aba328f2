"""Fashion-MNIST (Zalando Research, MIT licence), for the examples."""

import gzip
from pathlib import Path

import numpy as np


def parse_and_load(parser):
    """The options, then (images, labels) for training and for testing."""
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of the four .gz files; by default that of Debian's dataset-fashion-mnist",
    )
    options = parser.parse_args()

    def read(name, header):
        try:
            content = gzip.decompress((options.data / f"{name}-ubyte.gz").read_bytes())
        except (OSError, EOFError) as error:
            parser.error(f"{error}. Install dataset-fashion-mnist, or pass --data.")
        return np.frombuffer(content, np.uint8, offset=header)

    parts = (
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    )
    return options, *parts
