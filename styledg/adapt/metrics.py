"""Scores of saved predictions: accuracy, calibration, uncertainty and its drop curves."""

from collections.abc import Mapping, Sequence

import numpy as np

from styledg.runtime.runs import Record
from styledg.training.class_scores import accuracy, balanced_accuracy

DROP_STEPS = 20
DROP_RATES = np.arange(DROP_STEPS) / DROP_STEPS  # 0, 0.05 ... 0.95
CALIBRATION_BINS = 15
THESIS_SCORE = "true_class_variance_needs_labels"


def calibration_error(probs: np.ndarray, labels: np.ndarray) -> float:
    """Expected calibration error over equal-width bins of the top probability."""
    confidence = probs.max(1).astype(np.float64)
    right = probs.argmax(1) == labels
    bins = np.ceil(confidence * CALIBRATION_BINS).clip(1, CALIBRATION_BINS).astype(int)
    gap_by_bin = np.bincount(bins, weights=right - confidence)
    return float(np.abs(gap_by_bin).sum() / len(labels))


def entropy(probs: np.ndarray) -> np.ndarray:
    log_probs = np.log(np.maximum(probs, 1e-30))
    return -(probs * log_probs).sum(-1)


def one_minus_top(probs: np.ndarray) -> np.ndarray:
    """One minus the top probability. As the sum of the others, it still ranks images whose top rounds to 1."""
    others = np.sort(probs, -1)[..., :-1]
    return others.sum(-1)


def summed_variance(source_probs: np.ndarray) -> np.ndarray:
    """The variance across sources (sources, N, K), summed over classes. It needs no label."""
    return source_probs.var(0).sum(-1)


def true_class_variance(source_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The thesis's score (the variance around Eq. 21). A class that the model lacks has probability 0."""
    classes = np.arange(source_probs.shape[2])
    is_true_class = labels[:, None] == classes  # (N, K)
    true_class_probs = (source_probs * is_true_class).sum(2)  # (sources, N)
    return true_class_probs.var(0)


def drop_curve(score: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Thesis Eq. 22: the accuracy that is left after dropping each of DROP_RATES, the highest scores first.

    Tied images count with their group's mean, so their order cannot matter.
    """
    _, group, sizes = np.unique(score, return_inverse=True, return_counts=True)
    group_accuracy = np.bincount(group, weights=right) / sizes
    expected = np.repeat(group_accuracy, sizes)  # One entry for each image, from the most certain on.
    dropped = np.arange(DROP_STEPS) * len(score) // DROP_STEPS
    kept = len(score) - dropped
    return np.cumsum(expected)[kept - 1] / kept


def area(curve: np.ndarray) -> float:
    """Thesis Eq. 23: the area under a drop curve, by trapezoids. It is not rescaled, so it is at most 0.95."""
    return float((curve[1:] + curve[:-1]).sum() / (2 * DROP_STEPS))


def auroc(score: np.ndarray, positive: np.ndarray) -> float | None:
    """The area under the ROC curve. It is None unless there are both positives and negatives."""
    from sklearn.metrics import roc_auc_score

    if not 0 < positive.sum() < len(positive):
        return None
    return float(roc_auc_score(positive, score))


def selective_prediction(score: np.ndarray, right: np.ndarray) -> Record:
    """Thesis Eq. 22-24: how much is gained by dropping the images of highest `score`, and not random ones."""
    curve = drop_curve(score, right)
    # Dropping at random leaves the expected accuracy as it is.
    random_curve = np.full(DROP_STEPS, right.mean())
    ranked_area = area(curve)
    random_area = area(random_curve)
    gain = ranked_area - random_area
    return {
        "auad": ranked_area,
        "auad_random": random_area,
        "gain": gain,
        "gain_relative": gain / random_area if random_area else None,
        "auroc": auroc(score, ~right),
        "curve": curve.tolist(),
    }


def summarise(saved: Mapping[str, np.ndarray], sources: Sequence[str]) -> Record:
    """Every figure of one mode on one target, from the arrays of its .npz file."""
    labels = saved["labels"]
    probs = saved["probs"]
    summary: Record = {
        "n": len(labels),
        "accuracy": accuracy(probs, labels),
        "plain_accuracy": accuracy(saved["plain_probs"], labels),
        "balanced_accuracy": balanced_accuracy(probs, labels),
        "calibration_error": calibration_error(probs, labels),
    }
    if "source_probs" in saved:
        summary |= _source_figures(saved["source_probs"], labels, sources)
    summary["uncertainty"] = _uncertainty_figures(saved)
    if "admitted" in saved:
        summary |= _admission_figures(saved)
    if "restyled" in saved:
        summary["restyled_share"] = float(saved["restyled"].mean())
    return summary


def _source_figures(source_probs: np.ndarray, labels: np.ndarray, sources: Sequence[str]) -> Record:
    """The accuracies of the predictions that were restyled toward each source, (sources, N, K)."""
    by_source = {name: accuracy(probs, labels) for name, probs in zip(sources, source_probs)}
    return {
        "source_accuracy": by_source,
        "mean_source_accuracy": float(np.mean(list(by_source.values()))),
        "restyled_accuracy": accuracy(source_probs.mean(0), labels),  # Thesis Eq. 14
    }


def _uncertainty_figures(saved: Mapping[str, np.ndarray]) -> Record:
    """How well each score of uncertainty finds the mistakes."""
    labels = saved["labels"]
    probs = saved["probs"]
    right = probs.argmax(1) == labels
    figures = {
        "entropy": selective_prediction(entropy(probs), right),
        "one_minus_top": selective_prediction(one_minus_top(probs), right),
    }
    source_probs = saved.get("source_probs")
    if source_probs is not None and len(source_probs) > 1:
        figures["summed_variance"] = selective_prediction(summed_variance(source_probs), right)
        # The thesis's score is measured against the mistakes of the plain prediction.
        plain_right = saved["plain_probs"].argmax(1) == labels
        figures[THESIS_SCORE] = selective_prediction(true_class_variance(source_probs, labels), plain_right)
    return figures


def _admission_figures(saved: Mapping[str, np.ndarray]) -> Record:
    """What a bank of prototypes admitted, and how well each score finds the wrong pseudo-labels."""
    admitted = saved["admitted"]
    wrong = saved["pseudo_label"] != saved["labels"]
    auroc_by_score = {}
    if "homeoscore" in saved:
        auroc_by_score["homeoscore"] = auroc(saved["homeoscore"], wrong)
    auroc_by_score["entropy"] = auroc(saved["pseudo_entropy"], wrong)
    return {
        "admitted_share": float(admitted.mean()),
        "admitted_accuracy": float(1 - wrong[admitted].mean()) if admitted.any() else None,
        "pseudo_label_auroc": auroc_by_score,
    }
