"""Temperature scaling: raising probabilities to the power at which they say how often they are right."""

from torch import Tensor

from styledg.adapt.profiles import Profile, best_temperature, calibrating_temperature
from styledg.site.steps import Affine, Rule


def calibrated(start: str, profile: Profile | None) -> Rule:
    """A rule that only calibrates its start on source validation, if that can show how sure it should be."""
    if profile is None or not profile.unseen or start not in profile.validation:
        return Rule(start)
    return Rule(start, {"calibration": Affine(calibrating_temperature(profile.validation[start], profile.labels))})


def as_sure_as(calibrated_probs: Tensor, probs: Tensor) -> Affine:
    """The step that gives `probs` the mean confidence of calibrated predictions for the same images."""
    wanted = calibrated_probs.amax(1).mean()

    def gap(inverse_temperature: float) -> Tensor:
        return (Affine(inverse_temperature)(probs).amax(1).mean() - wanted).abs()

    return Affine(best_temperature(gap))
