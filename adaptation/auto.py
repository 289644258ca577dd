"""The mode auto: takes each step of adaptation only where the unlabelled images and source validation speak for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

import adapt
from adaptation import evidence, familiarity, steps
from adaptation.evidence import Evidence
from adaptation.site_modes import Rule, Smooth
from banks import Bank
from plumbing.records import Choice, ModeNotes

FAR_QUANTILE = 0.95  # an image is far if its style is farther from every source than this share of source validation
FAR_SHARE = 0.25  # and a site is, with more such images than this
NEARER = 0.01  # the likeness that restyling has to add, beyond two standard errors
RESTYLING_COST = 0.05  # of accuracy on source validation; beyond it, the classes themselves differ in style
EVENNESS = 0.8  # for prototypes: the effective number of predicted classes, as a share of all,
FEWEST_CLASSES = 5  # which with fewer than this a poor model also shows on a folder of one class,
IMAGES_PER_PROTOTYPE = 20  # and the images to a class
IMAGES_PER_NEIGHBOUR = 3  # of a typical predicted class
FEWEST_NEIGHBOURS = 3


def far_share(seen: Evidence, bank: Bank) -> float:
    return float((seen["distance"] > bank.far_beyond(evidence.DISTANCE_STAGE, FAR_QUANTILE)).float().mean())


def accuracy(rule: Rule, seen: Evidence, labels: Tensor) -> float:
    return float((rule(seen).argmax(1) == labels).float().mean())


@dataclass
class Auto(Smooth):
    @property
    def restyled(self) -> bool:
        return evidence.restyles(self.engine.trained, self.engine.bank)

    def fit(self, seen: Evidence) -> ModeNotes:
        seen = self.fitted_on(seen)
        start, why_start = self.choose_start(seen)
        self.begun = self.shifted(Rule(start), seen)
        even, why_even = self.choose_prototypes(self.begun, seen)
        self.unsmoothed = self.begun.with_prototypes(seen) if even else self.begun
        self.count, why_count = self.choose_neighbours(self.unsmoothed, seen)
        self.calibration = self.calibrate(start, even)
        self.rule = self.finished(self.unsmoothed, seen, self.count)
        reasons = [why_start, why_even, why_count]
        if self.shares is not None:
            reasons.append("the class shares were given")
        if self.engine.profile is None:
            reasons.append("probabilities are not calibrated, as the run has no profile of its sources")
        return {"auto": Choice(choice=self.rule.name, reason="; ".join(reasons), probed=len(seen["plain"]))}

    def classify(self, seen: Evidence) -> adapt.Outputs:
        """An unfamiliar image is as uncertain as can be, whatever its probabilities."""
        outputs = super().classify(seen)
        outputs["uncertainty"][familiarity.unfamiliar(seen, self.engine.profile, self.limit).numpy()] = 1
        return outputs

    def finished(self, rule: Rule, seen: Evidence, count: int, labels: Tensor | None = None) -> Rule:
        rule = rule.smoothed(seen, count, self.smoothing, labels) if count else rule
        return rule.then("calibration", self.calibration)

    def choose_start(self, seen: Evidence) -> tuple[str, str]:
        bank, profile = self.engine.bank, self.engine.profile
        if bank is None or not self.restyled:
            return "plain", "this kind of backbone is not restyled"
        if profile is None:
            far = far_share(seen, bank)
            why = f"{far:.0%} of the images are far from every source's style (restyling needs {FAR_SHARE:.0%})"
            return "blend" if far > FAR_SHARE else "plain", why
        plain, blend = (accuracy(Rule(start), profile.validation, profile.labels) for start in ("plain", "blend"))
        if plain - blend > RESTYLING_COST:
            return "plain", f"restyling costs {100 * (plain - blend):.0f} points on source validation"
        before, after = (Rule(start)(seen).argmax(1) for start in ("plain", "blend"))
        leader = before.bincount().argmax()
        few_classes = self.shares is None and len(self.engine.classes) < FEWEST_CLASSES
        if few_classes and (after == leader).sum() < (before == leader).sum():
            return "plain", "restyling takes images from the commonest class, which may be the only one here"
        gain = familiarity.likeness({"embedding": seen["restyled_embedding"]}, profile) - familiarity.likeness(
            seen, profile
        )
        nearer = len(gain) > 1 and gain.mean() - 2 * gain.std() / len(gain) ** 0.5 > NEARER
        why = f"restyling {'brings' if nearer else 'does not clearly bring'} the images nearer to the training images"
        return "blend" if nearer else "plain", f"{why} ({gain.mean():+.3f} in cosine)"

    def choose_prototypes(self, rule: Rule, seen: Evidence) -> tuple[bool, str]:
        """A prototype of a class that is absent takes images from the others. Given shares do their work better."""
        classes, predicted = len(self.engine.classes), rule(seen).argmax(1)
        effective = float(torch.special.entr(predicted.bincount() / len(predicted)).sum().exp())
        even = effective >= max(EVENNESS * classes, FEWEST_CLASSES) and len(predicted) >= IMAGES_PER_PROTOTYPE * classes
        return (
            even and self.shares is None,
            f"{len(predicted)} predictions spread over {effective:.1f} of {classes} classes",
        )

    def choose_neighbours(self, rule: Rule, seen: Evidence) -> tuple[int, str]:
        """More neighbours than a class has images would hand those to other classes."""
        predicted = rule(seen).argmax(1)
        typical = int(predicted.bincount()[predicted].median())
        count = min(self.neighbours, typical // IMAGES_PER_NEIGHBOUR)
        if count < min(FEWEST_NEIGHBOURS, self.neighbours):
            return 0, f"a typical predicted class has too few images to smooth over ({typical})"
        return count, f"a typical predicted class has {typical} images, enough for {count} neighbours"

    def calibrate(self, start: str, prototypes: bool) -> steps.Temper:
        """The temperature that suits the same steps on source validation."""
        if (profile := self.engine.profile) is None:
            return steps.Temper(1.0)
        rule, seen = Rule(start), profile.validation
        rule = rule.with_prototypes(seen) if prototypes else rule
        if count := min(self.count, self.choose_neighbours(rule, seen)[0]):
            rule = rule.smoothed(seen, count, self.smoothing)
        return steps.Temper.fit(rule(seen), profile.labels)

    def candidates(self, seen: Evidence) -> list[tuple[Rule, int]]:
        """For labels to choose from: each rule with its neighbours, auto's own first."""
        starts = ["plain", "blend", *evidence.STYLES] if self.restyled else ["plain"]
        others = [*(self.shifted(Rule(start), seen) for start in starts), self.begun.with_prototypes(seen)]
        rules = [self.unsmoothed, *(rule for rule in others if rule.name != self.unsmoothed.name)]
        return [(rule, self.count) for rule in rules] + [(self.unsmoothed, 0)] * bool(self.count)
