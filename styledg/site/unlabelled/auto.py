"""The modes that are fitted to a whole site without labels: blend, prototypes, smooth, and auto, which chooses."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from styledg.adapt import MODES, modes
from styledg.adapt.engine import Engine
from styledg.adapt.profiles import Profile, log
from styledg.adapt.protocol import Method, Outputs, prediction
from styledg.adapt.site_evidence import Look, look, richest_start
from styledg.adapt.views import Views
from styledg.runtime.errors import UserError, warn
from styledg.runtime.runs import Record
from styledg.runtime.settings import BelowOne, Count
from styledg.site.evidence import Arrays, select
from styledg.site.monitor.familiarity import familiarity, knn_similarity
from styledg.site.steps import Affine, Rule
from styledg.site.unlabelled import second_reading, shares, smoothing
from styledg.site.unlabelled.calibration import as_sure_as, calibrated
from styledg.site.unlabelled.shares import Shares
from styledg.training.class_scores import balanced_accuracy

ANCHORS = 4096

# When auto restyles.
SIMILARITY_GAIN = 0.01  # that restyling has to add, beyond two standard errors
RESTYLING_COST = 0.05  # of accuracy on source validation; beyond it, the classes themselves differ in style
FAR_SHARE = 0.25  # of the images are far in style; this decides for a run without a profile

# When auto smooths.
IMAGES_PER_NEIGHBOUR = 3  # of a typical predicted class
FEWEST_NEIGHBOURS = 3
AGREEMENT = 0.7  # of an image's predicted class with its neighbours', from 0 by chance to 1

# With fewer classes, a cluster may as well be a slide as a class, and the class that restyling drains may be the only
# one at the site. So auto then does not smooth, and keeps the counts.
FEWEST_CLASSES = 5
KEPT = 0.8  # the least share of its images that a small class keeps through a step


@dataclass(frozen=True)
class Adaptation:
    """What a mode made of a site's unlabelled images."""

    rule: Rule
    notes: Record = field(default_factory=dict)  # for the result's JSON file


@dataclass
class SiteMode(Method):
    """Looks at every image, then fits a rule. Subclasses say which steps the rule has."""

    anchors: Count = ANCHORS  # the familiar images, from the start of the stream, on which the rule is fitted
    class_shares: Shares = None

    needs_profile = True
    adapts = True
    follows_a_mode = False  # of the papers, whose probabilities it only calibrates

    def start_name(self, engine: Engine) -> str:
        """The probabilities that its rule starts from."""
        return "plain"

    def fit_steps(self, rule: Rule, anchors: Arrays, profile: Profile | None) -> Adaptation:
        return Adaptation(rule)

    def adapt(self, start: str, arrays: Arrays, profile: Profile | None) -> Adaptation:
        """The rule for these images, before any labels and class shares. It changes nothing in this mode."""
        if self.follows_a_mode:
            return Adaptation(self.for_mixed_folder(after_mode(start, arrays, profile), arrays, profile))
        unfamiliar = familiarity(arrays, profile).unfamiliar
        usable = ~unfamiliar | unfamiliar.all()
        anchors = select(arrays, usable.nonzero()[: self.anchors, 0])
        adaptation = self.fit_steps(calibrated(start, profile), anchors, profile)
        rule = adaptation.rule
        if rule.name != rule.start:
            rule = rule.then("recalibration", as_sure_as(calibrated(rule.start, profile)(anchors), rule(anchors)))
        return Adaptation(self.for_mixed_folder(rule, arrays, profile), adaptation.notes)

    def for_mixed_folder(self, rule: Rule, arrays: Arrays, profile: Profile | None) -> Rule:
        """On the user's word that the folder holds several classes, the second reading is the one to trust."""
        if self.class_shares != "mixed":
            return rule
        if second_reading.are_spread(rule(arrays), profile):
            warn("--class-shares mixed changes nothing here, since the predictions already spread over many classes")
            return rule
        step = second_reading.shifted(rule, arrays, profile)
        if step is None:
            raise UserError(
                f"--class-shares mixed needs {second_reading.FEWEST} images, and a run with a profile of labelled "
                "sources. Drop it, or label a few images."
            )
        return rule.then("shifted", step)

    def start(self, engine: Engine) -> None:
        super().start(engine)
        self.known_shares = shares.resolve(self.class_shares, engine.classes, engine.profile)
        self.look = Look(self.start_name(engine))
        self.look.start(engine)

    def __call__(self, views: Views) -> Outputs:
        return self.look(views)

    def finish(self, outputs: Outputs) -> Outputs:
        """For tta.py, which runs it as any other mode."""
        self.look.finish(outputs)
        arrays = self.look.arrays
        # A copy of its own computes its cached values again, so that their code counts for this mode too.
        profile = self.engine.profile and replace(self.engine.profile)
        adaptation = self.adapt(self.start_name(self.engine), arrays, profile)
        self.notes = adaptation.notes
        self.rule = adaptation.rule
        if self.known_shares is not None:
            self.rule = self.rule.then("shares", shares.to_shares(self.rule(arrays), self.known_shares))
        return prediction(self.rule(arrays).numpy())

    def frozen(self, views: Views) -> Tensor:
        return self.rule.on_batch(look(self.engine, views, self.rule.start))


@dataclass
class Blend(SiteMode):
    """The mean of the plain prediction and those restyled at stage 0 and at stage 1."""

    needs_bank = True
    needs_maps = True

    @property
    def adapts(self) -> bool:  # type: ignore[override]
        return self.class_shares is not None

    def start_name(self, engine: Engine) -> str:
        return "blend"


