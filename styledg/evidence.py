"""What one pass tells of each image of a site, and how that compares with the sources."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import adapt
from styledg.banks import Profile
from styledg.views import Engine, Restyling, Views

# By image: "embedding" (N, C) and "plain" (N, K); with a bank "distance" (N,). A start other than plain adds its own
# probabilities under its name, and the embedding that they rest on as "varied".
Evidence = dict[str, Tensor]

BLENDED = (Restyling((0,)), Restyling((1,)))
DISTANCE_STAGE = 1
CHUNK = 1024  # images that are compared with others at once
NEAREST = 5  # training images
TAIL = 0.05  # an image is unlike the sources, or far from them, if only this share of source validation is more so
DEVIATIONS = 1.4  # the fewest that mark under 10% of every development site
DEVIATION_PER_MAD = 1.4826


def other_start(engine: Engine) -> str:
    """What there is beside the plain prediction. Restyling a transformer's tokens gains nothing."""
    restyles = engine.bank is not None and engine.trained.family.pools_first
    return "views" if engine.checkpoint.averaged_views else "blend" if restyles else "plain"


def look(engine: Engine, views: Views, start: str = "plain") -> Evidence:
    seen = {"embedding": views.features(), "plain": views.probs()}
    if start == "views":
        varied = [seen["embedding"], *map(views.varied_features, engine.checkpoint.averaged_views)]
        seen |= {"varied": (mean := torch.stack(varied).mean(0)), start: views.probs(mean)}
    elif start == "blend":
        restyled = [views.restyled_features(how) for how in BLENDED]
        seen["varied"] = torch.stack([seen["embedding"], *(own.mean(1) for own in restyled)]).mean(0)
        seen[start] = torch.stack([seen["plain"], *(views.probs(own).mean(1) for own in restyled)]).mean(0)
    return seen


@dataclass
class Look(adapt.Method):
    """Gives evidence in place of predictions."""

    def begins_with(self) -> str:
        return "plain"

    def __call__(self, views: Views) -> adapt.Outputs:
        seen = look(self.engine, views, self.begins_with())
        if self.engine.bank:
            seen["distance"] = views.bank.distances(DISTANCE_STAGE, views.style(DISTANCE_STAGE)).amin(1)
        return {name: adapt.host(values) for name, values in seen.items()}


@dataclass
class WholeLook(Look):
    """All that auto may use."""

    def begins_with(self) -> str:
        return other_start(self.engine)


def as_tensors(outputs: adapt.Outputs) -> Evidence:
    return {name: torch.from_numpy(values) for name, values in outputs.items()}


def rows(seen: Mapping[str, Tensor], chosen: Tensor | slice) -> Evidence:
    return {name: values[chosen] for name, values in seen.items()}


def far_share(seen: Evidence, engine: Engine) -> float | None:
    """Of the images, those whose style is far from every source's."""
    bank = engine.bank
    return float((seen["distance"] > bank.far_beyond(DISTANCE_STAGE, 1 - TAIL)).float().mean()) if bank else None


def likeness_at_once(embeddings: Tensor, profile: Profile) -> Tensor:
    """Each image's mean cosine to its nearest training images."""
    references = profile.directions.to(embeddings.device)
    return (F.normalize(embeddings, dim=1) @ references.T).topk(min(NEAREST, len(references)), dim=1).values.mean(1)


def likeness(embeddings: Tensor, profile: Profile) -> Tensor:
    return torch.cat([likeness_at_once(part, profile) for part in embeddings.split(CHUNK)])


@dataclass(frozen=True)
class Familiarity:
    likeness: Tensor
    unlike_below: float  # what is low for source validation
    unfamiliar_below: float  # and for this site too, since a new style lowers the likeness of all its images

    @property
    def unfamiliar(self) -> Tensor:
        return self.likeness < self.unfamiliar_below


def familiarity(seen: Evidence, profile: Profile | None) -> Familiarity:
    """Which images are unlike the training data in content, and not only in style. Without a profile, none."""
    if profile is None:
        return Familiarity(torch.zeros(len(seen["plain"])), -1.0, -1.0)
    site, source = (likeness(own["embedding"], profile) for own in (seen, profile.validation))
    both = torch.cat([site, source.quantile(torch.tensor([0.25, 0.5, 0.75]))])  # so that one image has a limit too
    usual, deviation = both.median(), DEVIATION_PER_MAD * (both - both.median()).abs().median()
    low = float(source.quantile(TAIL))
    return Familiarity(site, low, min(low, float(usual - DEVIATIONS * deviation)))
