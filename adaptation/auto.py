"""The mode auto: takes each step of adaptation only where the unlabelled images and source validation speak for it."""

from dataclasses import dataclass

from torch import Tensor

import adapt
from adaptation import evidence, familiarity, steps
from adaptation.evidence import Evidence
from adaptation.site_modes import Rule, Smooth
from plumbing.records import Choice, ModeNotes

FAR_QUANTILE = 0.95  # an image is far if its style is farther from every source than this share of source validation
FAR_SHARE = 0.25  # and a site is, with more such images than this
DOUBT = 2.0  # standard errors by which the top probability may fall short of source validation's
RESTYLING_COST = 0.05  # of accuracy on source validation; beyond it, the classes themselves differ in style
IMAGES_PER_NEIGHBOUR = 2  # of a typical predicted class
FEWEST_NEIGHBOURS = 3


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
        self.unsmoothed = self.shifted(Rule(start), seen)
        self.count, why_count = self.choose_neighbours(self.unsmoothed, seen)
        self.calibration = self.calibrate(start)
        self.rule = self.finished(self.unsmoothed, seen, self.count)
        reasons = [why_start, why_count]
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
        far = float((seen["distance"] > bank.far_beyond(evidence.DISTANCE_STAGE, FAR_QUANTILE)).float().mean())
        why = f"{far:.0%} of the images are far from every source's style (limit: {FAR_SHARE:.0%})"
        if profile is None:
            return "blend" if far > FAR_SHARE else "plain", why
        plain, blend = (accuracy(Rule(start), profile.validation, profile.labels) for start in ("plain", "blend"))
        if plain - blend > RESTYLING_COST:
            return "plain", f"restyling costs {100 * (plain - blend):.0f} points on source validation"
        here, there = seen["plain"].amax(1), profile.validation["plain"].amax(1)
        error = there.std(correction=0) * (1 / len(here) + 1 / len(there)) ** 0.5
        why += f", and the mean top probability is {here.mean():.2f} against {there.mean():.2f} on source validation"
        return "blend" if far > FAR_SHARE or there.mean() - here.mean() > DOUBT * error else "plain", why

    def choose_neighbours(self, rule: Rule, seen: Evidence) -> tuple[int, str]:
        """More neighbours than a class has images would hand those to other classes."""
        predicted = rule(seen).argmax(1)
        typical = int(predicted.bincount()[predicted].median())
        count = min(self.neighbours, typical // IMAGES_PER_NEIGHBOUR)
        if count < min(FEWEST_NEIGHBOURS, self.neighbours):
            return 0, f"a typical predicted class has too few images to smooth over ({typical})"
        return count, f"a typical predicted class has {typical} images, enough for {count} neighbours"

    def calibrate(self, start: str) -> steps.Temper:
        """The temperature that suits the same steps on source validation."""
        if (profile := self.engine.profile) is None:
            return steps.Temper(1.0)
        rule, seen = Rule(start), profile.validation
        if count := min(self.count, self.choose_neighbours(rule, seen)[0]):
            rule = rule.smoothed(seen, count, self.smoothing)
        return steps.Temper.fit(rule(seen), profile.labels)

    def candidates(self, seen: Evidence) -> list[tuple[Rule, int]]:
        """For labels to choose from: each rule with its neighbours, auto's own first."""
        starts = ["plain", "blend", *evidence.STYLES] if self.restyled else ["plain"]
        rules = [
            self.unsmoothed,
            *(self.shifted(Rule(start), seen) for start in starts if start != self.unsmoothed.start),
        ]
        rules.append(self.unsmoothed.with_prototypes(seen))
        return [(rule, self.count) for rule in rules] + [(self.unsmoothed, 0)] * bool(self.count)
