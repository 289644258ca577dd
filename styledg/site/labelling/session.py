"""One file of labels in the making: which image comes next, and what the answers so far have measured."""

import threading
from pathlib import Path
from typing import NamedTuple

from styledg.data.listing import table_files
from styledg.runtime import files
from styledg.runtime.errors import UserError
from styledg.site.fit import Fitter
from styledg.site.labels import label_files, rounds
from styledg.site.labels.answers import Labels
from styledg.site.labels.label_files import Entry
from styledg.site.labels.sample import Draw, Sampler


class Progress(NamedTuple):
    waiting: list[int]  # the units that are asked for next
    answered: int


class AlreadyAnswered(Exception):
    """Another tab has given this image another answer."""


class Session:
    """Every change is on disk before its call returns. Several threads may call it."""

    def __init__(self, path: Path, root: Path, sampler: Sampler, fitter: Fitter | None) -> None:
        """Without a `fitter` the labels only measure, so all images are drawn at random."""
        self.path = path
        self.root = root
        self.sampler = sampler
        self.evidence = sampler.evidence
        self.fitter = fitter
        self._lock = threading.RLock()
        self._load()

    def _load(self) -> None:
        self._asked: dict[int, Draw | str] = {}  # by unit, in the order of asking
        self._answers: dict[int, str] = {}  # by row
        self._notes: dict[str, dict[int, str]] = {}  # a person's own columns, by heading and row
        self._stamp = self._stamp_on_disk()
        if not self._stamp or not self.path.stat().st_size:
            return
        sheet = table_files.read(self.path, label_files.ROLES, ["path", "label"])
        if "prediction" in map(table_files.heading_key, [*sheet.used.values(), *sheet.others]):
            raise UserError(f"{self.path} holds predictions, and label.py would rewrite it. Pass a new --labels file.")
        label_files.check_label_column(self.path, sheet, self.evidence.classes)
        entries = list(label_files.entries_of(self.path, sheet, self.root, self.evidence))
        answered = [entry.row for entry in entries if entry.answer]
        labels = label_files.as_labels(entries, self.sampler, () if "draw" in sheet.used else answered)
        self._answers = dict(labels.answers)
        if "draw" not in sheet.used:
            self._asked |= self.sampler.cells(labels.sample.rows)
        for entry in entries:
            self._asked.setdefault(int(self.evidence.units[entry.row]), entry.draw or label_files.CHOSEN)
        cells_by_line = dict(sheet.rows)
        for heading in sheet.others:
            self._notes[heading] = {entry.row: cells_by_line[entry.line].get(heading, "") for entry in entries}

    def _stamp_on_disk(self) -> tuple[int, ...] | None:
        return files.stamp(self.path) if self.path.exists() else None

    def _refresh(self) -> None:
        """Take in what another program has saved meanwhile, so that it is not written over."""
        if self._stamp_on_disk() not in (self._stamp, None):
            self._load()

    def _save(self, answers: dict[int, str]) -> None:
        label_files.write(self.path, self.evidence, answers, self._asked, self._notes)
        self._answers = answers
        self._stamp = self._stamp_on_disk()

    def rows_of(self, unit: int) -> list[int]:
        return (self.evidence.units == unit).nonzero()[:, 0].tolist()

    def labels(self) -> Labels:
        """As predict.py reads them from the file."""
        with self._lock:
            self._refresh()
            entries = []
            for row, unit in enumerate(self.evidence.units.tolist()):
                if unit in self._asked:
                    draw = self._asked[unit]
                    entries.append(Entry(row, self._answers.get(row), draw))
        return label_files.as_labels(entries, self.sampler)

    def progress(self) -> Progress:
        """Starts the next round when the last is answered."""
        with self._lock:
            self._refresh()
            if all(unit in self._answers for unit in self._asked):
                labels = self.labels()
                answered = dict.fromkeys(self._asked, label_files.CHOSEN)
                asked = rounds.next_round(self.fitter, self.sampler, labels)
                self._asked = asked | {unit: cell for unit, cell in answered.items() if unit not in asked}
            waiting = [unit for unit in self._asked if unit not in self._answers]
            return Progress(waiting, len(self._asked) - len(waiting))

    def answer(self, unit: int, answer: str) -> None:
        with self._lock:
            self._refresh()
            if unit not in self._asked or self._answers.get(unit, answer) != answer:
                raise AlreadyAnswered
            self._save(self._answers | dict.fromkeys(self.rows_of(unit), answer))

    def undo(self, unit: int) -> None:
        with self._lock:
            self._refresh()
            taken_back = set(self.rows_of(unit))
            self._save({row: answer for row, answer in self._answers.items() if row not in taken_back})
