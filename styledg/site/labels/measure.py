"""Every figure of a site, from a sample of labels, with an interval that holds however often one looks.

An interval is a confidence sequence: the shares under which the sample is not 20 times less likely than under a mixture
of all shares (Robbins, 1970). The images of one group count for less, the more they are right or wrong together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from styledg.adapt import metrics
from styledg.runtime.runs import Record
from styledg.site.labels.answers import LACKING, UNKNOWN

RARE_SHARE = 0.02  # A class that a sample lacks is taken for absent once the sample shows that it is rarer than this.


def interval(hits: float, count: float, confidence: float) -> tuple[float, float]:
    """For a share, from independent cases. The mixture is Jeffreys's."""
    from scipy.optimize import brentq
    from scipy.special import betaln, xlog1py, xlogy

    misses = max(count - hits, 0)
    least_likelihood = betaln(hits + 0.5, misses + 0.5) - betaln(0.5, 0.5) + math.log(1 - confidence)

    def excess(share: float) -> float:
        return xlogy(hits, share) + xlog1py(misses, -share) - least_likelihood

    edge = 1e-9
    likeliest = min(max(hits / count, edge), 1 - edge)
    low = brentq(excess, edge, likeliest, xtol=1e-7) if excess(edge) < 0 else 0.0
    high = brentq(excess, likeliest, 1 - edge, xtol=1e-7) if excess(1 - edge) < 0 else 1.0
    return low, high


def unsteadiness_of(truth: np.ndarray, untaught: np.ndarray, taught: np.ndarray) -> float:
    """The share by which cross-validation raises a figure's variance, since its images teach each other.

    Where labels teach only noise, the variance doubles, and they spoil a quarter of two classes' predictions.
    """
    spoilt = (untaught == truth) & (taught != truth)
    return min(1.0, 4 * float(spoilt.sum()) / max(1, len(truth)))


class Counts(NamedTuple):
    """For each class of a mean recall."""

    hits: np.ndarray
    images: np.ndarray

    def at_worst(self, misses: float) -> "Counts":
        """With further misses, in the classes whose recall they lower most."""
        images = self.images.astype(float)
        steps = min(math.ceil(misses), 100)
        for _ in range(steps):
            images[np.argmax(self.hits / images - self.hits / (images + misses / steps))] += misses / steps
        return Counts(self.hits, images)


