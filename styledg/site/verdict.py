"""How far to trust a site's answers. wording.py says the same in sentences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import torch

from styledg.adapt.profiles import Profile
from styledg.data.audit import fingerprints
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fit import measure_sample, positive_class
from styledg.site.fitted import Answers, Site
from styledg.site.labels.answers import Labels
from styledg.site.labels.measure import beats_chance
from styledg.site.labels.sample import Sampler
from styledg.site.monitor import drift
from styledg.site.monitor.drift import Drift
from styledg.site.monitor.familiarity import familiarity, training_images
from styledg.site.unlabelled.second_reading import has_collapsed


class Status(str, Enum):
    READY = "ready"
    NEEDS_LABELS = "needs labels"
    CHANCE = "no better than chance"
    CHANGED = "changed since fitting"


@dataclass(frozen=True)
class Verdict:
    images: int
    unit: str  # images or groups
    labels: int
    not_measuring: int  # labelled images that the model or the site file had learnt from

    measured: Record | None  # on a random sample of these images
    measured_at_site: Record | None  # when a site file was fitted, if that was on other labels
    certificate: Record | None
    operating_point: Record | None
    drift: Drift | None  # for a site file in service
    may_know_its_labels: bool  # a site file of format 1 does not say which images taught it

    predicted_counts: Mapping[str, int]  # by the model, of the images without a label
    class_counts: Mapping[str, int]  # with each label in place of its image's prediction
    source_class_counts: Mapping[str, int] | None
    collapsed: bool
    second_counts: Mapping[str, int] | None  # by the second reading, if there is one

    far_share: float | None  # in style
    unlike_share: float | None  # in content
    marked: int  # for review
    marks: Mapping[str, int]  # by reason

    @property
    def changed(self) -> bool:
        return bool(self.drift and self.drift.changed)

    @property
    def in_force(self) -> Record | None:
        """The measurement that speaks for these images."""
        return self.measured or (None if self.changed else self.measured_at_site)

    @property
    def status(self) -> Status:
        measured = self.in_force
        if measured is None:
            return Status.CHANGED if self.changed else Status.NEEDS_LABELS
        if beats_chance(measured):
            return Status.NEEDS_LABELS if measured["missing_classes"] else Status.READY
        if measured["missing_classes"] and measured["accuracy"] > 0.5:
            return Status.NEEDS_LABELS
        # Nearer to chance than half of the interval's reach, more labels are unlikely to change the picture.
        balanced = measured["balanced_accuracy"]
        lead = balanced["value"] - 1 / len(measured["by_class"])
        return Status.CHANCE if lead <= (balanced["value"] - balanced["low"]) / 2 else Status.NEEDS_LABELS

    def record(self) -> Record:
        """For predict.py's JSON file."""
        record: Record = {
            "status": self.status.value,
            "drift": self.drift and self.drift.record(),
            "n": self.images,
            "labels": self.labels,
            "estimated_accuracy": self.measured and self.measured["accuracy"],
            "accuracy_interval": self.measured and [self.measured["low"], self.measured["high"]],
            "measured_at_site": self.measured_at_site,
            "class_counts": dict(self.class_counts),
            "source_class_counts": self.source_class_counts,
            "second_reading_counts": self.second_counts,
            "collapsed": self.collapsed,
            "far_share": self.far_share,
            "unlike_share": self.unlike_share,
            "review": self.marked,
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
    labelled = labels.numbers(classes)
    unlabelled = torch.tensor([row not in labelled for row in range(len(evidence))])

    def counts(names: Sequence[str]) -> dict[str, int]:
        counted = Counter(names)
        return {name: counted[name] for name in classes}

    in_training = dict(zip(classes, profile.class_counts.tolist())) if profile else None
    second = site.second_reading and site.second_reading(evidence.arrays).argmax(1).tolist()
    marks = {reason: int((marked & unlabelled).sum()) for reason, marked in answers.marks.items()}
    return Verdict(
        images=len(evidence),
        unit=evidence.unit_name,
        labels=len(labelled),
        not_measuring=labels.not_measuring,
        measured=_measure_as_it_is(site, evidence, labels, profile, answers, confidence)
        if in_service
        else site.measured,
        measured_at_site=site.measured if in_service else None,
        certificate=site.certificate,
        operating_point=site.operating_point,
        drift=drift.check(site, evidence) if in_service else None,
        may_know_its_labels=site.taught_by is None,
        predicted_counts=counts([name for row, name in enumerate(predicted) if row not in labelled]),
        class_counts=counts([labels.answers[row] if row in labelled else name for row, name in enumerate(predicted)]),
        source_class_counts=in_training,
        collapsed=has_collapsed(answers.prediction, len(classes), profile),
        second_counts=counts([classes[number] for number in second]) if second else None,
        far_share=float(evidence.arrays["far"].float().mean()) if "far" in evidence.arrays else None,
        unlike_share=familiarity(evidence.arrays, profile).unlike_share if profile else None,
        marked=int((answers.review & unlabelled).sum()),
        marks={reason: count for reason, count in marks.items() if count},
    )


def _measure_as_it_is(
    site: Site, evidence: Evidence, labels: Labels, profile: Profile | None, answers: Answers, confidence: float
) -> Record | None:
    classes = labels.numbers(evidence.classes)
    judged = [row for row in labels.sample.rows if row in classes]
    if not judged:
        return None
    by_unit = site.for_groups(answers, evidence)
    positive = positive_class(site, profile)
    return measure_sample(
        evidence, labels, judged, by_unit.probs[judged], by_unit.prediction[judged], positive, confidence
    )
