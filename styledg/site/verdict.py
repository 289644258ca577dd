"""How far to trust a site's answers. wording.py says the same in sentences."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import torch

from styledg.adapt.profiles import Profile
from styledg.data.audit import fingerprints
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fit import cases_of, measure_sample
from styledg.site.fitted import Answers, Site
from styledg.site.labels import requirements
from styledg.site.labels.answers import Labels
from styledg.site.labels.measure import Cases
from styledg.site.labels.requirements import Requirement, Standing
from styledg.site.labels.sample import Sampler
from styledg.site.monitor import drift
from styledg.site.monitor.drift import Drift
from styledg.site.monitor.familiarity import familiarity, training_images
from styledg.site.unlabelled.second_reading import has_collapsed


class Status(str, Enum):
    READY = "ready"
    MEASURED = "measured"
    NOT_GOOD_ENOUGH = "not good enough"
    NEEDS_LABELS = "needs labels"
    CHANCE = "no better than chance"
    CHANGED = "changed since fitting"


@dataclass(frozen=True)
class Verdict:
    images: int
    unanswered: int  # further images, which cannot be read
    unit: str  # images or groups
    labels: int
    not_measuring: int  # labelled images that the model or the site file had learnt from

    measured: Record | None  # on a random sample of these images
    measured_at_site: Record | None  # when a site file was fitted, if that was on other labels
    in_force: Record | None  # the measurement that speaks for these images
    requirement: Requirement
    independent_images: float  # that these are worth, given their groups
    certificate: Record | None
    operating_point: Record | None
    drift: Drift | None  # from a site file's images, or from a sample that was drawn before the folder changed
    in_service: bool
    threshold: tuple[str, float] | None  # a class, and the probability from which it is named
    may_know_its_labels: bool  # a site file of format 1 does not say which images taught it

    predicted_counts: Mapping[str, int]  # by the model, of the images without a label
    class_counts: Mapping[str, int]  # with each label in place of its image's prediction
    source_class_counts: Mapping[str, int] | None
    collapsed: bool
    second_counts: Mapping[str, int] | None  # by the second reading, if there is one

    far_share: float | None  # in style
    unlike_share: float | None  # in content
    marked: int  # for review, the unanswered images included
    marks: Mapping[str, int]  # by reason
    review_share: float  # of all images, whether or not they have been labelled since

    @property
    def changed(self) -> bool:
        return bool(self.drift and self.drift.changed)

    @cached_property
    def cases(self) -> Cases | None:
        """An earlier release kept no groups with its figures, so those cannot show that a requirement is met."""
        return Cases.of(self.in_force) if self.in_force and self.in_force["cases"] else None

    @cached_property
    def standings(self) -> list[Standing]:
        return requirements.standings(self.cases, self.requirement) if self.cases else []

    @property
    def more_labels(self) -> int | None:
        """About how many would settle an open requirement. None if the figures lie too near it, or allow too much."""
        if self.status is not Status.NEEDS_LABELS or not self.cases:
            return None
        more = len(self.cases.truth) * (self._growth - 1)
        return 5 * math.ceil(more / 5) if math.isfinite(more) else None

    @property
    def needs_more_images(self) -> bool:
        """Whether all the images here, with their groups, are too few to settle the requirement."""
        assert self.cases
        return self._growth * self.cases.known.sum() * self.cases.worth(self.cases.known) > self.independent_images

    @cached_property
    def _growth(self) -> float:
        assert self.cases
        return requirements.growth_to_settle(self.cases, self.requirement)

    @cached_property
    def without_threshold(self) -> Record | None:
        """The balanced accuracy of the likeliest classes, by which the model itself is judged."""
        return self.cases.by_default().balanced_accuracy() if self.cases else None

    @property
    def chance(self) -> float:
        """The balanced accuracy of guessing."""
        return 1 / len(self.class_counts)

    @property
    def status(self) -> Status:
        if self.in_force is None:
            return Status.CHANGED if self.changed else Status.NEEDS_LABELS
        outcomes = {standing.outcome for standing in self.standings}
        if "missed" in outcomes:
            return Status.NOT_GOOD_ENOUGH
        if self.requirement:
            return Status.READY if outcomes == {"met"} else Status.NEEDS_LABELS
        if self.without_threshold and self.without_threshold["high"] <= self.chance:
            return Status.CHANCE
        return Status.MEASURED

    def to_serve(self, fitted: Site) -> Site:
        """The site that this verdict is about, without a measurement that did not hold even for its own folder."""
        return replace(fitted, measured=self.in_force)

    def record(self) -> Record:
        """For predict.py's JSON file."""
        holding = self.in_force and self.measured
        record: Record = {
            "status": self.status.value,
            "drift": self.drift and self.drift.record(),
            "requirement": dict(self.requirement),
            "more_labels": self.more_labels,
            "n": self.images,
            "unanswered": self.unanswered,
            "labels": self.labels,
            "estimated_accuracy": holding and holding["accuracy"],
            "accuracy_interval": holding and [holding["low"], holding["high"]],
            "measured_at_site": self.measured_at_site,
            "class_counts": dict(self.class_counts),
            "source_class_counts": self.source_class_counts,
            "second_reading_counts": self.second_counts,
            "collapsed": self.collapsed,
            "far_share": self.far_share,
            "unlike_share": self.unlike_share,
            "review": self.marked,
            "review_share": self.review_share,
            "review_reasons": dict(self.marks),
        }
        optional = {"measured": self.measured, "certificate": self.certificate, "operating_point": self.operating_point}
        return record | {name: value for name, value in optional.items() if value}


