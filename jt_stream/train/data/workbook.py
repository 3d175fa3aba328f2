"""The cells of an Excel workbook as text, through openpyxl."""

from __future__ import annotations

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

#: Of its XML, which is about ten times as long as the same table in CSV.
MAX_UNPACKED, MAX_CELLS = 200_000_000, 20_000_000


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet, from the one that was open when the file was saved."""
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
                raise OverflowError
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it does not keep
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            shown.sort(key=lambda sheet: sheet is not book.active)
            return {sheet.title: _rows(sheet) for sheet in shown}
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
    return "" if value is None else str(value)
