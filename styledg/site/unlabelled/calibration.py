"""Temperature scaling: raising probabilities to the power at which they say how often they are right."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from styledg.adapt.profiles import Profile
from styledg.site.steps import Affine, Rule, log


def _best_power(loss: Callable[[float], Tensor]) -> float:
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(lambda exponent: float(loss(math.exp(exponent))), bounds=(-3, 6), options={"xatol": 0.01})
    return math.exp(best.x)


def calibrating_power(probs: Tensor, labels: Tensor) -> float:
    """One made-up error keeps a faultless sample from asking for certainty (Platt, 1999)."""
    smoothing = 1 / (len(labels) + 2)
    return _best_power(lambda power: F.cross_entropy(power * log(probs), labels, label_smoothing=smoothing))


def calibrated(start: str, profile: Profile | None) -> Rule:
    """A rule that only calibrates its start on source validation, if that can show how sure it should be."""
    if profile is None or not profile.unseen or start not in profile.validation:
        return Rule(start)
    return Rule(start, {"calibration": Affine(calibrating_power(profile.validation[start], profile.labels))})


def as_sure_as(calibrated_probs: Tensor, probs: Tensor) -> Affine:
    """The step that gives `probs` the mean confidence of calibrated predictions for the same images."""
    wanted = calibrated_probs.amax(1).mean()

    def gap(power: float) -> Tensor:
        return (Affine(power)(probs).amax(1).mean() - wanted).abs()

    return Affine(_best_power(gap))
