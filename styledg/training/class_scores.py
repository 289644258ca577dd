"""Scores by class, and what an accuracy can hide."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from styledg.runtime.errors import some
from styledg.runtime.runs import Record

Scores = Mapping[str, Record]  # as `by_class` returns them

MOST_LISTED = 10  # classes in a line of recalls
LEAST_IMAGES = 3  # that a class needs before it is telling that it is never predicted
Z_95 = 1.645  # the one-sided 95% quantile of the normal distribution


def accuracy(probs: np.ndarray, labels: np.ndarray) -> float:
    """Thesis Eq. 20."""
    return float((probs.argmax(-1) == labels).mean())


def balanced_accuracy(probs: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean recall of the classes that occur."""
    class_recalls = [accuracy(probs[labels == label], label) for label in np.unique(labels)]
    return float(np.mean(class_recalls))


def by_class(
    predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str], weights: np.ndarray | None = None
) -> dict[str, Record]:
    """Count each class's images and predictions, and give its recall, which is None if it has no images.

    The images' `weights` have a mean of 1 in each class, and count only in the recall.
    """
    images = np.bincount(labels, minlength=len(classes)).tolist()
    predictions = np.bincount(predicted, minlength=len(classes)).tolist()
    hits = np.bincount(labels, (predicted == labels) * (1 if weights is None else weights), len(classes)).tolist()
    scores = {}
    for index, name in enumerate(classes):
        recall = min(1.0, hits[index] / images[index]) if images[index] else None
        scores[name] = {"images": images[index], "predicted": predictions[index], "recall": recall}
    return scores


def uneven(counts: Iterable[int]) -> bool:
    """Say whether the classes differ so much in size that accuracy mostly describes the commonest."""
    present = [count for count in counts if count]
    if not present:
        return False
    return max(present) >= 1.5 * min(present)


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Rows are true classes. Pixels whose truth is no class are left out."""
    scored = truth < classes
    cells = truth[scored].astype(np.int64) * classes + predicted[scored]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def segmentation_scores(confusion: np.ndarray, names: Sequence[str]) -> Record:
    """Return the mean IoU, the mean accuracy and each IoU. A class that the truth never shows is in neither mean."""
    hits = confusion.diagonal()
    true_pixels = confusion.sum(1)
    unions = true_pixels + confusion.sum(0) - hits
    present = np.flatnonzero(true_pixels)
    iou = {names[index]: float(hits[index] / unions[index]) for index in present.tolist()}
    return {
        "miou": float(np.mean(list(iou.values()))),
        "macc": float((hits[present] / true_pixels[present]).mean()),
        "iou": {name: iou.get(name) for name in names},
    }


def recalls(scores: Scores) -> dict[str, float]:
    """Return the recall of each class that has images."""
    return {name: score["recall"] for name, score in scores.items() if score["recall"] is not None}


def recall_line(scores: Scores) -> str:
    """Give the balanced accuracy and each class's recall in one line, or the lowest recalls if there are many."""
    recall_of = recalls(scores)
    if len(recall_of) <= MOST_LISTED:
        title = "recall"
        shown = list(recall_of)
    else:
        title = "lowest recalls"
        shown = sorted(recall_of, key=lambda name: recall_of[name])[:MOST_LISTED]
    listed = ", ".join(f"{name} {recall_of[name]:.0%}" for name in shown)
    balanced = sum(recall_of.values()) / len(recall_of)
    return f"balanced {balanced:.1%}; {title}: {listed}"


def never_predicted(images: Mapping[str, int], predictions: Mapping[str, int]) -> list[str]:
    """Return the classes that have images and are never predicted, unless chance explains that.

    Among many classes of an image or two, some go unpredicted by chance.
    """
    present = [name for name, count in images.items() if count]
    missed = [name for name in present if not predictions.get(name)]
    misses_a_large_class = any(images[name] >= LEAST_IMAGES for name in missed)
    misses_half = 2 * len(missed) >= len(present)
    return missed if misses_a_large_class or misses_half else []


def learnt_nothing(scores: Scores) -> bool:
    """Say whether neither the accuracy nor the balanced accuracy clearly beats always naming the commonest class."""
    recall_of = recalls(scores)
    counts = [scores[name]["images"] for name in recall_of]
    total = sum(counts)

    overall = sum(count * recall for count, recall in zip(counts, recall_of.values())) / total
    commonest_share = max(counts) / total
    overall_error = math.sqrt(commonest_share * (1 - commonest_share) / total)
    overall_is_poor = overall <= commonest_share + Z_95 * overall_error

    balanced = sum(recall_of.values()) / len(recall_of)
    chance = 1 / len(recall_of)
    balanced_error = chance * math.sqrt(sum(chance * (1 - chance) / count for count in counts))
    balanced_is_poor = balanced <= chance + Z_95 * balanced_error

    return len(recall_of) > 1 and overall_is_poor and balanced_is_poor


def problems(scores: Scores) -> list[str]:
    """Describe what an accuracy hides: classes that are never predicted, and a model that has learnt nothing."""
    images = {name: score["images"] for name, score in scores.items()}
    predictions = {name: score["predicted"] for name, score in scores.items()}
    descriptions = []
    missed = never_predicted(images, predictions)
    if missed:
        missed_images = sum(images[name] for name in missed)
        descriptions.append(f"never predicts {some(missed)} ({missed_images} images)")
    if learnt_nothing(scores):
        descriptions.append("is not clearly better than naming the commonest class")
    return descriptions
