"""The batch-hard triplet loss, beside any training method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from styledg import hooks

MARGIN = 0.3


def batch_hard(z: Tensor, labels: Tensor) -> Tensor:
    """Hermans et al. (2017), Eq. 5, as a mean. An image with no other class in its batch adds nothing."""
    distances = (z[:, None] - z[None]).square().sum(2).clamp_min(1e-12).sqrt()  # (B, B)
    same_class = labels[:, None] == labels[None]
    hardest_positive = torch.where(same_class, distances, 0).amax(1)
    hardest_negative = torch.where(same_class, torch.inf, distances).amin(1)
    return (MARGIN + hardest_positive - hardest_negative).relu().mean()


@dataclass(eq=False)
class WithTriplets(hooks.Method):
    """Adds the triplet loss of the embeddings, times `weight`, to another method's loss."""

    method: hooks.Method
    weight: float

    def attach(self, model: nn.Module, where: hooks.Sites | None = None) -> hooks.Method:
        self.method.attach(model, where)
        return self

    def remove(self) -> None:
        self.method.remove()

    def loss(self, model: nn.Module, x: Tensor, labels: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
        embeddings: list[Tensor] = []

        def keep_embedding(head: nn.Module, inputs: tuple[Tensor]) -> None:
            if head.training and inputs[0].ndim == 2:  # not EnIn's pass for its mask
                embeddings.append(inputs[0])

        self.method.domains = self.domains
        with model.get_submodule("fc").register_forward_pre_hook(keep_embedding):
            loss = self.method.loss(model, x, labels, criterion)
        return loss + self.weight * batch_hard(embeddings[0].float(), labels)
