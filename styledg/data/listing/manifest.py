"""A data set that tables list: a manifest of the user's, or the tables that come with the images."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from styledg.data.decoding.images import visible
from styledg.data.listing import camelyon, catalog, class_names, table_files
from styledg.data.listing.catalog import plain_name
from styledg.data.listing.finding import IMAGE_FOLDERS, images_in, subfolders
from styledg.data.listing.layouts import PARTS, Dataset, Sample, excluded, in_order
from styledg.data.listing.table_files import Row, Sheet, heading_key, spelling, tidy
from styledg.data.listing.table_rows import (
    HEADINGS,
    PATH_AND_GROUP,
    PERSON_HEADINGS,
    Rows,
    check_cells,
    groups_of,
    listed_files,
)
from styledg.runtime.errors import UserError, some

SHIPPED = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # Hugging Face and Roboflow put these beside the images.

Headings = Mapping[str, Sequence[str]]  # by role


def _is_flat(folder: Path) -> bool:
    """Whether the folder holds its images itself, or in a folder such as images/, and not in class folders."""
    if images_in(folder):
        return True
    return all(child.name.lower() in (*IMAGE_FOLDERS, "data") for child in subfolders(folder))


def _shipped_table(folder: Path) -> Path | None:
    for name in SHIPPED:
        if (folder / name).is_file() and _is_flat(folder):
            return folder / name
    return None


def shipped_with(folder: Path) -> list[Path]:
    """Return the table among a folder's images, or the table of each part of its split if all parts have one."""
    if camelyon.lies_in(folder):
        return [folder / "metadata.csv"]
    parts = [child for child in subfolders(folder) if child.name.lower() in PARTS]
    tables = []
    for part in parts or [folder]:
        table = _shipped_table(part)
        if table is None:
            return []
        tables.append(table)
    return tables


def _tables_at_top(root: Path) -> Iterator[Path]:
    for name in SHIPPED:
        yield from sorted(root.glob(name))
        yield from sorted(root.glob(f"*/{name}"))


def _path_from_root(root: Path, table: Path, path: str) -> str:
    """Turn a path that starts at the table's folder into one that starts at `root`."""
    return (table.parent.relative_to(root) / path).as_posix()


def refuse_other_labels_beside(dataset: Dataset, exclude: Sequence[str]) -> None:
    """Stop if a table among the folders gives other labels than they do. The folders may then be patients or slides."""
    classes = {sample.label for samples in dataset.domains.values() for sample in samples}
    image_count = sum(dataset.counts().values())
    at_top = [path for path in sorted(dataset.root.iterdir()) if path.suffix.lower() != ".txt" and visible(path.name)]
    for table in dict.fromkeys([*filter(table_files.is_table, at_top), *_tables_at_top(dataset.root)]):
        name = table.relative_to(dataset.root).as_posix()
        cause = None if excluded(name, exclude) else _why_labels_differ(table, dataset, classes, image_count)
        if cause:
            raise UserError(
                f"{table} seems to give labels, but {cause}. "
                f"So the folders ({some(sorted(classes), 3)}) may not be the classes.\n"
                f"To use the table, pass it as --dataset, with --columns if needed. To use the folders, pass --exclude "
                f"{shlex.quote(name)}"
            )


def _why_labels_differ(table: Path, dataset: Dataset, classes: set[str], image_count: int) -> str | None:
    try:
        sheet = table_files.read(table, {"label": HEADINGS["label"], "path": HEADINGS["path"]}, ["label"])
    except UserError:
        return _why_unnamed_labels_differ(table, image_count)
    labels = {plain_name(cells["label"]) for _, cells in sheet.rows} - {""}
    only_lists_classes = len(sheet.rows) <= len(classes) and "path" not in sheet.used
    if only_lists_classes or not labels:
        return None
    if "path" not in sheet.used:
        return None if labels & {plain_name(name) for name in classes} else "names no files"
    try:
        rows = listed_files(table, sheet, table.parent)
    except UserError:
        return None if labels & {plain_name(name) for name in classes} else "its files cannot be found"
    folder_of = {sample.path: sample.label for samples in dataset.domains.values() for sample in samples}
    pairs = set()
    for path, (_, cells) in rows.items():
        folder = folder_of.get(_path_from_root(dataset.root, table, path))
        if folder and cells["label"]:
            pairs.add((folder, spelling(cells["label"])))
    is_one_to_one = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
    return None if is_one_to_one else "they differ from the folders' names"


