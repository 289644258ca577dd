"""Which images are asked for next, and what becomes of each answer."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from styledg.runtime.errors import UserError
from styledg.site.fit import Fitter
from styledg.site.labelling.answer_file import AnswerFile
from styledg.site.labels import label_files, rounds
from styledg.site.labels.answers import CHOSEN, REVIEW, Draw, Labels


class Progress(NamedTuple):
    waiting: list[list[int]]  # the rows that are asked for next, of one image or one group at a time
    answers: Mapping[int, str]  # by row
    done: int
    total: int


class AnsweredMeanwhile(Exception):
    """Another tab, or an edit of the file, has given this image another answer."""


class Session:
    """Labelling in rounds. Every change is on disk before its call returns. Several threads may call it."""

    def __init__(self, file: AnswerFile, fitter: Fitter | None) -> None:
        """Without a `fitter` the labels only measure, so all images are drawn at random."""
        self.file = file
        self.evidence = file.sampler.evidence
        self.fitter = fitter
        self.reasons: Mapping[int, str] = {}  # by row, why it is up for review
        self._replaced_decisions: dict[int, str | None] = {}  # by row, so that undo can bring one back
        self._lock = threading.RLock()

    def labels(self, written: bool = False) -> Labels:
        """With `written`, only once the file holds them all."""
        with self._lock:
            self.file.refresh()
            if written and self.file.is_behind:
                raise UserError(f"{self.file.path} cannot be written. Close it in the program that has it open.")
            return self.file.labels()

    def progress(self) -> Progress:
        with self._lock:
            self.file.refresh()
            return self._progress()

    def _progress(self) -> Progress:
        """Starts the next round when the last is answered."""
        file = self.file
        if not self._waiting():
            asked = rounds.next_round(self.fitter, file.sampler, file.labels())
            draws = dict(label_files.with_asked(file.draws, asked, self.evidence))
            for row in file.labels().decisions:  # They stay decisions until their turn has come.
                draws[row] += (REVIEW,) * (draws[row][-1] != REVIEW)
            file.save(file.answers, draws)
        done = len(self.evidence.units[list(file.answers)].unique())
        return Progress(self._waiting(), file.answers, done, file.sampler.unit_count)

    def _waiting(self) -> list[list[int]]:
        """In the order of the draw, however the file is sorted. A drawn image that was reviewed is asked for again."""
        units = self.evidence.units.tolist()
        by_unit: dict[int, list[int]] = {}
        places: dict[int, float] = {}
        for row, draws in self.file.draws.items():
            if set(draws) != {REVIEW} and (row not in self.file.answers or draws[-1] == REVIEW):
                by_unit.setdefault(units[row], []).append(row)
                places[units[row]] = min((draw.place for draw in draws if isinstance(draw, Draw)), default=math.inf)
        return [by_unit[unit] for unit in sorted(by_unit, key=places.__getitem__)]

    def answer(self, rows: Sequence[int], answer: str | None, was: Sequence[str | None]) -> None:
        """None takes an answer back. `was` is what the person saw as each row's answer."""
        with self._lock:
            self.file.refresh()
            answers = dict(self.file.answers)
            draws = dict(self.file.draws)
            if any(answers.get(row) not in (seen, answer) for row, seen in zip(rows, was, strict=True)):
                raise AnsweredMeanwhile
            for row in rows:
                draws[row] = self._draws_after(row, answer)
                answers[row] = answer or ""
            self.file.save(answers, draws)

    def _draws_after(self, row: int, answer: str | None) -> tuple[Draw | str, ...]:
        earlier = self.file.answers.get(row)
        draws = self.file.draws.get(row, () if earlier else (CHOSEN,))
        if draws[1:] and draws[-1] == REVIEW:
            self._replaced_decisions[row] = earlier
            return draws[:-1]
        is_undone = answer and self._replaced_decisions.pop(row, None) == answer
        return (*draws, REVIEW) if is_undone else draws


class Review(Session):
    """Deciding on the marked images. The decisions teach nothing, so the marks stay as they are."""

    def __init__(self, file: AnswerFile, fitter: Fitter | None, reasons: Mapping[int, str]) -> None:
        super().__init__(file, fitter)
        self.reasons = reasons

    def _progress(self) -> Progress:
        waiting = [[row] for row in self.reasons if row not in self.file.answers]
        return Progress(waiting, self.file.answers, len(self.reasons) - len(waiting), len(self.reasons))

    def _draws_after(self, row: int, answer: str | None) -> tuple[Draw | str, ...]:
        draws = self.file.draws.get(row, ())
        if answer and row in self.file.answers:  # a correction
            return draws
        if draws[-1:] == (REVIEW,):
            draws = draws[:-1]
        return (*draws, REVIEW) if answer else draws
