"""Files of labels: reading them onto a site's images, and writing the ones that people fill in.

Our files have the columns path, label, pixels and draw. `pixels` binds a row to its picture, whatever that is called.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from styledg.data.listing import table_files
from styledg.data.listing.table_files import Row, Sheet, heading_key, spelling, tidy
from styledg.data.listing.table_rows import HEADINGS, as_written, listed_files
from styledg.runtime import files
from styledg.runtime.errors import UserError, some, warn
from styledg.site.evidence import Evidence
from styledg.site.labels.answers import CANNOT_TELL, OTHER, Labels, Sample
from styledg.site.labels.label_words import meaning
from styledg.site.labels.sample import Draw, Sampler

COLUMNS = "path", "label", "pixels", "draw"
CHOSEN = "chosen"  # in the column `draw`: this image teaches, but was not drawn at random
CORRECTIONS = [
    f"{adjective}_{noun}"
    for adjective in "true correct corrected actual real final reviewed reviewer manual human new".split()
    for noun in ("label", "class", "diagnosis", "prediction")
] + "truth ground_truth correction corrected actual".split()
ROLES = {
    "path": HEADINGS["path"],
    "label": [*CORRECTIONS, *HEADINGS["label"], "prediction"],
    "group": HEADINGS["group"],
    "pixels": ["pixels"],
    "draw": ["draw"],
}


class Entry(NamedTuple):
    """One row of a file, on the image that it is about."""

    row: int  # of the evidence
    answer: str | None
    draw: Draw | str  # a place in a random order, CHOSEN, or nothing
    table: Path | None = None
    line: int = 0

    @property
    def where(self) -> str:
        return f"{self.table}, line {self.line}"


def read(tables: Sequence[Path], root: Path, sampler: Sampler, representative: bool = False) -> Labels:
    """The files add up. `root` is the folder that their paths start from."""
    evidence = sampler.evidence
    entries: list[Entry] = []
    unswayed: set[int] = set()  # answered in a table that records no draw and shows no prediction
    for table in tables:
        sheet = read_sheet(table)
        check_label_column(table, sheet, evidence.classes)
        of_table = list(entries_of(table, sheet, root, evidence))
        entries += of_table
        if heading_key(sheet.used["label"]) == "prediction":
            print(f"Every prediction in {table} is taken as checked. To pass only some, add a column `label`.")
        elif "draw" not in sheet.used and "prediction" not in map(heading_key, sheet.others):
            unswayed |= {entry.row for entry in of_table if entry.answer}
    labels = as_labels(entries, sampler, unswayed, representative)
    if not set(labels.answers.values()) & set(evidence.classes):
        named = some([str(table) for table in tables])
        raise UserError(f"{named} has no label that the model knows. Take them from: {some(evidence.classes, 40)}.")
    lacking = {entry.answer: entry.where for entry in entries if entry.answer and entry.answer.startswith(OTHER)}
    if lacking:
        named = some([f"'{answer.removeprefix(OTHER)}' ({where})" for answer, where in lacking.items()])
        warn(f"the model lacks {named}. Those images count as errors, and are marked for review.")
    return labels


def as_labels(
    entries: Sequence[Entry], sampler: Sampler, unswayed: Collection[int] = (), representative: bool = False
) -> Labels:
    evidence = sampler.evidence
    first: dict[int, Entry] = {}
    for entry in (entry for entry in entries if entry.answer):
        earlier = first.setdefault(entry.row, entry)
        if earlier.answer == CANNOT_TELL:
            first[entry.row] = entry
        elif entry.answer not in (earlier.answer, CANNOT_TELL):
            name = evidence.names[entry.row]
            raise UserError(f"{earlier.where} and {entry.where} give {name} two labels. Keep one.")
    answers = {row: str(entry.answer) for row, entry in first.items()}
    answered = set(evidence.units[list(answers)].tolist())

    samples = [Sample()]
    draws = [(entry.row, entry.draw) for entry in entries if isinstance(entry.draw, Draw)]
    if draws:
        samples.append(sampler.recorded(draws, answered))
    if unswayed:
        samples.append(
            sampler.recognised(set(evidence.units[list(unswayed)].tolist()) | set(samples[-1].rows) & answered)
        )
    sample = max(samples, key=lambda sample: sum(unit in answered for unit in sample.rows))
    if representative:  # The file itself knows that a chosen image is no fair one.
        sample = sampler.stated([row for row, entry in first.items() if entry.draw != CHOSEN])
    return Labels(answers, sample, not_measuring=len(sampler.learnt_units(sorted(answers))))


def read_sheet(table: Path) -> Sheet:
    """A table may name groups in place of images."""
    try:
        return table_files.read(table, ROLES, ["path", "label"])
    except UserError as no_paths:
        try:
            sheet = table_files.read(table, ROLES, ["group", "label"])
        except UserError:
            raise no_paths from None
    return sheet._replace(rows=[Row(line, cells | {"path": ""}) for line, cells in sheet.rows])


def check_label_column(table: Path, sheet: Sheet, classes: Sequence[str]) -> None:
    """Class names in a column that is not read may be somebody's corrections, so they are never passed over."""
    spelt = set(map(spelling, classes))
    label_headings = set(map(heading_key, ROLES["label"])) - {"prediction"}
    from_predictions = heading_key(sheet.used["label"]) == "prediction"
    for heading in sheet.others:
        if heading_key(heading) == "prediction" or _is_ours(heading):
            continue
        cells = [(line, spelling(tidy(row.get(heading, ""))), spelling(tidy(row["label"]))) for line, row in sheet.rows]
        differing = [line for line, cell, label in cells if cell in spelt and cell != label]
        if differing and (from_predictions or heading_key(heading) in label_headings):
            raise UserError(
                f"{table}, line {differing[0]} has one class in `{sheet.used['label']}` and another in `{heading}`.\n"
                "Call the column that holds the checked classes `label`, and remove any other column of labels."
            )


