"""Which images to mark for review so that the rest stays under an error, certified on a random labelled sample.

Candidate sets are the most certain 5%, 10% ... of the images. Each gets an exact test of whether it has more errors
than its unlabelled part may have. They are tested in that order up to the first that fails, which needs no correction
for the number of tests (Angelopoulos et al., 2021).
"""

import math
from itertools import count as count_from

import numpy as np
from scipy.special import betaincinv
from scipy.stats import hypergeom

from plumbing.records import Certificate

STEPS = 20
GROWTH = 1.1  # from one sample to the next, of those that are tried for the advice


def upper_bound(errors: float, count: float, confidence: float) -> float:
    """Clopper-Pearson, one-sided."""
    return float(betaincinv(errors + 1, count - errors, confidence)) if errors < count else 1.0


def interval(right: int, count: int, confidence: float) -> tuple[float, float]:
    """Clopper-Pearson, two-sided."""
    each = (1 + confidence) / 2
    return 1 - upper_bound(count - right, count, each), upper_bound(right, count, each)


def labels_needed(max_error: float, confidence: float) -> int:
    """About the fewest that can certify anything in a large folder: all of them have to be right."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - max_error))


def labels_for_fitting(count: int, max_error: float, confidence: float) -> int:
    """How many can be spared from certifying."""
    return max(0, count - 2 * labels_needed(max_error, confidence)) // 3


def labels_in_all(certifying: int, max_error: float, confidence: float) -> int:
    """How many it takes for so many to be left for certifying."""
    return next(n for n in count_from(certifying) if n - labels_for_fitting(n, max_error, confidence) >= certifying)


def _accepted(sizes: np.ndarray, counts: np.ndarray, errors: np.ndarray, max_error: float, confidence: float) -> int:
    """The start depends on the counts alone. It leaves room for an error or two, where there are labels enough."""
    too_many = np.floor(max_error * (sizes - counts) + 1e-9) + 1
    passed, could = (
        (counts == sizes) | (hypergeom.cdf(found, sizes, too_many, counts) <= 1 - confidence) for found in (errors, 0)
    )
    roomy = counts >= 2 * labels_needed(max_error, confidence)
    start = int(np.argmax(roomy if roomy.any() else could & (counts > 0)))
    last = start + int(np.cumprod(passed[start:]).sum()) - 1
    saves_review = counts[last] < sizes[last] or last == STEPS - 1  # labelled images need none in any case
    return int(sizes[last]) if last >= start and saves_review else 0


def certify(ranks: np.ndarray, wrong: np.ndarray, images: int, max_error: float, confidence: float) -> Certificate:
    """`ranks` are the sample's places among `images`, the most certain first. `accepted` images need no review."""
    sizes = np.arange(1, STEPS + 1) * images // STEPS
    inside = ranks[None] < sizes[:, None]
    counts, errors = inside.sum(1), (inside & wrong).sum(1)
    accepted = _accepted(sizes, counts, errors, max_error, confidence)
    found = Certificate(
        max_error=max_error, confidence=confidence, labels=len(ranks), accepted=accepted, more_labels=None
    )
    total = max(len(ranks), 1)
    while not accepted and (total := math.ceil(total * GROWTH)) < images / 2:  # beyond that, review is no more work
        scale = total / max(len(ranks), 1)
        more = np.minimum(np.round(counts * scale), sizes) if len(ranks) else sizes * total // images
        if _accepted(sizes, more, np.round(errors * scale), max_error, confidence) > more[-1]:
            found["more_labels"] = total - len(ranks)
            break
    return found
