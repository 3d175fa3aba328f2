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

MAX_BYTES = 100_000_000
SEPARATORS = ",;\t|"
#: The header may lie under a title, this far down.
HEADER_ROWS = 30


class Row(NamedTuple):
    #: The row's number as a spreadsheet counts it.
    number: int
    cells: dict[str, str]
    #: The cells beyond the header's last column.
    surplus: list[str]


def plain(name: str) -> str:
    """A heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _records(path: Path, text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for record in reader:
            yield [
                unicodedata.normalize("NFC", cell).strip(" \t\xa0\u200b\ufeff\x1a")
                for cell in record
            ]
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
        ) from error


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> list[Row]:
    """The filled rows. `columns` has the headings that each may go by, its own name first."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that a table may have")
    decoded = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    text = str(decoded or "")
    for separator in SEPARATORS:
        records = enumerate(_records(path, text, separator), 1)
        if heading := _heading(records, columns, required):
            return _rows(path, *heading, records)
    wanted = " and ".join(f"one named {' or '.join(columns[name][:4])}" for name in required)
    raise ValueError(
        f"{path} needs a row of headings with {wanted}. Save the sheet as CSV, and rename its "
        f"columns. It starts: {text.strip()[:60]!r}"
    )


def _heading(
    records: Iterator[tuple[int, list[str]]],
    columns: Mapping[str, Sequence[str]],
    required: Sequence[str],
) -> tuple[list[str], dict[str, list[int]]] | None:
    with contextlib.suppress(ValueError):  # quotes make no sense under the wrong separator
        for _, header in itertools.islice(records, HEADER_ROWS):
            found = {name: _places(header, headings) for name, headings in columns.items()}
            if all(found[name] for name in required):
                return header, found
    return None


def _places(header: Sequence[str], headings: Sequence[str]) -> list[int]:
    names = list(map(plain, header))
    wanted = [plain(headings[0])] if plain(headings[0]) in names else list(map(plain, headings))
    return [place for place, name in enumerate(names) if name in wanted]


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
        for heading in () if places else header:
            if name in plain(heading):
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