def _is_ours(heading: str) -> bool:
    """A column of predict.py's own, whose 0 and 1 could pass for classes."""
    return heading.startswith("p_") or heading in ("confidence", "uncertainty", "unfamiliar", "labelled", "review")


def entries_of(table: Path, sheet: Sheet, root: Path, evidence: Evidence) -> Iterator[Entry]:
    """A label is for its row's image. Only a row that names a group and no image labels the whole group."""
    of_groups = {line: tidy(cells["group"]) for line, cells in sheet.rows if _names_a_group(cells)}
    of_images = sheet._replace(rows=[row for row in sheet.rows if row.line not in of_groups])
    found = _by_pixels(table, of_images, evidence) | _by_path(table, of_images, root, evidence)
    rows_by_line = {line: [row] for line, row in found.items()} | _by_group(table, of_groups, evidence)
    for line, cells in sheet.rows:
        where = f"{table}, line {line}"
        stated = tidy(cells.get("draw", "")).lower()
        draw = Draw.parse(stated) or stated
        if isinstance(draw, str) and draw not in ("", CHOSEN):
            raise UserError(f"{where} has '{stated}' in the column `draw`, which must stay as it was written.")
        for row in rows_by_line.get(line, []):
            yield Entry(row, meaning(tidy(cells["label"]), evidence.classes, where), draw, table, line)


def _names_a_group(cells: Mapping[str, str]) -> bool:
    return bool(tidy(cells.get("group", ""))) and not tidy(cells["path"]) and not tidy(cells.get("pixels", ""))


def _by_group(table: Path, groups_by_line: Mapping[int, str], evidence: Evidence) -> dict[int, list[int]]:
    members = defaultdict(list)
    for row, name in enumerate(evidence.names):
        if name in evidence.groups:
            members[spelling(evidence.groups[name])].append(row)
    for line, group in groups_by_line.items():
        if spelling(group) not in members:
            raise UserError(
                f"{table}, line {line} labels the group '{group}', which --images does not have. "
                "Pass --images a table of path and group, or label the images by their paths."
            )
    return {line: members[spelling(group)] for line, group in groups_by_line.items()}


def _by_pixels(table: Path, sheet: Sheet, evidence: Evidence) -> dict[int, int]:
    """By line, the row of the picture that it names. Of identical pictures, the one of that name comes first."""
    showing = defaultdict(list)
    for row, pixel_id in enumerate(evidence.pixel_ids):
        showing[pixel_id].append(row)
    names = {as_written(name): name for name in evidence.names}
    rows = {}
    replaced: list[str] = []
    gone: list[str] = []
    taken: set[int] = set()
    for line, cells in sheet.rows:
        pixel_id = tidy(cells.get("pixels", "")).lower()
        if not pixel_id:
            continue
        name = names.get(cells["path"]) or names.get(tidy(cells["path"]).replace("\\", "/"))
        if pixel_id in showing:
            rows[line] = min(showing[pixel_id], key=lambda row: (evidence.names[row] != name, row in taken))
            taken.add(rows[line])
        else:
            (replaced if name else gone).append(f"line {line} ({cells['path']})")
    if replaced:
        raise UserError(
            f"{table} was made for other pictures: {len(replaced)} of its names now show something else, such as "
            f"{replaced[0]}.\nPass the labels of this site, or draw a sample of it under a new name with --sample."
        )
    if gone:
        raise UserError(
            f"{table} is about {len(gone)} pictures that are not among the readable images: {some(gone)}.\n"
            "Pass the --images that it was made for, or remove those rows."
        )
    return rows


def _by_path(table: Path, sheet: Sheet, root: Path, evidence: Evidence) -> dict[int, int]:
    """For the lines that name no pixels."""
    unbound = [row for row in sheet.rows if not tidy(row.cells.get("pixels", ""))]
    if not unbound:
        return {}
    listed = listed_files(table, sheet._replace(rows=unbound), root, names=[*evidence.names, *evidence.unreadable])
    index = {name: row for row, name in enumerate(evidence.names)}
    unreadable = [path for path, (_, cells) in listed.items() if path in evidence.unreadable and cells["label"]]
    if unreadable:
        raise UserError(f"{table} labels images that cannot be read: {some(unreadable)}. Remove those rows.")
    known = index.keys() | evidence.unreadable.keys()
    outside = [f"line {line} ({path})" for path, (line, _) in listed.items() if path not in known]
    if outside:
        raise UserError(f"{table} names files that are not among the images to predict: {some(outside)}. Remove them.")
    return {line: index[path] for path, (line, _) in listed.items() if path in index}


def write(
    path: Path,
    evidence: Evidence,
    answers: Mapping[int, str],
    asked: Mapping[int, Draw | str],
    notes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """`asked` has the units to list, in order, with their `draw`. Other labelled images follow them.

    `notes` are further columns, by heading and row. Predictions are not shown, so that they cannot sway the labels.
    """
    places = {unit: place for place, unit in enumerate(asked)}
    units = evidence.units.tolist()
    rows = [row for row, unit in enumerate(units) if unit in asked or row in answers]
    rows.sort(key=lambda row: places.get(units[row], len(places)))
    notes = notes or {}
    lines = [[*COLUMNS, *notes]]
    for row in rows:
        draw = asked.get(units[row], CHOSEN)
        cells = [evidence.names[row], answers.get(row, ""), evidence.pixel_ids[row], str(draw)]
        lines.append(cells + [column.get(row, "") for column in notes.values()])
    files.write_csv(path, lines, for_excel=True)
