"""The thesis's modes, which restyle an image's features toward the sources."""

from dataclasses import dataclass

import torch
from torch import Tensor

from styledg import hooks
from styledg.adapt import metrics
from styledg.adapt.protocol import Method, Outputs, Stage, host, prediction
from styledg.adapt.views import Restyling, Views
from styledg.hooks import Share


@dataclass
class Restyles(Method):
    """The base of the modes whose name starts with a style, such as single_1."""

    strength: Share = 1.0  # At 1 a map takes the source's statistics, and at 0 it keeps its own.

    needs_bank = True
    needs_maps = True
    style = ""  # It is set from the mode's name.

    @property
    def how(self) -> Restyling:
        return Restyling.named(self.style, self.strength)

    @property
    def deepest(self) -> int:
        return max(self.how.stages)


@dataclass
class StyleTTA(Restyles):
    """Thesis section 3.6: the mean of the plain prediction and one restyled toward each source."""

    ranks_by_variance = True

    def __call__(self, views: Views) -> Outputs:
        source_probs = host(self._source_probs(views))
        plain_probs = host(views.probs())
        sources = source_probs.shape[1]
        mean_probs = (source_probs.sum(1) + plain_probs) / (sources + 1)
        outputs = prediction(mean_probs, source_probs=source_probs)
        if sources > 1:
            outputs["uncertainty"] = metrics.summed_variance(source_probs.swapaxes(0, 1))
        return outputs

    def frozen(self, views: Views) -> Tensor:
        plain_probs = views.probs()[:, None]
        return torch.cat([plain_probs, self._source_probs(views)], 1).mean(1)

    def variance(self, views: Views) -> Tensor | None:
        source_probs = self._source_probs(views)
        return source_probs.var(1, correction=0).sum(1) if source_probs.shape[1] > 1 else None

    def _source_probs(self, views: Views) -> Tensor:
        """The probabilities after restyling toward each source, (B, sources, K)."""
        return views.probs(views.restyled_features(self.how))


@dataclass
class Nearest(Method):
    """Park et al. (2023), thesis Eq. 6-7: restyle to the nearest source, but only an image that is far from all."""

    strength: Share = 1.0
    stage: Stage = 1
    quantile: Share = 0.95  # An image is far if its style is farther than this share of source validation.

    needs_bank = True
    needs_maps = True

    @property
    def deepest(self) -> int:
        return self.stage

    def __call__(self, views: Views) -> Outputs:
        bank = views.bank
        plain_map = views.plain(self.stage)
        distance, nearest = bank.distances(self.stage, views.style(self.stage)).min(1)
        is_far = distance > bank.far_beyond(self.stage, self.quantile)

        mean = bank.mean[self.stage][nearest]
        std = bank.std[self.stage][nearest]
        restyled_map = hooks.restyle(plain_map, mean, std, self.strength)
        chosen_map = torch.where(is_far[:, None, None, None], restyled_map, plain_map)

        features = views.finish(chosen_map, self.stage)
        probs = host(views.probs(features))
        return prediction(probs, distance=host(distance), restyled=host(is_far) > 0)
