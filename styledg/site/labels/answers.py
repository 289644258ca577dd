"""What people have said of a site's images, and which of those images were drawn at random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from styledg.runtime.errors import UserError
from styledg.site.evidence import Evidence

CANNOT_TELL = "cannot tell"
OTHER = "other: "  # before the name of a class that the model lacks
LACKING = -1  # the number of such a class


@dataclass(frozen=True)
class Sample:
    """Units that were drawn at random. Only these measure anything."""

    rows: Sequence[int] = ()  # in the order of the draw, labelled or not
    lost: int = 0  # more were drawn, but their rows have been deleted
    drawn_from: int = 0  # the units that the folder held
    of_this_folder: bool = True  # no image has come or gone since


@dataclass(frozen=True)
class Labels:
    answers: Mapping[int, str] = field(default_factory=dict)  # by row: a class, CANNOT_TELL, or OTHER and a name
    sample: Sample = Sample()
    not_measuring: int = 0  # labelled images that the model or the site file had learnt from

    def __bool__(self) -> bool:
        return bool(self.answers)

    def numbers(self, classes: Sequence[str]) -> dict[int, int]:
        """By row, the class's number or LACKING. An image of which nobody could tell has none."""
        index = {name: number for number, name in enumerate(classes)}
        told = {row: answer for row, answer in self.answers.items() if answer in index or answer != CANNOT_TELL}
        return {row: index.get(answer, LACKING) for row, answer in told.items()}


def for_whole_groups(answers: Mapping[int, str], evidence: Evidence) -> dict[int, str]:
    """A group gets one answer, so one label holds for all of its images."""
    by_unit: dict[int, str] = {}
    units = evidence.units.tolist()
    for row, answer in answers.items():
        earlier = by_unit.get(units[row], CANNOT_TELL)
        if CANNOT_TELL not in (earlier, answer) and earlier != answer:
            group = evidence.group_of(row)
            raise UserError(f"the group {group} has two labels, {earlier} and {answer}, but gets one answer. Keep one.")
        by_unit[units[row]] = answer if earlier == CANNOT_TELL else earlier
    return {row: by_unit[unit] for row, unit in enumerate(units) if unit in by_unit}
