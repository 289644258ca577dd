"""Listing a data set from a table of `path` and `label`, and optionally `domain`, `group` and `split`."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from styledg import catalog, sheets
from styledg.catalog import plain_name
from styledg.errors import UserError, some, warn
from styledg.images import is_image
from styledg.layouts import NO_DOMAIN, PARTS, Dataset, Sample, check_classes, excluded, in_order

MAX_BYTES = 500_000_000
OPTIONAL = ("domain", "group", "split")
NO_LABEL = {"", "n/a", "#n/a", "nan", "null", "-", "?"}
TOO_WIDE = "Put quotes around a name that holds the separator."

Rows = dict[str, tuple[int, dict[str, str]]]  # by the file's path: the line, and the other cells


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Files as people write their paths. Each folder is listed once, so the time is linear in the rows."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps its place)
        self._listings: dict[str, dict[str, list[str]]] = {}

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """A folder's entries under their loose names, and its images also without their suffixes."""
        if folder not in self._listings:
            names = self._listings[folder] = defaultdict(list)
            with suppress(OSError, ValueError):
                for name in sorted(os.listdir(folder)):  # noqa: PTH208 (paths would double the time)
                    names[_loosely(name)].append(name)
                    if is_image(name):
                        names[_loosely(name.rpartition(".")[0])].append(name)
        return self._listings[folder]

    def _fitting(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        folders = [folder] if os.path.isdir(folder) or not name else self._fitting(folder)  # noqa: PTH112
        found = []
        for parent in folders:
            names = self._listing(parent).get(_loosely(name), [])
            found += [os.path.join(parent, fit) for fit in ([name] if name in names else names)]  # noqa: PTH118
        return found

    def __call__(self, text: str) -> list[str]:
        """Every file that fits, relative to the root if it lies below."""
        path = os.path.normpath(self.root / text.replace("\\", "/"))
        files = filter(os.path.isfile, self._fitting(path))
        return [file.removeprefix(os.path.join(self.root, "")) for file in files]  # noqa: PTH118


def labelled_files(table: Path, root: Path, optional: Sequence[str], exclude: Sequence[str] = ()) -> Rows:
    """Each file's row. A file that is missing, or has rows that disagree, is refused with its line."""
    if table.stat().st_size > MAX_BYTES:
        raise UserError(f"{table} is over {MAX_BYTES // 10**6} MB. Keep only the columns that are read, or split it.")
    find, missing, repeated = Finder(root), [], []
    rows: Rows = {}
    for line, record in sheets.read(table, ("path", "label"), optional, TOO_WIDE).rows:
        text = sheets.as_typed(record["path"])
        if not text:
            raise UserError(f"{table}, line {line} has no path. Fill it in, and remove totals and notes.")
        if excluded(text.replace("\\", "/"), exclude):
            continue
        fitting = find(text)
        found = [path for path in fitting if not excluded(path, exclude)]
        if len(found) > 1:
            raise UserError(f"{table}, line {line}: '{text}' fits {some(found)}. Write the whole name.")
        if not fitting:
            missing.append(f"line {line} ({text})")
        cells = {
            name: unicodedata.normalize("NFC", " ".join(sheets.as_typed(record[name]).split()))
            for name in ("label", *optional)
            if name in record
        }
        for path in found:
            first, earlier = rows.setdefault(path, (line, cells))
            if differing := [name for name in cells if cells[name] != earlier[name]]:
                raise UserError(
                    f"{table}, lines {first} and {line} give {path} two values of {differing[0]}. Keep one."
                )
            if first != line:
                repeated.append(str(line))
    if missing:
        raise UserError(
            f"{table} names {len(missing)} files that are not there: {some(missing)}.\n"
            f"Correct or remove those rows. Paths are absolute, or relative to {find.root}."
        )
    if repeated:
        warn(f"{table} repeats earlier rows on lines {some(repeated)}; each file counts once")
    return rows


def spelling(name: str) -> str:
    """What two spellings of one name share. A spreadsheet may write 1 as 1.0 or 01."""
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", "", unicodedata.normalize("NFKC", name))
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else name.casefold().replace("_", " ").rstrip(".")


def _check_cells(table: Path, rows: Rows) -> None:
    first: dict[tuple[str, str], tuple[str, int]] = {}
    for line, cells in rows.values():
        for name, value in cells.items():
            if not value and name != "group":
                raise UserError(f"{table}, line {line} has no {name}. Fill it in, or remove the row.")
            if name == "label" and value.casefold() in NO_LABEL:
                raise UserError(
                    f"{table}, line {line} has the label '{value}', which says that there is none. "
                    "Remove the row, or rename the class."
                )
            if name == "split" and value.lower() not in PARTS:
                raise UserError(f"{table}, line {line} has the split '{value}'. Write train, val or test.")
            if name == "domain" and (plain_name(value) == NO_DOMAIN or "/" in value or value.startswith(".")):
                raise UserError(f"{table}, line {line}: the domain '{value}' cannot name a run's folder. Rename it.")
            other, where = first.setdefault((name, spelling(value)), (value, line))
            if other != value and name != "split":
                raise UserError(
                    f"{table} has the {name} '{other}' (line {where}) and also '{value}' (line {line}). "
                    "Spell it one way."
                )


def read(table: Path, exclude: Sequence[str] = ()) -> Dataset:
    rows = labelled_files(table, table.parent, OPTIONAL, exclude)
    if not rows:
        raise UserError(f"{table} has a header but no images. Add a row for each.")
    _check_cells(table, rows)
    # An empty group, however it is written, is an image on its own.
    groups = {
        path: cells["group"] for path, (_, cells) in rows.items() if cells.get("group", "").casefold() not in NO_LABEL
    }
    parts = {path: PARTS[cells["split"].lower()] for path, (_, cells) in rows.items() if "split" in cells}
    listed = defaultdict(list)
    for path, (_, cells) in rows.items():
        listed[cells.get("domain") or parts.get(path) or "site"].append(Sample(path, cells["label"]))
    known = catalog.recognise(list(listed))
    domains = {(known and known.domain(name)) or name: in_order(own) for name, own in listed.items()}
    check_classes(domains)
    return Dataset(table.parent, dict(sorted(domains.items())), known, groups, parts, table)
