"""Reading a table as people save it: CSV with any separator and in the usual encodings, .xlsx, or JSON lines.

A role is what a column is read for, such as the path or the label. Each role has its usual headings.
"""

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
TITLE_LINES = 1000  # The header is looked for among this many first lines.
MAX_BYTES = 500_000_000
SPREADSHEET_ERROR = re.compile(r"#[\w/¡¿]+[!?]|###+|Err:\d+")
ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
UNCALCULATED = "#FORMULA!"  # stands for a formula whose value the file does not hold

Grid = list[list[Any]]  # the cells of one sheet, row by row
NumberedRows = Iterator[tuple[int, list[str]]]  # each row's line number and cells


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by role, or by heading for a column without one


class Sheet(NamedTuple):
    used: dict[str, str]  # the heading that each role took
    others: list[str]  # the headings that no role took
    rows: list[Row]  # with the cells as they stand


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def heading_key(heading: str) -> str:
    """Strip a heading of its case, spaces, units and marks."""
    folded = unicodedata.normalize("NFKC", heading).casefold()
    return re.sub(r"[\W_]|percent", "", folded)


def tidy(cell: str) -> str:
    """Strip a cell of stray spaces, and of the apostrophe that files.write_csv puts before a formula."""
    cell = re.sub(r"^\s*'(?=\s*[=+@-])", "", cell)
    cell = cell.replace("\u200b", "")  # the zero-width space
    single_spaced = " ".join(cell.split())
    return unicodedata.normalize("NFC", single_spaced)


def spelling(name: str) -> str:
    """Return what two spellings of one name share. A spreadsheet may write 1 as 1.0 or 01."""
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", "", name)  # a terminal's colours, and control characters
    whole_number = re.fullmatch(r"0*(\d+)([.,]0+)?", name)
    if whole_number:
        return whole_number[1]
    name = name.casefold().replace("_", " ")
    return re.sub(r"\.+(/|$)", r"\1", name)  # dots at the end, or before a slash


def _blank_if_none(value: Any) -> Any:
    return "" if value is None else value


def _json_lines_grid(path: Path) -> Grid:
    """The header lists the keys of all records. NaN and infinities count as empty."""
    records = []
    for line in path.read_bytes().splitlines():
        if line.strip():
            records.append(dict(json.loads(line, parse_constant=lambda constant: None)))
    header = list(dict.fromkeys(key for record in records for key in record))
    grid = [header]
    for record in records:
        grid.append([_blank_if_none(record.get(key)) for key in header])
    return grid


def _worksheet_grid(worksheet: Any, with_formulas: Any) -> Grid:
    """A merged cell's value stands in all of its rows."""
    for cell in (cell for row in with_formulas.iter_rows() for cell in row if cell.data_type == "f"):
        stored = worksheet[cell.coordinate]
        if stored.value is None and stored.data_type == "n":  # One that gives an empty text has another type.
            stored.value = UNCALCULATED
    grid = [[_blank_if_none(cell) for cell in row] for row in worksheet.values]
    for merged in worksheet.merged_cells.ranges:
        top = merged.min_row - 1  # openpyxl counts from 1.
        left = merged.min_col - 1
        for row in grid[top + 1 : merged.max_row]:
            row[left] = grid[top][left]
    return grid


def _workbook_grids(path: Path) -> list[Grid]:
    import openpyxl

    workbook = openpyxl.load_workbook(path, data_only=True)
    sheets = zip(workbook.worksheets, openpyxl.load_workbook(path).worksheets)
    grids = [_worksheet_grid(sheet, with_formulas) for sheet, with_formulas in sheets if sheet.sheet_state == "visible"]
    first_rows = []
    for grid in grids:
        first_row = next((row for row in grid if any(row)), None)
        if first_row is not None:
            first_rows.append(tuple(cell for cell in first_row if cell))
    if len(set(first_rows)) < len(first_rows):
        raise UserError(f"{path} has several sheets that start alike. Put all rows on one, or keep one.")
    return grids


def _grid_rows(grid: Grid, start: int, first_line_number: int) -> NumberedRows:
    for index in range(start, len(grid)):
        yield first_line_number + index, [str(cell) for cell in grid[index]]


def _text_lines(path: Path) -> list[str]:
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return io.StringIO(text, newline="").readlines()


def _csv_rows(path: Path, lines: Sequence[str], start: int, delimiter: str) -> NumberedRows:
    # Spaces after a separator are dropped only if the header has them too. Otherwise they may belong to a file's name.
    is_spaced = f"{delimiter} " in lines[start]
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=is_spaced)
    header = next(reader, [])
    end = start + reader.line_num
    yield end, header
    try:
        for row in reader:
            row_lines = lines[end : start + reader.line_num]
            if len(row_lines) > 1 and _swallows_rows(row_lines, delimiter, len(header)):
                raise csv.Error
            end = start + reader.line_num
            yield end, row
    except csv.Error:  # The reader itself gives up on a cell that has swallowed very many rows.
        raise UserError(
            f"{path}, line {end + 1} opens a quotation mark that swallows the rows after it. Close or remove it."
        ) from None


