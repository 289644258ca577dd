"""Tables that list images: a data set with its labels, new images with their groups, and labels for those."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from styledg.data import catalog, table_files
from styledg.data.catalog import plain_name
from styledg.data.finding import IMAGE_FOLDERS, holds_masks, images_in, subfolders
from styledg.data.images import is_image
from styledg.data.layouts import NO_DOMAIN, PARTS, Dataset, Sample, check_classes, excluded, in_order
from styledg.data.table_files import spelling, tidy
from styledg.runtime.errors import UserError, some


def _named(nouns: str) -> list[str]:
    return [noun + ending for noun in nouns.split() for ending in ("", "_id", "_no", "_number", "_name", "_code")]


PERSONS = [*_named("patient subject participant person"), "pid"]
# The usual headings of each role. Of several that a table has, the first here is taken.
HEADINGS = {
    "path": "path file_path image_path img_path file_name file image_file image_name image image_id img".split(),
    "label": "label labels class class_name category diagnosis dx target".split(),
    "domain": _named("domain site hospital centre center clinic lab institution"),
    "group": [*_named("group"), *PERSONS, *_named("case study slide video clip lesion")],
    "split": "split subset partition".split(),
}
SHIPPED = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # Hugging Face's and Roboflow's, beside the images
NO_LABEL = {"", "na", "n/a", "#n/a", "#nv", "nan", "null", "?"}

Rows = dict[str, tuple[int, dict[str, str]]]  # by the file's path: the line, and the other cells


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Files as people write their paths. Each folder is listed once, so the time is linear in the rows."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps its place)
        self.below = [folder for folder in subfolders(self.root) if not holds_masks(folder)]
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
        """Every file that fits, relative to the root if it lies below. A bare id may lie one folder down."""
        found: list[str] = []
        for folders in ([self.root], self.below if "/" not in text else []):
            paths = (os.path.normpath(folder / text.replace("\\", "/")) for folder in folders)
            found = found or [file for path in paths for file in self._fitting(path) if os.path.isfile(file)]  # noqa: PTH113
        return [file.removeprefix(os.path.join(self.root, "")) for file in found]  # noqa: PTH118


def _one_hot(table: Path, sheet: table_files.Sheet) -> None:
    """Gives each row the label of its column with a 1."""
    marks = {name: [spelling(tidy(cells.get(name, "")) or "0") for _, cells in sheet.rows] for name in sheet.others}
    classes = [name for name, own in marks.items() if set(own) <= {"0", "1", "false", "true"}]
    if len(classes) < 2:
        headings = some([*sheet.used.values(), *sheet.others], 12)
        raise UserError(f"{table} has no column of labels among {headings}. Pass --columns label=NAME.")
    for row, (line, cells) in enumerate(sheet.rows):
        if len(marked := [name for name in classes if marks[name][row] in ("1", "true")]) != 1:
            raise UserError(
                f"{table}, line {line} marks {len(marked)} classes, and an image has one. Correct or remove the row."
            )
        cells["label"] = marked[0]
    sheet.used["label"], sheet.others[:] = some(classes), [name for name in sheet.others if name not in classes]


def listed_files(
    table: Path, sheet: table_files.Sheet, root: Path, exclude: Sequence[str] = (), names: Sequence[str] = ()
) -> Rows:
    """Each file's row. `names` are found as we write them, however odd. A wrong row is refused with its line."""
    find, missing = Finder(root), []
    ours = {name.encode(errors="backslashreplace").decode(): name for name in names}
    rows: Rows = {}
    for line, record in sheet.rows:
        exact, text = re.sub(r"^'(?=\s*[=+@-]|[\t\r])", "", record["path"]), record["path"].strip()
        if not text:
            raise UserError(f"{table}, line {line} has no path. Fill it in, and remove totals and notes.")
        if excluded(text.replace("\\", "/"), exclude):
            continue
        fitting = [ours[exact]] if exact in ours else find(text) or find(tidy(text))
        if len(found := [path for path in fitting if not excluded(path, exclude)]) > 1:
            raise UserError(f"{table}, line {line}: '{text}' fits {some(found)}. Write the whole name.")
        missing += [] if fitting else [f"line {line} ({text})"]
        cells = {role: tidy(record[role]) for role in sheet.used if role != "path"}
        for path in found:
            first, earlier = rows.setdefault(path, (line, cells))
            if differing := [role for role in cells if cells[role] != earlier[role]]:
                raise UserError(
                    f"{table}, lines {first} and {line} give {path} two values of {differing[0]}. Keep one."
                )
    if missing:
        raise UserError(
            f"{table} names {len(missing)} files that are not there: {some(missing)}.\n"
            f"Correct or remove those rows. Paths are absolute, or relative to {find.root}."
        )
    return rows


