"""What people have said of a site's images, and which of those images were drawn at random."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from styledg.site.evidence import Evidence

CANNOT_TELL = "cannot tell"
OTHER = "other: "  # before the name of a class that the model lacks
LACKING = -1  # the number of such a class
UNKNOWN = -2  # the number of a sampled image that has no class

# How an image came to be asked for, unless by a random draw.
CHOSEN = "chosen"  # It teaches, and measures nothing.
REVIEW = "review"  # It was marked. The answer replaces its prediction, and neither teaches nor measures.


class Draw(NamedTuple):
    """What a sample's column `draw` says of one row."""

    place: int  # in the random order, from 1
    drawn_from: int
    seed: int
    folder_id: str

    def __str__(self) -> str:
        return f"random {self.place} of {self.drawn_from} (seed {self.seed} folder {self.folder_id})"

    @staticmethod
    def parse(text: str) -> "Draw | None":
        match = re.fullmatch(r"random (\d{1,9}) of (\d{1,9}) \(seed (\d{1,20}) folder (\w+)\)", text.lower())
        return Draw(int(match[1]), int(match[2]), int(match[3]), match[4]) if match else None


Draws = Mapping[int, tuple[Draw | str, ...]]  # by row, each way in which it was asked for, the earliest first


@dataclass(frozen=True)
class Sample:
    """Units that were drawn at random. Only these measure anything."""

    rows: Sequence[int] = ()  # in the order of the draw, labelled or not
    lost: int = 0  # more were drawn, but their rows have been deleted
    drawn_from: int = 0  # the units that the folder held
    of_this_folder: bool = True  # no image has come or gone since
    on_users_word: bool = False  # Nothing was drawn: the user says that these images are a fair sample.


@dataclass(frozen=True)
class Labels:
    answers: Mapping[int, str] = field(default_factory=dict)  # by row: a class, CANNOT_TELL, or OTHER and a name
    sample: Sample = Sample()
    not_measuring: int = 0  # labelled images that the model or the site file had learnt from
    decisions: Mapping[int, str] = field(default_factory=dict)  # the answers of a review, on other rows
    draws: Draws = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.answers or self.decisions)

    def with_decisions(self) -> "Labels":
        """All that people have said. It is for showing, since a review's images are no fair ones to learn from."""
        return Labels({**self.decisions, **self.answers}, self.sample, draws=self.draws)

    def sampled(self, evidence: Evidence) -> list[int]:
        """The rows of the sample's units, labelled or not."""
        if self.sample.on_users_word:
            return list(self.sample.rows)
        return torch.isin(evidence.units, torch.tensor(self.sample.rows, dtype=torch.long)).nonzero()[:, 0].tolist()

    def numbers(self, classes: Sequence[str]) -> dict[int, int]:
        """By row, the class's number or LACKING. An image of which nobody could tell has none."""
        index = {name: number for number, name in enumerate(classes)}
        told = {row: answer for row, answer in self.answers.items() if answer in index or answer != CANNOT_TELL}
        return {row: index.get(answer, LACKING) for row, answer in told.items()}
