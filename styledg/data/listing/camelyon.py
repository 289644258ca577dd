"""The table of WILDS' Camelyon17, which names no files: each patch's path follows from its row."""

import re
from pathlib import Path

from styledg.data.listing import table_files
from styledg.data.listing.table_files import Row, Sheet
from styledg.runtime.errors import UserError

COLUMNS = "patient", "node", "x_coord", "y_coord", "tumor", "center"
LABELS = {"0": "normal", "1": "tumor"}


def _digits(cell: str) -> str:
    """A whole number, however a spreadsheet has saved it."""
    return re.sub(r"\.0$|[\s,.]", "", cell.strip())


def sheet_of(table: Path) -> Sheet | None:
    """The table with a path, label, domain and group for each row, or None if it is another kind of table.

    Its column `split` is not used. It divides each slide's patches, so every patient is on both of its sides.
    """
    try:
        sheet = table_files.read(table, {name: [name] for name in COLUMNS}, COLUMNS)
    except UserError:
        return None
    rows = []
    for line, cells in sheet.rows:
        patient, node, x, y, tumor, center = (_digits(cells[name]) for name in COLUMNS)
        slide = f"patient_{patient.zfill(3)}_node_{node}"
        path = f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png"
        label = LABELS.get(tumor, tumor)
        rows.append(Row(line, {"path": path, "label": label, "domain": f"center_{center}", "group": patient.zfill(3)}))
    used = {"path": "patient, node, x_coord and y_coord", "label": "tumor", "domain": "center", "group": "patient"}
    return Sheet(used, sheet.others, rows)


def lies_in(folder: Path) -> bool:
    table = folder / "metadata.csv"
    return table.is_file() and (folder / "patches").is_dir() and sheet_of(table) is not None