def _swallows_rows(row_lines: Sequence[str], delimiter: str, columns: int) -> bool:
    """A note may span lines. But then its quotation mark is closed, and its lines do not look like rows."""
    if sum(line.count('"') for line in row_lines) % 2:
        return True
    like_rows = [line for line in row_lines[1:] if line.count(delimiter) >= max(columns - 1, 1)]
    return len(like_rows) > 2 or any(
        re.search(r"\w\.(jpe?g|png|tiff?|bmp|dcm)\b", line, re.IGNORECASE) for line in like_rows
    )


def _candidate_tables(path: Path) -> Iterator[NumberedRows]:
    """Yield the table as it reads from each line that might be its header, and under each separator."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".jsonl"):
        grids = [_json_lines_grid(path)] if suffix == ".jsonl" else _workbook_grids(path)
        first_line_number = 0 if suffix == ".jsonl" else 1  # JSON lines have no line for the header.
        for grid in grids:
            for start in range(min(len(grid), TITLE_LINES)):
                yield _grid_rows(grid, start, first_line_number)
    else:
        lines = _text_lines(path)
        for start in range(min(len(lines), TITLE_LINES)):
            commonest_first = sorted(DELIMITERS, key=lines[start].count, reverse=True)
            for delimiter in commonest_first:
                yield _csv_rows(path, lines, start, delimiter)


def _find_roles(header: Sequence[str], roles: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the column of each role that the header has. A role takes the first of its headings that is there."""
    keys = [heading_key(heading) for heading in header]
    role_columns = {}
    for role, headings in roles.items():
        for heading in headings:
            if heading_key(heading) in keys:
                role_columns[role] = keys.index(heading_key(heading))
                break
    return role_columns


def _is_header(cells: Sequence[str], role_columns: Mapping[str, int], required: Sequence[str]) -> bool:
    is_title = len(role_columns) == 1 and cells[0].endswith(":")  # as in "File: ..."
    return all(role in role_columns for role in required) and not is_title


def _refuse_doubled_columns(path: Path, header: Sequence[str], role_columns: Mapping[str, int]) -> None:
    keys = [heading_key(heading) for heading in header]
    for index in role_columns.values():
        if keys.count(keys[index]) > 1:
            raise UserError(f"{path} has two columns called {header[index]}. Keep one.")


def read(path: Path, roles: Mapping[str, Sequence[str]], required: Sequence[str], fix: str = "") -> Sheet:
    """Read the rows under the first line that has the `required` roles. `roles` gives each role's headings.

    `fix` is added to the advice for a table without such a line.
    """
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB. Keep only the columns that are read, or split it.")
    likely_header: list[str] = []  # the first line with several cells, for the message
    try:
        for rows in _candidate_tables(path):
            _, first_row = next(rows)
            header = [tidy(cell) for cell in first_row]
            role_columns = _find_roles(header, roles)
            if _is_header(header, role_columns, required):
                _refuse_doubled_columns(path, header, role_columns)
                return _read_under_header(path, header, role_columns, rows)
            if len(likely_header) <= 1:
                likely_header = [cell for cell in header if cell]
    except (csv.Error, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read as a table ({first_line(error)}). Save it as CSV or .xlsx.") from None
    start = some([ascii(cell[:30]) for cell in likely_header], 12) or "nothing"
    raise UserError(
        f"{path} has no header row with {', '.join(required)}; it starts with {start}. Name the columns so{fix}."
    )


def _column_names(header: Sequence[str], role_columns: Mapping[str, int]) -> dict[int, str]:
    """Name each column by its role, or else by its heading. A heading that would hide a role's column is dropped."""
    names = {index: heading for index, heading in enumerate(header) if heading}
    for role, index in role_columns.items():
        names[index] = role
    return {index: name for index, name in names.items() if name not in role_columns or role_columns[name] == index}


def _has_text(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _refuse_lost_value(where: str, role: str, cell: str) -> None:
    if cell == UNCALCULATED:
        raise UserError(f"{where} has a formula without a stored value. Open the file in a spreadsheet, and save it.")
    if SPREADSHEET_ERROR.fullmatch(cell):
        raise UserError(f"{where} has the spreadsheet error {cell}. Restore that cell.")
    if role in ("group", "domain") and ROUNDED_NUMBER.fullmatch(cell):
        raise UserError(f"{where} has the id {cell}, which a spreadsheet has rounded. Export that column as text.")


def _read_under_header(path: Path, header: list[str], role_columns: Mapping[str, int], rows: NumberedRows) -> Sheet:
    """Empty rows and repeats of the header are passed over."""
    names = _column_names(header, role_columns)
    width = max(index for index, heading in enumerate(header) if heading) + 1
    header_keys = [heading_key(heading) for heading in header]
    records = []
    for line, row in rows:
        if _has_text(row[width:]):
            raise UserError(
                f"{path}, line {line} has more cells than the header. Quote any with a separator or decimal comma."
            )
        if not _has_text(row) or [heading_key(cell) for cell in row] == header_keys:
            continue
        cells = {name: row[index] if index < len(row) else "" for index, name in names.items()}
        for role in role_columns:
            _refuse_lost_value(f"{path}, line {line}", role, cells[role].strip())
        records.append(Row(line, cells))
    used = {role: header[index] for role, index in role_columns.items()}
    others = [heading for index, heading in enumerate(header) if heading and index not in role_columns.values()]
    return Sheet(used, others, records)
