"""Scores of saved predictions: accuracy, calibration, uncertainty and its drop curves, IoU."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from styledg.errors import some
from styledg.runs import Record

DROP_STEPS = 20
DROP_RATES = np.arange(DROP_STEPS) / DROP_STEPS  # 0, 0.05 ... 0.95
CALIBRATION_BINS = 15
THESIS_SCORE = "true_class_variance_needs_labels"


def accuracy(probs: np.ndarray, labels: np.ndarray) -> float:
    """Thesis Eq. 20."""
    return float((probs.argmax(-1) == labels).mean())


def balanced_accuracy(probs: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([accuracy(probs[labels == label], label) for label in np.unique(labels)]))


def by_class(predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, Record]:
    counted = (labels, predicted, labels[predicted == labels])
    images, given, right = (np.bincount(values, minlength=len(classes)).tolist() for values in counted)
    return {
        name: {"images": images[k], "predicted": given[k], "recall": right[k] / images[k] if images[k] else None}
        for k, name in enumerate(classes)
    }


def uneven(counts: Iterable[int]) -> bool:
    """Whether accuracy says more about the commonest class than about the others."""
    present = [count for count in counts if count] or [1]
    return max(present) >= 1.5 * min(present)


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


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Rows are true classes. Pixels whose truth is no class are left out."""
    scored = truth < classes
    pairs = truth[scored].astype(np.int64) * classes + predicted[scored]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def segmentation_scores(confusion: np.ndarray, names: Sequence[str]) -> Record:
    """A class that the truth never shows has no IoU and is in neither mean."""
    hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    present = np.flatnonzero(true)
    iou = {names[k]: float(hits[k] / (true[k] + predicted[k] - hits[k])) for k in present.tolist()}
    return {
        "miou": float(np.mean(list(iou.values()))),
        "macc": float((hits[present] / true[present]).mean()),
        "iou": {name: iou.get(name) for name in names},
    }


Scores = Mapping[str, Record]

LISTED = 10  # classes in a line
LEAST_IMAGES = 3  # in a class, or among those that are never predicted, before that says anything
Z = 1.645  # one-sided 95%


def recalls(scores: Scores) -> dict[str, float]:
    return {name: score["recall"] for name, score in scores.items() if score["recall"] is not None}


def recall_line(scores: Scores) -> str:
    found = recalls(scores)
    shown = list(found) if len(found) <= LISTED else sorted(found, key=lambda name: found[name])[:LISTED]
    listed = ", ".join(f"{name} {found[name]:.0%}" for name in shown)
    balanced = sum(found.values()) / len(found)
    return f"balanced {balanced:.1%}; {'recall' if len(shown) == len(found) else 'lowest recalls'}: {listed}"


def never_predicted(images: Mapping[str, int], given: Mapping[str, int]) -> list[str]:
    """Among many classes of an image or two, some go unpredicted by chance."""
    present = [name for name, count in images.items() if count]
    never = [name for name in present if not given.get(name)]
    telling = any(images[name] >= LEAST_IMAGES for name in never) or 2 * len(never) >= len(present)
    return never if telling else []


def learnt_nothing(scores: Scores) -> bool:
    """Neither the accuracy nor the balanced accuracy is clearly above that of always naming the commonest class."""
    found = recalls(scores)
    counts = [scores[name]["images"] for name in found]
    accuracy = sum(count * recall for count, recall in zip(counts, found.values())) / sum(counts)
    commonest, chance = max(counts) / sum(counts), 1 / len(found)
    spread = math.sqrt(commonest * (1 - commonest) / sum(counts))
    balanced_spread = chance * math.sqrt(sum(chance * (1 - chance) / count for count in counts))
    balanced = sum(found.values()) / len(found)
    return len(found) > 1 and accuracy <= commonest + Z * spread and balanced <= chance + Z * balanced_spread


def problems(scores: Scores) -> list[str]:
    """What an accuracy hides: classes that are never found, and a model that has learnt nothing."""
    images = {name: score["images"] for name, score in scores.items()}
    never = never_predicted(images, {name: score["predicted"] for name, score in scores.items()})
    found = [f"never predicts {some(never)} ({sum(images[name] for name in never)} images)"] if never else []
    return found + ["is not clearly better than naming the commonest class"] * learnt_nothing(scores)
