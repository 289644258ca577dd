"""Correcting a site's rule by its labels, and predicting each labelled image without its own label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.data.audit import fingerprints, grouping, look_alikes
from styledg.data.audit.grouping import Grouping
from styledg.site.evidence import Evidence, in_chunks
from styledg.site.labels.answers import LACKING
from styledg.site.labels.correction import Examples, Features, correction
from styledg.site.steps import Linear, Rule, Step
from styledg.site.unlabelled import second_reading, shares

FOLDS = 10  # of the labels, so that each is predicted without itself
COMPARED_WITH = 1000  # the first images of a site, which show how alike its unrelated images are
CENTRED_ON = 4096  # the first images of a site
SECOND_READING_SHARE = 0.5  # of the probabilities that labels of several classes then correct


@dataclass(frozen=True, eq=False)
class Corrector:
    """Holds what every fit on one site's labels shares. `rule` is what the mode made of the site without labels."""

    evidence: Evidence
    profile: Profile | None
    rule: Rule
    known_shares: Tensor | None = None

    @cached_property
    def probs(self) -> Tensor:
        return self.rule(self.evidence.arrays)

    @cached_property
    def shifted(self) -> Linear | None:
        """The step to the second reading, unless the rule has taken it already or needs none."""
        if "shifted" in self.rule.steps or second_reading.are_spread(self.probs, self.profile):
            return None
        return second_reading.shifted(self.rule, self.evidence.arrays, self.profile)

    @cached_property
    def features(self) -> Features:
        directions = partial(self.rule.directions, self.evidence.arrays)
        first = directions(slice(CENTRED_ON))
        centre = first.mean(0)
        return Features(directions, centre, (first - centre).square().sum(1).mean().sqrt().clamp_min(1e-6))

    @cached_property
    def _for_several_classes(self) -> tuple[Rule, Tensor]:
        """Such labels rule out a folder of one class, so the second reading gets its say."""
        if self.shifted is None:
            return self.rule, self.probs
        step = replace(self.shifted, share=SECOND_READING_SHARE)
        return self.rule.then("shifted", step), self._after(step, self.probs)

    def _after(self, step: Step, probs: Tensor) -> Tensor:
        return in_chunks(lambda rows: step(probs[rows], self.rule.directions(self.evidence.arrays, rows)), len(probs))

    def taught(self, classes: Mapping[int, int]) -> tuple[Rule, Tensor]:
        """The rule after these labels, by row, and after the known shares; and its probabilities for every image."""
        usable = {row: number for row, number in classes.items() if number != LACKING}
        rule, probs = self._for_several_classes if len(set(usable.values())) > 1 else (self.rule, self.probs)
        if usable:
            step = correction(probs, self.features, self._examples(usable))
            rule = rule.then("labels", step)
            probs = self._after(step, probs)
        if self.known_shares is not None:
            to_shares = shares.to_shares(probs, self.known_shares)
            rule = rule.then("shares", to_shares)
            probs = to_shares(probs)
        return rule, probs

    def _examples(self, classes: Mapping[int, int]) -> Examples:
        """A group's images share one label, so together they weigh as one."""
        rows = torch.tensor(sorted(classes))
        units = self.evidence.units[rows].tolist()
        sizes = Counter(units)
        weights = torch.tensor([1 / sizes[unit] for unit in units])
        return Examples(rows, torch.tensor([classes[row] for row in rows.tolist()]), weights)

    def cross_validated(self, classes: Mapping[int, int], judged: Sequence[int]) -> Tensor:
        """Probabilities in which no judged unit has had its own label, nor that of a relative."""
        probs = self.probs.clone()
        if not judged:
            return probs
        in_judged_units = torch.isin(self.evidence.units, torch.tensor(judged, dtype=torch.long))
        to_judge = set(in_judged_units.nonzero()[:, 0].tolist())
        families = related_rows(self.evidence, sorted({*classes, *to_judge}), classes)
        families = [family for family in families if to_judge.intersection(family)]
        for fold in range(min(FOLDS, len(families))):
            left_out = {row for family in families[fold::FOLDS] for row in family}
            others = {row: number for row, number in classes.items() if row not in left_out}
            probs[list(left_out)] = self.taught(others)[1][list(left_out)]
        return probs


def related_rows(evidence: Evidence, rows: list[int], classes: Mapping[int, int]) -> list[list[int]]:
    """The rows in families, each of which shares a group, a picture, an id in its names, or its look."""
    codes = evidence.arrays["fingerprint"][rows]
    links = [(a, b) for a, b in fingerprints.are_copies(codes, codes[:, 0]).nonzero().tolist()]
    first_of_group: dict[str, int] = {}
    for place, group in enumerate(_groups_by_name_and_look(evidence, rows, classes)):
        links.append((place, first_of_group.setdefault(group, place)))
    families = look_alikes.families(len(rows), links, evidence.units[rows].tolist())
    return [[rows[place] for place in family] for family in families]


def _groups_by_name_and_look(evidence: Evidence, rows: list[int], classes: Mapping[int, int]) -> list[str]:
    """As in training, no group may swallow a class, which could then never be learnt in its fold."""
    compared = {evidence.names[row]: row for row in [*range(min(COMPARED_WITH, len(evidence))), *rows]}
    names = list(compared)
    directions = F.normalize(evidence.arrays["embedding"][list(compared.values())].float(), dim=1)
    labels = {name: str(classes.get(row, "")) for name, row in compared.items()}
    found = grouping.by_name(dict.fromkeys(names, ""), directions.numpy()) + grouping.by_look(names, directions)
    group_of = Grouping(labels, found).group_of
    return [group_of[evidence.names[row]] for row in rows]
