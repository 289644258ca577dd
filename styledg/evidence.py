"""What one pass tells of each image, and the profile that keeps the same for a run's sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import adapt
from styledg.banks import Bank, Profile
from styledg.models import Backbone
from styledg.views import Restyling, Views

STYLES = {"single_0": Restyling((0,)), "single_1": Restyling((1,))}
DISTANCE_STAGE = 1

# "embedding" (N, C) and "plain" (N, K); with a bank "distance" (N,); if restyled, "restyled_embedding" (N, C) and for
# each of STYLES the mean probabilities over the sources (N, K).
Evidence = dict[str, Tensor]


def restyles(model: Backbone, bank: Bank | None) -> bool:
    """Restyling a transformer's tokens gains nothing, and takes several passes."""
    return bank is not None and model.family.pools_first


def look(views: Views, banked: bool, restyled: bool) -> Evidence:
    seen = {"embedding": views.features(), "plain": views.probs()}
    if banked:
        seen["distance"] = views.bank.distances(DISTANCE_STAGE, views.style(DISTANCE_STAGE)).amin(1)
    if restyled:
        features = {name: views.restyled_features(how) for name, how in STYLES.items()}
        seen |= {name: views.probs(own).mean(1) for name, own in features.items()}
        seen["restyled_embedding"] = torch.cat(list(features.values()), 1).mean(1)
    return {name: values.float().cpu() for name, values in seen.items()}


@dataclass
class Look(adapt.Method):
    restyled: bool = False

    def __call__(self, views: Views) -> adapt.Outputs:
        return {
            name: values.numpy() for name, values in look(views, self.engine.bank is not None, self.restyled).items()
        }


def as_tensors(outputs: adapt.Outputs) -> Evidence:
    return {name: torch.from_numpy(values) for name, values in outputs.items()}


def rows(evidence: Mapping[str, Tensor], chosen: Tensor | slice) -> Evidence:
    return {name: values[chosen] for name, values in evidence.items()}


CHUNK = 1024
NEAREST = 5  # training images
SOURCE_QUANTILE = 0.05
DEVIATIONS = 1.4  # the fewest that mark under 10% of every development site
DEVIATION_PER_MAD = 1.4826


@lru_cache(maxsize=1)
def _references(profile: Profile) -> Tensor:
    return F.normalize(profile.references.float(), dim=1)


def likeness(seen: Evidence, profile: Profile) -> Tensor:
    """Each image's mean cosine to its nearest training images."""
    references, count = _references(profile), min(NEAREST, len(profile.references))
    parts = (F.normalize(part, dim=1) @ references.T for part in seen["embedding"].split(CHUNK))
    return torch.cat([cosines.topk(count, dim=1).values.mean(1) for cosines in parts])


@lru_cache(maxsize=1)
def _of_validation(profile: Profile) -> Tensor:
    return likeness(profile.validation, profile)


def limits(site: Tensor, profile: Profile) -> tuple[float, float]:
    """The likeness that is low for source validation, and that which is low for this site.

    The sources' quartiles count as three of the site's images, so that a folder of one has a limit too.
    """
    source = _of_validation(profile)
    both = torch.cat([site, source.quantile(torch.tensor([0.25, 0.5, 0.75]))])
    usual, deviation = both.median(), DEVIATION_PER_MAD * (both - both.median()).abs().median()
    return float(source.quantile(SOURCE_QUANTILE)), float(usual - DEVIATIONS * deviation)


def familiarity_limit(seen: Evidence, profile: Profile | None) -> float:
    """An unfamiliar image lies under both `limits`: a new style lowers the likeness of a whole site."""
    return -1.0 if profile is None else min(limits(likeness(seen, profile), profile))


def unfamiliar(seen: Evidence, profile: Profile | None, below: float | None = None) -> Tensor:
    """`below` is the site's `limit`, if `seen` is only a part of it. Without a profile, none can be told."""
    if profile is None:
        return torch.zeros(len(seen["embedding"]), dtype=torch.bool)
    site = likeness(seen, profile)
    return site < (min(limits(site, profile)) if below is None else below)