@dataclass
class SoftPrototypes(SiteMode):
    def fit_steps(self, rule: Rule, anchors: Arrays, profile: Profile | None) -> Adaptation:
        return Adaptation(rule.then("prototypes", smoothing.prototypes(rule(anchors), rule.directions(anchors))))


@dataclass
class Smooth(SiteMode):
    neighbours: Count = 10
    smoothing: BelowOne = 0.8  # the weight of the neighbours against an image's own prediction

    def fit_steps(self, rule: Rule, anchors: Arrays, profile: Profile | None) -> Adaptation:
        if len(anchors["plain"]) < 3:  # no image has a neighbour that is nearer than another
            return Adaptation(rule)
        return Adaptation(self.smoothed(rule, anchors, self.neighbours))

    def smoothed(self, rule: Rule, anchors: Arrays, neighbours: int) -> Rule:
        step = smoothing.spreading(rule(anchors), rule.directions(anchors), neighbours, self.smoothing)
        return rule.then("smooth", step)


@dataclass
class Auto(Smooth):
    """Takes each step only where the unlabelled images and source validation speak for it."""

    needs_bank = True

    def start_name(self, engine: Engine) -> str:
        return richest_start(engine)

    def fit_steps(self, rule: Rule, anchors: Arrays, profile: Profile | None) -> Adaptation:
        start, reason = choose_start(rule.start, anchors, profile)
        reasons = [reason]
        rule = calibrated(start, profile)
        if start == "views" or (start == "blend" and anchors["plain"].shape[1] < FEWEST_CLASSES):
            rule = Rule(start, {"same counts": with_plain_counts(anchors[start], anchors["plain"]), **rule.steps})

        predicted = rule(anchors).argmax(1)
        counts = predicted.bincount(minlength=anchors["plain"].shape[1])
        # More neighbours than a class has images would hand those images to other classes.
        neighbours = min(self.neighbours, int(counts[predicted].median()) // IMAGES_PER_NEIGHBOUR)
        if len(counts) >= FEWEST_CLASSES and neighbours >= min(FEWEST_NEIGHBOURS, self.neighbours):
            agreement = smoothing.agreement(predicted, rule.directions(anchors), min(neighbours, FEWEST_NEIGHBOURS))
            reasons.append(f"neighbours agree on their class by {agreement:.2f} (smoothing needs {AGREEMENT})")
            if agreement >= AGREEMENT:
                rule = keep_small_classes(self.smoothed(rule, anchors, neighbours), anchors, counts)
        notes = {"choice": rule.name, "reason": "; ".join(reasons), "probed": len(predicted)}
        return Adaptation(rule, {"auto": notes})


def with_plain_counts(probs: Tensor, plain: Tensor) -> Affine:
    """The bias with which each class is predicted as often as it plainly is. The start can then only reorder images."""
    centring = (log(plain) - log(probs)).mean(0)
    counts = plain.argmax(1).bincount(minlength=plain.shape[1])
    to_counts = shares.to_at_least(Affine(bias=centring)(probs), counts).bias
    assert to_counts is not None
    return Affine(bias=centring + to_counts)


def keep_small_classes(rule: Rule, anchors: Arrays, counts_before: Tensor) -> Rule:
    """Smoothing lets a large class swallow a small one that lies inside it. This gives most of those images back."""
    small = counts_before < counts_before.sum() / len(counts_before)
    least = torch.where(small, (KEPT * counts_before).ceil().long(), 0)
    probs = rule(anchors)
    if (probs.argmax(1).bincount(minlength=len(least)) >= least).all():
        return rule
    return rule.then("small classes kept", shares.to_at_least(probs, least))


def choose_start(offered: str, anchors: Arrays, profile: Profile | None) -> tuple[str, str]:
    """The offered start or the plain one, and the reason."""
    if offered == "plain":
        return "plain", "there are no views to average"
    if offered == "views":
        return "views", "the head has learnt the views that are averaged"
    if profile is None or "blend" not in profile.validation:
        far = float(anchors["far"].float().mean())
        return "blend" if far > FAR_SHARE else "plain", f"{far:.0%} of the images are far from every source's style"

    truth = profile.labels.numpy()
    validated = {start: balanced_accuracy(profile.validation[start].numpy(), truth) for start in ("plain", "blend")}
    cost = validated["plain"] - validated["blend"]
    if cost > RESTYLING_COST:
        return "plain", f"restyling costs {100 * cost:.0f} points on source validation"

    gain = knn_similarity(anchors["varied"], profile) - knn_similarity(anchors["embedding"], profile)
    effect = f"the images nearer to the training images ({gain.mean():+.3f} in cosine)"
    if len(gain) > 1 and gain.mean() - 2 * gain.std() / len(gain) ** 0.5 > SIMILARITY_GAIN:
        return "blend", f"restyling brings {effect}"
    return "plain", f"restyling does not clearly bring {effect}"


def after_mode(name: str, arrays: Arrays, profile: Profile | None) -> Rule:
    """Calibrates what a mode of the papers gave, so that a site can be fitted on any mode."""
    as_validated = Affine(profile.inverse_temperature if profile else 1.0)
    if arrays and modes.parse(name).kind.adapts:  # Source validation cannot show what its probabilities are worth here.
        return Rule(name, {"calibration": as_sure_as(as_validated(arrays["plain"]), arrays[name])})
    return Rule(name, {"calibration": as_validated})


MODES.update(blend=Blend, prototypes=SoftPrototypes, smooth=Smooth, auto=Auto)
