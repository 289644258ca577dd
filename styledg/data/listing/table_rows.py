"""The rows of a table that lists images: the usual headings, the file that each row names, and checks on its cells."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from styledg.data.decoding.images import is_image
from styledg.data.listing.catalog import plain_name
from styledg.data.listing.finding import holds_derived_pictures, images_below, subfolders
from styledg.data.listing.layouts import NO_DOMAIN, PARTS, absolute_with_links, excluded
from styledg.data.listing.table_files import Row, Sheet, spelling, tidy
from styledg.runtime.errors import UserError, some


def _with_endings(nouns: str) -> list[str]:
    """Turn "site lab" into site, site_id, site_no, ..., lab, lab_id, and so on."""
    endings = ("", "_id", "_no", "_number", "_name", "_code")
    return [noun + ending for noun in nouns.split() for ending in endings]


PERSON_HEADINGS = [*_with_endings("patient subject participant person"), "pid"]
# The usual headings of each role. Of several that a table has, the first here is taken.
HEADINGS = {
    "path": "path file_path image_path img_path file_name file image_file image_name image image_id img".split(),
    "label": "label labels class class_name category diagnosis dx target choice".split(),
    "domain": _with_endings("domain site hospital centre center clinic lab institution"),
    "group": [*_with_endings("group"), *PERSON_HEADINGS, *_with_endings("case study slide video clip lesion")],
    "split": "split subset partition".split(),
}
PATH_AND_GROUP = {"path": HEADINGS["path"], "group": HEADINGS["group"]}
NO_LABEL = {"", "na", "n/a", "#n/a", "#nv", "nan", "<na>", "null", "?"}
NO_GROUP = NO_LABEL | {"-", "none", "unknown"}
NO_VALUE = {*product(["label"], NO_LABEL), *product(["domain"], NO_LABEL - {"na"})}  # NA may be a region

SERVER_ADDRESS = r"/data/(upload|local-files)/|\w{2,}://"  # as Label Studio exports them
UPLOAD_HASH = r"^[0-9a-f]{8}-"  # which it puts before an uploaded file's name

Rows = dict[str, Row]  # by the file's path, which is no longer among the cells


def _loose_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _uploaded_name(name: str) -> str:
    """A name as a server keeps it, with underscores for spaces and without other odd characters."""
    return re.sub(r"[^-\w.]", "", _loose_name(name).strip().replace(" ", "_"))


class Finder:
    """Finds files as people write their paths. Each folder is listed once, so the time is linear in the rows."""

    def __init__(self, root: Path) -> None:
        self.root = absolute_with_links(root)
        self.children = [folder for folder in subfolders(self.root) if not holds_derived_pictures(folder)]
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, text: str) -> list[str]:
        """Return every file that fits, relative to the root if it lies below. A bare id may lie one folder down."""
        paths = self._files_from([self.root], text)
        if not paths and "/" not in text:
            paths = self._files_from(self.children, text)
        if not paths and re.match(SERVER_ADDRESS, text):
            paths = self._files_behind(text)
        root_prefix = os.path.join(self.root, "")  # noqa: PTH118
        return [path.removeprefix(root_prefix) for path in paths]

    @cached_property
    def _images_by_uploaded_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for path in images_below(self.root):
            by_name[_uploaded_name(path.name)].append(path)
        return by_name

    def _files_behind(self, address: str) -> list[str]:
        """The images below the root with a server's file name. Of several, those whose folders fit it best."""
        parts = urlsplit(address)
        *folders, name = parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/").split("/")
        by_name = self._images_by_uploaded_name
        fitting = by_name.get(_uploaded_name(name)) or by_name.get(_uploaded_name(re.sub(UPLOAD_HASH, "", name)), [])
        shared = {path: len(os.path.commonprefix([path.parent.parts[::-1], tuple(folders[::-1])])) for path in fitting}
        return [str(path) for path in fitting if shared[path] == max(shared.values())]

    def _files_from(self, folders: Sequence[Path], text: str) -> list[str]:
        paths = []
        for folder in folders:
            written = os.path.normpath(folder / text.replace("\\", "/"))
            paths += [path for path in self._entries_fitting(written) if os.path.isfile(path)]  # noqa: PTH113
        return paths

    def _entries_fitting(self, path: str) -> list[str]:
        """Return the files and folders whose paths fit loosely. In each folder, an exact name beats all others."""
        folder, name = os.path.split(path)
        folder_is_settled = os.path.isdir(folder) or not name  # noqa: PTH112
        parents = [folder] if folder_is_settled else self._entries_fitting(folder)
        entries = []
        for parent in parents:
            fitting = self._listing(parent).get(_loose_name(name), [])
            if name in fitting:
                fitting = [name]
            entries += [os.path.join(parent, entry) for entry in fitting]  # noqa: PTH118
        return entries

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """List a folder's entries under their loose names, and its images also without their suffixes."""
        if folder not in self._listings:
            listing = defaultdict(list)
            with suppress(OSError, ValueError):
                for name in sorted(os.listdir(folder)):  # noqa: PTH208 (Path objects would double the time.)
                    listing[_loose_name(name)].append(name)
                    if is_image(name):
                        stem = name.rpartition(".")[0]
                        listing[_loose_name(stem)].append(name)
            self._listings[folder] = listing
        return self._listings[folder]


