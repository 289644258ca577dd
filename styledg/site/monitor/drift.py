"""Whether a site's new images differ from those that its site file was fitted on, and in what.

Other class shares move the images along the directions in which they vary already, such as those of the logits. A
change of look shows most in directions in which they hardly vary. So there are two permutation tests: a coarse one on
the logits and the embeddings' main directions, and a fine one on all their directions.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import log
from styledg.data.audit import look_alikes
from styledg.runtime.runs import Record
from styledg.site.evidence import Evidence
from styledg.site.fitted import Site

MOST_IMAGES = 500  # of each set
FEWEST = 10  # unrelated images in each set
NEAR = 0.7  # stricter than for a split, since each link costs an image
PERMUTATIONS = 1000
FINE_RISK = 0.004  # of a false alarm, by each test
COARSE_RISK = 0.03

# Directions that vary less than the ridge count little.
FINE_RIDGE = 3.0  # in median eigenvalues of the Gram matrix
COARSE_RIDGE = 20.0  # in mean eigenvalues
LEAST_RIDGE = 1e-3  # likewise

# A change is one of look if new images can be told from fitted ones with this AUC,
SEPARABLE = 0.9
# or with this one, if the fine directions add that much to it.
PARTLY_SEPARABLE = 0.7
FINE_GAIN = 0.06


@dataclass(frozen=True)
class Drift:
    changed: bool | None  # None where it cannot be tested
    sentence: str
    kind: Literal["look", "class shares"] | None = None
    new_images: int = 0  # unrelated ones, that were compared
    fitted_images: int = 0
    p_fine: float | None = None
    p_coarse: float | None = None
    separation: float | None = None  # the AUC of telling new images from fitted ones of the same predicted class
    shares_when_fitted: Mapping[str, float] | None = None
    shares_now: Mapping[str, float] | None = None

    @property
    def what(self) -> str:
        return "the images look different" if self.kind == "look" else "the class shares are different"

    def record(self) -> Record:
        return asdict(self)


def reference_of(evidence: Evidence, start: str) -> dict[str, Tensor]:
    """What a site file keeps for this check: the evidence of its first images, which are a random part of all.

    The probabilities are those before any step, since the steps have been fitted on these very images.
    """
    rows = slice(MOST_IMAGES)
    kept = {"probs": evidence.arrays[start][rows]}
    kept["embedding"] = F.normalize(evidence.arrays["embedding"][rows], dim=1).half()
    kept["units"] = evidence.units[rows]
    return {name: values.clone() for name, values in kept.items()}


def check(site: Site, evidence: Evidence) -> Drift:
    if site.reference is None:
        return Drift(None, "This site file is of an earlier release. It must be fitted again to check for drift.")
    if len(evidence) < FEWEST:
        return Drift(None, f"There are too few images to check for drift, which takes {FEWEST} unrelated ones.")
    fitted_embeddings, fitted_probs = _unrelated(site.reference)
    new_embeddings, new_probs = _unrelated(reference_of(evidence, site.rule.start))
    counts: dict[str, Any] = {"new_images": len(new_probs), "fitted_images": len(fitted_probs)}
    if min(counts.values()) < FEWEST:
        return Drift(
            None, f"There are too few images to check for drift, which takes {FEWEST} unrelated ones.", **counts
        )

    embeddings = torch.cat([fitted_embeddings, new_embeddings]).double()
    probs = torch.cat([fitted_probs, new_probs]).double()
    is_new = torch.arange(len(probs)) >= len(fitted_probs)
    fine, coarse = _hat_matrices(embeddings)
    logits = log(probs)
    of_logits, _ = _hat_matrices(logits - logits.mean(1, keepdim=True))
    p_fine = _p_value(fine, is_new)
    p_coarse = _p_value(coarse + of_logits, is_new)
    separation = _separation(fine, is_new, probs.argmax(1))
    fine_gain = separation - _separation(coarse, is_new, probs.argmax(1))

    changed = p_fine <= FINE_RISK or p_coarse <= COARSE_RISK
    looks_different = separation >= SEPARABLE or (separation >= PARTLY_SEPARABLE and fine_gain >= FINE_GAIN)
    kind: Literal["look", "class shares"] | None = None
    if changed:
        kind = "look" if looks_different or p_coarse > COARSE_RISK else "class shares"
    shares_then = _shares(fitted_probs, evidence.classes)
    shares_now = _shares(new_probs, evidence.classes)
    return Drift(
        changed,
        _sentence(kind, shares_then, shares_now, **counts),
        kind,
        **counts,
        p_fine=p_fine,
        p_coarse=p_coarse,
        separation=separation,
        shares_when_fitted=shares_then,
        shares_now=shares_now,
    )


def _unrelated(arrays: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """One image of each patient or slide. Images that come together would make any month look unusual."""
    embeddings = arrays["embedding"].float()
    relatives = defaultdict(set)
    for earlier, later in look_alikes.embedding_links(embeddings, NEAR):
        relatives[later].add(earlier)
    first_of_unit: dict[int, int] = {}
    for row, unit in enumerate(arrays["units"].tolist()):
        if relatives[row].isdisjoint(first_of_unit.values()):
            first_of_unit.setdefault(unit, row)
    rows = list(first_of_unit.values())
    return embeddings[rows], arrays["probs"][rows]


def _hat_matrices(values: Tensor) -> list[Tensor]:
    """The (N, N) matrices that turn targets into a ridge regression's fit of them on `values`: fine, and coarse."""
    centred = values - values.mean(0)
    eigenvalues, vectors = torch.linalg.eigh(centred @ centred.T)
    eigenvalues = eigenvalues.clamp_min(0)
    mean = float(eigenvalues.mean()) + 1e-12
    ridges = max(FINE_RIDGE * float(eigenvalues.median()), LEAST_RIDGE * mean), COARSE_RIDGE * mean
    return [vectors * (eigenvalues / (eigenvalues + ridge)) @ vectors.T for ridge in ridges]


