"""Correcting a site's rule by its labels, and predicting each labelled image without its own label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.site.evidence import CHUNK, Evidence, select
from styledg.site.labels.answers import LACKING
from styledg.site.labels.correction import Examples, correction
from styledg.site.labels.features import Features
from styledg.site.steps import Linear, Rule, Step
from styledg.site.unlabelled import second_reading, shares

FOLDS = 10  # of the labels, so that each is predicted without itself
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
        return Features.of(self.evidence.arrays, self.rule)

    @cached_property
    def _for_several_classes(self) -> tuple[Rule, Tensor]:
        """Such labels rule out a folder of one class, so the second reading gets its say."""
        if self.shifted is None:
            return self.rule, self.probs
        step = replace(self.shifted, share=SECOND_READING_SHARE)
        return self.rule.then("shifted", step), self._after(step, self.probs, torch.arange(len(self.evidence)))

    def _after(self, step: Step, probs: Tensor, rows: Tensor) -> Tensor:
        """For these rows. `probs` are those of the whole site."""
        parts = []
        for part in rows.split(CHUNK):
            parts.append(step(probs[part], self.rule.features(step, select(self.evidence.arrays, part))))
        return torch.cat(parts)

    def corrected(self, classes: Mapping[int, int], wanted: Tensor | None = None) -> tuple[Rule, Tensor]:
        """The rule after these labels, by row, and after the known shares; and its probabilities for `wanted` rows."""
        every_row = torch.arange(len(self.evidence))
        wanted = every_row if wanted is None else wanted
        usable = {row: number for row, number in classes.items() if number != LACKING}
        rule, probs = self._for_several_classes if len(set(usable.values())) > 1 else (self.rule, self.probs)
        if usable:
            step = correction(probs, self.features, self._examples(usable))
            rule = rule.then("labels", step)
            if self.known_shares is None:
                return rule, self._after(step, probs, wanted)
            probs = self._after(step, probs, every_row)
        if self.known_shares is not None:
            to_shares = shares.to_shares(probs, self.known_shares)
            rule = rule.then("shares", to_shares)
            probs = to_shares(probs)
        return rule, probs[wanted]

    def _examples(self, classes: Mapping[int, int]) -> Examples:
        """The images of one class in a given group together weigh as one."""
        rows = sorted(classes)
        keys = list(zip(self.evidence.units[rows].tolist(), (classes[row] for row in rows)))
        sizes = Counter(keys)
        weights = torch.tensor([1 / sizes[key] for key in keys])
        return Examples(torch.tensor(rows), torch.tensor([classes[row] for row in rows]), weights)

    def cross_validated(self, classes: Mapping[int, int], judged: Sequence[int]) -> Tensor:
        """The probabilities of the judged rows, each from a fit that has seen no label of its group."""
        groups = self.evidence.group_numbers
        rows = torch.tensor(judged, dtype=torch.long)
        probs = self.probs[rows]
        judged_groups = groups[rows].unique()
        for fold in range(min(FOLDS, len(judged_groups))):
            left_out = torch.isin(groups, judged_groups[fold::FOLDS])
            others = {row: number for row, number in classes.items() if not left_out[row]}
            probs[left_out[rows]] = self.corrected(others, rows[left_out[rows]])[1]
        return probs
