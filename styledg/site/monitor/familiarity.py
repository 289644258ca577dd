"""How a site's images compare with the images that the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.data.audit import fingerprints
from styledg.site.evidence import Arrays, in_chunks

NEAREST = 5  # training images, with which an image is compared
TAIL = 0.05  # an image is unlike the sources if only this share of source validation is less like them
DEVIATIONS = 1.4  # below the site's median; the fewest that mark under 10% of every development site
DEVIATION_PER_MAD = 1.4826  # of a normal distribution
COPY_DISTANCE = 0.6  # of the distance at which the nearest 1% of source validation lie from a training image
ROUNDING = 0.003  # of the stored embeddings, as a distance


def knn_similarity_of_batch(embeddings: Tensor, profile: Profile) -> Tensor:
    """Each image's mean cosine to its nearest training images."""
    references = profile.directions.to(embeddings.device)
    cosines = F.normalize(embeddings, dim=1) @ references.T
    return cosines.topk(min(NEAREST, len(references)), dim=1).values.mean(1)


def knn_similarity(embeddings: Tensor, profile: Profile | None) -> Tensor:
    if profile is None:
        return torch.zeros(len(embeddings))
    return in_chunks(lambda rows: knn_similarity_of_batch(embeddings[rows], profile), len(embeddings))


@dataclass(frozen=True)
class Familiarity:
    knn_similarity: Tensor
    unlike_below: float = -1.0  # a similarity that is low for source validation
    unfamiliar_below: float = -1.0  # one that is low for this site too, since a new style lowers that of all its images
    typical: float = 2.0  # the median similarity of source validation

    @property
    def unfamiliar(self) -> Tensor:
        return self.knn_similarity < self.unfamiliar_below

    @property
    def unlike_share(self) -> float:
        return float((self.knn_similarity < self.unlike_below).float().mean())


def familiarity(arrays: Arrays, profile: Profile | None) -> Familiarity:
    """Which images are unlike the training data in content, and not only in style. Without a profile, none is."""
    at_site = arrays["knn_similarity"] if "knn_similarity" in arrays else knn_similarity(arrays["embedding"], profile)
    if profile is None:
        return Familiarity(at_site)
    at_sources = knn_similarity(profile.validation["embedding"], profile)
    quartiles = at_sources.quantile(torch.tensor([0.25, 0.5, 0.75]))
    pooled = torch.cat([at_site, quartiles])  # so that a single image has a limit too
    deviation = DEVIATION_PER_MAD * (pooled - pooled.median()).abs().median()
    low_at_sources = float(at_sources.quantile(TAIL))
    low_at_site = float(pooled.median() - DEVIATIONS * deviation)
    return Familiarity(at_site, low_at_sources, min(low_at_sources, low_at_site), float(quartiles[1]))


def training_images(arrays: Arrays, rows: Sequence[int], profile: Profile | None) -> set[int]:
    """Those of the rows that the model has learnt from or was validated on, or that are copies of such an image."""
    if profile is None or not rows:
        return set()
    chosen = torch.tensor(list(rows))

    def are_copies(part: slice) -> Tensor:
        copies = _nearly_coincide(arrays["embedding"][chosen[part]], profile)
        if profile.fingerprints is not None:
            copies |= fingerprints.are_copies(arrays["fingerprint"][chosen[part]], profile.fingerprints).any(1)
        return copies

    return set(chosen[in_chunks(are_copies, len(chosen))].tolist())


def _nearly_coincide(embeddings: Tensor, profile: Profile) -> Tensor:
    """Nearer to a known image than distinct images come. An earlier release's profile allows only this test."""
    distances = torch.cdist(F.normalize(embeddings, dim=1).double(), profile.known_directions)
    return distances.amin(1) < max(ROUNDING, COPY_DISTANCE * profile.least_distance)
