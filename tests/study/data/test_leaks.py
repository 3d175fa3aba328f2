"""Whatever a table says of patients and splits is used, or refused until a flag settles it."""

import shutil

import numpy as np
import openpyxl
import PIL.Image
import pytest

import jt_stream as js
from jt_stream.study.data import fingerprints
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare


@pytest.fixture
def folder(tmp_path, rng):
    for i in range(20):
        PIL.Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(tmp_path / f"{i}.png")
    return tmp_path


def table(folder, encoding="utf-8", **columns):
    """Write a table with these columns, and one slide for each row."""
    count = len(next(iter(columns.values())))
    columns = {"file": range(count), "label": "ab" * 10} | columns
    rows = [columns, *zip(*columns.values(), strict=False)]
    (folder / "t.csv").write_text("\n".join(",".join(map(str, row)) for row in rows), encoding)
    return folder / "t.csv"


def patients(path, **settings):
    return [slide.patient for slide in js.train.read_labels(path, **settings).slides]


def sides(path, **settings):
    runs = prepare(path, Folder(path.parent / "run"), False, settings).runs
    return [[side for _, side in run.divided] for run in runs]


@pytest.mark.parametrize(
    "heading", ["case_submitter_id", "participant_id", "bcr_patient_barcode", "Donor ID"]
)
def test_usual_headings_for_patients(heading, folder):
    assert patients(table(folder, **{heading: "ppq"}, patient_age="123")) == ["p", "p", "q"]


def test_two_names_for_the_same_patients_leave_no_doubt(folder):
    assert patients(table(folder, case_id="xxy", case_submitter_id="ppq")) == ["p", "p", "q"]
    with pytest.raises(ValueError, match="could both be the patient"):
        patients(table(folder, case_id="xyy", case_submitter_id="ppq"))


@pytest.mark.parametrize("heading", ["partition", "fold", "dataset", "phase", "Gruppe"])
def test_a_split_is_known_by_its_cells(heading, folder):
    path = table(folder, **{heading: ["Train", "train", "val", "test"]})
    assert sides(path) == [["train", "train", "validation", "test"]]


@pytest.mark.parametrize(
    ("name", "heading", "cells"),
    [
        ("split", "fold", "0101"),
        ("split", "is_test", "0001"),
        ("split", "dataset", ["internal", "internal", "internal", "external test"]),
        ("patient", "anonymised subject key", "ppqr"),
        ("split", "phase", ["imagesTr", "imagesTr", "imagesTr", "imagesTs"]),
        ("split", "Menge", ["TrainSet", "TrainSet", "TrainSet", "TestSet"]),
        ("patient", "donor", ["living", "living", "deceased", "living"]),
        ("patient", "PID", "ppqr"),
        ("mask", "tissue_mask", ["0.png"] * 4),
        ("mpp", "scan mpp", "1111"),
    ],
)
def test_a_column_in_doubt_waits_for_a_flag(name, heading, cells, folder):
    path = table(folder, **{heading: cells})
    with pytest.raises(ValueError, match=f"{heading!r} may be the {name}.*--{name}-column none"):
        patients(path)
    assert patients(path, **{f"{name}_column": "none"}) == [None] * 4


def test_a_case_may_be_one_of_several_of_a_patient(folder):
    with pytest.raises(ValueError, match="'PID' may be the patient"):
        patients(path := table(folder, case_no="123", PID="ppq"))
    assert patients(path, patient_column="PID") == ["p", "p", "q"]
    for name in (names := ["TCGA-A1-A0SB-01Z", "TCGA-A1-A0SB-02Z"]):
        (folder / f"{name}.svs").touch()
    with pytest.raises(ValueError, match="row 3: has a file with the barcode of row 2's"):
        patients(table(folder, file=names, case_no="12"))


def test_columns_that_cannot_leak_are_passed_over(folder):
    others = {"phase": ["arterial", "venous"], "dataset": ["TCGA"] * 2, "patient sex": "ff"}
    assert patients(table(folder, **others, qc=["valid", "invalid"])) == [None] * 2


