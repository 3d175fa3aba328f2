"""Tables as spreadsheets save them, and as they can safely open them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from .workbook import read_sheets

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


class Problems:
    """What is wrong with a table, by row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._found: list[tuple[int, str]] = []

    def add(self, row: int, problem: str) -> None:
        self._found.append((row, problem))

    @contextlib.contextmanager
    def noting(self, row: int) -> Iterator[None]:
        """An error inside becomes a problem of the row."""
        try:
            yield
        except (OSError, ValueError) as error:
            self.add(row, str(error))

    def report(self) -> None:
        if not self._found:
            return
        lines = [f"  row {row}: {problem}" for row, problem in sorted(self._found)[:MOST_LISTED]]
        more = ["  ..."] * (len(self._found) > MOST_LISTED)
        raise ValueError(
            "\n".join([f"{self.path} has {len(self._found)} problem(s):", *lines, *more])
        )


def is_table(path: Path) -> bool:
    """By its name, for commands that take slides too."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def plain(name: str) -> str:
    """A heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _tidied(records: Iterable[Sequence[str]]) -> Records:
    for number, record in enumerate(records, 1):
        cells = (unicodedata.normalize("NFC", cell) for cell in record)
        yield number, [cell.strip(" \t\n\xa0\u200b\ufeff\x1a") for cell in cells]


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


def _readings(path: Path) -> tuple[dict[str, Iterable[list[str]]], str, bool]:
    """The records of each sheet or under each separator, how the file starts, and which it is."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that a table may have")
    content = path.read_bytes()
    if content.startswith(COMPOUND_FILE) or path.suffix.lower() == ".ods":
        raise ValueError(
            f"{path} is an .xls or .ods workbook, or has a password. Save it as plain .xlsx or CSV."
        )
    if content.startswith(ZIP):
        sheets = read_sheets(path)
        first = next((row for rows in sheets.values() for row in rows if any(row)), [])
        return dict(sheets), ",".join(first), True
    decoded = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    text = str(decoded or "")
    return {own: _records(path, text, own) for own in SEPARATORS}, text.strip(), False


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> list[Row]:
    """The filled rows. `columns` has the headings that each may go by, its own name first."""
    readings, start, is_workbook = _readings(path)
    tables = {}
    for name, reading in readings.items():
        if heading := _heading(records := _tidied(reading), columns, required):
            tables[name] = (*heading, records)
    for name, table in tables.items():
        if is_workbook and len(tables) > 1:
            warnings.warn(
                f"{path} has slides on the sheets {', '.join(map(repr, tables))}, and only "
                f"{name!r} is read. Save it with the one that you mean open, or hide the others.",
                stacklevel=2,
            )
        return _rows(path, *table)
    wanted = " and ".join(f"one named {' or '.join(columns[name][:4])}" for name in required)
    flags = " or ".join(f"--{name}-column" for name in required)
    raise ValueError(
        f"{path} needs a row of headings with {wanted}. Rename its columns, or name them with "
        f"{flags}. It starts: {start[:60]!r}"
    )


def _heading(
    records: Records, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> tuple[list[str], dict[str, list[int]]] | None:
    """The label's heading serves no other column, though it may be "mask"."""
    with contextlib.suppress(ValueError):  # quotes make no sense under the wrong separator
        for _, header in itertools.islice(records, HEADER_ROWS):
            names, found = list(map(plain, header)), {}
            for name in dict.fromkeys([*required, *columns]):
                found[name] = places = _places(names, list(map(plain, columns[name])))
                if name == "label":
                    names = ["" if i in places else own for i, own in enumerate(names)]
            if all(found[name] for name in required):
                return header, found
    return None


def _places(names: Sequence[str], headings: Sequence[str]) -> list[int]:
    wanted = headings[:1] if headings[0] in names else headings
    return [place for place, name in enumerate(names) if name and name in wanted]


def _rows(
    path: Path,
    header: Sequence[str],
    found: Mapping[str, list[int]],
    records: Iterable[tuple[int, list[str]]],
) -> list[Row]:
    for name, places in found.items():
        if len(places) > 1:
            rivals = " and ".join(repr(header[place]) for place in places)
            raise ValueError(
                f"{path}: {rivals} could both be the {name} column. Name just one {name!r}."
            )
        for place, heading in enumerate(() if places else header):
            if name in plain(heading) and [place] not in found.values():
                warnings.warn(
                    f"{path}: the column {heading!r} is not used. If it is the {name}, name it "
                    f"{name!r}.",
                    stacklevel=2,
                )
    rows, width = [], max(place for place, heading in enumerate(header) if heading) + 1
    for number, record in records:
        if any(record) and record != header:
            padded = record + [""] * len(header)
            cells = {name: padded[places[0]] for name, places in found.items() if places}
            rows.append(Row(number, cells, list(filter(None, record[width:]))))
    return rows


def csv_line(cells: Iterable[Any]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def harmless(cell: Any) -> Any:
        if isinstance(cell, float):
            return "" if cell != cell else f"{cell:.7g}"
        risky = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell)
        return f"'{cell}" if risky and not re.fullmatch(r"[+-][\d.]+", cell) else cell

    line = io.StringIO()
    csv.writer(line).writerow(map(harmless, cells))
    return line.getvalue()


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """With a heading for each key that any row has."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    return "".join(map(csv_line, [names, *(map(row.get, names) for row in rows)]))
