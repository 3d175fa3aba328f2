"""Reads the cells of an Excel workbook as text, through openpyxl."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

#: Limits on a workbook. Its XML is about ten times as long as the same table in CSV.
MAX_UNPACKED, MAX_CELLS = 200_000_000, 20_000_000
#: The text of a formula whose value was never computed.
UNSAVED = "#UNSAVED!"


class Sheet(NamedTuple):
    rows: Iterable[list[str]]
    #: The numbers of the rows that are hidden, from 1.
    hidden: Collection[int] = ()


def read_sheets(path: Path, name: str | None) -> dict[str, Sheet]:
    """Read the sheet of the given name, or else every visible sheet."""
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise OverflowError
            has_index = "xl/workbook.xml" in archive.namelist()
            index = archive.read("xl/workbook.xml") if has_index else b""
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it does not keep
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if name:
                chosen = [s for s in book.worksheets if s.title.casefold() == name.casefold()]
            chosen.sort(key=lambda sheet: sheet is not book.active)
            # A library that computes no formula asks for that, and may save each value as 0.
            sheets = {
                sheet.title: _sheet(sheet, b'fullCalcOnLoad="1"' in index) for sheet in chosen
            }
    except OverflowError:
        raise ValueError(
            f"{path} is too large a workbook, with more than {MAX_UNPACKED:,} bytes unpacked or "
            f"{MAX_CELLS:,} cells. Save the one sheet as CSV."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged file fails in any number of ways
        raise ValueError(
            f"{path} is not a whole .xlsx workbook ({error}). Save it again as .xlsx or CSV."
        ) from error
    if name and not sheets:
        raise ValueError(f"{path} has no sheet {name!r}. It has: {', '.join(book.sheetnames)}")
    return sheets


def _sheet(sheet: Any, is_uncomputed: bool) -> Sheet:
    """Read a sheet, with the hidden rows, formulas and merged cells that openpyxl skips."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    rows, hidden, number = _rows(sheet), set(), 0

    def put(row: int, column: int, text: str) -> None:
        cells = rows[row - 1]
        cells += [""] * (column - len(cells))
        cells[column - 1] = text

    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}row"):
                number = int(float(element.get("r", number + 1)))
                hidden |= {number} if element.get("hidden") in ("1", "true") else set()
                for place, cell in enumerate(element, 1):
                    if _is_unsaved(cell, is_uncomputed):
                        at = coordinate_to_tuple(cell.attrib["r"])[1] if cell.get("r") else place
                        put(number, at, UNSAVED)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                left, top, _, bottom = range_boundaries(element.attrib["ref"])
                text = "".join(rows[top - 1][left - 1 : left]) if top <= len(rows) else ""
                for row in range(top + 1, min(bottom, len(rows)) + 1) if text else ():
                    if any(rows[row - 1]):
                        put(row, left, text)
    return Sheet(rows, hidden)


def _is_unsaved(cell: Any, is_uncomputed: bool) -> bool:
    if cell.find("{*}f") is None:
        return False
    value = cell.findtext("{*}v")
    return (not value and cell.get("t") != "str") or (is_uncomputed and value == "0")


def _rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # many programs state them wrongly
    rows, cells = [], 0
    for row in sheet.iter_rows():
        rows.append(list(map(_text, row)))
        if (cells := cells + len(row) + 1) > MAX_CELLS:
            raise OverflowError
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format):  # an id shown as 007
        return str(value).zfill(len(cell.number_format))
    if type(value) in (int, float) and re.fullmatch(r"0\.0+", cell.number_format):  # or as 1.10
        shown = f"{value:.{len(cell.number_format) - 2}f}"
        return shown if float(shown) == value else str(value)
    # Other escapes look like the coordinates in a tile's name, and stay.
    return re.sub("(_x000[AD]_\n?)+", "\n", "" if value is None else str(value))