def _files_named(cell: str, finder: Finder, names_as_written: Mapping[str, str]) -> list[str]:
    """Try the cell as one that we wrote ourselves, then as it stands, and then tidied."""
    unescaped = re.sub(r"^'(?=\s*[=+@-]|[\t\r])", "", cell)  # files.write_csv puts this apostrophe before a formula.
    if unescaped in names_as_written:
        return [names_as_written[unescaped]]
    text = cell.strip()
    return finder.find(text) or finder.find(tidy(text))


def _add_row(table: Path, rows: Rows, path: str, row: Row) -> None:
    """A file may be listed twice, if both rows say the same."""
    earlier = rows.setdefault(path, row)
    for role, value in row.cells.items():
        if value != earlier.cells[role]:
            raise UserError(f"{table}, lines {earlier.line} and {row.line} give {path} two values of {role}. Keep one.")


def as_written(name: str) -> str:
    """A file's name as our tables hold it, if it has bytes that are no text."""
    return name.encode(errors="backslashreplace").decode()


def listed_files(table: Path, sheet: Sheet, root: Path, exclude: Sequence[str] = (), names: Sequence[str] = ()) -> Rows:
    """Return each file's row. `names` are found as we write them, however odd. A wrong row is refused with its line."""
    finder = Finder(root)
    names_as_written = {as_written(name): name for name in names}
    rows: Rows = {}
    missing = []
    for line, cells in sheet.rows:
        text = cells["path"].strip()
        if not text:
            raise UserError(f"{table}, line {line} has no path. Fill it in, and remove totals and notes.")
        if excluded(text.replace("\\", "/"), exclude):
            continue
        fitting = _files_named(cells["path"], finder, names_as_written)
        if not fitting:
            missing.append(f"line {line} ({text})")
        wanted = [path for path in fitting if not excluded(path, exclude)]
        if len(wanted) > 1:
            raise UserError(f"{table}, line {line}: '{text}' fits {some(wanted)}. Write the whole name.")
        if wanted:
            other_cells = {role: tidy(cells[role]) for role in sheet.used if role != "path"}
            _add_row(table, rows, wanted[0], Row(line, other_cells))
    if missing:
        raise UserError(
            f"{table} names {len(missing)} files that are not there: {some(missing)}.\n"
            f"Correct or remove those rows. Paths are absolute, or relative to {finder.root}."
        )
    return rows


def groups_of(rows: Rows) -> dict[str, str]:
    """Return the group of each path that has one. An empty group, however it is written, is an image on its own."""
    groups = {}
    for path, row in rows.items():
        group = row.cells.get("group", "")
        if group.casefold() not in NO_GROUP:
            groups[path] = group
    return groups


class _Cell(NamedTuple):
    value: str
    line: int


def check_cells(table: Path, rows: Rows) -> None:
    """Refuse empty and impossible cells, a name that is spelt in two ways, and several labels in one cell."""
    first_cells: dict[str, dict[str, _Cell]] = defaultdict(dict)  # by role, and then by `spelling`
    for line, cells in rows.values():
        for role, value in cells.items():
            _check_value(table, line, role, value)
            first = first_cells[role].setdefault(spelling(value), _Cell(value, line))
            if first.value != value and role != "split":
                raise UserError(
                    f"{table} has the {role} '{first.value}' (line {first.line}) and '{value}' (line {line}). "
                    "Spell it one way."
                )
    _refuse_several_labels(table, first_cells["label"])


def _check_value(table: Path, line: int, role: str, value: str) -> None:
    if not value and role != "group":
        raise UserError(f"{table}, line {line} has no {role}. Fill it in, or remove the row.")
    if (role, value.casefold()) in NO_VALUE:
        raise UserError(f"{table}, line {line} has no {role} but {value}. Fill it in, or remove the row.")
    if role == "split" and value.lower() not in PARTS:
        raise UserError(f"{table}, line {line} has the split '{value}'. Write train, val or test.")
    if role == "domain" and (plain_name(value) == NO_DOMAIN or "/" in value or value.startswith(".")):
        raise UserError(f"{table}, line {line}: the domain '{value}' cannot name a run's folder. Rename it.")


def _words(label: str) -> frozenset[str]:
    return frozenset(spelling(word) for word in re.findall(r"[^\s,;|\[\]'\"]+", label))


def _is_separated_list(label: str, all_labels: set[str]) -> bool:
    """A bar or a semicolon always makes a list. A comma, an "and" and the like do so only between other labels."""
    if "|" in label or ";" in label:
        return True
    pieces = [piece.strip() for piece in re.split("[,/+&]| and ", label)]
    return len(pieces) > 1 and set(pieces) <= all_labels


def _refuse_several_labels(table: Path, labels: Mapping[str, _Cell]) -> None:
    """`labels` gives the first cell with each label, by its `spelling`."""
    all_labels = set(labels)
    word_set_counts = Counter(_words(cell.value) for cell in labels.values())
    for label, cell in labels.items():
        words = _words(cell.value)
        words_are_labels = words <= all_labels
        also_in_another_order = word_set_counts[words] > 1
        is_list_of_words = len(words) > 1 and (words_are_labels or also_in_another_order or label.startswith("["))
        if is_list_of_words or _is_separated_list(label, all_labels):
            raise UserError(
                f"{table}, line {cell.line} has several labels, '{cell.value}'. Keep one, or join them with a hyphen."
            )
