"""Fashion-MNIST (Zalando Research, MIT licence), for the examples."""

import jt_stream as js


def parse_and_load(parser):
    """Return the parsed options, then (images, labels) for training and for testing."""
    parser.add_argument(
        "--data",
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of the four IDX files; by default that of Debian's dataset-fashion-mnist",
    )
    options = parser.parse_args()
    try:
        data = js.train.load_dataset(options.data)
    except (OSError, ValueError) as error:
        parser.error(f"{error}. Install dataset-fashion-mnist, or pass --data.")
    return options, *((images[:, 0], labels) for images, labels in (data.train, data.test))
