"""The file that label.py keeps its answers in, while people may edit it too."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from styledg.data.listing import table_files
from styledg.data.listing.table_files import Sheet
from styledg.runtime import files
from styledg.runtime.errors import UserError
from styledg.site.labels import journal, label_files
from styledg.site.labels.answers import CHOSEN, Draws, Labels
from styledg.site.labels.journal import Cells, Journal, changes
from styledg.site.labels.label_files import JOINT, Entry
from styledg.site.labels.sample import Sampler


class AnswerFile:
    """A change goes into the journal first. A file that cannot be read is never written."""

    def __init__(self, path: Path, root: Path, sampler: Sampler) -> None:
        self.path = path
        self.root = root
        self.sampler = sampler
        self.answers: Mapping[int, str] = {}  # by row
        self.draws: Draws = {}
        self.is_behind = False  # The journal has changes that the file lacks.
        self._notes: dict[str, dict[int, str]] = {}  # a person's own columns, by heading and row
        self._pictures = self._picture_keys()
        self._journal = Journal(path)
        self._stamp = self._stamp_on_disk()
        sheet = self._sheet()
        found = self._read(sheet)
        if sheet is None or not (self._journal.save_of(sheet) or self._journal.knows(found)):
            self._journal.begin(found)
        self._take_in(sheet, found)

    def _picture_keys(self) -> dict[int, str]:
        """By row, what names its picture wherever that is moved. Identical ones are numbered."""
        evidence = self.sampler.evidence
        seen: Counter[str] = Counter()
        keys = {}
        for row in sorted(range(len(evidence)), key=evidence.names.__getitem__):
            pixel_id = evidence.pixel_ids[row]
            seen[pixel_id] += 1
            keys[row] = f"{pixel_id} {seen[pixel_id]}"
        return keys

    def _stamp_on_disk(self) -> tuple[int, ...] | None:
        return files.stamp(self.path) if self.path.exists() else None

    def _sheet(self) -> Sheet | None:
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        return table_files.read(self.path, label_files.ROLES, ["path", "label"])

    def _as_cells(self, answers: Mapping[int, str], draws: Draws) -> Cells:
        cells = {f"draw {self._pictures[row]}": JOINT.join(map(str, of_row)) for row, of_row in draws.items()}
        return cells | {f"label {self._pictures[row]}": answer for row, answer in answers.items()}

    def _read(self, sheet: Sheet | None) -> Cells:
        if sheet is None:
            return {}
        evidence = self.sampler.evidence
        if label_files.shows_predictions(sheet):
            raise UserError(f"{self.path} holds predictions, and label.py would rewrite it. Pass a new --labels file.")
        label_files.check_columns(self.path, sheet, evidence.classes)
        entries = list(label_files.entries_of(self.path, sheet, self.root, evidence))
        answered = [entry.row for entry in entries if entry.answer]
        labels = label_files.as_labels(entries, self.sampler, () if "draw" in sheet.used else answered)
        answers = labels.with_decisions().answers
        draws = label_files.draws_of(entries)
        if "draw" not in sheet.used:
            draws = label_files.with_asked(draws, self.sampler.cells(labels.sample.rows), evidence)
        cells_by_line = dict(sheet.rows)
        own_columns = {heading: heading for heading in sheet.others}
        own_columns |= {heading: role for role, heading in sheet.used.items() if role == "group"}
        self._notes = {
            heading: {entry.row: cells_by_line[entry.line].get(key, "") for entry in entries}
            for heading, key in own_columns.items()
        }
        return self._as_cells(
            answers, {row: of_row or (() if row in answers else (CHOSEN,)) for row, of_row in draws.items()}
        )

    def _take_in(self, sheet: Sheet | None, found: Cells) -> None:
        """A file that names no save counts as an edit of the first."""
        if sheet:
            save = self._journal.save_of(sheet) or 1
            self._journal.add(changes(self._journal.cells(save), found), edit_of=save)
        self._follow_journal()
        self.is_behind = bool(changes(found, self._as_cells(self.answers, self.draws)))

    def _follow_journal(self) -> None:
        rows = {picture: row for row, picture in self._pictures.items()}
        answers = {}
        draws = {}
        for key, text in self._journal.cells().items():
            column, _, picture = key.partition(" ")
            if text and picture in rows and column == "label":
                answers[rows[picture]] = text
            elif text and picture in rows:
                draws[rows[picture]] = label_files.parse_draws(text, str(self._journal.path))
        self.answers = answers
        self.draws = draws

    def refresh(self) -> None:
        """Take in what another program has saved, and put back what that has left out."""
        stamp = self._stamp_on_disk()
        if stamp != self._stamp:
            sheet = self._sheet()
            self._take_in(sheet, self._read(sheet))
            self._stamp = stamp
        if not self.is_behind:
            return
        marks = dict.fromkeys([*self.draws, *self.answers], self._journal.mark)
        notes = {**self._notes, journal.COLUMN: marks}
        lines = label_files.lines_of(self.sampler.evidence, self.answers, self.draws, notes)
        try:
            files.write_csv(self.path, lines, for_excel=True)
        except PermissionError:  # Excel holds it. The page says so, and each later call tries again.
            return
        self._stamp = self._stamp_on_disk()
        self.is_behind = False

    def save(self, answers: Mapping[int, str], draws: Draws) -> None:
        changed = changes(self._as_cells(self.answers, self.draws), self._as_cells(answers, draws))
        self._journal.add(changed)
        self._follow_journal()
        self.is_behind |= bool(changed)
        self.refresh()

    def labels(self) -> Labels:
        """As predict.py reads them from the file."""
        entries = []
        for row in {**self.draws, **self.answers}:
            entries += Entry(row, self.answers.get(row)).for_each(self.draws.get(row, ()))
        return label_files.as_labels(entries, self.sampler)
