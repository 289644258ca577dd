"""Files of labels: reading them onto a site's images, and writing the ones that people fill in.

Our files have the columns path, label, pixels and draw. `pixels` binds a row to its picture, whatever that is called.
Nothing rewrites a `draw`: where an image is asked for again, the column `drawn_again` says so.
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
from styledg.site.labels import journal
from styledg.site.labels.answers import CANNOT_TELL, CHOSEN, OTHER, REVIEW, Draw, Draws, Labels, Sample
from styledg.site.labels.label_words import meaning
from styledg.site.labels.sample import Sampler

JOINT = " + "  # between two draws in a cell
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
    "drawn_again": ["drawn_again"],
    journal.COLUMN: [journal.COLUMN],
}


class Entry(NamedTuple):
    """One draw of a file's row, on the image that it is about. The row's last draw has its answer."""

    row: int  # of the evidence
    answer: str | None
    draw: Draw | str = ""  # a place in a random order, CHOSEN, REVIEW, or nothing
    table: Path | None = None
    line: int = 0

    @property
    def where(self) -> str:
        return f"{self.table}, line {self.line}"

    def for_each(self, draws: Sequence[Draw | str]) -> list["Entry"]:
        *earlier, last = draws or [""]
        return [*(self._replace(answer=None, draw=draw) for draw in earlier), self._replace(draw=last)]


def read(tables: Sequence[Path], root: Path, sampler: Sampler, representative: bool = False) -> Labels:
    """The files add up. `root` is the folder that their paths start from."""
    evidence = sampler.evidence
    entries: list[Entry] = []
    unswayed: set[int] = set()  # answered in a table that records no draw and shows no prediction
    for table in tables:
        sheet = read_sheet(table)
        journal.refuse_older_copy(table, sheet)
        check_columns(table, sheet, evidence.classes)
        if shows_predictions(sheet) and "prediction" not in map(heading_key, sheet.others):  # however it is headed
            sheet = _corrected_rows(table, sheet, evidence.classes)
        of_table = list(entries_of(table, sheet, root, evidence))
        entries += of_table
        if "draw" not in sheet.used and not shows_predictions(sheet):
            unswayed |= {entry.row for entry in of_table if entry.answer}
    labels = as_labels(entries, sampler, unswayed, representative)
    if not labels.decisions and not set(labels.answers.values()) & set(evidence.classes):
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
    labelled = {entry.row for entry in entries if entry.answer and entry.draw != REVIEW}
    answers = {row: str(entry.answer) for row, entry in first.items() if row in labelled}
    decisions = {row: str(entry.answer) for row, entry in first.items() if row not in labelled}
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
        sample = sampler.stated([row for row in answers if first[row].draw != CHOSEN])
    units = evidence.units.tolist()
    reached = set(sample.rows)
    draws_kept = draws_of([entry for entry in entries if entry.row in first or units[entry.row] in reached])
    return Labels(answers, sample, len(sampler.learnt_units(sorted(answers))), decisions, draws_kept)


def draws_of(entries: Sequence[Entry]) -> Draws:
    """Files may repeat each other's draws. A row ends in REVIEW as long as its only answer is a decision."""
    by_row: dict[int, list[Draw | str]] = defaultdict(list)
    for entry in entries:
        draws = by_row[entry.row]
        if entry.draw and entry.draw not in draws and (entry.draw != REVIEW or not draws):
            draws.append(entry.draw)
    labelled = {entry.row for entry in entries if entry.answer and entry.draw != REVIEW}
    for row in {entry.row for entry in entries if entry.answer} - labelled:
        by_row[row] += [REVIEW] * (by_row[row] != [REVIEW])
    return {row: tuple(draws) for row, draws in by_row.items()}


def shows_predictions(sheet: Sheet) -> bool:
    has_probabilities = "confidence" in sheet.others and any(heading.startswith("p_") for heading in sheet.others)
    return has_probabilities or "prediction" in map(heading_key, [*sheet.used.values(), *sheet.others])


def _corrected_rows(table: Path, sheet: Sheet, classes: Sequence[str]) -> Sheet:
    """Of a file of predictions. An untouched row still names the class whose probability is its `confidence`."""
    fix = "Put the classes that a person has checked in a new column `label`, or decide on them with label.py --review."
    said = []
    for line, cells in sheet.rows:
        stated = cells.get("confidence")
        predicted = [name for name in classes if stated and cells.get(f"p_{tidy(name)}") == stated]
        if cells.get("labelled") != "1" and tidy(cells["label"]):
            if not predicted and not cells.get("error"):
                raise UserError(f"{table}, line {line} has a prediction, and no sign that anybody checked it.\n{fix}")
            if meaning(tidy(cells["label"]), classes, f"{table}, line {line}") in predicted:
                continue
        if tidy(cells["label"]):
            said.append(Row(line, cells | {"draw": CHOSEN}))
    if not said:
        raise UserError(f"{table} holds predictions, of which none has been corrected.\n{fix}")
    print(f"{len(said)} rows of {table} were corrected or labelled. Its other predictions are no labels.")
    return sheet._replace(rows=said)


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


