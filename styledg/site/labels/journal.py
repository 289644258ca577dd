"""Every change that label.py has made to a file of labels, or has seen made. It lies beside that file.

Each row of the file names the save that wrote it. So an editor's older copy can be told from answers that a person
has taken back: only what differs from that save is an edit.
"""

import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from styledg.data.listing.table_files import Sheet, tidy
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record

COLUMN = "saved"

Cells = Mapping[str, str]  # the labels and the draws, by picture and column; an empty cell may be left out


def changes(before: Cells, after: Cells) -> dict[str, str]:
    return {key: after.get(key, "") for key in {**before, **after} if before.get(key, "") != after.get(key, "")}


class Journal:
    def __init__(self, table: Path) -> None:
        self.path = table.with_name(f".{table.name}.journal")
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        whole = [line for line in lines if line.endswith(b"\n")]  # A kill can cut the last one short.
        self._size = sum(map(len, whole))
        self._saves: list[Record] = [json.loads(line) for line in whole]

    @property
    def mark(self) -> str:
        """What the file's column says of the last save."""
        return f"save {len(self._saves)} in journal {self._saves[0]['journal']}"

    def save_of(self, sheet: Sheet) -> int | None:
        """The save that a file names, if it is one of this journal's."""
        name = self._saves[0]["journal"] if self._saves else "none"
        marks = (re.fullmatch(rf"save (\d+) in journal {name}", tidy(row.cells.get(COLUMN, ""))) for row in sheet.rows)
        return min((int(mark[1]) for mark in marks if mark), default=None)

    def knows(self, found: Cells) -> bool:
        """Whether a file that names no save is the one that the journal began with, or a copy of a later one."""
        return bool(found.items() & {**self.cells(), **self.cells(of_save=1)}.items())

    def cells(self, of_save: int | None = None) -> Cells:
        """As they stand now, or as the copy of one save was last seen."""
        cells: dict[str, str] = {}
        for number, save in enumerate(self._saves, 1):
            if of_save is None or number <= of_save or save["edit_of"] == of_save:
                cells |= save["changes"]
        return cells

    def begin(self, cells: Cells) -> None:
        """With a file that the journal does not know. An earlier journal is kept under its own name."""
        if self._saves:
            self.path.rename(self.path.with_name(f"{self.path.name}.{self._saves[0]['journal']}"))
        self._saves = []
        self._size = 0
        self._append({"journal": secrets.token_hex(4), "changes": cells, "edit_of": None})

    def add(self, changed: Cells, edit_of: int | None = None) -> None:
        if changed:
            self._append({"changes": changed, "edit_of": edit_of})

    def _append(self, save: Record) -> None:
        line = f"{json.dumps(save)}\n".encode()
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(line)
        self._saves.append(save)


def refuse_older_copy(table: Path, sheet: Sheet) -> None:
    journal = Journal(table)
    if save := journal.save_of(sheet):
        is_older = any(key.startswith("label") for key in changes(journal.cells(save), journal.cells()))
    else:
        labelled = {key.split()[1] for key, text in journal.cells().items() if text and key.startswith("label")}
        is_older = any(cells.get("pixels") in labelled and not tidy(cells["label"]) for _, cells in sheet.rows)
    if is_older:
        raise UserError(
            f"{table} is an older copy, without the answers that label.py has saved since.\n"
            f"Start label.py on it, which puts them back. To give them up, delete {journal.path}."
        )
