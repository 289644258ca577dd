"""Figures from a random sample of labels, each with its interval."""

import math
from collections.abc import Sequence

import numpy as np

from styledg.adapt import metrics
from styledg.runtime.runs import Record
from styledg.site.labels.answers import LACKING


def share(hits: float, count: float, confidence: float, unknown: int = 0) -> Record | None:
    """With Clopper and Pearson's interval, for which the `unknown` cases may have gone either way."""
    from scipy.special import betaincinv

    if not count:
        return None
    tail = (1 - confidence) / 2
    misses = count - hits
    low = betaincinv(hits, misses + unknown + 1, tail) if hits else 0
    high = betaincinv(hits + unknown + 1, misses, 1 - tail) if misses else 1
    return {"value": hits / count, "low": float(low), "high": float(high), "n": count}


def mean_of_shares(shares: Sequence[Record], missing: int, confidence: float) -> Record:
    """Its interval spans two, each of which is too narrow in some cases. The `missing` terms may be anything.

    One combines the intervals of the terms (Zou and Donner, 2008). The other is that of a single share at Kish's
    effective sample size.
    """
    terms = len(shares)
    value = float(np.mean([term["value"] for term in shares]))
    below = math.hypot(*(term["value"] - term["low"] for term in shares)) / terms
    above = math.hypot(*(term["high"] - term["value"] for term in shares)) / terms
    effective_size = terms**2 / sum(1 / term["n"] for term in shares)
    pooled = share(value * effective_size, effective_size, confidence)
    assert pooled is not None
    known = terms / (terms + missing)
    low = known * min(value - below, pooled["low"])
    high = known * max(value + above, pooled["high"]) + 1 - known
    return {"value": value, "low": low, "high": high, "n": sum(term["n"] for term in shares)}


def auc(scores: np.ndarray, positive: np.ndarray, confidence: float) -> Record | None:
    """The interval holds the areas under which the found one is likely, by Hanley and McNeil's (1982) variance."""
    from scipy.special import ndtri

    value = metrics.auroc(scores, positive)
    if value is None:
        return None
    area = np.linspace(0, 1, 1001)
    half = len(positive) / 2 - 1
    variance = area * (1 - area) * (1 + half * ((1 - area) / (2 - area) + area / (1 + area)))
    deviation = np.sqrt(variance / (positive.sum() * (~positive).sum()))
    likely = area[np.abs(area - value) <= ndtri((1 + confidence) / 2) * deviation + 1e-3]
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
    """Of a random sample, each predicted without its own label. `empty` more were drawn, but have no class."""
    right = predicted == truth

    def right_among(chosen: np.ndarray) -> Record | None:
        return share(int(right[chosen].sum()), int(chosen.sum()), confidence, empty)

    overall = right_among(np.ones_like(right))
    assert overall is not None
    by_class = {}
    for number, name in enumerate(classes):
        by_class[name] = {"recall": right_among(truth == number), "precision": right_among(predicted == number)}
    missing = [name for name, scores in by_class.items() if not scores["recall"]]
    recalls = [recall for number in np.unique(truth) if (recall := right_among(truth == number))]
    measured = {
        "accuracy": overall["value"],
        "low": overall["low"],
        "high": overall["high"],
        "confidence": confidence,
        "labels": len(truth),
        "unlabelled": empty,
        "unknown_class": int((truth == LACKING).sum()),
        "balanced_accuracy": mean_of_shares(recalls, len(missing), confidence),
        "by_class": by_class,
        "missing_classes": missing,
    }
    if len(classes) == 2:
        known = truth != LACKING
        measured["positive"] = classes[positive]
        measured["auc"] = None if empty else auc(probs[known, positive], truth[known] == positive, confidence)
        measured["sensitivity"] = right_among(truth == positive)
        measured["specificity"] = right_among(truth == 1 - positive)
    return measured


def beats_chance(measured: Record) -> bool:
    """Whether the whole interval of the balanced accuracy lies above that of guessing."""
    return measured["balanced_accuracy"]["low"] > 1 / len(measured["by_class"])