def sampler_for(evidence: Evidence, profile: Profile | None, served: Site | None = None, seed: int = 0) -> Sampler:
    """It passes over the images that the model, or a site file in service, has learnt from."""

    def learnt(rows: Sequence[int]) -> set[int]:
        known = training_images(evidence.arrays, rows, profile)
        if rows and served and served.taught_by is not None and len(served.taught_by):
            copies = fingerprints.are_copies(evidence.arrays["fingerprint"][list(rows)], served.taught_by).any(1)
            known |= {row for row, is_copy in zip(rows, copies.tolist()) if is_copy}
        return known

    if served and served.taught_by is None:  # at least do not draw the very sample again that may have taught it
        seed += 1
    return Sampler(evidence, learnt, seed)


def assess(
    site: Site,
    evidence: Evidence,
    labels: Labels,
    profile: Profile | None,
    answers: Answers | None = None,
    confidence: float = 0.95,
    in_service: bool = False,
) -> Verdict:
    """A site that was just fitted brings its own measurement.

    One `in_service` is measured as it is, and checked for drift. `answers` spares working them out again.
    """
    answers = answers or site.answer(evidence)
    classes = evidence.classes
    predicted = [classes[number] for number in answers.prediction.tolist()]
    said = labels.with_decisions()
    labelled = said.numbers(classes)
    unlabelled = torch.tensor([row not in labelled for row in range(len(evidence))])

    def counts(names: Sequence[str]) -> dict[str, int]:
        counted = Counter(names)
        return {name: counted[name] for name in classes}

    in_training = dict(zip(classes, profile.class_counts.tolist())) if profile else None
    second = site.second_reading and site.second_reading(evidence.arrays).argmax(1).tolist()
    marks = {reason: int((marked & unlabelled).sum()) for reason, marked in answers.marks.items()}
    measured = site.measured
    if in_service:
        sampled = labels.sampled(evidence)
        cases = cases_of(site, evidence, labels, sampled, answers.probs[sampled], profile, confidence)
        measured = measure_sample(cases, evidence, labels, sampled)
    change = drift.check(site, evidence) if in_service else None
    if measured and measured["folder_changed"] and not (change and change.changed):
        change = drift.since_the_draw(evidence, labels.sampled(evidence), site.rule.start) or change
    unanswered = len(evidence.unreadable)
    group_sizes = evidence.group_numbers.unique(return_counts=True)[1]
    return Verdict(
        images=len(evidence),
        unanswered=unanswered,
        unit=evidence.unit_name,
        labels=len(labels.numbers(classes)),
        not_measuring=labels.not_measuring,
        measured=measured,
        in_force=_in_force(measured, site.measured if in_service else None, change, evidence),
        requirement=site.requirement,
        independent_images=float(group_sizes.sum() ** 2 / group_sizes.square().sum()),
        measured_at_site=site.measured if in_service else None,
        certificate=site.certificate,
        operating_point=site.operating_point,
        drift=change,
        in_service=in_service,
        threshold=None if site.positive_class is None else (classes[site.positive_class], site.threshold),
        may_know_its_labels=site.taught_by is None,
        predicted_counts=counts([name for row, name in enumerate(predicted) if row not in labelled]),
        class_counts=counts([said.answers[row] if row in labelled else name for row, name in enumerate(predicted)]),
        source_class_counts=in_training,
        collapsed=has_collapsed(answers.prediction, len(classes), profile),
        second_counts=counts([classes[number] for number in second]) if second else None,
        far_share=float(evidence.arrays["far"].float().mean()) if "far" in evidence.arrays else None,
        unlike_share=familiarity(evidence.arrays, profile).unlike_share if profile else None,
        marked=int((answers.review & unlabelled).sum()) + unanswered,
        review_share=(int(answers.review.sum()) + unanswered) / (len(evidence) + unanswered),
        marks={reason: count for reason, count in marks.items() if count},
    )


def _in_force(
    measured: Record | None, at_site: Record | None, change: Drift | None, evidence: Evidence
) -> Record | None:
    """A figure speaks for the folder that its sample was drawn from, and for images found to be like those."""
    if measured and not (measured["folder_changed"] and change and change.changed):
        return measured
    if at_site is None or change is None or change.changed is not False:
        return None
    if not evidence.unreadable or not at_site["cases"]:
        return at_site
    cases = Cases.of(at_site)
    unseen = cases.unseen + len(cases.truth) * (1 / evidence.answered_share - 1)
    return at_site | replace(cases, unseen=unseen).record()