def check_columns(table: Path, sheet: Sheet, classes: Sequence[str]) -> None:
    """A column that is not read may hold somebody's corrections, or the draws, which are never passed over."""
    if journal.COLUMN in sheet.used and "draw" not in sheet.used:
        raise UserError(f"{table} has lost its column `draw`. Put that back, under that heading.")
    spelt = set(map(spelling, classes))
    label_headings = set(map(heading_key, ROLES["label"])) - {"prediction"}
    from_predictions = heading_key(sheet.used["label"]) == "prediction"
    for heading in sheet.others:
        if heading_key(heading) == "prediction" or _is_ours(heading):
            continue
        if any(Draw.parse(tidy(row[heading])) for _, row in sheet.rows):
            raise UserError(f"{table} has its random draws under `{heading}`. Put them back under `draw`.")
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
        draws = parse_draws(f"{cells.get('draw', '')}{JOINT}{cells.get('drawn_again', '')}", where)
        for row in rows_by_line.get(line, []):
            answer = meaning(tidy(cells["label"]), evidence.classes, where)
            yield from Entry(row, answer, table=table, line=line).for_each(draws)


def parse_draws(text: str, where: str) -> tuple[Draw | str, ...]:
    stated = [tidy(part).lower() for part in text.split(JOINT.strip()) if tidy(part)]
    for part in stated:
        if not Draw.parse(part) and part not in (CHOSEN, REVIEW):
            raise UserError(f"{where} has '{part}' in the column `draw`, which must stay as it was written.")
    return tuple(Draw.parse(part) or part for part in stated)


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
    named_rows = {as_written(name): row for row, name in enumerate(evidence.names)}
    rows = {}
    replaced: list[str] = []
    gone: list[str] = []
    taken: set[int] = set()
    for line, cells in sheet.rows:
        pixel_id = tidy(cells.get("pixels", "")).lower()
        if not pixel_id:
            continue
        named = named_rows.get(cells["path"], named_rows.get(tidy(cells["path"]).replace("\\", "/")))
        if pixel_id not in showing:
            (gone if named is None else replaced).append(f"line {line} ({cells['path']})")
        elif named is not None and named not in showing[pixel_id]:
            raise UserError(
                f"{table}, line {line} names two pictures: {cells['path']} by its path, and "
                f"{evidence.names[showing[pixel_id][0]]} by its pixels. The files have been renamed since.\n"
                "If the labels were given before that, empty the column `path`. If they were given to the files as "
                "they are called now, remove the columns `pixels` and `draw`."
            )
        else:
            rows[line] = min(showing[pixel_id], key=lambda row: (row != named, row in taken))
            taken.add(rows[line])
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
    if shows_predictions(sheet):  # which have rows for the files that were passed over
        unbound = [row for row in unbound if tidy(row.cells["label"])]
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


def with_asked(draws: Draws, asked: Mapping[int, Draw | str], evidence: Evidence) -> Draws:
    """With these units asked for too. A random order that has begun goes on after its last place."""

    def order_of(draw: Draw | str) -> tuple[int, str] | None:
        return (draw.seed, draw.folder_id) if isinstance(draw, Draw) else None

    grown = dict(draws)
    last_places: dict[tuple[int, str] | None, int] = defaultdict(int)
    for made in (made for of_row in draws.values() for made in of_row if isinstance(made, Draw)):
        last_places[order_of(made)] = max(last_places[order_of(made)], made.place)
    for unit, draw in asked.items():
        rows = evidence.rows_of(unit)
        earlier = [one for row in rows for one in draws.get(row, ()) if one != REVIEW]
        if isinstance(draw, Draw):
            if order_of(draw) in map(order_of, earlier):
                continue
            last_places[order_of(draw)] += 1
            draw = draw._replace(place=last_places[order_of(draw)])
        for row in rows:
            if isinstance(draw, Draw) or set(draws.get(row, ())) <= {REVIEW}:
                grown[row] = (*draws.get(row, ()), draw)
    return grown


def lines_of(
    evidence: Evidence, answers: Mapping[int, str], draws: Draws, notes: Mapping[str, Mapping[int, str]]
) -> list[list[str]]:
    """`notes` are further columns, by heading and row. Predictions are not shown, so they cannot sway the labels."""
    again = {row: JOINT.join(map(str, of_row[1:])) for row, of_row in draws.items() if of_row[1:]}
    further = {"drawn_again": again, **notes} if again else notes
    lines = [["path", "label", "pixels", "draw", *further]]
    for row in {**draws, **answers}:
        first_draw = next(iter(draws.get(row, ())), "")
        cells = [evidence.names[row], answers.get(row, ""), evidence.pixel_ids[row], str(first_draw)]
        lines.append(cells + [column.get(row, "") for column in further.values()])
    return lines


def write_new(path: Path, evidence: Evidence, labels: Labels, asked: Mapping[int, Draw | str]) -> None:
    """The labels so far, and then the units that are `asked` for."""
    draws = with_asked(labels.draws, asked, evidence)
    lines = lines_of(evidence, labels.with_decisions().answers, draws, {})
    files.claim(path)
    files.write_csv(path, lines, for_excel=True)
