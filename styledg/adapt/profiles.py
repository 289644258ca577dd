"""What a run keeps of its source images, to compare a new site with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.runtime import migrate, runs


@dataclass(frozen=True, eq=False)
class Profile:
    class_counts: Tensor  # (K,): the number of training images in each class
    references: Tensor  # (M, C): embeddings of training images
    validation: dict[str, Tensor]  # The evidence on the validation images, as site/evidence.py gathers it.
    labels: Tensor  # The classes of the validation images.
    inverse_temperature: float = 1.0  # It calibrates the head's probabilities on the validation images.
    unseen: bool = True  # The model has not learnt from the validation images. Of an adopted model, nobody knows.
    # Earlier releases did not keep these.
    reference_names: list[str] | None = None
    reference_labels: Tensor | None = None
    fingerprints: Tensor | None = None  # of every training and validation image; see data/audit/fingerprints.py

    @cached_property
    def directions(self) -> Tensor:
        """The references, scaled to length 1."""
        return F.normalize(self.references.float(), dim=1)

    @cached_property
    def known_directions(self) -> Tensor:
        """Those of the references, and then those of the validation images."""
        return torch.cat([self.directions, F.normalize(self.validation["embedding"], dim=1)]).double()

    @cached_property
    def least_distance(self) -> float:
        """How near a distinct image comes to a training image: the first percentile in source validation."""
        references, validation = self.known_directions.tensor_split([len(self.references)])
        return float(torch.cdist(validation, references).amin(1).quantile(0.01))


def load_profile(folder: Path, extract: str) -> Profile | None:
    """Read a run's profile, if it has one. `extract` is the command that makes it, for errors."""
    path = folder / runs.PROFILE
    if not path.exists():
        return None
    content = migrate.profile(runs.read_bound(path, ["class_counts", "references", "validation", "labels"], extract))
    return Profile(**{field.name: content[field.name] for field in fields(Profile) if field.name in content})


def best_temperature(loss: Callable[[float], Tensor]) -> float:
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(lambda exponent: float(loss(math.exp(exponent))), bounds=(-3, 6), options={"xatol": 0.01})
    return math.exp(best.x)


def calibrating_temperature(probs: Tensor, labels: Tensor) -> float:
    """One made-up error keeps a faultless sample from asking for certainty (Platt, 1999)."""
    smoothing = 1 / (len(labels) + 2)
    return best_temperature(
        lambda inverse_temperature: F.cross_entropy(inverse_temperature * log(probs), labels, label_smoothing=smoothing)
    )


def log(probs: Tensor) -> Tensor:
    return probs.clamp_min(1e-12).log()
