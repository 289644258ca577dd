"""The probability from which a class has to be named, so that a wanted share of its images is found."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from styledg.runtime.runs import Record
from styledg.site.labels.measure import Cases, interval


def fewest_images(sensitivity: float) -> int:
    """With so many, even the lowest score is passed that often on average."""
    return math.ceil(sensitivity / (1 - sensitivity) - 1e-9)


def images_for_proof(sensitivity: float, confidence: float) -> int:
    """If none of them is missed."""
    count = fewest_images(sensitivity)
    while interval(count, count, confidence)[0] < sensitivity:
        count += 1 + count // 100
    return count


def choose_threshold(cases: Cases, wanted: float, decide: Callable[[float], np.ndarray]) -> float:
    """The highest score that proves the sensitivity. If none does, the lowest, which proves most.

    An image without a class may be of this one. `decide` gives the predictions under a threshold.
    """
    scores = np.unique(cases.probs[(cases.truth == cases.positive) | ~cases.known, cases.positive])
    threshold = float(scores[0])
    for score in scores[1:].tolist():
        recall = replace(cases, predicted=decide(score)).recall(cases.positive)
        if recall is None or recall["low"] < wanted:
            break
        threshold = score
    return threshold


def operating_point(cases: Cases, wanted: float, threshold: float, at_site: bool) -> Record:
    """What a threshold proves, for `cases` that it has decided. Those of source validation prove nothing for a site."""
    recall = cases.recall(cases.positive) or {"low": 0.0, "n": 0}
    independent = recall["n"] * cases.worth(cases.truth == cases.positive) if at_site else 0
    more = max(1, math.ceil(images_for_proof(wanted, cases.confidence) - independent))
    return {
        "class": cases.classes[cases.positive],
        "sensitivity": wanted,
        "threshold": threshold,
        "rests_on": "labels" if at_site else "source validation",
        "n": recall["n"],
        "confidence": cases.confidence,
        "proven": recall["low"] if at_site else None,
        "more_for_proof": 0 if at_site and recall["low"] >= wanted else more,
    }
