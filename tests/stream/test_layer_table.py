"""The table of docs/layers.md holds: its examples give stock Jittor's values, or are refused."""

import re
from pathlib import Path

import jittor as jt
import numpy as np
import pytest
from jittor import nn

import jt_stream as js
from jt_stream.intercept.nests import leaves
from tests.compare import TOLERANCE, assert_close, to_array, to_var
from tests.whole import Net

PAGE = (Path(__file__).parents[2] / "docs/layers.md").read_text().partition("\n## ")[0]
ROWS = [line.split(" | ") for line in PAGE.splitlines() if line.startswith("| ")][2:]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0][2:])
def test_row(row):
    examples = re.findall("`(.*?)`", row[2])
    assert examples
    for example in examples:
        check(example, row[1])


def check(example, streams):
    def execute(_, x):
        jt.set_global_seed(0)  # the example builds its layer anew in each call
        return eval(example, {"jt": jt, "nn": nn, "js": js, "x": x})

    module = Net(execute)
    if streams == "no":
        with pytest.raises(js.UnstreamableError, match=r"Cannot stream Net: (it|`)"):
            js.Stream(module).plan((2, 4, 2001, 3003))
        return
    plan = js.Stream(module).plan((2, 4, 2001, 3003))
    assert ("global" if plan.phases > 1 else "yes") == streams and min(plan.tiles) > 1, example
    image = to_var(np.random.default_rng(0).normal(size=(2, 4, 21, 30)), "float32")
    # Dropout draws other numbers than Jittor's, so it can only be compared with itself.
    whole = js.Stream(module, 99) if example.startswith("nn.Dropout(") else module
    with jt.no_grad(), jt.flag_scope(no_fuse=1):
        got, want = (
            list(map(to_array, leaves(run(image)))) for run in (js.Stream(module, 8), whole)
        )
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, TOLERANCE["float32"], example)
