"""The steps that adapt predictions to a site. Each is fitted once, and then treats every image on its own.

A step takes probabilities (N, K) and embeddings of unit length (N, C), and gives probabilities.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import adapt, evidence
from styledg.banks import Bank
from styledg.errors import UserError, some
from styledg.evidence import Evidence
from styledg.runs import Record
from styledg.settings import BelowOne, Count
from styledg.views import Engine, Views

Step = Callable[[Tensor, Tensor], Tensor]

ROUNDS = 10  # of spreading predictions over the neighbours
SHIFT_ROUNDS = 200
SHIFT_PRIOR = 1.0  # images of each class that speak for no change
PROTOTYPE_SHARPNESS = 10.0  # turns cosines into logits
OWN_WEIGHT = 0.5  # of the prediction beside the prototypes
WEIGHT_PENALTY, BIAS_PENALTY = 0.3, 3.0  # of the correction by labels, against its summed loss
CHUNK = 1024  # images compared with the anchors at once


def log(probs: Tensor) -> Tensor:
    return probs.clamp_min(1e-12).log()


@dataclass(frozen=True)
class Temper:
    power: float

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return (self.power * log(probs)).softmax(1)

    @staticmethod
    def fit(probs: Tensor, labels: Tensor) -> "Temper":
        """Temperature scaling. One made-up error keeps a faultless sample from asking for certainty (Platt, 1999)."""
        from scipy.optimize import minimize_scalar

        doubt, log_p = 1 / (len(labels) + 2), log(probs)

        def loss(log_power: float) -> float:
            return float(F.cross_entropy(math.exp(log_power) * log_p, labels, label_smoothing=doubt))

        return Temper(math.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 0.01}).x))


@dataclass(frozen=True)
class Shift:
    """A factor for each class, so that the predicted shares come near the known ones."""

    factors: Tensor

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return F.normalize(probs.clamp_min(1e-12) * self.factors, p=1, dim=1)

    @staticmethod
    def fit(probs: Tensor, shares: Tensor) -> "Shift":
        """By Sinkhorn's iteration, held toward no change: a few images need not show the shares."""
        factors = (shares > 0).float()
        for _ in range(SHIFT_ROUNDS):
            found = Shift(factors)(probs, probs).sum(0)
            factors = (
                factors
                * ((len(probs) * shares + SHIFT_PRIOR) / (found + SHIFT_PRIOR * factors.clamp_min(1e-12))).sqrt()
            )
        return Shift(factors)


@dataclass(frozen=True)
class ClassMeans:
    """Each class's mean embedding at the site, weighted by the predictions, as a second opinion."""

    directions: Tensor  # (K, C)

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return (PROTOTYPE_SHARPNESS * z @ self.directions.T + OWN_WEIGHT * log(probs)).softmax(1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor) -> "ClassMeans":
        return ClassMeans(F.normalize(probs.T @ z, dim=1))


