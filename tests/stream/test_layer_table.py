"""The table of docs/layers.md holds."""

import re
from pathlib import Path

import jittor as jt
import pytest
from jittor import nn

import jt_stream as js
from tests.whole import Net

PAGE = (Path(__file__).parents[2] / "docs/layers.md").read_text()
ROWS = [line.split(" | ") for line in PAGE.splitlines() if line.startswith("| ")][2:]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0][2:])
def test_row(row):
    examples = re.findall("`(.*?)`", row[2])
    assert examples
    for example in examples:
        names = {"jt": jt, "nn": nn, "js": js}
        stream = js.Stream(Net(lambda _, x, e=example, n=names: eval(e, n | {"x": x})))
        if row[1] == "no":
            with pytest.raises(js.UnstreamableError, match=r"Cannot stream Net: (it|`)"):
                stream.plan((2, 4, 2001, 3003))
        else:
            phases = stream.plan((2, 4, 2001, 3003)).phases
            assert ("global" if phases > 1 else "yes") == row[1], example
