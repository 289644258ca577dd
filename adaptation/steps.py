"""The steps that adapt predictions to a site. Each is fitted once, and then treats every image on its own.

A step takes probabilities (N, K) and embeddings of unit length (N, C), and gives probabilities.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

Step = Callable[[Tensor, Tensor], Tensor]

ROUNDS = 10  # of spreading predictions over the neighbours
SHIFT_ROUNDS = 200
SHIFT_PRIOR = 1.0  # images of each class that speak for no change
PROTOTYPE_SHARPNESS = 10.0  # turns cosines into logits
OWN_WEIGHT = 0.5  # of the prediction beside the prototypes
WEIGHT_PENALTY, BIAS_PENALTY = 0.3, 3.0  # of the correction by labels, against its summed loss
CHUNK = 1024  # images compared with the anchors at once


def log(probs: Tensor) -> Tensor:
    return probs.clamp_min(1e-12).log()


@dataclass(frozen=True)
class Temper:
    power: float

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return (self.power * log(probs)).softmax(1)

    @staticmethod
    def fit(probs: Tensor, labels: Tensor) -> "Temper":
        """Temperature scaling. One made-up error keeps a faultless sample from asking for certainty (Platt, 1999)."""
        doubt, log_p = 1 / (len(labels) + 2), log(probs)

        def loss(log_power: float) -> float:
            return float(F.cross_entropy(math.exp(log_power) * log_p, labels, label_smoothing=doubt))

        return Temper(math.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 0.01}).x))


@dataclass(frozen=True)
class Shift:
    """A factor for each class, so that the predicted shares come near the known ones."""

    factors: Tensor

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return F.normalize(probs.clamp_min(1e-12) * self.factors, p=1, dim=1)

    @staticmethod
    def fit(probs: Tensor, shares: Tensor) -> "Shift":
        """By Sinkhorn's iteration, held toward no change: a few images need not show the shares."""
        factors = (shares > 0).float()
        for _ in range(SHIFT_ROUNDS):
            found = Shift(factors)(probs, probs).sum(0)
            factors = (
                factors
                * ((len(probs) * shares + SHIFT_PRIOR) / (found + SHIFT_PRIOR * factors.clamp_min(1e-12))).sqrt()
            )
        return Shift(factors)


@dataclass(frozen=True)
class ClassMeans:
    """Each class's mean embedding at the site, weighted by the predictions, as a second opinion."""

    directions: Tensor  # (K, C)

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return (PROTOTYPE_SHARPNESS * z @ self.directions.T + OWN_WEIGHT * log(probs)).softmax(1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor) -> "ClassMeans":
        return ClassMeans(F.normalize(probs.T @ z, dim=1))


def _neighbours(z: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Weights that fall to 0 at the first anchor left out, so that a near tie changes nothing; and their rows.

    What they lack of 1 stays with the image: nothing for an anchor, and most for an image that has none near it.
    """
    similar, rows = (z @ anchors.T).topk(count + 1, dim=1)
    weights = similar[:, :-1] - similar[:, -1:] + 1e-6
    return weights / (weights.sum(1, keepdim=True) + (1 - similar[:, :1]).relu()), rows[:, :-1]


@dataclass(frozen=True)
class Smooth:
    """Label spreading (Zhou et al., 2004): an image's prediction, mixed with those of its nearest anchors."""

    anchors: Tensor  # (M, C)
    spread: Tensor  # (M, K)
    count: int
    weight: float

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return self._mixed(probs, *_neighbours(z, self.anchors, self.count))

    def _mixed(self, probs: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        mixed = (1 - self.weight) * probs + self.weight * (weights[..., None] * self.spread[rows]).sum(1)
        return F.normalize(mixed, p=1, dim=1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor, count: int, weight: float, labels: Tensor | None = None) -> "Smooth":
        """The first anchors may have `labels`, which they keep throughout."""
        known = probs[:0] if labels is None else F.one_hot(labels, probs.shape[1]).to(probs)
        weights, rows = (torch.cat(column) for column in zip(*(_neighbours(part, z, count) for part in z.split(CHUNK))))
        spread = probs
        for _ in range(ROUNDS):
            mixed = Smooth(z, torch.cat([known, spread[len(known) :]]), count, weight)._mixed(probs, weights, rows)
            spread = torch.cat([known, mixed[len(known) :]])
        return Smooth(z, spread, count, weight)


@dataclass(frozen=True)
class Correct:
    """A penalised linear term on top of the logits, fitted to a few labels."""

    centre: Tensor
    weight: Tensor  # (K, C)
    bias: Tensor

    def logits(self, probs: Tensor, z: Tensor) -> Tensor:
        return log(probs) + F.linear(F.normalize(z - self.centre, dim=1), self.weight, self.bias)

    def __call__(self, probs: Tensor, z: Tensor) -> Tensor:
        return self.logits(probs, z).softmax(1)

    @staticmethod
    def fit(probs: Tensor, z: Tensor, labels: Tensor) -> "Correct":
        """`labels` are those of the first rows."""
        weight, bias = (torch.zeros(probs.shape[1], *shape, requires_grad=True) for shape in ([z.shape[1]], []))
        step, known = Correct(z.mean(0), weight, bias), slice(len(labels))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = F.cross_entropy(step.logits(probs[known], z[known]), labels, reduction="sum")
            total = total + (WEIGHT_PENALTY * weight.square().sum() + BIAS_PENALTY * bias.square().sum()) / 2
            total.backward()
            return total.detach()

        optimizer.step(loss)
        return Correct(step.centre, weight.detach(), bias.detach())
