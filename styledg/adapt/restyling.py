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
    """What the modes share whose name starts with a style, such as single_1."""

    strength: Share = 1.0  # 1: the source's statistics; 0: the image's own

    needs_bank = needs_maps = True
    style = ""  # from the name

    @property
    def how(self) -> Restyling:
        return Restyling.named(self.style, self.strength)

    @property
    def deepest(self) -> int:
        return max(self.how.stages)


@dataclass
class StyleTTA(Restyles):
    """Thesis section 3.6: the mean of the plain prediction and one restyled toward each source."""

    def __call__(self, views: Views) -> Outputs:
        restyled = host(views.probs(views.restyled_features(self.how)))  # (B, sources, K)
        sources = restyled.shape[1]
        outputs = prediction((restyled.sum(1) + host(views.probs())) / (sources + 1), source_probs=restyled)
        return outputs | {"uncertainty": metrics.summed_variance(restyled.swapaxes(0, 1))} if sources > 1 else outputs

    def frozen(self, views: Views) -> Tensor:
        return torch.cat([views.probs()[:, None], views.probs(views.restyled_features(self.how))], 1).mean(1)


@dataclass
class Nearest(Method):
    """Park et al. (2023), thesis Eq. 6-7: restyle to the nearest source, but only an image that is far from all."""

    strength: Share = 1.0
    stage: Stage = 1
    quantile: Share = 0.95  # an image is far if its style is farther than this share of source validation

    needs_bank = needs_maps = True

    @property
    def deepest(self) -> int:
        return self.stage

    def __call__(self, views: Views) -> Outputs:
        x, bank = views.plain(self.stage), views.bank
        distance, source = bank.distances(self.stage, views.style(self.stage)).min(1)
        far = distance > bank.far_beyond(self.stage, self.quantile)
        shifted = hooks.restyle(x, bank.mean[self.stage][source], bank.std[self.stage][source], self.strength)
        features = views.finish(torch.where(far[:, None, None, None], shifted, x), self.stage)
        return prediction(host(views.probs(features)), distance=host(distance), restyled=host(far) > 0)
