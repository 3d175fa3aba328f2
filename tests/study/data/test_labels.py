"""Tables of labels, and the splits made from them."""

import collections
import csv
import io
from pathlib import Path

import openpyxl
import PIL.Image
import pytest

import jt_stream as js
from jt_stream.study.data import splits
from jt_stream.study.data.files import result_names
from jt_stream.study.data.table import csv_line
from jt_stream.study.run.folder import Folder
from jt_stream.study.run.prepare import prepare
from jt_stream.study.tasks.catalogue import TASKS

CLEAN = "file,label,patient\na.png,tumour,p1\nbé 2.png,normal,p2\nsub/c.png,tumour,p1\n"


@pytest.fixture
def table(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "bé 2.png", "sub/c.png", *map(str, range(60))):
        (tmp_path / name).touch()

    def write(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write


def assign(labels, fold):
    return splits.assign(
        labels, splits.Splitting(fold, inner_split=False), TASKS[labels.task].strata
    )


def content(labels):
    return labels.classes, [(s.path.name, s.target, s.patient) for s in labels.slides]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", ";"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace("\n", "\r").replace(",", " , "), "utf-8"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        ("Study 7, final,\n,,\n" + CLEAN.replace("\n", ",,\n,,\n"), "utf-8"),
        (CLEAN.replace("file,label,patient", '"File Name","Class","Patient No."'), "utf-8"),
        (CLEAN.replace("c.png,tumour,p1", "c.png,Tumour,P1").replace("/", "\\"), "utf-8"),
        (CLEAN.replace("é", "e\u0301"), "utf-8"),
    ],
)
def test_as_spreadsheets_save_it(text, encoding, table):
    assert content(js.train.read_labels(table(text, encoding))) == (
        ("normal", "tumour"),
        [("a.png", (0, 1), "p1"), ("bé 2.png", (1, 0), "p2"), ("c.png", (0, 1), "p1")],
    )


@pytest.mark.parametrize(
    ("task", "cells", "classes", "targets"),
    [
        (None, ["10", "2", "2.0"], ("2", "10"), [(0, 1), (1, 0), (1, 0)]),
        (None, ["+", "-", "+"], ("+", "-"), [(1, 0), (0, 1), (1, 0)]),
        ("multilabel", ["b|A", "none", '"a, b"'], ("A", "b"), [(1, 1), (0, 0), (1, 1)]),
        ("regression", ['"1,5"', "-2", "1e3"], (), [(1.5,), (-2,), (1000,)]),
    ],
)
def test_tasks(task, cells, classes, targets, table):
    rows = "".join(f"{i},{cell}\n" for i, cell in enumerate(cells))
    labels = js.train.read_labels(table("file,grade\n" + rows), task, label_column="Grade")
    assert (labels.classes, [slide.target for slide in labels.slides]) == (classes, targets)


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        ("file,label\n0,0.5\n1,1\n", None, "row 2.*--task regression"),
        ("file,label\n0,a\n1,a;b\n", None, "row 3.*--task multilabel"),
        ("file;label\n0;1,234\n1;2\n", "regression", "row 2.*may mark thousands"),
        ("file,label\n0,high\n1,2\n", "regression", "row 2.*not a plain number"),
        ("file,label\n0,a\n1,A\n", None, "nothing to learn"),
        ("a.png,x\n", None, "needs a row of headings"),
        ("slide,image,label\n0,0,a\n", None, "'slide' and 'image' could both"),
        ('file,label,note\n0,a,"see\n1,b,\n', None, "Is a quote left open"),
        ("file,label,\n0,a, ductal\n1,b,\n", None, "row 2: has more cells"),
        ("file,label\n", None, "lists no images"),
    ],
)
def test_what_is_unclear_is_named(text, task, message, table):
    with pytest.raises(ValueError, match=message):
        js.train.read_labels(table(text), task)


def test_all_problems_come_at_once_with_their_rows(table, tmp_path):
    rows = "gone.png,a,p,train", "", "0,,p,train", "./0,b,q,val", "1,N/A,q,tset", "2,a,q,train,x"
    with pytest.raises(ValueError) as caught:
        prepare(
            table("\n".join(["file,label,patient,split", *rows])),
            Folder(tmp_path / "run"),
            False,
            {},
        )
    for words in (
        "row 2: there is no file",
        "row 4: has no label",
        "row 5: repeats ./0 from row 4",
        "row 6: has no label",
        "row 6: has the split 'tset'",
        "row 7: has more cells",
        "row 7: puts patient q in train, but row 5 puts them in validation",
        "2 is not a PNG",
    ):
        assert words in str(caught.value)
    assert not (tmp_path / "run").exists()


def test_folds_are_stratified_keep_patients_whole_and_never_overlap(table):
    rows = "".join(f"{i},{'ab'[i < 20]},p{i // 2}\n" for i in range(60))
    labels, times = (
        js.train.read_labels(table("file,label,patient\n" + rows)),
        collections.Counter(),
    )
    for fold in range(1, 6):
        sides = assign(labels, (fold, 5))
        held = [i for i, side in enumerate(sides) if side == "validation"]
        assert (sum(i < 20 for i in held), len(held)) == (4, 12) and sides[::2] == sides[1::2]
        times.update(held)
    assert times == collections.Counter(range(60))
    assert assign(labels, None) == assign(labels, (1, 5))


def test_a_regression_is_stratified_by_its_quantiles(table):
    labels = js.train.read_labels(
        table("file,label\n" + "".join(f"{i},{i}\n" for i in range(20))), "regression"
    )
    assert [i // 5 for i, side in enumerate(assign(labels, None)) if side == "validation"] == [
        0,
        1,
        2,
        3,
    ]