def _p_value(hat: Tensor, is_new: Tensor) -> float:
    """Hotelling's test with a ridge, by permutation: does the regression explain which images are new?"""
    side = is_new.double() - is_new.double().mean()
    orders = torch.rand(PERMUTATIONS, len(side), generator=torch.Generator().manual_seed(0)).argsort(1)
    sides = torch.cat([side[None], side[orders]])
    explained = ((sides @ (hat - hat.diag().diag())) * sides).sum(1)
    return float((explained >= explained[0] - 1e-12).double().mean())


def _separation(hat: Tensor, is_new: Tensor, predicted: Tensor) -> float:
    """The AUC with which the regression tells a new image, unseen, from fitted ones of the same predicted class."""
    side = is_new.double() - is_new.double().mean()
    scores = (hat - hat.diag().diag()) @ side / (1 - hat.diag())
    higher = scores[is_new][:, None] > scores[~is_new]
    same_class = predicted[is_new][:, None] == predicted[~is_new]
    comparable = same_class.any(1)
    if not comparable.any():
        return float(higher.double().mean())
    return float(((higher & same_class).sum(1)[comparable] / same_class.sum(1)[comparable]).mean())


def _shares(probs: Tensor, classes: list[str]) -> dict[str, float]:
    counts = probs.argmax(1).bincount(minlength=len(classes))
    return dict(zip(classes, (counts / len(probs)).tolist()))


def _sentence(
    kind: str | None,
    then: Mapping[str, float],
    now: Mapping[str, float],
    new_images: int,
    fitted_images: int,
) -> str:
    compared = f"{new_images} unrelated new images and {fitted_images} of those that the site was fitted on"
    if kind is None:
        return f"No change was found between {compared}."
    if kind == "look":
        return (
            f"The look of the images has changed, as with another scanner, stain or setting. This compares {compared}."
        )
    most_moved = max(now, key=lambda name: abs(now[name] - then[name]))
    return (
        f"The class shares have changed, and the look has not: the share that looks like {most_moved} has gone from "
        f"{then[most_moved]:.0%} to {now[most_moved]:.0%}. This compares {compared}."
    )