def test_barcodes_and_leading_zeros(folder):
    names = "TCGA-A1-A0SB-01Z-00-DX1", "TCGA-A1-A0SB-11A-01-TS1", "sub-07_ses-2", "plain"
    for name in names:
        (folder / f"{name}.svs").touch()
    want = ["tcga-a1-a0sb"] * 2
    assert patients(table(folder, file=names)) == [*want, "sub-07", None]
    assert patients(table(folder, patient=names[:2])) == want
    for pair in (("007", "7"), ("P-01", "p1")):
        with pytest.raises(ValueError, match=f"row 3: has the patient {pair[1]}, and row 2"):
            patients(table(folder, patient=pair))
    assert len(set(patients(table(folder, patient=("70", "7", "1-11", "11-1"))))) == 4


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_of_a_slide_is_refused(split, folder):
    shutil.copy(folder / "0.png", folder / "3.png")
    with pytest.raises(ValueError, match="row 5: has 3, a copy of 0 in row 2"):
        sides(table(folder, split=["train", "train", "val", split]))


@pytest.mark.parametrize("name", ["\u22655", "\u03b1", "grade \u2162", "\u80bf\u7624"])
def test_utf_8_is_never_garbled(name, folder):
    assert name in js.train.read_labels(table(folder, label=[name, "x"])).classes


def test_another_encoding_is_named_in_messages(folder):
    path = table(folder, "gbk", label=["\u80bf\u7624", "x"])
    assert "\u80bf\u7624" in js.train.read_labels(path, encoding="gbk").classes
    for columns in ({"file": ["\u80bf", 1]}, {"fold": ["\u80bf", 1]}):
        with pytest.raises(ValueError, match=r"read as windows-1252.*--encoding"):
            js.train.read_labels(table(folder, "gbk", **columns))


@pytest.fixture
def sheet():
    sheet = openpyxl.Workbook().active
    for row in (
        ("file", "label", "patient"),
        *((f"{i}.png", "ab"[i % 2], i // 2) for i in range(4)),
    ):
        sheet.append(row)
    return sheet


def saved(sheet, folder):
    sheet.parent.save(folder / "t.xlsx")
    return folder / "t.xlsx"


@pytest.mark.parametrize("heading", ["patient", "split", "phase"])
def test_formulas_without_values_are_refused(heading, sheet, folder):
    sheet["C1"] = heading
    for row in range(2, 6):
        sheet[f"C{row}"] = f"=LEFT(A{row},2)"
    with pytest.raises(ValueError, match=f"the column '{heading}' (has formulas|may be)"):
        patients(saved(sheet, folder))


def test_hidden_rows_merged_cells_and_escapes(sheet, folder):
    sheet.merge_cells("C2:C4")
    sheet["B2"], sheet.row_dimensions[5].hidden = "a_x000D_\n", True
    (folder / "t_x0012_y.png").touch()
    sheet["A3"] = "t_x0012_y.png"
    with pytest.raises(ValueError, match=r"hidden or filtered out, from row 5.*--hidden-rows"):
        patients(path := saved(sheet, folder))
    assert patients(path, hidden_rows="use") == ["0", "0", "0", "1"]
    labels = js.train.read_labels(path, hidden_rows="skip")
    assert (len(labels.slides), labels.classes) == (3, ("a", "b"))


def test_held_out_slides_neither_train_nor_validate(folder):
    folds = np.array(sides(table(folder, patient=np.arange(20) // 2), folds=5))
    assert ((folds == "held-out").sum(0) == 1).all() and (folds[:, ::2] == folds[:, 1::2]).all()
    assert ((folds == "validation").sum(1) >= 2).all()
    with pytest.raises(ValueError, match="--no-inner-split"):
        sides(table(folder, patient=range(4)), folds=2)


def test_the_split_follows_the_seed(folder):
    path = table(folder, patient=range(20))
    assert len({tuple(sides(path, seed=seed)[0]) for seed in range(3)}) == 3
    assert sides(path, seed=1, split_seed=0) == sides(path)


def test_a_fingerprint_covers_every_byte(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprints, "RECENT", 0)
    array = np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", np.uint8, (6100, 6100))
    watched, sample = fingerprints.WatchedFile(path), fingerprints.quick_fingerprint(path)
    array[20, 7] = 1
    array.flush()
    assert fingerprints.quick_fingerprint(path) == sample
    with pytest.raises(ValueError, match="was replaced during the run"):
        watched.require_unchanged()
