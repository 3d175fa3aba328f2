"""Reads tables as spreadsheets save them, and writes CSV that spreadsheets can safely open."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

from .cells import NUMBER, as_number, heading_key
from .columns import settle_columns
from .workbook import Sheet, read_sheets

MAX_BYTES = 100_000_000
SEPARATORS = ",;\t|"
#: The header may lie under a title, this far down.
HEADER_ROWS = 30
MOST_LISTED = 200
#: How a .xlsx workbook starts, and how one that is older or has a password does.
ZIP, COMPOUND_FILE = b"PK\3\4", b"\xd0\xcf\x11\xe0"
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
Records = Iterator[tuple[int, list[str]]]


class Row(NamedTuple):
    #: The row's number as a spreadsheet counts it.
    number: int
    cells: dict[str, str]
    #: The cells beyond the header's last column.
    surplus: list[str]


class TableOptions(NamedTuple):
    """The user's settings for decoding a table's file."""

    encoding: str | None = None
    sheet: str | None = None
    #: What to do with a workbook's hidden rows: "use" or "skip".
    hidden_rows: str | None = None


class Problems:
    """Collects what is wrong with a table by row, so that all of it is reported at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Advice on encodings, which ends each message about a table that is not in Unicode.
        self.advice = ""
        #: What messages call a row that has no number of the user's, such as a dataset's case.
        self.names: dict[int, str] = {}
        self._found: list[tuple[int, str]] = []

    def add(self, row: int, problem: str) -> None:
        self._found.append((row, problem))

    @contextlib.contextmanager
    def noting(self, row: int) -> Iterator[None]:
        """Record an error that is raised inside as a problem of the row."""
        try:
            yield
        except (OSError, ValueError) as error:
            self.add(row, str(error))

    def report(self) -> None:
        if not self._found:
            return
        found = sorted(self._found)[:MOST_LISTED]
        lines = [f"  {self.names.get(row, f'row {row}')}: {problem}" for row, problem in found]
        more = ["  ..."] * (len(self._found) > MOST_LISTED)
        raise ValueError(
            "\n".join([f"{self.path} has {len(self._found)} problem(s):", *lines, *more])
            + self.advice
        )