def test_a_given_split_is_kept_and_test_slides_stay_out_of_folds(table):
    text = "file,label,split\n0,a,Train\n1,b,train\n2,a,VAL\n3,b,val\n4,a,test\n"
    labels = js.train.read_labels(table(text))
    assert assign(labels, None) == ["train", "train", "validation", "validation", "test"]
    assert assign(labels, (2, 2))[4] == "test"
    with pytest.raises(ValueError, match="5 folds need"):
        assign(labels, (1, 5))
    with pytest.raises(ValueError, match="no training image has the label 'c'"):
        assign(js.train.read_labels(table(text + "5,c,val\n")), None)


def test_names_stay_text_in_a_spreadsheet():
    line = csv_line(["=1+1", "@a", "-1", -0.5, 'a,"b"'])
    assert next(csv.reader(io.StringIO(line))) == ["'=1+1", "'@a", "-1", "-0.5", 'a,"b"']


def test_a_full_stop_or_wide_letters_make_no_new_class(table):
    labels = js.train.read_labels(table("file,label\n0,pos\n1,\uff50\uff4f\uff53.\n2,neg"))
    assert labels.classes == ("neg", "pos") and labels.slides[1].target == (0, 1)


def test_a_workbook_reads_as_its_csv_does(table, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("slides")
    for row in ([None, "Study"], [], *(line.split(",") for line in CLEAN.splitlines())):
        sheet.append([None, *row])
    book.save(path := tmp_path / "labels.xlsx")
    assert content(js.train.read_labels(path)) == content(js.train.read_labels(table(CLEAN)))
    (tmp_path / "007.svs").touch()
    sheet.append([None, 7, "normal", 3.0])
    sheet["B7"].number_format = "000"
    book.copy_worksheet(sheet).append([None, "gone"])
    book.save(path)
    with pytest.raises(ValueError, match="'slides', 'slides Copy'"):
        js.train.read_labels(path)
    last = js.train.read_labels(path, sheet="Slides").slides[-1]
    assert (last.row, last.path.name, last.patient) == (7, "007.svs", "3")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"not a whole \.xlsx"):
        js.train.read_labels(path)


def test_ids_find_their_files(table, tmp_path):
    names = "s.1.svs", "s.1.xml", "s.10.SVS", "x/s.ome.tif", "m.mrxs", "m/1.dat", "._s.1.svs"
    for name in (*names, "two.svs", "x/two.ndpi"):
        (tmp_path / "wsi" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "wsi" / name).touch()
    text = "who,wsi,label\np,s.1,a\np,S.10,b\nq,s,a\nq,m,b\n"
    options = {"slides": tmp_path / "wsi", "file_column": "WSI", "patient_column": "who"}
    slides = js.train.read_labels(table(text), **options).slides
    assert [(s.path.name, s.patient) for s in slides] == [
        *(("s.1.svs", "p"), ("s.10.SVS", "p"), ("s.ome.tif", "q"), ("m.mrxs", "q"))
    ]
    with pytest.raises(ValueError, match=r"row 6: two could be .*two\.svs or .*two\.ndpi"):
        js.train.read_labels(table(text + "r,two,a"), **options)


def test_survival_and_mpp_columns(table):
    text = "file;OS months;Vital status;mpp\n0;1,5;Dead;0,25\n1;30;0:LIVING;\n"
    slides = js.train.read_labels(table(text), "survival").slides
    assert [(s.target, s.mpp) for s in slides] == [((1.5, 1), 0.25), ((30, 0), None)]
    with pytest.raises(ValueError) as caught:
        js.train.read_labels(table(text + "2;-1;2;20x\n3;;1;0\n"), "survival")
    for words in ("time -1", "event '2'", "mpp '20x'", "5: has no time", "5: has an mpp"):
        assert words in str(caught.value)
    with pytest.raises(ValueError, match="one named event"):
        js.train.read_labels(table("file,time,censorship\n0,1,1\n"), "survival")
    with pytest.raises(ValueError, match="1 may mean censored"):
        js.train.read_labels(table(text), "survival", event_column="censorship")


def test_the_mpp_column_serves_files_that_state_none(tmp_path):
    for i in range(4):
        PIL.Image.new("RGB", (200, 160), i).save(tmp_path / f"{i}.png")
    (tmp_path / "t.csv").write_text("file,label,mpp\n0,a,0.5\n1,b,1\n2,a,2\n3,b,1")
    (run,) = prepare(tmp_path / "t.csv", Folder(tmp_path / "run"), False, {"mpp": 2}).runs
    assert [header.shape[2] for header in run.infos.values()] == [50, 100, 200, 100]


def test_results_never_share_a_name():
    paths = "a/x.svs", "b/x.svs", "b/X.tif", "a_x_svs.png", "y.nii.gz", "b/x.svs"
    names = result_names(list(map(Path, paths)))
    assert len({name.casefold() for name in names}) == 6 and names[4] == "y"


def test_an_id_in_a_folder_of_its_name_and_as_its_mask(table, tmp_path):
    (tmp_path / "t").mkdir()
    for name in ("t/t.svs", "u.svs", "u.geojson"):
        (tmp_path / name).touch()
    first, second = js.train.read_labels(table("file,label,mask\nt,a,\nu,b,u")).slides
    assert (first.path.name, second.path.name, second.mask.name) == ("t.svs", "u.svs", "u.geojson")
