"""The probability from which a class has to be named, so that a wanted share of its images is found."""

import math
from typing import NamedTuple

from styledg.runtime.runs import Record
from styledg.site.fitted import NEVER


class OperatingPoint(NamedTuple):
    threshold: float
    without_own: float  # what one of the scores behind it would have had to pass, had it been left out
    record: Record


def fewest_images(sensitivity: float) -> int:
    """With so many, even the lowest score is passed that often on average."""
    return math.ceil(sensitivity / (1 - sensitivity) - 1e-9)


def images_for_proof(sensitivity: float, confidence: float) -> int:
    return math.ceil(math.log(1 - confidence) / math.log(sensitivity) - 1e-9)


def proven_sensitivity(count: int, passed_over: int, confidence: float) -> float:
    """Wilks's tolerance bound: at least this share of new images pass a threshold that all but `passed_over` pass."""
    from scipy.special import betaincinv

    return float(betaincinv(count - passed_over, passed_over + 1, 1 - confidence))


def operating_point(scores: list[float], name: str, wanted: float, confidence: float, at_site: bool) -> OperatingPoint:
    """The highest of the class's scores that proves the sensitivity. If none does, the lowest, which proves most.

    Scores from source validation prove nothing for a site.
    """
    ranked = sorted(scores)
    count = len(ranked)
    passed_over = 0
    while passed_over + 1 < count and proven_sensitivity(count, passed_over + 1, confidence) >= wanted:
        passed_over += 1
    threshold = ranked[passed_over]
    needed = images_for_proof(wanted, confidence)
    record = {
        "class": name,
        "sensitivity": wanted,
        "threshold": threshold,
        "rests_on": "labels" if at_site else "source validation",
        "n": count,
        "confidence": confidence,
        "proven": proven_sensitivity(count, passed_over, confidence) if at_site else None,
        "more_for_proof": max(0, needed - count) if at_site else needed,
    }
    if not at_site:
        return OperatingPoint(threshold, threshold, record)
    next_higher = ranked[passed_over + 1] if passed_over + 1 < count else NEVER
    return OperatingPoint(threshold, next_higher, record)
