"""A fitted site: the rule and the thresholds with which each image is answered on its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from styledg.data.decoding.preprocessing import Preprocessing
from styledg.runtime.errors import UserError
from styledg.runtime.runs import Record
from styledg.site.evidence import Arrays, Evidence
from styledg.site.steps import Rule

NEVER = 2.0  # no uncertainty or probability is above it
CLIPPED_BY = 0.1  # of the range of deep pixels, by which an image may reach beyond black or white
DIM = 0.25  # of that range; an image that stays under it has two bits fewer
TOLERANCE = 0.25  # in log odds, by which 16-bit arithmetic may move an answer

# Why an image is marked for review, as the column `reason` says it.
EMPTY = "blank or noise"
CLIPPED = "beyond the site's range of pixel values"
TOO_DIM = "far under the site's range of pixel values"
UNFAMILIAR = "unlike the other images"
DISPUTED = "the two readings differ"
BORDERLINE = "within rounding of another answer"
UNCERTAIN = "uncertain"
DISAGREEING = "its images disagree"  # of a group


def one_minus_top(probs: Tensor) -> Tensor:
    """As the sum of the others, which still ranks images whose top probability rounds to 1."""
    return probs.topk(probs.shape[1], dim=1).values[:, 1:].sum(1)


def _is_near_tie(probs: Tensor) -> Tensor:
    first, second = probs.topk(2, dim=1).values.unbind(1)
    return first < second * math.exp(TOLERANCE)


@dataclass(frozen=True)
class Answers:
    """A row for each row of the evidence."""

    probs: Tensor
    prediction: Tensor
    uncertainty: Tensor
    marks: Mapping[str, Tensor]  # by reason, the images to review

    @property
    def unfamiliar(self) -> Tensor:
        return self.marks[UNFAMILIAR] | self.marks[EMPTY]

    @property
    def review(self) -> Tensor:
        return torch.stack(list(self.marks.values())).any(0)


@dataclass(frozen=True)
class Site:
    rule: Rule
    mode: str = "plain"  # whose evidence the rule reads
    preprocessing: Preprocessing = Preprocessing()

    # What is predicted.
    positive_class: int | None = None  # None: the likeliest class is named
    threshold: float = NEVER  # the probability from which the positive class is named
    also_where_likeliest: bool = False  # so that the threshold never finds fewer of that class than none does
    of_groups: bool = False  # in an earlier release's file: the thresholds hold for the mean of a group's images

    # What is marked for review.
    uncertainty: Literal["top", "variance", "threshold"] = "top"
    review_above: float = NEVER
    unfamiliar_below: float = -1.0  # in knn_similarity
    typical_similarity: float = NEVER  # from here up, a blank frame is like the training images, and so no fault
    dim_below: float = DIM
    second_reading: Rule | None = None  # marks the images that it classifies otherwise
    precision: str = "fp32"  # of the network, when the site was fitted
    served_otherwise: bool = False  # the network now runs in another precision

    # What was known when it was fitted.
    notes: Record = field(default_factory=dict)  # the mode's
    requirement: Mapping[str, float] = field(default_factory=dict)
    folder_id: str = ""  # of the images that it was fitted on
    measured: Record | None = None
    certificate: Record | None = None
    operating_point: Record | None = None
    taught_by: Tensor | None = None  # the fingerprints of the labelled images; None in a file that does not say
    reference: Mapping[str, Tensor] | None = None  # images as they were, for the check for drift

    @property
    def rounded(self) -> bool:
        """Whether 16 bits have a part in its answers, which then may differ in 32."""
        return self.precision != "fp32" or self.served_otherwise

    def _is_positive(self, probs: Tensor) -> Tensor:
        assert self.positive_class is not None
        return torch.arange(probs.shape[1]) == self.positive_class

    def decide(self, probs: Tensor) -> Tensor:
        if self.positive_class is None:
            return probs.argmax(1)
        first_or_last = torch.where(probs >= self.threshold, NEVER, probs if self.also_where_likeliest else -1.0)
        return torch.where(self._is_positive(probs), first_or_last, probs).argmax(1)

    def _evened(self, probs: Tensor) -> Tensor:
        """With the positive class's odds scaled so that its threshold becomes an even chance."""
        threshold = min(max(self.threshold, 1e-6), 1 - 1e-6)
        scaled = torch.where(self._is_positive(probs), probs * (1 - threshold) / threshold, probs)
        return scaled / scaled.sum(1, keepdim=True)

    def is_borderline(self, probs: Tensor) -> Tensor:
        """Whether a change of TOLERANCE in the log odds could change the decision."""
        if self.positive_class is None:
            return _is_near_tie(probs)
        rivals = probs if self.also_where_likeliest else torch.where(self._is_positive(probs), 0.0, probs)
        evened = self._evened(probs)[:, self.positive_class]
        margin = (evened / (1 - evened)).log()
        return (margin.abs() < TOLERANCE) | ((margin < 0) & _is_near_tie(rivals))

    def is_uncertain(self, uncertainty: Tensor) -> Tensor:
        """In another precision, also where the image might have been too uncertain in that of the fit."""
        threshold = self.review_above
        if self.served_otherwise and 0 < threshold < 1:
            threshold /= threshold + (1 - threshold) * math.exp(TOLERANCE)
        return uncertainty > threshold

    def uncertainty_of(self, probs: Tensor) -> Tensor:
        return one_minus_top(self._evened(probs) if self.uncertainty == "threshold" else probs)

    def answers_from(self, arrays: Arrays, probs: Tensor, second_probs: Tensor | None = None) -> Answers:
        """By torch alone, so that exports can trace it."""
        prediction = self.decide(probs)
        uncertainty = arrays["variance"] if self.uncertainty == "variance" else self.uncertainty_of(probs)
        marks = {EMPTY: arrays["empty"] & (arrays["knn_similarity"] < self.typical_similarity)}
        if "span" in arrays and not self.preprocessing.intensity:  # a range that the user has set may clip on purpose
            darkest, brightest = arrays["span"].unbind(1)
            marks[CLIPPED] = (darkest < -CLIPPED_BY) | (brightest > 1 + CLIPPED_BY)
            marks[TOO_DIM] = brightest < self.dim_below
        marks[UNFAMILIAR] = arrays["knn_similarity"] < self.unfamiliar_below
        if second_probs is not None:
            marks[DISPUTED] = second_probs.argmax(1) != probs.argmax(1)
        if self.rounded:
            marks[BORDERLINE] = self.is_borderline(probs)
        marks[UNCERTAIN] = self.is_uncertain(uncertainty)
        return Answers(probs, prediction, uncertainty, marks)

    def answer(self, evidence: Evidence) -> Answers:
        """For each image. Where the thresholds hold for groups, an image is marked with its group."""
        if not evidence.groups:
            self.need_single_images()
        arrays = evidence.arrays
        second_probs = self.second_reading(arrays) if self.second_reading else None
        answers = self.answers_from(arrays, self.rule(arrays), second_probs)
        if self.certificate and evidence.groups and evidence.folder_id == self.folder_id:
            return replace(answers, marks=self.for_groups(answers, evidence).marks)  # as the bound was tested
        if not self.of_groups:
            return answers
        by_group = self.for_groups(answers, evidence)
        marks = {reason: by_group.marks[reason] for reason in answers.marks}
        marks[UNCERTAIN] = (
            self.is_uncertain(by_group.uncertainty) if self.uncertainty != "variance" else marks[UNCERTAIN]
        )
        return replace(answers, marks=marks)

    def for_groups(self, answers: Answers, evidence: Evidence) -> Answers:
        """Gives each row its given group's answer: the mean of the probabilities, and the marks of all of its images.

        A mean can hide a finding, so a group whose images disagree is marked.
        """
        probs = evidence.mean_by_group(answers.probs)
        prediction = self.decide(probs)
        marks = {reason: evidence.any_in_group(marked) for reason, marked in answers.marks.items()}
        marks[DISAGREEING] = evidence.any_in_group(answers.prediction != prediction)
        return Answers(probs, prediction, self.uncertainty_of(probs), marks)

    def need_single_images(self) -> None:
        if self.of_groups:
            raise UserError(
                "this site's --max-error or --sensitivity holds for whole groups. Give predict.py a table of path and "
                "group, or fit the site without groups."
            )
