"""Which images to mark for review so that the rest stays under an error, certified on a random labelled sample.

Candidate sets are the most certain 5%, 10% ... of the images. They are tested in that order with the Clopper-Pearson
bound, up to the first that fails, which needs no correction for the number of tests (Angelopoulos et al., 2021).
"""

import math

import numpy as np
from scipy.special import betaincinv

from plumbing.records import Certificate

STEPS = 20
GROWTH = (1.5, 2, 3, 5, 10, 20)  # larger samples that are tried for the advice


def upper_bound(errors: float, count: float, confidence: float) -> float:
    """Clopper-Pearson, one-sided."""
    return float(betaincinv(errors + 1, count - errors, confidence)) if errors < count else 1.0


def interval(right: int, count: int, confidence: float) -> tuple[float, float]:
    """Clopper-Pearson, two-sided."""
    each = (1 + confidence) / 2
    return 1 - upper_bound(count - right, count, each), upper_bound(right, count, each)


def labels_needed(max_error: float, confidence: float) -> int:
    """The fewest that can certify anything: all of them have to be right."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - max_error))


def labels_for_fitting(count: int, max_error: float, confidence: float) -> int:
    """How many can be spared from certifying."""
    return max(0, count - 2 * labels_needed(max_error, confidence)) // 3


def _passing_steps(counts: np.ndarray, errors: np.ndarray, max_error: float, confidence: float) -> int:
    """The start depends on the counts alone. It leaves room for an error or two, where there are labels enough."""
    start = int(np.argmax(counts >= min(2 * labels_needed(max_error, confidence), counts[-1])))
    for step in range(start, STEPS):
        if upper_bound(errors[step], counts[step], confidence) > max_error:
            return step if step > start else 0
    return STEPS


def certify(ranks: np.ndarray, wrong: np.ndarray, images: int, max_error: float, confidence: float) -> Certificate:
    """`ranks` are the sample's places among `images`, the most certain first. `accepted` images need no review."""
    sizes = np.arange(1, STEPS + 1) * images // STEPS
    inside = ranks[None] < sizes[:, None]
    counts, errors = inside.sum(1), (inside & wrong).sum(1)
    found = Certificate(max_error=max_error, confidence=confidence, labels=len(ranks), accepted=0, more_labels=None)
    if steps := _passing_steps(counts, errors, max_error, confidence):
        found["accepted"] = int(sizes[steps - 1])
        return found
    least = labels_needed(max_error, confidence)
    for total in sorted({least, *(math.ceil(max(len(ranks), least) * factor) for factor in GROWTH)}):
        scale = total / max(len(ranks), 1)
        hopeful = not len(ranks) or _passing_steps(counts * scale + 1e-9, errors * scale, max_error, confidence)
        if len(ranks) < total <= images and hopeful:
            found["more_labels"] = total - len(ranks)
            break
    return found
