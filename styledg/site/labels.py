"""What a few labels from a site can show: which were drawn at random, figures with intervals, and a bound on errors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from styledg.adapt import metrics
from styledg.runtime import files
from styledg.runtime.runs import Record

UNKNOWN = -1  # the label of a class that the model lacks
FEWEST = 10  # labels from which a figure is given
FILLED = 0.75  # of a sample's rows have to be labelled for it to count as drawn
CHANCE = 1e-3  # and labels as dense as the others must fill it no more often than this
SAMPLE_SIZE = 40
STEPS = 20  # the most certain 5%, 10% ... of the images are candidates for going without review


def sample_order(names: Iterable[str], seed: int) -> list[str]:
    """A shuffle by name. A sample is a start of it, so that a file of labels itself shows whether it is one."""
    return sorted(names, key=lambda name: files.digest([seed, "sample", name]))


def drawn(order: Sequence[int], labels: Mapping[int, int]) -> list[int]:
    """The longest start of `order` that is mostly labelled, with the rows in it that were left empty."""
    from scipy.stats import binom

    filled = np.array([row in labels for row in order])
    ends = np.flatnonzero(filled & (filled.cumsum() >= FILLED * np.arange(1, len(order) + 1))) + 1
    if not len(ends) or (end := ends[-1]) < min(FEWEST, len(order)):
        return []
    by_chance = binom.sf(filled[:end].sum() - 1, end, filled[end:].sum() / max(1, len(order) - end))
    return list(order[:end]) if by_chance < CHANCE else []


def share(hits: float, count: float, confidence: float, unknown: int = 0) -> Record | None:
    """With Clopper and Pearson's interval, for which the `unknown` cases may have gone either way."""
    from scipy.stats import beta

    if not count:
        return None
    tail, misses = (1 - confidence) / 2, count - hits
    low = beta.ppf(tail, hits, misses + unknown + 1) if hits else 0
    high = beta.isf(tail, hits + unknown + 1, misses) if misses else 1
    return {"value": hits / count, "low": float(low), "high": float(high), "n": count}


def _mean_of(shares: Sequence[Record], missing: int, confidence: float) -> Record:
    """The interval spans two, each too narrow in some cases. The `missing` terms may be anything.

    One comes from those of the terms (Zou and Donner, 2008); the other is that of one share at Kish's effective size.
    """
    value = float(np.mean([one["value"] for one in shares]))
    below, above = (math.hypot(*(one[end] - one["value"] for one in shares)) / len(shares) for end in ("low", "high"))
    effective = len(shares) ** 2 / sum(1 / one["n"] for one in shares)
    pooled = share(value * effective, effective, confidence) or {}
    low, high = min(value - below, pooled["low"]), max(value + above, pooled["high"])
    known = len(shares) / (len(shares) + missing)
    return {"value": value, "low": known * low, "high": known * high + 1 - known, "n": sum(one["n"] for one in shares)}


def _auc(scores: np.ndarray, positive: np.ndarray, confidence: float) -> Record | None:
    """The interval holds the areas under which the found one is likely, by Hanley and McNeil's (1982) variance."""
    from scipy.stats import norm

    if (value := metrics.auroc(scores, positive)) is None:
        return None
    area, half = np.linspace(0, 1, 1001), len(positive) / 2 - 1
    variance = area * (1 - area) * (1 + half * ((1 - area) / (2 - area) + area / (1 + area)))
    deviation = np.sqrt(variance / (positive.sum() * (~positive).sum()))
    likely = area[np.abs(area - value) <= norm.ppf((1 + confidence) / 2) * deviation + 1e-3]
    return {"value": value, "low": float(likely[0]), "high": float(likely[-1]), "n": len(positive)}


def measure(
    probs: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray,
    classes: Sequence[str],
    positive: int,
    empty: int,
    confidence: float,
) -> Record:
    """Of a random sample, each predicted without its own label. `empty` more were drawn and not labelled."""
    right = predicted == truth

    def among(chosen: np.ndarray) -> Record | None:
        return share(int(right[chosen].sum()), int(chosen.sum()), confidence, empty)

    by_class = {
        name: {"recall": among(truth == k), "precision": among(predicted == k)} for k, name in enumerate(classes)
    }
    recalls = [own for k in np.unique(truth) if (own := among(truth == k))]
    overall = share(int(right.sum()), len(right), confidence, empty) or {}
    found = {"accuracy": overall["value"], "low": overall["low"], "high": overall["high"], "confidence": confidence}
    found |= {"labels": len(truth), "unlabelled": empty, "unknown_class": int((truth == UNKNOWN).sum())}
    missing = [name for name, own in by_class.items() if not own["recall"]]
    balanced = _mean_of(recalls, len(missing), confidence)
    found |= {"balanced_accuracy": balanced, "by_class": by_class, "missing_classes": missing}
    if len(classes) == 2:
        known = truth != UNKNOWN
        auc = None if empty else _auc(probs[known, positive], truth[known] == positive, confidence)
        found |= {"positive": classes[positive], "auc": auc}
        found |= {"sensitivity": among(truth == positive), "specificity": among(truth == 1 - positive)}
    return found


def looks(max_error: float, confidence: float) -> Iterator[tuple[int, int, float]]:
    """The sizes of sample at which the bound is tested, how many of each fit the rule, and the risk that each may take.

    The risks add up to 1 - confidence, so the bound holds however long labels are added.
    """
    fewest = math.log((1 - confidence) / 2) / math.log(1 - max_error)  # if none is wrong
    for look in range(40):
        size = max(SAMPLE_SIZE, 10 * math.ceil(fewest / 10)) << look
        yield size, size // 3 if look else 0, (1 - confidence) / ((look + 1) * (look + 2))


def certify(ranks: np.ndarray, wrong: np.ndarray, images: int, max_error: float, risk: float) -> int:
    """How many of the most certain `images` need no review. `ranks` are a random sample's places among them.

    Each candidate set gets an exact test of whether it has more errors than its unlabelled part may have. They are
    tested in order up to the first that fails, which needs no correction for their number (Angelopoulos et al., 2021).
    """
    from scipy.stats import hypergeom

    sizes = np.arange(1, STEPS + 1) * images // STEPS
    inside = ranks[None] < sizes[:, None]
    counts, errors = inside.sum(1), (inside & wrong).sum(1)
    too_many = np.floor(max_error * (sizes - counts) + 1e-9) + 1
    passed, roomy, could = ((counts > 0) & (hypergeom.cdf(k, sizes, too_many, counts) <= risk) for k in (errors, 1, 0))
    start = int(np.argmax(roomy if roomy.any() else could))  # by the counts alone; if possible, with room for an error
    last = start + int(np.cumprod(passed[start:]).sum()) - 1
    return int(sizes[last]) if last >= start else 0
