"""Scores of saved predictions: accuracy, calibration, uncertainty and its drop curves, IoU."""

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
    top = probs.max(1).astype(np.float64)
    bins = np.ceil(top * CALIBRATION_BINS).clip(1, CALIBRATION_BINS).astype(int)
    return float(np.abs(np.bincount(bins, (probs.argmax(1) == labels) - top)).sum() / len(labels))


def entropy(probs: np.ndarray) -> np.ndarray:
    return -(probs * np.log(np.maximum(probs, 1e-30))).sum(-1)


def one_minus_top(probs: np.ndarray) -> np.ndarray:
    """As the sum of the others, which still ranks images whose top probability rounds to 1."""
    return np.sort(probs, -1)[..., :-1].sum(-1)


def summed_variance(source_probs: np.ndarray) -> np.ndarray:
    """The variance across sources (sources, N, K), summed over classes. It needs no label."""
    return source_probs.var(0).sum(-1)


def true_class_variance(source_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The thesis's score (the variance around Eq. 21). A class that the model lacks has probability 0."""
    return (source_probs * (labels[:, None] == np.arange(source_probs.shape[2]))).sum(2).var(0)


def drop_curve(score: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Thesis Eq. 22 at DROP_RATES. Tied images count with their group's mean, so their order cannot matter."""
    _, group, sizes = np.unique(score, return_inverse=True, return_counts=True)
    expected = np.repeat(np.bincount(group, right) / sizes, sizes)  # from the most certain image up
    kept = len(score) - np.arange(DROP_STEPS) * len(score) // DROP_STEPS
    return np.cumsum(expected)[kept - 1] / kept


def area(curve: np.ndarray) -> float:
    """Thesis Eq. 23: by trapezoids and not rescaled, so at most 0.95."""
    return float((curve[1:] + curve[:-1]).sum() / (2 * DROP_STEPS))


def auroc(score: np.ndarray, positive: np.ndarray) -> float | None:
    """Undefined without both kinds."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(positive, score)) if 0 < positive.sum() < len(positive) else None


def selective_prediction(score: np.ndarray, right: np.ndarray) -> Record:
    """Thesis Eq. 22-24. Dropping at random leaves the expected accuracy as it is."""
    curve = drop_curve(score, right)
    ranked, random = area(curve), area(np.full(DROP_STEPS, right.mean()))
    return {
        "auad": ranked,
        "auad_random": random,
        "gain": ranked - random,
        "gain_relative": (ranked - random) / random if random else None,
        "auroc": auroc(score, ~right),
        "curve": curve.tolist(),
    }


def summarise(saved: Mapping[str, np.ndarray], sources: Sequence[str]) -> Record:
    """Every figure of one mode on one target, from the arrays of its .npz file."""
    labels, probs, plain = saved["labels"], saved["probs"], saved["plain_probs"]
    right = probs.argmax(1) == labels
    summary: Record = {
        "n": len(labels),
        "accuracy": accuracy(probs, labels),
        "plain_accuracy": accuracy(plain, labels),
        "balanced_accuracy": balanced_accuracy(probs, labels),
        "calibration_error": calibration_error(probs, labels),
    }
    scores = {"entropy": (entropy(probs), right), "one_minus_top": (one_minus_top(probs), right)}
    if (restyled := saved.get("source_probs")) is not None:
        summary["source_accuracy"] = {name: accuracy(own, labels) for name, own in zip(sources, restyled)}
        summary["mean_source_accuracy"] = float(np.mean(list(summary["source_accuracy"].values())))
        summary["restyled_accuracy"] = accuracy(restyled.mean(0), labels)  # thesis Eq. 14
        if len(restyled) > 1:
            scores["summed_variance"] = summed_variance(restyled), right
            scores[THESIS_SCORE] = true_class_variance(restyled, labels), plain.argmax(1) == labels
    summary["uncertainty"] = {name: selective_prediction(*scored) for name, scored in scores.items()}
    if (admitted := saved.get("admitted")) is not None:
        wrong = saved["pseudo_label"] != labels
        summary["admitted_share"] = float(admitted.mean())
        summary["admitted_accuracy"] = float(1 - wrong[admitted].mean()) if admitted.any() else None
        detectors = {"homeoscore": saved.get("homeoscore"), "entropy": saved["pseudo_entropy"]}
        summary["pseudo_label_auroc"] = {name: auroc(s, wrong) for name, s in detectors.items() if s is not None}
    if "restyled" in saved:
        summary["restyled_share"] = float(saved["restyled"].mean())
    return summary
