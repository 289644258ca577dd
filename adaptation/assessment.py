"""A site's final predictions, the images to review, and the verdict on how far to trust them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import metrics
from adapt import Method
from adaptation import auto, familiarity, review, steps, verdicts
from adaptation.deployment import Survey
from adaptation.evidence import Profile
from adaptation.few_labels import LabelFit
from plumbing.records import Measured, Verdict


@dataclass(frozen=True)
class Assessment:
    """By image, in the order of the survey."""

    probs: np.ndarray
    uncertainty: np.ndarray
    review: np.ndarray
    labelled: np.ndarray
    unfamiliar: np.ndarray | None  # None: the run has no profile to tell by
    familiarity_order: np.ndarray  # the least familiar first
    verdict: Verdict


def estimate_accuracy(method: Method, survey: Survey, profile: Profile, familiar: Tensor) -> float:
    """The mean calibrated probability of the predicted class. Other modes than auto borrow the plain prediction's."""
    probs = torch.from_numpy(survey.probs)
    calibrated, plain = probs, survey.evidence["plain"]
    if not isinstance(method, auto.Auto):
        calibrated = steps.Temper.fit(profile.validation["plain"], profile.labels)(plain, plain)
    return float(calibrated.gather(1, probs.argmax(1, keepdim=True))[familiar].mean())


def _against_sources(method: Method, survey: Survey) -> tuple[Verdict, Tensor, Tensor]:
    """Also each image's likeness to the training images, and whether it is unfamiliar."""
    engine, seen, count = method.engine, survey.evidence, len(survey.probs)
    found = Verdict(far_share=None, unlike_share=None, unfamiliar=None, source_class_counts=None)
    found |= Verdict(estimated_accuracy=None, estimated_accuracy_error=None)
    if engine.bank:
        found["far_share"] = auto.far_share(seen, engine.bank)
    if (profile := engine.profile) is None:
        return found, torch.zeros(count), torch.zeros(count, dtype=torch.bool)
    likeness = familiarity.likeness(seen, profile)
    limits = familiarity.limits(likeness, profile)
    marked = likeness < min(limits)
    found |= Verdict(
        unlike_share=float((likeness < limits[0]).float().mean()),
        unfamiliar=int(marked.sum()),
        source_class_counts=dict(zip(engine.classes, profile.class_counts.tolist())),
        estimated_accuracy=estimate_accuracy(method, survey, profile, ~marked | marked.all()),
        estimated_accuracy_error=verdicts.MEAN_ERROR,
    )
    return found, likeness, marked


def _with_labels(
    method: Method,
    survey: Survey,
    marked: Tensor,
    labels: Mapping[int, int],
    max_error: float | None,
    confidence: float,
) -> tuple[np.ndarray, np.ndarray, Verdict]:
    """The probabilities, which images a promise leaves to review, and what was measured."""
    rows = torch.tensor(list(labels))
    truth = torch.tensor([labels[row] for row in rows.tolist()])
    fitted = len(rows) if max_error is None else review.labels_for_fitting(len(rows), max_error, confidence)
    fitting = LabelFit(method, survey.evidence, torch.from_numpy(survey.probs), marked)
    rule = fitting.fit(rows[:fitted], truth[:fitted])
    probs, doubtful = rule(fitting.seen), np.zeros(len(marked), bool)
    right = fitting.cross_validated(rows, truth) if max_error is None else (probs.argmax(1)[rows] == truth)[fitted:]
    low, high = review.interval(int(right.sum()), len(right), confidence)
    choice = rule.name if fitting.auto else "the mode" + " + labels" * bool(fitted)
    accuracy = int(right.sum()) / len(right)
    measured = Measured(
        accuracy=accuracy, low=low, high=high, confidence=confidence, labels=len(right), fitted=fitted, choice=choice
    )
    found = Verdict(measured=measured)
    if max_error is not None:
        open_rows = np.flatnonzero(~marked.numpy() & ~np.isin(np.arange(len(marked)), rows[:fitted].numpy()))
        ranked = open_rows[np.argsort(metrics.one_minus_top(probs.numpy())[open_rows], kind="stable")]
        rank = np.full(len(marked), -1)
        rank[ranked] = np.arange(len(ranked))
        sample = rank[rows[fitted:].numpy()]
        found["certificate"] = review.certify(
            sample[sample >= 0], ~right.numpy()[sample >= 0], len(ranked), max_error, confidence
        )
        if more := found["certificate"]["more_labels"]:
            found["certificate"]["more_labels"] = review.labels_in_all(len(right) + more, max_error, confidence) - len(
                rows
            )
        doubtful[ranked[found["certificate"]["accepted"] :]] = True
    probs[rows] = F.one_hot(truth, probs.shape[1]).to(probs)
    return probs.numpy(), doubtful, found


def assess(
    method: Method, survey: Survey, labels: Mapping[int, int], max_error: float | None, confidence: float
) -> Assessment:
    """`labels` gives a class for some of the survey's rows, in a random order. They get it, and need no review."""
    verdict, likeness, marked = _against_sources(method, survey)
    probs, uncertainty, doubtful = survey.probs, survey.uncertainty, marked.numpy()
    labelled = np.isin(np.arange(len(probs)), list(labels))
    if labels:
        probs, uncertified, measured = _with_labels(method, survey, marked, labels, max_error, confidence)
        uncertainty = np.where(doubtful & ~labelled, 1, metrics.one_minus_top(probs))
        doubtful = (doubtful | uncertified) & ~labelled
        verdict |= measured
    classes = method.engine.classes
    verdict["class_counts"] = dict(zip(classes, np.bincount(probs.argmax(1), minlength=len(classes)).tolist()))
    verdict["collapsed"] = verdicts.collapsed(verdict)
    verdict["verdict"] = "\n".join(verdicts.lines(verdict, int(doubtful.sum())))
    unfamiliar = None if verdict["unfamiliar"] is None else marked.numpy()
    return Assessment(
        probs, uncertainty, doubtful, labelled, unfamiliar, likeness.argsort(stable=True).numpy(), verdict
    )