@dataclass(frozen=True)
class Cases:
    """The sampled images. No prediction here has had its own label, nor one of its group's."""

    classes: Sequence[str]
    truth: np.ndarray  # a class's number, LACKING, or UNKNOWN
    predicted: np.ndarray
    probs: np.ndarray
    groups: np.ndarray
    positive: int  # the class that sensitivity is about
    confidence: float = 0.95
    unseen: float = 0.0  # further cases that may have gone either way, for images that the sample could not reach
    absent: Sequence[int] = ()  # the classes that the user says the site lacks
    unsteadiness: float = 0.0  # what `unsteadiness_of` gives
    scale: float = 1.0  # shows what a sample of so many times the size would give

    @staticmethod
    def of(measured: Record) -> "Cases":
        cases = measured["cases"]
        fields = {name: cases[name] for name in ("positive", "unseen", "absent", "unsteadiness")}
        fields |= {name: np.array(cases[name]) for name in ("truth", "predicted", "probs", "groups")}
        return Cases(list(measured["by_class"]), confidence=measured["confidence"], **fields)

    @property
    def known(self) -> np.ndarray:
        return self.truth != UNKNOWN

    def worth(self, weights: np.ndarray) -> float:
        """How many independent cases each case of this weighting is worth (Kish, 1965). A mask weighs alike."""
        weights = weights.astype(float)
        by_group = np.bincount(self._group_rows, weights)
        usual_size = (by_group**2).sum() / (weights**2).sum()
        correlation = self._correlation((weights > 0) & self.known, usual_size)
        return self.scale / float(1 + correlation * (usual_size - 1)) / (1 + self.unsteadiness)

    @cached_property
    def _group_rows(self) -> np.ndarray:
        return np.unique(self.groups, return_inverse=True)[1]

    def _correlation(self, among: np.ndarray, usual_size: float) -> float:
        """Of the errors within a group. It is 1 until errors show otherwise: one more group counts as all wrong."""
        is_wrong = (self.predicted != self.truth)[among]
        deviations = is_wrong - is_wrong.sum() / max(1, len(is_wrong))
        groups = self._group_rows[among]
        of_pairs = (np.bincount(groups, deviations) ** 2).sum() - (deviations**2).sum()
        at_most = ((np.bincount(groups)[groups] - 1) * deviations**2).sum()
        made_up = usual_size * (usual_size - 1) + 1e-9
        return max(0.0, (of_pairs + made_up) / (at_most + made_up))

    def share(self, hits: np.ndarray, among: np.ndarray, may_hit: np.ndarray, may_miss: np.ndarray) -> Record | None:
        """Of the cases `among`. An image without a class counts at each end as it would be worst for that end."""
        among = among & self.known
        if not among.any():
            return None
        count = int(among.sum())
        hit_count = int(hits[among].sum())

        def end(counted: int, open_cases: np.ndarray) -> float:
            worth = self.worth(among | open_cases)
            return interval(worth * counted, worth * (count + open_cases.sum() + self.unseen), self.confidence)[0]

        low = end(hit_count, may_miss & ~self.known)
        high = 1 - end(count - hit_count, may_hit & ~self.known)
        return {"value": hit_count / count, "low": low, "high": high, "n": count}

    def accuracy(self, among: np.ndarray | None = None) -> Record | None:
        among = np.ones(len(self.truth), bool) if among is None else among
        return self.share(self.predicted == self.truth, among, among, among)

    def recall(self, number: int) -> Record | None:
        named = self.predicted == number
        return self.share(named, self.truth == number, named, ~named)

    def specificity(self) -> Record | None:
        cleared = self.predicted != self.positive
        return self.share(cleared, (self.truth != self.positive) & (self.truth != LACKING), cleared, ~cleared)

    def precision(self, number: int) -> Record | None:
        return self.accuracy(self.predicted == number)

    def negative_predictive_value(self) -> Record | None:
        cleared = self.predicted != self.positive
        return self.share(self.truth != self.positive, cleared, cleared, cleared)

    @property
    def missing(self) -> list[int]:
        """The classes that the site may have, and of which the sample has no image."""
        unseen = [number for number in range(len(self.classes)) if number not in (*self.truth, *self.absent)]
        independent = self.known.sum() * self.worth(self.known)
        would_have_shown = (1 - RARE_SHARE) ** independent < 1 - self.confidence
        return [] if would_have_shown and self.known.all() and not self.unseen else unseen

    def balanced_accuracy(self) -> Record | None:
        """The mean recall of the model's classes in the sample. Its interval lets the missing ones be anything."""
        members = [self.truth == number for number in np.unique(self.truth[self.truth >= 0])]
        if not members:
            return None
        images = np.array([rows.sum() for rows in members])
        hits = np.array([(self.predicted == self.truth)[rows].sum() for rows in members])
        worths = np.array([self.worth(rows) for rows in members])
        joint_worth = self.worth(np.sum([rows / rows.sum() for rows in members], 0))
        open_cases = (~self.known).sum() + self.unseen
        seen = len(members) / (len(members) + len(self.missing))
        low = seen * self._lowest_mean(Counts(hits, images).at_worst(open_cases), worths, joint_worth)
        high = 1 - seen * self._lowest_mean(Counts(images - hits, images).at_worst(open_cases), worths, joint_worth)
        return {"value": float((hits / images).mean()), "low": low, "high": high, "n": int(images.sum())}

    def _lowest_mean(self, counts: Counts, worths: np.ndarray, joint_worth: float) -> float:
        """The lower of two ends, each of which is too high in some cases.

        One combines the classes' ends (Zou and Donner, 2008). The other is that of one share of their weight.
        """
        shares = counts.hits / counts.images
        ends = [
            interval(hits, images, self.confidence)[0]
            for hits, images in zip(counts.hits * worths, counts.images * worths)
        ]
        combined = shares.mean() - math.hypot(*(shares - ends)) / len(shares)
        size = joint_worth * len(shares) ** 2 / (1 / counts.images).sum()
        return max(0.0, float(min(combined, interval(shares.mean() * size, size, self.confidence)[0])))

    def auc(self) -> Record | None:
        """It varies at most as a share of the smaller class does (Birnbaum and Klose, 1957)."""
        positives = self.truth == self.positive
        negatives = (self.truth >= 0) & ~positives
        both = positives | negatives
        value = metrics.auroc(self.probs[both, self.positive], positives[both])
        if value is None:
            return None
        size = min(rows.sum() * self.worth(rows) for rows in (positives, negatives))
        low, high = interval(value * size, size, self.confidence)
        # Images without a class add pairs, which may be ranked either way. Most come from evening out the classes.
        open_cases = (~self.known).sum() + self.unseen
        fewer, more = sorted([positives.sum(), negatives.sum()])
        to_fewer = min(open_cases, (open_cases + more - fewer) / 2)
        seen = float(fewer * more / ((fewer + to_fewer) * (more + open_cases - to_fewer)))
        return {"value": value, "low": seen * low, "high": 1 - seen * (1 - high), "n": int(both.sum())}

    def figure(self, name: str) -> Record | None:
        """By a name that --require takes."""
        overall = {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy, "auc": self.auc}
        return overall[name]() if name in overall else self.recall(list(self.classes).index(name))

    def by_default(self) -> "Cases":
        """With the likeliest class as each answer, whatever threshold is in use."""
        return replace(self, predicted=self.probs.argmax(1))

    def record(self) -> Record:
        """The figures, as predict.py's JSON file and a site file hold them."""
        overall = self.accuracy()
        assert overall is not None
        by_class = {}
        for number, name in enumerate(self.classes):
            by_class[name] = {"recall": self.recall(number), "precision": self.precision(number)}
        measured = {
            "accuracy": overall["value"],
            "low": overall["low"],
            "high": overall["high"],
            "confidence": self.confidence,
            "labels": overall["n"],
            "groups": len(np.unique(self.groups[self.known])),
            "unlabelled": int((~self.known).sum()),
            "unknown_class": int((self.truth == LACKING).sum()),
            "balanced_accuracy": self.balanced_accuracy(),
            "by_class": by_class,
            "missing_classes": [self.classes[number] for number in self.missing],
            "cases": {
                **{name: getattr(self, name).tolist() for name in ("truth", "predicted", "probs", "groups")},
                "positive": self.positive,
                "unseen": self.unseen,
                "unsteadiness": self.unsteadiness,
                "absent": list(self.absent),
            },
        }
        if len(self.classes) == 2:
            measured["positive"] = self.classes[self.positive]
            measured["auc"] = self.auc()
            measured["sensitivity"] = self.recall(self.positive)
            measured["specificity"] = self.specificity()
        return measured