def is_table(path: Path) -> bool:
    """Tell a table from an image by its extension, for commands that take both."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _tidied(records: Iterable[Sequence[str]]) -> Records:
    for number, record in enumerate(records, 1):
        cells = (unicodedata.normalize("NFC", cell) for cell in record)
        yield number, [cell.strip(" \t\r\n\xa0\u200b\ufeff\x1a") for cell in cells]


def _records(path: Path, text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        yield from reader
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
        ) from error


def _decoded(content: bytes, encoding: str | None, problems: Problems) -> str:
    if encoding:
        try:
            return content.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(
                f"{problems.path} cannot be read as {encoding} ({error}). Pass another --encoding."
            ) from error
    found = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    if content and (
        not str(found.original_encoding).startswith("utf") or "\0" in str(found.unicode_markup)
    ):
        problems.advice = (
            f"\nThe table was read as {found.original_encoding}. If it is in another encoding, "
            "pass --encoding, such as gbk, shift_jis, cp1251 or utf-16-le."
        )
    return found.unicode_markup or ""


def _candidate_tables(
    options: TableOptions, problems: Problems
) -> tuple[dict[str, Sheet], str, bool]:
    """Return the records by sheet or by separator, the file's start, and whether it has sheets."""
    if (path := problems.path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that a table may have")
    content = path.read_bytes()
    if content.startswith(COMPOUND_FILE) or path.suffix.lower() == ".ods":
        raise ValueError(
            f"{path} is an .xls or .ods workbook, or has a password. Save it as plain .xlsx or CSV."
        )
    if content.startswith(ZIP):
        sheets = read_sheets(path, options.sheet)
        first = next((row for sheet in sheets.values() for row in sheet.rows if any(row)), [])
        return sheets, ",".join(first), True
    text = _decoded(content, options.encoding, problems)
    return (
        {separator: Sheet(_records(path, text, separator)) for separator in SEPARATORS},
        text.strip(),
        False,
    )


def read_table(
    columns: Mapping[str, Sequence[str]],
    required: Sequence[str],
    options: TableOptions,
    problems: Problems,
) -> list[Row]:
    """Return the rows that are not empty. `columns` has the headings that each may go by."""
    if options.hidden_rows not in (None, "use", "skip"):
        raise ValueError(f"hidden_rows must be use or skip, not {options.hidden_rows!r}")
    path, (readings, start, is_workbook), tables = (
        problems.path,
        _candidate_tables(options, problems),
        {},
    )
    for name, reading in readings.items():
        if heading := _heading(records := _tidied(reading.rows), columns, required):
            tables[name] = (*heading, _shown(path, records, reading.hidden, options.hidden_rows))
    if is_workbook and len(tables) > 1:
        raise ValueError(
            f"{path} has images on the sheets {', '.join(map(repr, tables))}. Name one with "
            "--sheet, or hide the others."
        )
    if tables:
        return _rows(path, required, *next(iter(tables.values())))
    wanted = " and ".join(f"one named {' or '.join(columns[name][:4])}" for name in required)
    flags = " or ".join(f"--{name}-column" for name in required)
    raise ValueError(
        f"{path} needs a row of headings with {wanted}. Rename its columns, or name them with "
        f"{flags}. It starts: {start[:60]!r}"
    )


def _shown(path: Path, records: Records, hidden: Collection[int], choice: str | None) -> Records:
    for number, record in records:
        if number in hidden and any(record) and not choice:
            raise ValueError(
                f"{path} has rows that are hidden or filtered out, from row {number}. Pass "
                "--hidden-rows skip to leave them out, or --hidden-rows use."
            )
        if number not in hidden or choice == "use":
            yield number, record


def _heading(
    records: Records, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> tuple[list[str], dict[str, list[int]]] | None:
    """Find the row of headings and each column in it. A label headed "mask" is not the mask."""
    with contextlib.suppress(ValueError):  # quotes make no sense under the wrong separator
        for _, header in itertools.islice(records, HEADER_ROWS):
            names, found = list(map(heading_key, header)), {}
            for name in dict.fromkeys([*required, *columns]):
                found[name] = places = _places(names, list(map(heading_key, columns[name])))
                if name == "label":
                    names = ["" if i in places else text for i, text in enumerate(names)]
            if all(found[name] for name in required):
                return header, found
    return None


def _places(names: Sequence[str], headings: Sequence[str]) -> list[int]:
    wanted = headings[:1] if headings[0] in names else headings
    return [place for place, name in enumerate(names) if name and name in wanted]


def _rows(
    path: Path,
    named: Sequence[str],
    header: Sequence[str],
    found: Mapping[str, list[int]],
    records: Iterable[tuple[int, list[str]]],
) -> list[Row]:
    filled = {number: record for number, record in records if any(record) and record != header}
    places = settle_columns(path, header, found, list(filled.values()), named)
    rows, width = [], max(place for place, heading in enumerate(header) if heading) + 1
    for number, record in filled.items():
        padded = record + [""] * len(header)
        cells = {name: padded[place] for name, place in places.items()}
        rows.append(Row(number, cells, list(filter(None, record[width:]))))
    return rows


def csv_line(cells: Iterable[Any]) -> str:
    """Format one row. Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def harmless(cell: Any) -> Any:
        if isinstance(cell, float):
            return "" if cell != cell else f"{cell:.7g}"
        risky = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell)
        return f"'{cell}" if risky and not re.fullmatch(r"[+-][\d.]+", cell) else cell

    line = io.StringIO()
    csv.writer(line).writerow(map(harmless, cells))
    return line.getvalue()


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format rows as CSV, with a heading for each key that any row has."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    return "".join(map(csv_line, [names, *(map(row.get, names) for row in rows)]))


def numbers_in(rows: Sequence[Row], column: str, problems: Problems) -> dict[int, float]:
    """Parse a column's numbers, by row. A comma is decimal, unless it may mark thousands."""
    texts = {row.number: row.cells[column].replace("\u2212", "-") for row in rows}
    commas = [text for text in texts.values() if "," in text]
    points = any("." in text for text in texts.values())
    grouped = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for text in commas)
    numbers = {}
    for row, text in texts.items():
        if not NUMBER.fullmatch(text) or not math.isfinite(as_number(text)):
            problems.add(row, f"the {column} {text!r} is not a plain number")
        elif "," in text and (points or grouped):
            problems.add(
                row, f"the comma in {text!r} may mark thousands; write it with a point or none"
            )
        else:
            numbers[row] = as_number(text)
    return numbers
