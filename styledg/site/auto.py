"""The modes that are fitted to a whole site, and their steps. Once fitted, a step treats every image on its own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from styledg import adapt
from styledg.adapt import protocol
from styledg.adapt.engine import Engine
from styledg.adapt.views import Views
from styledg.runtime.errors import UserError, some
from styledg.runtime.settings import BelowOne, Count
from styledg.site import evidence
from styledg.site.evidence import CHUNK, Evidence
from styledg.training.class_scores import balanced_accuracy

Shares = Literal["balanced", "source", None] | dict[str, float]

ANCHORS = 4096
ROUNDS = 10  # of spreading predictions over the neighbours
PROTOTYPE_SHARPNESS = 10.0  # turns cosines into logits
OWN_WEIGHT = 0.5  # of the prediction beside the prototypes
LABEL_PENALTY = 0.4  # of the correction by labels, against its summed loss
STAND_INS = 5  # the surest images of a class, which stand in for the labels that it lacks of
FILLED = 0.6  # this share of an even part, and of ten at most

# When auto takes a step.
FAR_SHARE = 0.25  # of the images are far in style: for restyling, in a run without a profile
NEARER = 0.01  # the likeness that restyling has to add, beyond two standard errors
RESTYLING_COST = 0.05  # of accuracy on source validation; beyond it, the classes themselves differ in style
FEWEST_CLASSES = 5  # with fewer, a poor model's predictions look as even on a folder of one class as on a whole site
EVENNESS = 0.8  # for prototypes: the effective number of predicted classes, as a share of all,
IMAGES_PER_PROTOTYPE = 20  # and the images to a class
IMAGES_PER_NEIGHBOUR = 3  # of a typical predicted class
FEWEST_NEIGHBOURS = 3
AGREEMENT = 0.7  # of an image's predicted class with its neighbours', from 0 by chance to 1, for smoothing
KEPT = 0.8  # of its images, the least that a small class keeps through those steps


def log(probs: Tensor) -> Tensor:
    return probs.clamp_min(1e-12).log()


@dataclass(frozen=True)
class Affine:
    """The softmax of power x log(probs) + weight z + bias, where z is the embedding at unit length."""

    power: float = 1.0
    bias: Tensor | None = None  # (K,)
    weight: Tensor | None = None  # (K, C)

    def __call__(self, probs: Tensor, z: Any = None) -> Tensor:
        logits = self.power * log(probs) + (0 if self.bias is None else self.bias)
        return (logits if self.weight is None else logits + z @ self.weight.T).softmax(1)


def _best_power(loss: Callable[[float], Tensor]) -> float:
    from scipy.optimize import minimize_scalar

    return math.exp(minimize_scalar(lambda x: float(loss(math.exp(x))), bounds=(-3, 6), options={"xatol": 0.01}).x)


def calibrating_power(probs: Tensor, labels: Tensor) -> float:
    """Temperature scaling. One made-up error keeps a faultless sample from asking for certainty (Platt, 1999)."""
    return _best_power(lambda power: F.cross_entropy(power * log(probs), labels, label_smoothing=1 / (len(labels) + 2)))


def as_sure_as(calibrated: Tensor, probs: Tensor) -> Affine:
    """Gives `probs` the mean confidence of other predictions for the same images."""
    wanted = calibrated.amax(1).mean()
    return Affine(_best_power(lambda power: ((power * log(probs)).softmax(1).amax(1).mean() - wanted).abs()))


def to_counts(probs: Tensor, counts: Tensor, at_least: bool = False) -> Affine:
    """A bias with which each class is predicted so many times. Each in turn is set between two images' margins."""
    logits, bias = log(probs).double(), torch.where((counts == 0) & (not at_least), -60.0, 0.0).double()
    for _ in range(200):
        moved = False
        for k, count in enumerate(counts.tolist()):
            found = int(((logits + bias).argmax(1) == k).sum())
            if count and (found < count or (found > count and not at_least)):
                others = (logits + bias).index_fill(1, torch.tensor(k), -torch.inf).amax(1)
                needed = (others - logits[:, k]).sort().values
                between = (needed[count - 1] + needed[count]) / 2 if count < len(needed) else needed[-1] + 1
                moved |= abs(float(between - bias[k])) > 1e-6
                bias[k] = between
        if not moved:
            break
    return Affine(bias=bias.float())


