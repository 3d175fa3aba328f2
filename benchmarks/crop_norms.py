"""What a U-Net that learns from crops scores on whole scans, with each kind of norm."""

import tempfile
from pathlib import Path

import report
from dice import HIPPOCAMPUS, figures, ours

FLAGS = "--crop", "16x24x16", "--epochs", "10", "--epoch-steps", "60"
#: A network of the user's own keeps its InstanceNorm, and has the layout that these crops get.
OWN = """import jt_stream as js

def net():
    return js.models.unet3d(num_classes=3, strides=[2, 2], width=16)
"""
TITLES = "norm", "Dice", "worst image", "by class"


def main():
    options, rows = report.parser(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        (own := Path(folder, "own.py")).write_text(OWN)
        kinds = {
            "InstanceNorm": ("--model", f"{own}:net"),
            "BatchNorm, live to the end": ("--live-epochs", "10"),
            "BatchNorm, frozen halfway (the default)": (),
        }
        for number, (kind, flags) in enumerate(kinds.items()):
            _, _, *scored = ours(HIPPOCAMPUS, Path(folder, str(number)), *FLAGS, *flags)
            rows.append([kind, *figures(*scored)])
    print(text := f"{report.header()}\n\n{report.table(TITLES, rows)}")
    if options.write:
        report.publish("crop_norms", text)


if __name__ == "__main__":
    main()
