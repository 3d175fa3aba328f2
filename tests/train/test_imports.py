"""Imports inside `train/` run one way, between its folders and between its modules."""

import graphlib
from pathlib import Path

import jt_stream as js
from tests.test_layout import imported

ROOT = Path(js.__file__).parent / "train"
MAY_IMPORT = {"kit": set(), "data": set(), "tasks": {"data"}, "run": {"data", "kit", "tasks"}}
MODULES = {(path.parent.name, path.stem): path for path in ROOT.glob("*/*.py")}
USES = {
    module: {tuple(name.split(".")[2:4]) for name in imported(path)} & MODULES.keys()
    for module, path in MODULES.items()
}


def test_folders_import_downwards():
    for (folder, name), used in USES.items():
        assert {other for other, _ in used} <= MAY_IMPORT[folder] | {folder}, name


def test_modules_form_no_circle():
    assert ("run", "trainer") in USES["run", "study"]
    graphlib.TopologicalSorter(USES).prepare()