def _neighbours(z: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Weights that fall to 0 at the first anchor left out, so that a near tie changes nothing; and their rows.

    What they lack of 1 stays with the image: nothing for an anchor, and most for an image that has none near it.
    """
    similar, rows = (z @ anchors.T).topk(count + 1, dim=1)
    weights = similar[:, :-1] - similar[:, -1:] + 1e-6
    return weights / (weights.sum(1, keepdim=True) + (1 - similar[:, :1]).relu()), rows[:, :-1]


@dataclass(frozen=True)
class Spread:
    """Label spreading (Zhou et al., 2004): an image's prediction, mixed with those of its nearest anchors."""

    anchors: Tensor  # (M, C)
    spread: Tensor  # (M, K)
    count: int
    weight: float

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return self._mixed(probs, *_neighbours(z, self.anchors, self.count))

    def _mixed(self, probs: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        mixed = (1 - self.weight) * probs + self.weight * (weights[..., None] * self.spread[rows]).sum(1)
        return F.normalize(mixed, p=1, dim=1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor, count: int, weight: float, labels: Tensor | None = None) -> "Spread":
        """The first anchors may have `labels`, which they keep throughout."""
        known = probs[:0] if labels is None else F.one_hot(labels, probs.shape[1]).to(probs)
        weights, rows = (torch.cat(column) for column in zip(*(_neighbours(part, z, count) for part in z.split(CHUNK))))
        spread = probs
        for _ in range(ROUNDS):
            mixed = Spread(z, torch.cat([known, spread[len(known) :]]), count, weight)._mixed(probs, weights, rows)
            spread = torch.cat([known, mixed[len(known) :]])
        return Spread(z, spread, count, weight)


@dataclass(frozen=True)
class Correct:
    """A penalised linear term on top of the logits, fitted to a few labels."""

    centre: Tensor
    weight: Tensor  # (K, C)
    bias: Tensor

    def logits(self, probs: Tensor, z: Tensor) -> Tensor:
        return log(probs) + F.linear(F.normalize(z - self.centre, dim=1), self.weight, self.bias)

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return self.logits(probs, z).softmax(1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor, labels: Tensor) -> "Correct":
        """`labels` are those of the first rows."""
        weight, bias = (torch.zeros(probs.shape[1], *shape, requires_grad=True) for shape in ([z.shape[1]], []))
        step, known = Correct(z.mean(0), weight, bias), slice(len(labels))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = F.cross_entropy(step.logits(probs[known], z[known]), labels, reduction="sum")
            total = total + (WEIGHT_PENALTY * weight.square().sum() + BIAS_PENALTY * bias.square().sum()) / 2
            total.backward()
            return total.detach()

        optimizer.step(loss)
        return Correct(step.centre, weight.detach(), bias.detach())


Shares = Literal["balanced", "source", None] | dict[str, float]


@dataclass(frozen=True)
class Rule:
    """From evidence to probabilities, image by image."""

    start: str = "plain"  # or blend, or one of evidence.STYLES
    chain: Mapping[str, Step] = field(default_factory=dict)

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
        starts = range(0, len(seen["plain"]), CHUNK)
        return torch.cat([self.at_once(evidence.rows(seen, slice(at, at + CHUNK))) for at in starts])

    def then(self, name: str, step: Step) -> "Rule":
        return replace(self, chain={**self.chain, name: step})

    def with_prototypes(self, seen: Evidence) -> "Rule":
        return self.then("prototypes", ClassMeans.fit(self(seen), self.directions(seen)))

    def smoothed(self, seen: Evidence, neighbours: int, weight: float, labels: Tensor | None = None) -> "Rule":
        if len(seen["plain"]) < 3:  # no image has a neighbour that is nearer than another
            return self
        count = min(neighbours + 1, len(seen["plain"]) - 1)  # an image is its own nearest anchor
        return self.then("smooth", Spread.fit(self(seen), self.directions(seen), count, weight, labels))


def resolve_shares(given: Shares, engine: Engine) -> Tensor | None:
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

    anchors: Count = 4096
    class_shares: Shares = None

    begins: ClassVar[str] = "plain"
    needs_profile = adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.shares, self.rule = resolve_shares(self.class_shares, engine), Rule(self.begins)

    @property
    def restyled(self) -> bool:
        return self.begins != "plain"

    def fitted_on(self, seen: Evidence) -> Evidence:
        """The first `anchors` familiar images of the stream."""
        self.limit = evidence.familiarity_limit(seen, self.engine.profile)
        marked = evidence.unfamiliar(seen, self.engine.profile, self.limit)
        return evidence.rows(seen, torch.arange(len(marked))[~marked | marked.all()][: self.anchors])

    def fit(self, seen: Evidence) -> Record:
        self.rule = self.adapted(self.shifted(Rule(self.begins), seen := self.fitted_on(seen)), seen)
        return {}

    def shifted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule if self.shares is None else rule.then("shares", Shift.fit(rule(seen), self.shares))

    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule

    def classify(self, seen: Evidence) -> adapt.Outputs:
        return adapt.prediction(self.rule(seen).numpy())

    def finish(self, outputs: adapt.Outputs) -> adapt.Outputs:
        self.seen = evidence.as_tensors(outputs)
        self.notes = self.fit(self.seen)
        return self.classify(self.seen)

    def __call__(self, views: Views) -> adapt.Outputs:
        return {k: v.numpy() for k, v in evidence.look(views, self.engine.bank is not None, self.restyled).items()}

    def frozen(self, views: Views) -> Tensor:
        return self.rule.at_once(evidence.look(views, False, self.rule.start != "plain"))


@dataclass
class Blend(SiteMethod):
    """The mean of the plain prediction and those restyled at stage 0 and at stage 1."""

    begins = "blend"
    needs_bank = needs_maps = True


@dataclass
class SoftPrototypes(SiteMethod):
    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule.with_prototypes(seen)


@dataclass
class Smooth(SiteMethod):
    neighbours: Count = 10
    smoothing: BelowOne = 0.8

    def adapted(self, rule: Rule, seen: Evidence) -> Rule:
        return rule.smoothed(seen, self.neighbours, self.smoothing)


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
    needs_bank = True

    @property
    def restyled(self) -> bool:
        return evidence.restyles(self.engine.trained, self.engine.bank)

    def fit(self, seen: Evidence) -> Record:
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
        return {"auto": {"choice": self.rule.name, "reason": "; ".join(reasons), "probed": len(seen["plain"])}}

    def classify(self, seen: Evidence) -> adapt.Outputs:
        """An unfamiliar image is as uncertain as can be, whatever its probabilities."""
        outputs = super().classify(seen)
        outputs["uncertainty"][evidence.unfamiliar(seen, self.engine.profile, self.limit).numpy()] = 1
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
        gain = evidence.likeness({"embedding": seen["restyled_embedding"]}, profile) - evidence.likeness(seen, profile)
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

    def calibrate(self, start: str, prototypes: bool) -> Temper:
        """The temperature that suits the same steps on source validation."""
        if (profile := self.engine.profile) is None:
            return Temper(1.0)
        rule, seen = Rule(start), profile.validation
        rule = rule.with_prototypes(seen) if prototypes else rule
        if count := min(self.count, self.choose_neighbours(rule, seen)[0]):
            rule = rule.smoothed(seen, count, self.smoothing)
        return Temper.fit(rule(seen), profile.labels)

    def candidates(self, seen: Evidence) -> list[tuple[Rule, int]]:
        """For labels to choose from: each rule with its neighbours, auto's own first."""
        starts = ["plain", "blend", *evidence.STYLES] if self.restyled else ["plain"]
        others = [*(self.shifted(Rule(start), seen) for start in starts), self.begun.with_prototypes(seen)]
        rules = [self.unsmoothed, *(rule for rule in others if rule.name != self.unsmoothed.name)]
        return [(rule, self.count) for rule in rules] + [(self.unsmoothed, 0)] * bool(self.count)


adapt.MODES.update(blend=Blend, prototypes=SoftPrototypes, smooth=Smooth, auto=Auto)