def _why_unnamed_labels_differ(table: Path, image_count: int) -> str | None:
    """A data set's own table with a row for each image, but no known heading, is likely to hold its labels."""
    if table.name not in SHIPPED:
        return None
    try:
        table_files.read(table, {"path": HEADINGS["path"]}, ["path"])
    except UserError:
        if len(table.read_bytes().splitlines()) >= image_count:
            return "names no files"
    return None


def groups_beside(dataset: Dataset, exclude: Sequence[str]) -> dict[str, str]:
    """For a data set in class folders, return the groups that a table among those folders gives."""
    groups = {}
    for table in _tables_at_top(dataset.root):
        if excluded(table.relative_to(dataset.root).as_posix(), exclude):
            continue
        try:
            sheet = table_files.read(table, PATH_AND_GROUP, ["path", "group"])
        except UserError as error:
            print(f"The folders give the classes, and no groups come from a table: {error}")
            continue
        print(f"Columns of {table}: path: {sheet.used['path']}, group: {sheet.used['group']}")
        rows = listed_files(table, sheet, table.parent)
        for path, group in groups_of(rows).items():
            groups[_path_from_root(dataset.root, table, path)] = group
    return groups


def read(tables: Sequence[Path], origin: Path, exclude: Sequence[str], columns: Sequence[str]) -> Dataset:
    """List the data set that tables describe. `origin` is the one table, or the folder of several.

    `columns` are written ROLE=HEADING. An empty heading drops the role.
    """
    chosen = _parse_columns(columns)
    root = origin if origin.is_dir() else origin.parent
    rows: Rows = {}
    for table in tables:
        sheet = _read_sheet(table, chosen)
        wanted = [row for row in sheet.rows if tidy(row.cells["label"]) not in exclude]
        if len(wanted) < len(sheet.rows):
            print(f"--exclude leaves out {len(sheet.rows) - len(wanted)} rows of {table} for their label")
        table_rows = listed_files(table, sheet._replace(rows=wanted), table.parent, exclude)
        check_cells(table, table_rows)
        for path, (line, cells) in table_rows.items():
            if table.parent != root:  # The table lies in a part's folder, which gives the split unless a column does.
                cells = {"split": table.parent.name} | cells
            rows[_path_from_root(root, table, path)] = Row(line, cells)
    if not rows:
        raise UserError(f"{tables[0]} has a header but no images. Add a row for each.")
    return _dataset_from_rows(rows, root, origin)


def _parse_columns(columns: Sequence[str]) -> Headings:
    """Return the user's heading for each role that they name, as a list that is empty for a dropped role."""
    chosen = {}
    for text in columns:
        role, _, heading = text.partition("=")
        chosen[role.lower()] = [heading] if heading else []
    unknown_roles = chosen.keys() - HEADINGS.keys()
    if unknown_roles:
        raise UserError(f"--columns has no role '{min(unknown_roles)}'. Write ROLE=HEADING for {', '.join(HEADINGS)}.")
    return chosen


def _headings_by_role(chosen: Headings) -> Headings:
    """Give a role the user's heading, or else its usual ones, without those that the user gave to another role."""
    taken = {heading_key(heading) for headings in chosen.values() for heading in headings}
    roles = {}
    for role, usual_headings in HEADINGS.items():
        if role in chosen:
            roles[role] = chosen[role]
        else:
            roles[role] = [heading for heading in usual_headings if heading_key(heading) not in taken]
    return roles


