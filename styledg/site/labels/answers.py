"""What people have said of a site's images, and which of those images were drawn at random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from styledg.site.evidence import Evidence

CANNOT_TELL = "cannot tell"
OTHER = "other: "  # before the name of a class that the model lacks
LACKING = -1  # the number of such a class
UNKNOWN = -2  # the number of a sampled image that has no class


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

    def __bool__(self) -> bool:
        return bool(self.answers)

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
