"""Fitting a site on its evidence and labels. Nothing here runs a network, opens a file or reads a flag."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import DIM, NEVER, Site
from styledg.site.labels import error_bound, requirements, sensitivity
from styledg.site.labels.answers import LACKING, UNKNOWN, Labels
from styledg.site.labels.corrector import Corrector
from styledg.site.labels.measure import Cases, unsteadiness_of
from styledg.site.labels.requirements import Requirement
from styledg.site.monitor import drift
from styledg.site.monitor.familiarity import familiarity
from styledg.site.steps import Rule
from styledg.site.unlabelled import shares
from styledg.site.unlabelled.auto import Auto, SiteMode
from styledg.site.unlabelled.second_reading import has_collapsed

# A site's boundary is in doubt from these shares of its images on.
UNLIKE_SHARE = 0.15  # are unlike the sources in content
FAR_SHARE = 0.5  # are far from them in style

DIMMER = 0.8  # than the site's dimmest images, from which an image is marked


@dataclass(frozen=True)
class Policy:
    """What a user asks of a site."""

    mode: SiteMode = field(default_factory=Auto)  # with the class shares, if any are known
    reject: float | Fraction | None = None  # the share of least certain images to review
    max_error: float | None = None
    sensitivity: tuple[str, float] | None = None  # a class, and the share of it to find
    confidence: float = 0.95
    threshold: tuple[str, float] | None = None  # a class, and the probability from which it is named
    require: Requirement = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.sensitivity and self.threshold:
            raise UserError("--sensitivity and --threshold both set the threshold. Pass one of them.")
        for flag, point in {"--sensitivity": self.sensitivity, "--threshold": self.threshold}.items():
            if point and (self.max_error or self.mode.class_shares not in (None, "mixed")):
                raise UserError(f"{flag} would undo --max-error and --class-shares, or they it. Pass one of them.")
        if self.max_error and self.reject is not None:
            raise UserError("reject and max_error both choose the images to review. Pass one of them.")
        between = {"max_error": self.max_error, "confidence": self.confidence}
        between["sensitivity"] = self.sensitivity and self.sensitivity[1]
        between["threshold"] = self.threshold and self.threshold[1]
        for name, value in between.items():
            if value is not None and not 0 < value < 1:
                raise UserError(f"{name} must be a share between 0 and 1, not {value}.")
        if self.reject is not None and not 0 <= self.reject <= 1:
            raise UserError(f"reject must be a share from 0 to 1, not {self.reject}.")

    def check(self, classes: list[str]) -> None:
        """Refuse the names that the model lacks."""
        requirements.check(self.require, classes)
        for flag, point in {"--sensitivity": self.sensitivity, "--threshold": self.threshold}.items():
            if point and point[0] not in classes:
                raise UserError(f"{flag} names {point[0]}, which is none of {some(classes, 40)}. Pass one.")

    def serving(self, site: Site | None) -> Site | None:
        """A site file keeps its requirement, unless another is stated."""
        return replace(site, requirement=self.require) if site and self.require else site


def fit(evidence: Evidence, profile: Profile | None, labels: Labels, policy: Policy) -> Site:
    return Fitter(evidence, profile, policy).site(labels)


class Fitter:
    """Does once what needs no labels, so that a site can be fitted again quickly after each new label."""

    def __init__(self, evidence: Evidence, profile: Profile | None, policy: Policy) -> None:
        policy.check(evidence.classes)
        self.evidence = evidence
        self.profile = profile
        self.policy = policy
        adaptation = policy.mode.adapt(evidence.start, evidence.arrays, profile)
        known_shares = shares.resolve(policy.mode.class_shares, evidence.classes, profile)
        self.corrector = Corrector(evidence, profile, adaptation.rule, known_shares)
        familiar = familiarity(evidence.arrays, profile)
        self.unlike_share = familiar.unlike_share
        self.unlabelled = Site(
            adaptation.rule,
            mode=evidence.mode,
            preprocessing=evidence.preprocessing,
            precision=evidence.precision,
            unfamiliar_below=familiar.unfamiliar_below,
            typical_similarity=familiar.typical,
            dim_below=_dim_below(evidence),
            notes=adaptation.notes,
            requirement=dict(policy.require),
            folder_id=evidence.folder_id,
        )

    @cached_property
    def reference(self) -> drift.Window:
        return drift.window_of(self.evidence, self.unlabelled.rule.start)

    def site(self, labels: Labels) -> Site:
        evidence = self.evidence
        policy = self.policy
        classes = labels.numbers(evidence.classes)
        taught_by = evidence.arrays["fingerprint"][list(classes), 0]
        rule, _ = self.corrector.corrected(classes, wanted=torch.arange(1))
        site = replace(self.unlabelled, rule=rule, taught_by=taught_by, reference=self.reference)
        if "variance" in evidence.arrays and not classes:
            site = replace(site, uncertainty="variance")
        sampled = labels.sampled(evidence)
        if not classes.keys() & sampled and len(set(classes.values()) - {LACKING}) < 2:
            site = replace(site, second_reading=self._second_reading())
        probs = self.corrector.cross_validated(classes, sampled)

        if policy.threshold:
            name, threshold = policy.threshold
            site = replace(
                site, positive_class=evidence.classes.index(name), threshold=threshold, uncertainty="threshold"
            )
        if policy.sensitivity:
            site = self._with_sensitivity(site, labels, sampled, probs)
        if policy.reject is not None:
            site = replace(site, review_above=_limit_for_share(site, evidence, policy.reject))
        if policy.max_error:
            site = error_bound.certified(site, self.corrector, labels, policy.max_error, policy.confidence)
        if site.certificate and site.certificate["accepted"]:  # its rule has learnt from the first labels alone
            learnt = evidence.group_numbers[list(labels.sample.rows[: site.certificate["fitted"]])]
            sampled = [row for row in sampled if evidence.group_numbers[row] not in learnt]
            probs = site.rule(evidence.arrays)[sampled]
        cases = cases_of(site, evidence, labels, sampled, probs, self.profile, policy.confidence)
        untaught = self.corrector.probs[sampled].argmax(1).numpy()
        cases = replace(cases, unsteadiness=unsteadiness_of(cases.truth, untaught, cases.by_default().predicted))
        known_shares = self.corrector.known_shares
        if known_shares is not None:
            cases = replace(cases, absent=(known_shares == 0).nonzero()[:, 0].tolist())
        return replace(site, measured=measure_sample(cases, evidence, labels, sampled))

    def _second_reading(self) -> Rule | None:
        """Where the boundary is in doubt, unless the user has stated the shares or chosen what to review."""
        policy = self.policy
        if policy.mode.class_shares is not None or policy.reject is not None or policy.max_error:
            return None
        collapsed = has_collapsed(self.corrector.probs.argmax(1), len(self.evidence.classes), self.profile)
        arrays = self.evidence.arrays
        is_far = "far" in arrays and float(arrays["far"].float().mean()) > FAR_SHARE
        if not (collapsed or is_far or self.unlike_share > UNLIKE_SHARE) or self.corrector.shifted is None:
            return None
        return self.corrector.rule.then("shifted", self.corrector.shifted)

    def _with_sensitivity(self, site: Site, labels: Labels, sampled: list[int], probs: Tensor) -> Site:
        """The threshold comes from the sample's images of the class, or if those are too few from source validation."""
        assert self.policy.sensitivity
        name, wanted = self.policy.sensitivity
        number = self.evidence.classes.index(name)
        site = replace(site, positive_class=number, also_where_likeliest=True, uncertainty="threshold")
        cases = cases_of(site, self.evidence, labels, sampled, probs, self.profile, self.policy.confidence)
        needed = sensitivity.fewest_images(wanted)
        at_site = bool((cases.truth == number).sum() >= needed)
        profile = self.profile
        if not at_site and profile and profile.unseen and site.rule.start in profile.validation:
            probs = site.rule(self.corrector.features.in_usual_style(profile.validation))
            truth = profile.labels.numpy()
            cases = replace(cases, truth=truth, probs=probs.numpy(), groups=np.arange(len(truth)), unseen=0.0)
        if (cases.truth == number).sum() < needed:
            raise UserError(f"a sensitivity of {wanted:g} needs {needed} images of {name}. Label a larger --sample.")

        def decide(threshold: float) -> np.ndarray:
            return replace(site, threshold=threshold).decide(probs).numpy()

        threshold = min(0.5, sensitivity.choose_threshold(cases, wanted, decide))
        point = sensitivity.operating_point(replace(cases, predicted=decide(threshold)), wanted, threshold, at_site)
        return replace(site, threshold=threshold, operating_point=point)


