"""Which images are unlike the training data in content, and not only in style."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from adaptation.evidence import Evidence, Profile
from adaptation.steps import CHUNK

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


def limit(seen: Evidence, profile: Profile | None) -> float:
    """An unfamiliar image lies under both `limits`: a new style lowers the likeness of a whole site."""
    return -1.0 if profile is None else min(limits(likeness(seen, profile), profile))


def unfamiliar(seen: Evidence, profile: Profile | None, below: float | None = None) -> Tensor:
    """`below` is the site's `limit`, if `seen` is only a part of it. Without a profile, none can be told."""
    if profile is None:
        return torch.zeros(len(seen["embedding"]), dtype=torch.bool)
    site = likeness(seen, profile)
    return site < (min(limits(site, profile)) if below is None else below)
