"""Reading a table as people save it: CSV with any separator and in the usual encodings, .xlsx, or JSON lines."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from styledg.runtime.errors import UserError, first_line, some

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl")
DELIMITERS = ",;\t|"
TITLE_LINES = 1000  # the header is looked for among so many
MAX_BYTES = 500_000_000
SPREADSHEET_ERROR = re.compile(r"#[\w/¡¿]+[!?]|###+|Err:\d+")

Rows = Iterator[tuple[int, list[str]]]  # each with its line


class Sheet(NamedTuple):
    used: dict[str, str]  # headings, by role
    others: list[str]
    rows: list[tuple[int, dict[str, str]]]  # the line, and the cells as they stand, by role or else by heading


def column(name: str) -> str:
    """A heading without its case, spaces, units and marks."""
    return re.sub(r"[\W_]|percent", "", unicodedata.normalize("NFKC", name).casefold())


def tidy(cell: str) -> str:
    """Without stray spaces, and without the apostrophe that files.write_csv puts before a formula."""
    return unicodedata.normalize("NFC", " ".join(re.sub(r"^\s*'(?=\s*[=+@-])|\u200b", "", cell).split()))


def spelling(name: str) -> str:
    """What two spellings of one name share. A spreadsheet may write 1 as 1.0 or 01."""
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", "", unicodedata.normalize("NFKC", name))
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", name)
    return number[1] if number else re.sub(r"\.+(/|$)", r"\1", name.casefold().replace("_", " "))


def _grids(path: Path) -> list[list[list[Any]]]:
    """Of each sheet. A merged cell's value stands in all of its rows."""
    if path.suffix.lower() == ".jsonl":
        lines = filter(bytes.strip, path.read_bytes().splitlines())
        records = [dict(json.loads(line, parse_constant=lambda nan: None)) for line in lines]
        header = list(dict.fromkeys(key for record in records for key in record))
        return [[header, *(["" if own.get(key) is None else own[key] for key in header] for own in records)]]
    import openpyxl

    grids = []
    for sheet in openpyxl.load_workbook(path, data_only=True).worksheets:
        grids.append(grid := [["" if cell is None else cell for cell in row] for row in sheet.values])
        for merged in sheet.merged_cells.ranges:
            for row in grid[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    firsts = [tuple(filter(None, next(filter(any, grid)))) for grid in grids if any(map(any, grid))]
    if len(set(firsts)) < len(firsts):
        raise UserError(f"{path} has several sheets that start alike. Put all rows on one, or keep one.")
    return grids


def _beginnings(path: Path) -> Iterator[Rows]:
    """The table from each line that might be its header, under each separator."""
    if path.suffix.lower() in (".xlsx", ".jsonl"):
        for grid in _grids(path):
            for start in range(min(len(grid), TITLE_LINES)):
                numbered = islice(enumerate(grid, path.suffix != ".jsonl"), start, None)
                yield ((line, list(map(str, row))) for line, row in numbered)
        return
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    lines = io.StringIO(text, newline="").readlines()
    for start in range(min(len(lines), TITLE_LINES)):
        for delimiter in sorted(DELIMITERS, key=lines[start].count, reverse=True):
            spaced = f"{delimiter} " in lines[start]  # else a space may belong to a file's name
            reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=spaced)
            yield ((start + reader.line_num, row) for row in reader)  # noqa: B023 (used before the next is made)


def read(path: Path, roles: Mapping[str, Sequence[str]], required: Sequence[str], fix: str = "") -> Sheet:
    """The rows under the first line that has the `required` roles. Each role takes the first of its headings there."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB. Keep only the columns that are read, or split it.")
    likely: list[str] = []
    try:
        for rows in _beginnings(path):
            header = [tidy(cell) for cell in next(rows)[1]]
            names = list(map(column, header))
            fitting = {role: [column(name) for name in own if column(name) in names] for role, own in roles.items()}
            used = {role: names.index(own[0]) for role, own in fitting.items() if own}
            if set(required) <= set(used) and not (len(used) == 1 and header[0].endswith(":")):  # as in "File: ..."
                if doubled := [header[index] for index in used.values() if names.count(names[index]) > 1]:
                    raise UserError(f"{path} has two columns called {doubled[0]}. Keep one.")
                return _under_header(path, header, used, rows)
            likely = likely if len(likely) > 1 else list(filter(None, header))
    except (csv.Error, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read as a table ({first_line(error)}). Save it as CSV or .xlsx.") from None
    found = some([ascii(name[:30]) for name in likely], 12) or "nothing"
    raise UserError(
        f"{path} has no header row with {', '.join(required)}; it starts with {found}. Name the columns so{fix}."
    )


def _under_header(path: Path, header: list[str], used: Mapping[str, int], rows: Rows) -> Sheet:
    keys = {index: name for index, name in enumerate(header) if name} | {index: role for role, index in used.items()}
    keys = {index: key for index, key in keys.items() if used.get(key, index) == index}
    width, records = max(index for index, name in enumerate(header) if name) + 1, []
    for line, row in rows:
        if any(map(str.strip, row[width:])):
            raise UserError(
                f"{path}, line {line} has more cells than the header. Quote any with a separator or decimal comma."
            )
        if any(map(str.strip, row)) and [*map(column, row)] != [*map(column, header)]:
            records.append(
                (line, cells := {key: row[index] if index < len(row) else "" for index, key in keys.items()})
            )
            if broken := [cells[role] for role in used if SPREADSHEET_ERROR.fullmatch(cells[role].strip())]:
                raise UserError(f"{path}, line {line} has the spreadsheet error {broken[0]}. Restore that cell.")
    others = [name for index, name in enumerate(header) if name and index not in used.values()]
    return Sheet({role: header[index] for role, index in used.items()}, others, records)