def positive_class(site: Site, profile: Profile | None) -> int:
    """The class that sensitivity is about: that of the threshold, or else the rarest in training."""
    if site.positive_class is not None:
        return site.positive_class
    if profile is None:
        return 1
    counts = profile.class_counts.tolist()
    return min(reversed(range(len(counts))), key=counts.__getitem__)


def cases_of(
    site: Site,
    evidence: Evidence,
    labels: Labels,
    rows: list[int],
    probs: Tensor,
    profile: Profile | None,
    confidence: float,
) -> Cases:
    """`probs` are for these `rows` of the sample, and owe nothing to the labels of their groups.

    Images that have come since the draw, and those that cannot be read, count by their share.
    """
    sample = labels.sample
    classes = labels.numbers(evidence.classes)
    units = len(evidence.units.unique())
    reached = min(1, sample.drawn_from / units) * evidence.answered_share if rows else 1
    return Cases(
        evidence.classes,
        truth=np.array([classes.get(row, UNKNOWN) for row in rows], int),
        predicted=site.decide(probs).numpy(),
        probs=probs.numpy(),
        groups=evidence.group_numbers[rows].numpy(),
        positive=positive_class(site, profile),
        confidence=confidence,
        unseen=sample.lost * len(evidence) / units + len(rows) * (1 / reached - 1),
    )


def measure_sample(cases: Cases, evidence: Evidence, labels: Labels, rows: list[int]) -> Record | None:
    """The figures, and how the sample came about. None if it has no image of the model's classes."""
    if not (cases.truth >= 0).any():
        return None
    sample = labels.sample
    measured = cases.record()
    measured["cases"]["pixels"] = [evidence.pixel_ids[row] for row in rows]
    return measured | {
        "unlabelled": measured["unlabelled"] + sample.lost,
        "unit": evidence.unit_name,
        "drawn_from": sample.drawn_from,
        "folder_changed": not sample.of_this_folder,
        "on_users_word": sample.on_users_word,
    }


def _limit_for_share(site: Site, evidence: Evidence, share: float | Fraction) -> float:
    """The uncertainty above which that share of the images lies. Images that are marked anyway count first."""
    answers = site.answers_from(evidence.arrays, site.rule(evidence.arrays))
    ranked = answers.uncertainty.masked_fill(answers.review, NEVER).sort(descending=True).values.tolist()
    count = math.floor(Fraction(str(share)) * len(ranked))
    ends = [NEVER, *ranked, -NEVER]
    return (ends[count] + ends[count + 1]) / 2


def _dim_below(evidence: Evidence) -> float:
    """Some sites have dim images by nature, such as the negatives of a fluorescent stain."""
    brightest = evidence.arrays["span"][:, 1]
    if brightest.isnan().all():
        return DIM
    return min(DIM, DIMMER * float(brightest.nanquantile(0.05)))
