"""Fitting a site on its evidence and labels. Nothing here runs a network, opens a file or reads a flag."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import DIM, NEVER, Site
from styledg.site.labels import error_bound, sensitivity
from styledg.site.labels.answers import LACKING, Labels
from styledg.site.labels.corrector import Corrector
from styledg.site.labels.measure import measure
from styledg.site.labels.sensitivity import OperatingPoint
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

    def __post_init__(self) -> None:
        if self.sensitivity and (self.max_error or self.mode.class_shares not in (None, "mixed")):
            raise UserError("--sensitivity would undo --max-error and --class-shares, or they it. Pass one of them.")
        if self.max_error and self.reject is not None:
            raise UserError("reject and max_error both choose the images to review. Pass one of them.")
        between = {"max_error": self.max_error, "confidence": self.confidence}
        between["sensitivity"] = self.sensitivity and self.sensitivity[1]
        for name, value in between.items():
            if value is not None and not 0 < value < 1:
                raise UserError(f"{name} must be a share between 0 and 1, not {value}.")
        if self.reject is not None and not 0 <= self.reject <= 1:
            raise UserError(f"reject must be a share from 0 to 1, not {self.reject}.")


def fit(evidence: Evidence, profile: Profile | None, labels: Labels, policy: Policy) -> Site:
    return Fitter(evidence, profile, policy).site(labels)


class Fitter:
    """Does once what needs no labels, so that a site can be fitted again quickly after each new label."""

    def __init__(self, evidence: Evidence, profile: Profile | None, policy: Policy) -> None:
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
            reading=evidence.reading,
            precision=evidence.precision,
            unfamiliar_below=familiar.unfamiliar_below,
            typical_likeness=familiar.typical,
            dim_below=_dim_below(evidence),
            notes=adaptation.notes,
            reference=drift.reference_of(evidence, adaptation.rule.start),
        )

    def site(self, labels: Labels) -> Site:
        evidence = self.evidence
        policy = self.policy
        classes = labels.numbers(evidence.classes)
        site = replace(
            self.unlabelled,
            rule=self.corrector.taught(classes)[0],
            of_groups=bool(evidence.groups and (policy.max_error or policy.sensitivity)),
            taught_by=evidence.arrays["fingerprint"][list(classes), 0],
        )
        if "variance" in evidence.arrays and not classes:
            site = replace(site, uncertainty="variance")
        judged = [row for row in labels.sample.rows if row in classes]
        if not judged and len(set(classes.values()) - {LACKING}) < 2:
            site = replace(site, second_reading=self._second_reading())
        held_out = evidence.mean_by_group(self.corrector.cross_validated(classes, judged))

        judging_site = site
        if policy.sensitivity:
            favoured, point = self._operating_point(site, held_out, judged, classes)
            site = replace(site, favoured=(favoured, point.threshold), uncertainty="threshold")
            site = replace(site, operating_point=point.record)
            judging_site = replace(site, favoured=(favoured, point.without_own))
        if policy.reject is not None:
            site = replace(site, review_above=_limit_for_share(site, evidence, policy.reject))
        if policy.max_error:
            site = error_bound.certified(site, self.corrector, labels, policy.max_error, policy.confidence)
        if site.certificate and site.certificate["accepted"]:  # its rule has learnt from the first labels alone
            held_out = evidence.mean_by_group(site.rule(evidence.arrays))
            judged = [row for row in labels.sample.rows[site.certificate["fitted"] :] if row in classes]
        if not judged:
            return site

        # An image of the favoured class may itself have set the threshold, so it meets the one of the others.
        positive = positive_class(site, self.profile)
        is_positive = torch.tensor([classes[row] == positive for row in judged])
        predicted = torch.where(is_positive, judging_site.decide(held_out[judged]), site.decide(held_out[judged]))
        measured = measure_sample(evidence, labels, judged, held_out[judged], predicted, positive, policy.confidence)
        return replace(site, measured=measured)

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

    def _operating_point(
        self, site: Site, held_out: Tensor, judged: Sequence[int], classes: Mapping[int, int]
    ) -> tuple[int, OperatingPoint]:
        """From the sample's images of the class, or if those are too few from source validation."""
        assert self.policy.sensitivity
        name, wanted = self.policy.sensitivity
        if name not in self.evidence.classes:
            raise UserError(
                f"--sensitivity names {name}, which is none of {some(self.evidence.classes, 40)}. Pass one."
            )
        favoured = self.evidence.classes.index(name)
        needed = sensitivity.fewest_images(wanted)
        scores = held_out[[row for row in judged if classes[row] == favoured], favoured]
        at_site = len(scores) >= needed
        profile = self.profile
        if not at_site and profile and profile.unseen and site.rule.start in profile.validation:
            scores = site.rule(profile.validation)[profile.labels == favoured, favoured]
        if len(scores) < needed:
            raise UserError(f"a sensitivity of {wanted:g} needs {needed} images of {name}. Label a larger --sample.")
        return favoured, sensitivity.operating_point(scores.tolist(), name, wanted, self.policy.confidence, at_site)


def positive_class(site: Site, profile: Profile | None) -> int:
    """The class that sensitivity is about: the favoured one, or else the rarest in training."""
    if site.favoured:
        return site.favoured[0]
    if profile is None:
        return 1
    counts = profile.class_counts.tolist()
    return min(reversed(range(len(counts))), key=counts.__getitem__)


def measure_sample(
    evidence: Evidence,
    labels: Labels,
    judged: Sequence[int],
    probs: Tensor,
    predicted: Tensor,
    positive: int,
    confidence: float,
) -> Record:
    """`probs` and `predicted` are for the `judged` rows of the sample, and owe nothing to those rows' labels."""
    sample = labels.sample
    classes = labels.numbers(evidence.classes)
    truth = np.array([classes[row] for row in judged])
    empty = sample.lost + sum(row not in classes for row in sample.rows)
    measured = measure(probs.numpy(), predicted.numpy(), truth, evidence.classes, positive, empty, confidence)
    measured["unit"] = evidence.unit_name
    measured["drawn_from"] = sample.drawn_from
    measured["folder_changed"] = not sample.of_this_folder
    measured["cases"] = {
        "pixels": [evidence.pixel_ids[row] for row in judged],
        "positive": positive,
        "truth": truth.tolist(),
        "predicted": predicted.tolist(),
        "probs": [[float(f"{value:.5g}") for value in row] for row in probs.tolist()],
    }
    return measured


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
