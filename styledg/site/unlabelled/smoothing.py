"""Fitting the steps that let a site's images inform each other: label spreading, and prototypes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.site.evidence import CHUNK
from styledg.site.steps import Affine, Spread, nearest_anchors

ROUNDS = 10  # of spreading predictions over the neighbours
PROTOTYPE_SHARPNESS = 10.0  # turns cosines into logits
PREDICTION_WEIGHT = 0.5  # of the prediction's logits beside the prototypes'


def prototypes(probs: Tensor, directions: Tensor) -> Affine:
    """Each class's mean embedding at the site, weighted by the predictions, as a second opinion."""
    class_means = F.normalize(probs.T @ directions, dim=1)
    return Affine(PREDICTION_WEIGHT, weight=PROTOTYPE_SHARPNESS * class_means)


def _neighbours(directions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    weights, rows = zip(*(nearest_anchors(chunk, directions, count) for chunk in directions.split(CHUNK)))
    return torch.cat(weights), torch.cat(rows)


def spreading(probs: Tensor, directions: Tensor, neighbours: int, weight: float) -> Spread:
    count = min(neighbours + 1, len(directions) - 1)  # an image is its own nearest anchor
    weights, rows = _neighbours(directions, count)
    step = Spread(directions, probs, count, weight)
    for _ in range(ROUNDS):
        step = replace(step, spread=step.mix(probs, weights, rows))
    return step


def agreement(predicted: Tensor, directions: Tensor, neighbours: int) -> float:
    """How often neighbours get the same class, where 0 is chance and 1 is always."""
    _, rows = _neighbours(directions, neighbours + 1)
    same_class = float((predicted[rows[:, 1:]] == predicted[:, None]).float().mean())
    chance = float((predicted.bincount() / len(predicted)).square().sum())
    return (same_class - chance) / max(1 - chance, 1e-9)
