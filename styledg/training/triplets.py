"""The batch-hard triplet loss, beside any training method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from styledg import hooks

MARGIN = 0.3


def batch_hard(z: Tensor, labels: Tensor) -> Tensor:
    """Hermans et al. (2017), Eq. 5, as a mean. An image with no other class in its batch adds nothing."""
    distances = (z[:, None] - z[None]).square().sum(2).clamp_min(1e-12).sqrt()
    same = labels[:, None] == labels[None]
    farthest, nearest = torch.where(same, distances, 0).amax(1), torch.where(same, torch.inf, distances).amin(1)
    return (MARGIN + farthest - nearest).relu().mean()


@dataclass(eq=False)
class WithTriplets(hooks.Method):
    method: hooks.Method
    weight: float

    def attach(self, model: nn.Module, where: hooks.Sites | None = None) -> hooks.Method:
        self.method.attach(model, where)
        return self

    def remove(self) -> None:
        self.method.remove()

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        seen: list[Tensor] = []

        def keep(head: nn.Module, inputs: tuple[Tensor]) -> None:
            if head.training and inputs[0].ndim == 2:  # not EnIn's pass for its mask
                seen.append(inputs[0])

        self.method.domains = self.domains
        with model.get_submodule("fc").register_forward_pre_hook(keep):
            loss = self.method.loss(model, x, labels, criterion)
        return loss + self.weight * batch_hard(seen[0].float(), labels)
