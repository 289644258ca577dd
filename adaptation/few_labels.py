"""What a few labels from the new site are used for: choosing among auto's candidates, correcting, and measuring."""

import torch
from torch import Tensor

from adapt import T3A, Method
from adaptation import evidence, steps
from adaptation.auto import Auto
from adaptation.evidence import Evidence
from adaptation.site_modes import Rule

MARGIN = 1.0  # standard deviations by which a candidate has to beat auto's own choice on the labelled images
FOLDS = 5
UNLABELLED = 4096  # images that take part beside the labelled ones


class LabelFit:
    """`seen` is a site's evidence, and `probs` what its mode predicted without labels."""

    def __init__(self, method: Method, seen: Evidence, probs: Tensor, unfamiliar: Tensor) -> None:
        self.auto = method if isinstance(method, Auto) else None
        self.flat = isinstance(method, T3A)  # a softmax of bare cosines
        self.seen = seen if self.auto else seen | {"plain": probs}  # any other mode is taken as it is
        self.familiar = torch.arange(len(probs))[~unfamiliar][: self.auto.anchors if self.auto else UNLABELLED]
        self.candidates: list[tuple[Rule, int]] = [(Rule(), 0)]
        if self.auto:
            anchors = self.auto.fitted_on(seen)
            self.candidates = self.auto.candidates(anchors)
            finished = (self.auto.finished(rule, anchors, count) for rule, count in self.candidates)
            self.answers = torch.stack([rule(seen).argmax(1) for rule in finished])

    def choose(self, rows: Tensor, labels: Tensor) -> tuple[Rule, int]:
        """By a sign test on the images where a candidate and the first differ."""
        if not self.auto:
            return self.candidates[0]
        lead = (self.answers[:, rows] == labels).float() - (self.answers[0, rows] == labels).float()
        clear = lead.sum(1) - MARGIN * lead.abs().sum(1).sqrt()
        return self.candidates[int(clear.argmax())]

    def fit(self, rows: Tensor, labels: Tensor) -> Rule:
        if not len(rows):
            return self.auto.rule if self.auto else Rule()
        rule, count = self.choose(rows, labels)
        seen = evidence.rows(self.seen, torch.cat([rows, self.familiar[~torch.isin(self.familiar, rows)]]))
        if self.flat:
            rule = rule.then("calibration", steps.Temper(steps.PROTOTYPE_SHARPNESS))
        rule = rule.then("labels", steps.Correct.fit(rule(seen), rule.directions(seen), labels))
        return self.auto.finished(rule, seen, count, labels) if self.auto else rule

    def cross_validated(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Whether each labelled image is right when choice and correction are made without its fold's labels."""
        right, fold = torch.empty(len(rows), dtype=torch.bool), torch.arange(len(rows)) % FOLDS
        for held_out in (fold == number for number in fold.unique()):
            rule = self.fit(rows[~held_out], labels[~held_out])
            right[held_out] = rule(evidence.rows(self.seen, rows[held_out])).argmax(1) == labels[held_out]
        return right
