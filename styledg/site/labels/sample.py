"""Drawing a random sample of a site, and knowing it again in a file of labels."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from styledg.runtime import files
from styledg.site.evidence import Evidence
from styledg.site.labels.answers import Draw, Sample

SAMPLE_SIZE = 40
FEWEST = 10  # labels, from which a figure is given
# A table that does not record its draw is taken for a sample if this share of the order's start is labelled,
FILLED = 0.75
CHANCE = 1e-4  # and if labels as dense as the others would fill that start no more often than this

NEARLY_ALL = 0.9  # of a folder's present images

Learnt = Callable[[Sequence[int]], set[int]]  # which of these rows the model or the site file has learnt from


def _joined(samples: Sequence[Sample]) -> Sample:
    return Sample(
        list(dict.fromkeys(row for sample in samples for row in sample.rows)),
        sum(sample.lost for sample in samples),
        min(sample.drawn_from for sample in samples),
        all(sample.of_this_folder for sample in samples),
    )


@dataclass(frozen=True)
class Sampler:
    """The random order of a folder's units. It leaves out images that were learnt from, which can measure nothing."""

    evidence: Evidence
    learnt: Learnt | None = None
    seed: int = 0

    @property
    def unit_count(self) -> int:
        return len(self.evidence.units.unique())

    def learnt_units(self, units: Collection[int]) -> set[int]:
        """An image counts as learnt from if any image of its group is."""
        if self.learnt is None or not units:
            return set()
        groups = self.evidence.group_numbers
        related = torch.isin(groups, groups[list(units)]).nonzero()[:, 0].tolist()
        learnt_groups = set(groups[list(self.learnt(related))].tolist())
        return {unit for unit in units if int(groups[unit]) in learnt_groups}

    def in_order(self, rows: Iterable[int]) -> list[int]:
        """A bound on the errors is tested on a sample's start, so a user's own order, as by class, may have no say."""
        return sorted(rows, key=lambda row: files.digest([self.seed, "sample", self.evidence.group_of(row)]))

    def draw(self, size: int, earlier: Sample = Sample()) -> list[int]:  # noqa: B008 (it is frozen)
        """The first `size` units of the order. An earlier sample of the same folder stays their start."""
        drawn = list(earlier.rows) if earlier.of_this_folder else []
        taken = set(drawn)
        waiting = self.in_order(unit for unit in self.evidence.units.unique().tolist() if unit not in taken)
        while waiting and len(drawn) < size:
            candidates = waiting[: size - len(drawn)]
            del waiting[: len(candidates)]
            learnt = self.learnt_units(candidates)
            drawn += [unit for unit in candidates if unit not in learnt]
        return drawn[:size]

    def cells(self, drawn: Sequence[int]) -> dict[int, Draw]:
        count = self.unit_count
        return {unit: Draw(place, count, self.seed, self.evidence.folder_id) for place, unit in enumerate(drawn, 1)}

    def recorded(self, draws: Iterable[tuple[int, Draw]], answered: Collection[int]) -> Sample:
        """The sample that rows with a recorded draw make up. `answered` are units.

        Draws from this folder add up, and so do those from before it grew a little. Draws from a much smaller folder
        would weigh its images too much, so they measure only while there are too few others.
        """
        by_folder = defaultdict(list)
        for row, draw in draws:
            by_folder[draw.folder_id].append((draw, int(self.evidence.units[row])))
        samples = [self._of_one_folder(rows, answered) for rows in by_folder.values()]
        samples = [sample for sample in samples if sample.rows]
        recent = [sample for sample in samples if sample.drawn_from >= NEARLY_ALL * self.unit_count]
        samples.sort(key=lambda sample: -sum(row in answered for row in sample.rows))
        for sample in [_joined(recent), *samples] if recent else samples:
            if sum(row in answered for row in sample.rows) >= min(FEWEST, sample.drawn_from):
                return sample
        return Sample()

    def stated(self, rows: Sequence[int]) -> Sample:
        """The images that the user says are a fair sample."""
        learnt = self.learnt_units(rows)
        kept = self.in_order(set(rows) - learnt)
        return Sample(kept, drawn_from=self.unit_count, on_users_word=True) if len(kept) >= FEWEST else Sample()

    def _of_one_folder(self, rows: list[tuple[Draw, int]], answered: Collection[int]) -> Sample:
        units: list[int] = []
        lost = 0
        for seed in sorted({draw.seed for draw, _ in rows}):
            by_place = {draw.place: unit for draw, unit in rows if draw.seed == seed}
            last = max((place for place, unit in by_place.items() if unit in answered), default=0)
            begun = [by_place[place] for place in sorted(by_place) if place <= last]  # the rest is not yet reached
            units += begun
            lost += last - len(begun)
        learnt = self.learnt_units(units)
        kept = [unit for unit in dict.fromkeys(units) if unit not in learnt]
        draw = rows[0][0]
        return Sample(kept, lost, draw.drawn_from, of_this_folder=draw.folder_id == self.evidence.folder_id)

    def recognised(self, answered: Collection[int]) -> Sample:
        """For a table of only paths and labels: the longest start of the order whose units are mostly `answered`."""
        from scipy.stats import binom

        labelled = set(answered)
        order = self.draw(int(len(labelled) / FILLED))
        filled = np.array([unit in labelled for unit in order], bool)
        ends = np.flatnonzero(filled & (filled.cumsum() >= FILLED * np.arange(1, len(order) + 1))) + 1
        if not len(ends) or ends[-1] < min(FEWEST, self.unit_count):
            return Sample()
        end = int(ends[-1])
        inside = int(filled[:end].sum())
        outside = len(labelled - self.learnt_units(labelled)) - inside
        by_chance = binom.sf(inside - 1, end, outside / max(1, self.unit_count - end))
        return Sample(order[:end], drawn_from=self.unit_count) if by_chance < CHANCE else Sample()