def _read_sheet(table: Path, chosen: Headings) -> Sheet:
    """Read a table, make sure that its labels and groups are beyond doubt, and say which columns are used."""
    roles = _headings_by_role(chosen)
    required = ["path"] + [role for role, headings in chosen.items() if headings and role != "path"]
    sheet = camelyon.sheet_of(table) if camelyon.lies_in(table.parent) and not chosen else None
    sheet = sheet or table_files.read(table, roles, required, ", or pass --columns path=NAME label=NAME")
    if "label" in sheet.used:
        _refuse_rival_labels(table, sheet, roles["label"])
    else:
        _add_one_hot_labels(table, sheet)
    if "group" not in chosen:
        _refuse_person_in_several_groups(table, sheet)
    summary = ", ".join(f"{role}: {heading}" for role, heading in sheet.used.items())
    if sheet.others:
        summary += f"; not used: {some(sheet.others, 20)}"
    print(f"Columns of {table}: {summary}")
    return sheet


def _unused_columns_among(sheet: Sheet, headings: Iterable[str]) -> list[str]:
    keys = {heading_key(heading) for heading in headings}
    return [heading for heading in sheet.others if heading_key(heading) in keys]


def _refuse_rival_labels(table: Path, sheet: Sheet, label_headings: Sequence[str]) -> None:
    """Of two columns that could hold the labels, only one that is called `label` is taken without asking."""
    rivals = _unused_columns_among(sheet, label_headings)
    if rivals and heading_key(sheet.used["label"]) != "label":
        raise UserError(f"{table} has both {sheet.used['label']} and {rivals[0]}. Pass --columns label=NAME.")


def _refuse_person_in_several_groups(table: Path, sheet: Sheet) -> None:
    """A split by such groups could put one person on both of its sides."""
    for heading in _unused_columns_among(sheet, PERSON_HEADINGS):
        groups_by_person = defaultdict(set)
        for _, cells in sheet.rows:
            person = cells[heading]
            if person.strip():
                groups_by_person[person].add(cells.get("group"))
        if any(len(groups) > 1 for groups in groups_by_person.values()):
            raise UserError(
                f"{table} has one {heading} in several of {sheet.used['group']}. Pass --columns group=NAME."
            )


def _add_one_hot_labels(table: Path, sheet: Sheet) -> None:
    """Label each row with the heading of its column that holds a 1. The sheet is changed in place."""
    marks = {}
    for heading in sheet.others:
        marks[heading] = [spelling(tidy(cells.get(heading, "")) or "0") for _, cells in sheet.rows]
    classes = [heading for heading, column in marks.items() if set(column) <= {"0", "1", "false", "true"}]
    if len(classes) < 2:
        headings = some([*sheet.used.values(), *sheet.others], 12)
        raise UserError(f"{table} has no column of labels among {headings}. Pass --columns label=NAME.")
    for index, (line, cells) in enumerate(sheet.rows):
        marked = [name for name in classes if marks[name][index] in ("1", "true")]
        if len(marked) != 1:
            raise UserError(
                f"{table}, line {line} marks {len(marked)} classes, and an image has one. Correct or remove the row."
            )
        cells["label"] = marked[0]
    sheet.used["label"] = some(classes)
    sheet.others[:] = [heading for heading in sheet.others if heading not in classes]


def _dataset_from_rows(rows: Rows, root: Path, origin: Path) -> Dataset:
    """Without a column of domains, the parts of the split stand in for them. Without those, there is one site."""
    parts = {}
    samples_by_domain = defaultdict(list)
    for path, (_, cells) in rows.items():
        if "split" in cells:
            parts[path] = PARTS[cells["split"].lower()]
        domain = cells.get("domain") or parts.get(path) or "site"
        samples_by_domain[domain].append(Sample(path, cells["label"]))
    known = catalog.recognise(list(samples_by_domain))
    domains = {catalog.published_domain(known, name): in_order(samples) for name, samples in samples_by_domain.items()}
    class_names.check(domains)
    return Dataset(root, dict(sorted(domains.items())), known, groups_of(rows), parts, origin)
