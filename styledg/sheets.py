"""Reading a CSV table as a spreadsheet may have saved it."""

import csv
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from styledg.errors import UserError

DELIMITERS = ",;\t|"
TITLE_LINES = 1000  # the header is looked for among so many


class Sheet(NamedTuple):
    header: list[str]  # in lower case
    rows: list[tuple[int, dict[str, str]]]  # the line, and the cells by `column`


def column(name: str) -> str:
    """A heading without its case, spaces, units and marks."""
    return re.sub(r"[^a-z]|percent", "", name.lower())


def as_typed(cell: str) -> str:
    """Without the apostrophe that files.write_csv puts before a formula's first character."""
    return cell[1:] if re.match(r"'\s*[=+@-]", cell) else cell


def read(path: Path, required: Sequence[str], optional: Sequence[str], too_wide: str) -> Sheet:
    """The rows under the first line that names the `required` columns. `too_wide` is the fix for surplus cells."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        for delimiter in DELIMITERS:
            for start in range(min(len(lines), TITLE_LINES)):
                reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
                header = [cell.strip().lower() for cell in next(reader)]
                if set(required) <= set(map(column, header)):
                    rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
                    return _under_header(header, rows, path, [*required, *optional], too_wide)
    except (UnicodeDecodeError, csv.Error):
        raise UserError(f"{path} is not a UTF-8 CSV file. Save it as 'CSV UTF-8'.") from None
    raise UserError(f"{path} has no header row with {', '.join(required)}. Name the columns so, in a UTF-8 CSV file.")


def _under_header(
    header: list[str], rows: list[tuple[int, list[str]]], path: Path, used: Sequence[str], too_wide: str
) -> Sheet:
    names = [column(name) for name in header]
    if doubled := [name for name in used if names.count(name) > 1]:
        raise UserError(f"{path} has two columns called {doubled[0]}. Keep one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    records = []
    for line, row in rows:
        if any(row[width:]):
            raise UserError(f"{path}, line {line} has more cells than the header. {too_wide}")
        if any(row) and [cell.lower() for cell in row] != header:
            records.append((line, dict.fromkeys(names, "") | dict(zip(names, row))))
    return Sheet(header, records)
