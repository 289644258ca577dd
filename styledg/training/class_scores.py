"""Scores by class, and what an accuracy can hide."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from styledg.runtime.errors import some
from styledg.runtime.runs import Record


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