def _check_cells(table: Path, rows: Rows) -> None:
    first: dict[tuple[str, str], tuple[str, int]] = {}
    for line, cells in rows.values():
        for name, value in cells.items():
            if (not value and name != "group") or (name == "label" and value.casefold() in NO_LABEL):
                raise UserError(
                    f"{table}, line {line} has no {name}{value and f' but {value}'}. Fill it in, or remove the row."
                )
            if name == "split" and value.lower() not in PARTS:
                raise UserError(f"{table}, line {line} has the split '{value}'. Write train, val or test.")
            if name == "domain" and (plain_name(value) == NO_DOMAIN or "/" in value or value.startswith(".")):
                raise UserError(f"{table}, line {line}: the domain '{value}' cannot name a run's folder. Rename it.")
            other, where = first.setdefault((name, spelling(value)), (value, line))
            if other != value and name != "split":
                raise UserError(
                    f"{table} has the {name} '{other}' (line {where}) and '{value}' (line {line}). Spell it one way."
                )
    labels = {key: own for (name, key), own in first.items() if name == "label"}
    words = {key: frozenset(map(spelling, re.findall(r"[^\s,;|\[\]'\"]+", own))) for key, (own, _) in labels.items()}
    shuffled = Counter(words.values())
    for key, (value, line) in labels.items():
        tags = [tag.strip() for tag in re.split("[,;|/+&]| and ", key)]
        listed = len(tags) > 1 and (re.search("[|;]", key) or set(tags) <= set(labels))
        if listed or (len(words[key]) > 1 and (words[key] <= set(labels) or shuffled[words[key]] > 1 or key[0] == "[")):
            raise UserError(
                f"{table}, line {line} has several labels, '{value}'. Keep one, or join them with a hyphen."
            )


def groups_beside(dataset: Dataset) -> dict[str, str]:
    """Of class folders: the groups that a table among them knows."""
    groups: dict[str, str] = {}
    for table in (path for name in SHIPPED for own in ("", "*/") for path in sorted(dataset.root.glob(own + name))):
        try:
            sheet = table_files.read(table, {role: HEADINGS[role] for role in ("path", "group")}, ["path", "group"])
        except UserError as error:
            print(f"The folders give the classes, and no groups come from a table: {error}")
            continue
        print(f"Columns of {table}: path: {sheet.used['path']}, group: {sheet.used['group']}")
        listed = _groups(listed_files(table, sheet, table.parent))
        groups |= {(table.parent.relative_to(dataset.root) / path).as_posix(): own for path, own in listed.items()}
    return groups


def _is_flat(folder: Path) -> bool:
    return bool(images_in(folder)) or {child.name.lower() for child in subfolders(folder)} <= {*IMAGE_FOLDERS, "data"}


def shipped_with(folder: Path) -> list[Path]:
    """The tables that lie among a folder's images, or among those of each part of its split."""
    parts = [child for child in subfolders(folder) if child.name.lower() in PARTS] or [folder]
    found = [
        next((part / name for name in SHIPPED if (part / name).is_file() and _is_flat(part)), None) for part in parts
    ]
    return [table for table in found if table] if all(found) else []


def read(tables: Sequence[Path], origin: Path, exclude: Sequence[str], columns: Sequence[str]) -> Dataset:
    """`origin` is the one table, or the folder of several. `columns` are ROLE=HEADING; no heading drops a role."""
    chosen = {role.lower(): [heading] * bool(heading) for role, _, heading in (text.partition("=") for text in columns)}
    if wrong := chosen.keys() - HEADINGS.keys():
        raise UserError(f"--columns has no role '{min(wrong)}'. Write ROLE=HEADING for {', '.join(HEADINGS)}.")
    taken = {table_files.column(heading) for own in chosen.values() for heading in own}
    roles = {
        role: [name for name in own if table_files.column(name) not in taken] for role, own in HEADINGS.items()
    } | chosen
    root, rows = origin if origin.is_dir() else origin.parent, Rows()
    for table in tables:
        required = list(dict.fromkeys(["path", *filter(chosen.get, chosen)]))
        sheet = table_files.read(table, roles, required, ", or pass --columns path=NAME label=NAME")
        rivals = [name for name in sheet.others if table_files.column(name) in map(table_files.column, roles["label"])]
        if "label" not in sheet.used:
            _one_hot(table, sheet)
        elif rivals and table_files.column(sheet.used["label"]) != "label":
            raise UserError(f"{table} has both {sheet.used['label']} and {rivals[0]}. Pass --columns label=NAME.")
        for person in (name for name in sheet.others if table_files.column(name) in map(table_files.column, PERSONS)):
            pairs = {(cells[person], cells.get("group")) for _, cells in sheet.rows if cells[person].strip()}
            if "group" not in chosen and len(pairs) > len(dict(pairs)):
                raise UserError(
                    f"{table} has one {person} in several of {sheet.used['group']}. Pass --columns group=NAME."
                )
        used = ", ".join(f"{role}: {name}" for role, name in sheet.used.items())
        print(f"Columns of {table}: {used}" + f"; not used: {some(sheet.others, 20)}" * bool(sheet.others))
        _check_cells(table, own := listed_files(table, sheet, table.parent, exclude))
        part = {} if table.parent == root else {"split": table.parent.name}
        rows |= {
            (table.parent.relative_to(root) / path).as_posix(): (line, part | cells)
            for path, (line, cells) in own.items()
        }
    if not rows:
        raise UserError(f"{tables[0]} has a header but no images. Add a row for each.")
    parts = {path: PARTS[cells["split"].lower()] for path, (_, cells) in rows.items() if "split" in cells}
    listed = defaultdict(list)
    for path, (_, cells) in rows.items():
        listed[cells.get("domain") or parts.get(path) or "site"].append(Sample(path, cells["label"]))
    known = catalog.recognise(list(listed))
    domains = {(known and known.domain(name)) or name: in_order(own) for name, own in listed.items()}
    check_classes(domains)
    return Dataset(root, dict(sorted(domains.items())), known, _groups(rows), parts, origin)


def _groups(rows: Rows) -> dict[str, str]:
    """An empty group, however it is written, is an image on its own."""
    named = {path: cells.get("group", "") for path, (_, cells) in rows.items()}
    return {path: group for path, group in named.items() if group.casefold() not in (*NO_LABEL, "-")}
