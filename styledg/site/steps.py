"""A rule turns an image's evidence into probabilities, step by step. Once fitted, it treats every image on its own.

A step is a frozen dataclass with a line in STEPS, by which a site file reloads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import log
from styledg.site.evidence import Arrays, in_chunks, select


class Step(Protocol):
    def __call__(self, probs: Tensor, directions: Tensor) -> Tensor:
        """New probabilities (N, K), from the old ones and from the embeddings at unit length (N, C)."""


@dataclass(frozen=True)
class Affine:
    """softmax(inverse_temperature * log(probs) + weight @ direction + bias)"""

    inverse_temperature: float = 1.0
    bias: Tensor | None = None  # (K,)
    weight: Tensor | None = None  # (K, C)

    def __call__(self, probs: Tensor, directions: Any = None) -> Tensor:
        logits = self.inverse_temperature * log(probs)
        if self.bias is not None:
            logits = logits + self.bias
        if self.weight is not None:
            logits = logits + directions @ self.weight.T
        return logits.softmax(1)


def nearest_anchors(directions: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The weights (N, count) and the rows of each image's nearest anchors.

    The weights fall to 0 at the first anchor that is left out, so that a near tie changes nothing. What they lack of 1
    stays with the image: nothing for an anchor itself, and most for an image that has no anchor near it.
    """
    cosines, rows = (directions @ anchors.T).topk(count + 1, dim=1)
    weights = cosines[:, :-1] - cosines[:, -1:] + 1e-6
    gap_to_nearest = (1 - cosines[:, :1]).relu()
    return weights / (weights.sum(1, keepdim=True) + gap_to_nearest), rows[:, :-1]


@dataclass(frozen=True)
class Spread:
    """Label spreading (Zhou et al., 2004): an image's prediction, mixed with those of its nearest anchors."""

    anchors: Tensor  # (M, C): the directions of images at the site
    spread: Tensor  # (M, K): their probabilities after spreading
    count: int  # of neighbours
    weight: float  # of the neighbours against the image's own prediction

    def __call__(self, probs: Tensor, directions: Tensor) -> Tensor:
        return self.mix(probs, *nearest_anchors(directions, self.anchors, self.count))

    def mix(self, probs: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        of_neighbours = (weights[..., None] * self.spread[rows]).sum(1)
        return F.normalize((1 - self.weight) * probs + self.weight * of_neighbours, p=1, dim=1)


@dataclass(frozen=True)
class Linear:
    """softmax(matrix @ log(probs) + weight @ direction + bias), mixed with the probabilities that it got."""

    matrix: Tensor  # (K, K)
    weight: Tensor  # (K, C)
    bias: Tensor  # (K,)
    share: float = 1.0  # of the new probabilities

    def __call__(self, probs: Tensor, directions: Tensor) -> Tensor:
        logits = log(probs) @ self.matrix.T + directions @ self.weight.T + self.bias
        return self.share * logits.softmax(1) + (1 - self.share) * probs


@dataclass(frozen=True)
class Regression:
    """softmax(trust * probs + weight @ direction + bias). Unlike Affine, it can overrule any confidence."""

    trust: float
    weight: Tensor  # (K, C), and further columns for what it `reads`
    bias: Tensor  # (K,)
    reads: Sequence[str] = ()  # the names of the evidence that is appended to each direction

    def __call__(self, probs: Tensor, directions: Tensor) -> Tensor:
        return (self.trust * probs + directions @ self.weight.T + self.bias).softmax(1)


STEPS: dict[str, type] = {"affine": Affine, "spread": Spread, "linear": Linear, "regression": Regression}


@dataclass(frozen=True)
class Rule:
    start: str = "plain"  # the name of the probabilities in the evidence that the first step gets
    steps: Mapping[str, Step] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join([self.start, *(name for name in self.steps if "calibration" not in name)])

    def then(self, name: str, step: Step) -> "Rule":
        return replace(self, steps={**self.steps, name: step})

    def directions(self, arrays: Arrays, rows: Tensor | slice | None = None) -> Tensor:
        """The embeddings behind the start, at unit length."""
        embeddings = arrays["varied" if self.start in ("views", "blend") else "embedding"]
        return F.normalize(embeddings if rows is None else embeddings[rows], dim=1)

    def features(self, step: Step, arrays: Arrays) -> Tensor:
        return torch.cat([self.directions(arrays), *(arrays[name] for name in getattr(step, "reads", ()))], 1)

    def on_batch(self, arrays: Arrays) -> Tensor:
        probs = arrays[self.start]
        for step in self.steps.values():
            probs = step(probs, self.features(step, arrays))
        return probs

    def __call__(self, arrays: Arrays) -> Tensor:
        return in_chunks(lambda rows: self.on_batch(select(arrays, rows)), len(arrays["plain"]))

    def as_saved(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in STEPS.items()}
        steps = {name: {"kind": kinds[type(step)], "values": vars(step)} for name, step in self.steps.items()}
        return {"start": self.start, "steps": steps}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Rule":
        steps = {name: STEPS[step["kind"]](**step["values"]) for name, step in saved["steps"].items()}
        return Rule(saved["start"], steps)
