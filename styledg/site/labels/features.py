"""What labels are regressed on: an image's embedding, and the style of each stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from styledg.adapt.site_evidence import STYLES
from styledg.site.evidence import Arrays, select
from styledg.site.steps import Rule

FIRST_IMAGES = 512  # of a site, which stand for all
STAGE_SHARES = 0.4, 0.3, 0.2, 0.1  # of the styles' variance; the embedding already tells of the last stages


@dataclass(frozen=True)
class Features:
    """Two parts, each centred on the site's mean and scaled to a mean square length of 1."""

    arrays: Arrays
    rule: Rule
    reads: Sequence[str]  # the styles, if the network has stages
    centre: Tensor  # (C,)
    scale: Tensor
    style_centre: Tensor  # (S,)
    style_basis: Tensor  # (S, components): the span of the first images, which keeps a fit on thousands of labels quick

    @staticmethod
    def of(arrays: Arrays, rule: Rule) -> "Features":
        first = select(arrays, slice(FIRST_IMAGES))
        directions = rule.directions(first)
        centre = directions.mean(0)
        scale = (directions - centre).square().sum(1).mean().sqrt().clamp_min(1e-6)
        if STYLES[0] not in first:
            return Features(arrays, rule, (), centre, scale, torch.zeros(0), torch.zeros(0, 0))

        styles = torch.cat([first[name] for name in STYLES], 1)
        scales = torch.cat([_scales(first[name], share) for name, share in zip(STYLES, STAGE_SHARES)])
        scaled = (styles - styles.mean(0)) * scales
        eigenvalues, vectors = torch.linalg.eigh((scaled @ scaled.T).double())
        kept = eigenvalues > 1e-6 * eigenvalues[-1] + 1e-9
        components = scaled.T @ (vectors[:, kept] / eigenvalues[kept].sqrt()).float()
        return Features(arrays, rule, STYLES, centre, scale, styles.mean(0), scales[:, None] * components)

    def __call__(self, rows: Tensor) -> Tensor:
        embeddings = (self.rule.directions(self.arrays, rows) - self.centre) / self.scale
        styles = torch.cat([embeddings[:, :0], *(self.arrays[name][rows] for name in self.reads)], 1)
        return torch.cat([embeddings, (styles - self.style_centre) @ self.style_basis], 1).double()

    @cached_property
    def first(self) -> Tensor:
        return self(torch.arange(min(FIRST_IMAGES, len(self.arrays["plain"]))))

    def variances(self, style_share: float) -> Tensor:
        """For each feature, its part's share."""
        return torch.tensor([1 - style_share] * len(self.centre) + [style_share] * self.style_basis.shape[1]).double()

    def unfolded(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and the bias on the evidence as it is, for (D, K) coefficients of both parts."""
        of_embeddings, of_styles = coefficients.float().tensor_split([len(self.centre)])
        weight = torch.cat([of_embeddings / self.scale, self.style_basis @ of_styles]).T
        return weight, -weight @ torch.cat([self.centre, self.style_centre])

    def in_usual_style(self, arrays: Arrays) -> Arrays:
        """Images of another place, with this site's mean style."""
        widths = [self.arrays[name].shape[1] for name in self.reads]
        means = self.style_centre.expand(len(arrays["plain"]), -1).split(widths, 1) if widths else ()
        return {**arrays, **dict(zip(self.reads, means))}


def _scales(styles: Tensor, share: float) -> Tensor:
    """With which each statistic varies alike, unless it is nearly constant, and all of them by `share`."""
    deviations = styles.std(0, correction=0)
    return (share / len(deviations)) ** 0.5 / deviations.clamp_min(deviations.mean() / 10 + 1e-6)
