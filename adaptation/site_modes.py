"""The modes that are fitted to a whole site before they classify it: blend, prototypes and smooth."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import adapt
import models
from adaptation import evidence, familiarity, steps
from adaptation.evidence import Evidence
from modes import Mode
from plumbing.errors import UserError, some
from plumbing.records import ModeNotes
from views import Views

Shares = str | Mapping[str, float] | None


@dataclass(frozen=True)
class Rule:
    """From evidence to probabilities, image by image."""

    start: str = "plain"  # or blend, or one of evidence.STYLES
    chain: Mapping[str, steps.Step] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join([self.start, *(name for name in self.chain if name != "calibration")])

    def directions(self, seen: Evidence) -> Tensor:
        if self.start == "plain":
            return F.normalize(seen["embedding"], dim=1)
        return F.normalize(seen["embedding"] + len(evidence.STYLES) * seen["restyled_embedding"], dim=1)

    def at_once(self, seen: Evidence) -> Tensor:
        mixed = ["plain", *evidence.STYLES] if self.start == "blend" else [self.start]
        probs, z = torch.stack([seen[name] for name in mixed]).mean(0), self.directions(seen)
        for step in self.chain.values():
            probs = step(probs, z)
        return probs

    def __call__(self, seen: Evidence) -> Tensor:
        starts = range(0, len(seen["plain"]), steps.CHUNK)
        return torch.cat([self.at_once(evidence.rows(seen, slice(at, at + steps.CHUNK))) for at in starts])

    def then(self, name: str, step: steps.Step) -> "Rule":
        return replace(self, chain={**self.chain, name: step})

    def with_prototypes(self, seen: Evidence) -> "Rule":
        return self.then("prototypes", steps.ClassMeans.fit(self(seen), self.directions(seen)))

    def smoothed(self, seen: Evidence, neighbours: int, weight: float, labels: Tensor | None = None) -> "Rule":
        if len(seen["plain"]) < 3:  # no image has a neighbour that is nearer than another
            return self
        count = min(neighbours + 1, len(seen["plain"]) - 1)  # an image is its own nearest anchor
        return self.then("smooth", steps.Smooth.fit(self(seen), self.directions(seen), count, weight, labels))


def resolve_shares(given: Shares, engine: adapt.Engine) -> Tensor | None:
    """Classes that are not named divide what is left evenly."""
    classes = engine.classes
    if given is None:
        return None
    if given == "source":
        if engine.profile is None:
            raise UserError(
                "this run has no record of its class shares. Run extract_stats.py --overwrite, or name them."
            )
        return engine.profile.class_counts / engine.profile.class_counts.sum()
    named = {} if isinstance(given, str) else dict(given)
    if unknown := [name for name in named if name not in classes]:
        raise UserError(
            f"--class-shares names {some(unknown)}, which the model lacks. Choose from: {some(classes, 40)}."
        )
    total, others = sum(named.values()), len(classes) - len(named)
    if (others and total > 1 + 1e-6) or not (others or total):
        raise UserError(
            f"the class shares add up to {total:g}. Name every class, or give shares that add up to at most 1."
        )
    shares = torch.tensor([named.get(name, max(0, 1 - total) / max(others, 1)) for name in classes])
    return shares / shares.sum()


@dataclass
class SiteMethod(adapt.Method):
    """The stages `look` at every image, `fit` once and `classify`. `prepare` and a call give the same in two passes."""

    anchors: int
    class_shares: Shares

    start: ClassVar[str] = "plain"

    def __post_init__(self) -> None:
        self.shares, self.rule = resolve_shares(self.class_shares, self.engine), Rule(self.start)

    @classmethod
    def check(cls, model: models.Backbone, mode: Mode) -> None:
        if cls.start != "plain":
            super().check(model, mode)

    @classmethod
    def adapts(cls, mode: Mode) -> bool:
        return True

    @property
    def restyled(self) -> bool:
        return self.start != "plain"

    def look(self, views: Views) -> Evidence:
        return evidence.look(views, self.engine.bank is not None, self.restyled)

    def fitted_on(self, seen: Evidence) -> Evidence:
        """The first `anchors` familiar images of the stream."""
        self.limit = familiarity.limit(seen, self.engine.profile)
        marked = familiarity.unfamiliar(seen, self.engine.profile, self.limit)
        return evidence.rows(seen, torch.arange(len(marked))[~marked | marked.all()][: self.anchors])

    def fit(self, seen: Evidence) -> ModeNotes:
        self.rule = self.adapted(self.shifted(Rule(self.start), seen := self.fitted_on(seen)), seen)
        return {}

    def shifted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule if self.shares is None else rule.then("shares", steps.Shift.fit(rule(seen), self.shares))

    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule

    def classify(self, seen: Evidence) -> adapt.Outputs:
        return adapt.prediction(self.rule(seen).numpy())

    def prepare(self, stream: adapt.Stream) -> ModeNotes:
        return self.fit(evidence.joined(self.engine.apply([self.look], pixels)[0] for pixels in stream()))

    def __call__(self, views: Views) -> adapt.Outputs:
        return self.classify(self.look(views))

    def frozen(self, views: Views) -> Tensor:
        return self.rule.at_once(evidence.look(views, False, self.rule.start != "plain"))


@dataclass
class Blend(SiteMethod):
    """The mean of the plain prediction and those restyled at stage 0 and at stage 1."""

    start: ClassVar[str] = "blend"

    @classmethod
    def adapts(cls, mode: Mode) -> bool:
        return mode.settings["class_shares"] is not None


@dataclass
class SoftPrototypes(SiteMethod):
    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule.with_prototypes(seen)


@dataclass
class Smooth(SiteMethod):
    neighbours: int
    smoothing: float

    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule.smoothed(seen, self.neighbours, self.smoothing)
