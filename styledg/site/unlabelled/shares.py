"""Class shares that the user knows: a bias on the logits with which the predictions come out in those shares."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.profiles import Profile, log
from styledg.runtime.errors import UserError, some
from styledg.site.steps import Affine

Shares = Literal["balanced", "source", "mixed", None] | dict[str, float]

BANNED = -60.0  # the bias of a class whose share is 0
FEW_IMAGES = 5  # a class that is expected less often cannot place its own threshold
MOST_SWEEPS = 200  # over the classes
MOST_UPDATES = 20_000  # of one class's bias, which bounds the time with very many classes


def resolve(given: Shares, classes: Sequence[str], profile: Profile | None) -> Tensor | None:
    """(K,), or None if the shares are unknown. Classes that are not named divide what is left evenly."""
    if given is None or given == "mixed":
        return None
    if given == "source":
        if profile is None:
            raise UserError("this run has no record of class shares. Run extract_stats.py --overwrite, or name them.")
        return profile.class_counts / profile.class_counts.sum()
    named = {} if isinstance(given, str) else given
    unknown = [name for name in named if name not in classes]
    if unknown:
        listed = some(list(classes), 40)
        raise UserError(f"--class-shares names {some(unknown)}, which the model lacks. It has: {listed}.")
    total = sum(named.values())
    unnamed = len(classes) - len(named)
    if (unnamed and total > 1 + 1e-6) or not (unnamed or total):
        raise UserError(f"the class shares add up to {total:g}. Name every class, or keep their sum to 1 at most.")
    rest = max(0, 1 - total) / max(unnamed, 1)
    shares = torch.tensor([named.get(name, rest) for name in classes])
    return shares / shares.sum()


def to_shares(probs: Tensor, shares: Tensor) -> Affine:
    """A share above zero is never a ban: a rare class is lowered at most as far as Bayes' rule would lower it."""
    ends = (shares.cumsum(0) * len(probs)).round().long()
    counts = ends.diff(prepend=ends.new_zeros(1))
    prior = torch.where(shares > 0, log(shares / shares.max()), BANNED)
    rare = shares * len(probs) < FEW_IMAGES
    bias = _bias_for_counts(probs, counts, torch.where(counts == 0, prior, 0.0))
    by_bayes = bias[shares.argmax()] + prior
    bias = torch.where(rare, torch.maximum(bias, by_bayes), bias)
    return Affine(bias=torch.where(counts == 0, by_bayes, bias))


def to_at_least(probs: Tensor, counts: Tensor) -> Affine:
    return Affine(bias=_bias_for_counts(probs, counts, torch.zeros(len(counts)), at_least=True))


def _bias_for_counts(probs: Tensor, counts: Tensor, first_bias: Tensor, at_least: bool = False) -> Tensor:
    """Each class's bias in turn is set halfway between two images' margins. A count of 0 keeps its first bias."""
    logits = log(probs).double().numpy()
    bias = first_bias.double().numpy().copy()
    predicted = (logits + bias).argmax(1)
    every_row = np.arange(len(logits))
    wanted = {k: count for k, count in enumerate(counts.tolist()) if count}

    def best_rivals(k: int) -> np.ndarray:
        """Each image's likeliest class other than k."""
        rivals = predicted.copy()
        of_class = np.flatnonzero(predicted == k)
        scores = logits[of_class] + bias
        scores[:, k] = -np.inf
        rivals[of_class] = scores.argmax(1)
        return rivals

    for _ in range(min(MOST_SWEEPS, MOST_UPDATES // max(len(wanted), 1) + 1)):
        moved = False
        for k, count in wanted.items():
            now = int((predicted == k).sum())
            if now == count or (at_least and now > count):
                continue
            rivals = best_rivals(k)
            needed = logits[every_row, rivals] + bias[rivals] - logits[:, k]  # the bias from which an image gets k
            ranked = np.sort(needed)
            between = (ranked[count - 1] + ranked[count]) / 2 if count < len(ranked) else ranked[-1] + 1
            moved |= abs(between - bias[k]) > 1e-6
            bias[k] = between
            predicted[:] = np.where(needed < between, k, rivals)
        if not moved:
            break
    return torch.from_numpy(bias).float()