def to_shares(probs: Tensor, shares: Tensor) -> Affine:
    ends = (shares.cumsum(0) * len(probs)).round().long()
    return to_counts(probs, ends.diff(prepend=ends.new_zeros(1)))


def prototypes(probs: Tensor, z: Tensor) -> Affine:
    """Each class's mean embedding at the site, weighted by the predictions, as a second opinion."""
    return Affine(OWN_WEIGHT, weight=PROTOTYPE_SHARPNESS * F.normalize(probs.T @ z, dim=1))


def correction(probs: Tensor, z: Callable[[Any], Tensor], rows: list[int], labels: Tensor) -> Affine:
    """A penalised linear term, fitted to the labels of some rows. Each class weighs the same, and none goes unheard.

    `z` gives the directions of any rows.
    """
    from scipy.optimize import minimize

    classes, count, surest = probs.shape[1], len(rows), probs.topk(min(STAND_INS, len(probs)), dim=0).indices
    counts = labels.bincount(minlength=classes)
    lacking = (FILLED * min(10, count / classes) - counts).relu()
    short = lacking.nonzero()[:, 0]
    examples = torch.cat([torch.tensor(rows), surest[:, short].flatten()])
    labels = torch.cat([labels, short.repeat(len(surest))])
    weights = torch.cat([torch.ones(count), lacking[labels[count:]] / len(surest)])
    weights = (weights * count / (classes * (counts + lacking)[labels]))[:, None]
    centre = (first := z(slice(ANCHORS))).mean(0)
    scale = (first - centre).square().sum(1).mean().sqrt().clamp_min(1e-6)
    x, probs = F.pad((z(examples) - centre) / scale, (0, 1), value=1.0).double(), probs[examples]
    basis = torch.linalg.svd(x, full_matrices=False).Vh  # the optimum lies in the examples' span
    x = x @ basis.T

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        term, truth = torch.from_numpy(flat).view(classes, -1), F.one_hot(labels, classes)
        log_p = (log(probs) + x @ term.T).log_softmax(1)
        loss = LABEL_PENALTY * term.square().sum() / 2 - (weights * truth * log_p).sum()
        return float(loss), (LABEL_PENALTY * term + (weights * (log_p.exp() - truth)).T @ x).numpy().ravel()

    with threadpool_limits(1, "blas"):
        flat = minimize(loss_and_gradient, np.zeros(classes * len(basis)), method="L-BFGS-B", jac=True).x
    term = (torch.from_numpy(flat).view(classes, -1) @ basis).float()
    return Affine(bias=term[:, -1] - term[:, :-1] @ centre / scale, weight=term[:, :-1] / scale)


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
        return self.mixed(probs, *_neighbours(z, self.anchors, self.count))

    def mixed(self, probs: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        mixed = (1 - self.weight) * probs + self.weight * (weights[..., None] * self.spread[rows]).sum(1)
        return F.normalize(mixed, p=1, dim=1)


def spreading(probs: Tensor, z: Tensor, neighbours: int, weight: float) -> Spread:
    step = Spread(z, probs, min(neighbours + 1, len(z) - 1), weight)  # an image is its own nearest anchor
    weights, rows = map(torch.cat, zip(*(_neighbours(part, z, step.count) for part in z.split(CHUNK))))
    for _ in range(ROUNDS):
        step = replace(step, spread=step.mixed(probs, weights, rows))
    return step


def agreement(predicted: Tensor, z: Tensor, count: int) -> float:
    """How often neighbours get the same class: 0 is chance, and 1 always."""
    rows = torch.cat([_neighbours(part, z, count + 1)[1][:, 1:] for part in z.split(CHUNK)])
    chance = float((predicted.bincount() / len(predicted)).square().sum())
    return (float((predicted[rows] == predicted[:, None]).float().mean()) - chance) / max(1 - chance, 1e-9)


@dataclass(frozen=True)
class Rule:
    """From evidence to probabilities, image by image."""

    start: str = "plain"  # the name of probabilities in the evidence
    steps: Mapping[str, Affine | Spread] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join([self.start, *(name for name in self.steps if "calibration" not in name)])

    def directions(self, seen: Evidence, rows: Tensor | slice | None = None) -> Tensor:
        own = seen["varied" if self.start in ("views", "blend") else "embedding"]
        return F.normalize(own if rows is None else own[rows], dim=1)

    def at_once(self, seen: Evidence) -> Tensor:
        probs, z = seen[self.start], self.directions(seen)
        for step in self.steps.values():
            probs = step(probs, z)
        return probs

    def __call__(self, seen: Evidence) -> Tensor:
        return evidence.in_chunks(lambda at: self.at_once(evidence.rows(seen, at)), len(seen["plain"]))

    def then(self, name: str, step: Affine | Spread) -> "Rule":
        return replace(self, steps={**self.steps, name: step})

    def with_shares(self, seen: Evidence, shares: Tensor | None) -> "Rule":
        return self if shares is None else self.then("shares", to_shares(self(seen), shares))


def resolve_shares(given: Shares, engine: Engine) -> Tensor | None:
    """Classes that are not named divide what is left evenly."""
    classes = engine.classes
    if given is None:
        return None
    if given == "source":
        if engine.profile is None:
            raise UserError("this run has no record of class shares. Run extract_stats.py --overwrite, or name them.")
        return engine.profile.class_counts / engine.profile.class_counts.sum()
    named = {} if isinstance(given, str) else given
    if unknown := [name for name in named if name not in classes]:
        raise UserError(f"--class-shares names {some(unknown)}, which the model lacks. It has: {some(classes, 40)}.")
    total, others = sum(named.values()), len(classes) - len(named)
    if (others and total > 1 + 1e-6) or not (others or total):
        raise UserError(f"the class shares add up to {total:g}. Name every class, or keep their sum to 1 at most.")
    shares = torch.tensor([named.get(name, max(0, 1 - total) / max(others, 1)) for name in classes])
    return shares / shares.sum()


@dataclass
class SiteMethod(evidence.Look):
    """Looks at every image, then fits a rule and classifies. Given class shares are the rule's last step."""

    anchors: Count = ANCHORS  # the familiar images, from the start of the stream, on which the rule is fitted
    class_shares: Shares = None

    needs_profile = adapts = True

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.shares, self.rule = resolve_shares(self.class_shares, engine), Rule(self.begins_with())

    def fit(self, rule: Rule, seen: Evidence) -> Rule:
        return rule

    def calibrated(self, start: str) -> Rule:
        if (profile := self.engine.profile) is None or not profile.unseen or start not in profile.validation:
            return Rule(start)
        return Rule(start, {"calibration": Affine(calibrating_power(profile.validation[start], profile.labels))})

    def finish(self, outputs: protocol.Outputs) -> protocol.Outputs:
        super().finish(outputs)
        seen = self.seen
        marked = evidence.familiarity(seen, self.engine.profile).unfamiliar
        anchors = evidence.rows(seen, torch.arange(len(marked))[~marked | marked.all()][: self.anchors])
        rule = self.fit(self.calibrated(self.begins_with()), anchors)
        if rule.name != rule.start:
            rule = rule.then("recalibration", as_sure_as(self.calibrated(rule.start)(anchors), rule(anchors)))
        self.unshared, self.rule = rule, rule.with_shares(seen, self.shares)
        return protocol.prediction(self.rule(seen).numpy())

    def frozen(self, views: Views) -> Tensor:
        return self.rule.at_once(evidence.look(self.engine, views, self.rule.start))


@dataclass
class Blend(SiteMethod):
    """The mean of the plain prediction and those restyled at stage 0 and at stage 1."""

    needs_bank = needs_maps = True

    @property
    def adapts(self) -> bool:  # type: ignore[override]
        return self.class_shares is not None

    def begins_with(self) -> str:
        return "blend"


@dataclass
class SoftPrototypes(SiteMethod):
    def fit(self, rule: Rule, seen: Evidence) -> Rule:
        return rule.then("prototypes", prototypes(rule(seen), rule.directions(seen)))


@dataclass
class Smooth(SiteMethod):
    neighbours: Count = 10
    smoothing: BelowOne = 0.8  # the weight of the neighbours against an image's own prediction

    def fit(self, rule: Rule, seen: Evidence) -> Rule:
        if len(seen["plain"]) < 3:  # no image has a neighbour that is nearer than another
            return rule
        return rule.then("smooth", spreading(rule(seen), rule.directions(seen), self.neighbours, self.smoothing))


@dataclass
class Auto(Smooth):
    """Takes each step only where the unlabelled images and source validation speak for it."""

    needs_bank = reads_views = True
    revision = 2

    def begins_with(self) -> str:
        return evidence.other_start(self.engine)

    def fit(self, rule: Rule, seen: Evidence) -> Rule:
        start, why = self.choose_start(rule.start, seen)
        rule = self.calibrated(start)
        if start == "views":  # they may reorder the images, but not favour a class
            centred = Affine(bias=(log(seen["plain"]) - log(seen[start])).mean(0))
            rule = Rule(start, {"centred": centred, **rule.steps})
        z, predicted, classes = rule.directions(seen), rule(seen).argmax(1), len(self.engine.classes)
        counts = predicted.bincount(minlength=classes)
        reasons = [why]

        # More neighbours than a class has images would hand those to other classes.
        count = min(self.neighbours, int(counts[predicted].median()) // IMAGES_PER_NEIGHBOUR)
        if count >= min(FEWEST_NEIGHBOURS, self.neighbours):
            agreed = agreement(rule(seen).argmax(1), z, min(count, FEWEST_NEIGHBOURS))
            reasons.append(f"neighbours agree on their class by {agreed:.2f} (smoothing needs {AGREEMENT})")
            if agreed >= AGREEMENT:
                rule = rule.then("smooth", spreading(rule(seen), z, count, self.smoothing))

        least = torch.where(counts < len(z) / classes, (KEPT * counts).ceil().long(), 0)
        if (rule(seen).argmax(1).bincount(minlength=classes) < least).any():
            rule = rule.then("small classes kept", to_counts(rule(seen), least, at_least=True))
        self.notes = {"auto": {"choice": rule.name, "reason": "; ".join(reasons), "probed": len(z)}}
        return rule

    def choose_start(self, other: str, seen: Evidence) -> tuple[str, str]:
        profile = self.engine.profile
        if other != "blend":
            views = ", ".join(self.engine.checkpoint.averaged_views)
            return other, f"the head has learnt {views} views" if views else "there are no views to average"
        if profile is None or "blend" not in profile.validation:
            far = evidence.far_share(seen, self.engine) or 0
            return "blend" if far > FAR_SHARE else "plain", f"{far:.0%} of the images are far from every source's style"
        both, truth = ("plain", other), profile.labels.numpy()
        plain, blend = (balanced_accuracy(profile.validation[start].numpy(), truth) for start in both)
        if plain - blend > RESTYLING_COST:
            return "plain", f"restyling costs {100 * (plain - blend):.0f} points on source validation"
        before, after = (seen[start].argmax(1).bincount(minlength=len(profile.class_counts)) for start in both)
        if len(before) < FEWEST_CLASSES and (after < KEPT * before).any():
            return "plain", "restyling drains one of few classes, which may be the only one here"
        gain = evidence.likeness(seen["varied"], profile) - evidence.likeness(seen["embedding"], profile)
        nearer = len(gain) > 1 and gain.mean() - 2 * gain.std() / len(gain) ** 0.5 > NEARER
        why = f"restyling {'brings' if nearer else 'does not clearly bring'} the images nearer to the training images"
        return "blend" if nearer else "plain", f"{why} ({gain.mean():+.3f} in cosine)"


adapt.MODES.update(blend=Blend, prototypes=SoftPrototypes, smooth=Smooth, auto=Auto)
