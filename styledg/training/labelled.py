"""Labelled images as a model is fed and scored on them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.batches import Batches, augment, to_device
from styledg.data.images import Size
from styledg.data.pixel_cache import CachedImage
from styledg.models import Classifier
from styledg.training import class_scores
from styledg.training.learning import finite
from styledg.training.stage_cache import Output, StageCache

VALIDATION_BATCH = 64


class Labelled:
    """A fold's images as a model is fed them: as pixels, or as the cached output of its last frozen stage."""

    def __init__(
        self, images: list[CachedImage], classes: list[str], size: Size, device: torch.device, balanced: bool
    ) -> None:
        index = {name: number for number, name in enumerate(classes)}
        self.images, self.batches = images, Batches(images, size, device)
        self.labels = torch.tensor([index[image.label] for image in images], device=device)
        sources = {name: number for number, name in enumerate(dict.fromkeys(image.domain for image in images))}
        self.classes, self.domains = classes, torch.tensor([sources[image.domain] for image in images])
        counts = self.labels.bincount(minlength=len(classes))  # balanced, the mean weight of an image stays 1
        self.class_weights = len(images) / (counts.count_nonzero() * counts.clamp_min(1)) if balanced else None
        self.cache: StageCache | None = None  # for a model that is `given` a stage's output

    def weights(self, labels: Tensor) -> Tensor:
        return torch.ones(len(labels)) if self.class_weights is None else self.class_weights[labels].cpu()

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.class_weights is None:
            return F.cross_entropy(logits, labels)
        # PyTorch's own weighted mean divides by the batch's weights, which undoes them in a batch of one class.
        return F.cross_entropy(logits.float(), labels, self.class_weights, reduction="none").mean()

    @torch.no_grad()
    def logits(self, model: Classifier) -> Tensor:
        return torch.cat([model(x) for x, _ in self.inputs(model, torch.arange(len(self.images)), VALIDATION_BATCH)])

    def scores(self, logits: Tensor) -> dict[str, Any]:
        scores, labels = logits.detach().float().cpu().numpy(), self.labels.cpu().numpy()
        right, sources = scores.argmax(1) == labels, dict.fromkeys(image.domain for image in self.images)
        by_domain = {name: float(right[self.domains.numpy() == k].mean()) for k, name in enumerate(sources)}
        return {
            "val_loss": finite(F.cross_entropy(logits.detach(), self.labels)),
            "val_accuracy": float(right.mean()),
            "val_accuracy_by_domain": by_domain,
            "val_balanced_accuracy": class_scores.balanced_accuracy(scores, labels),
            "val_by_class": class_scores.by_class(scores.argmax(1), labels, self.classes),
        }

    def inputs(
        self, model: Classifier, order: Tensor, batch_size: int, flip: float = 0, crop: float = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(augmented inputs, labels). Both ways draw the same random numbers."""
        if self.cache is None or model.given is None:
            for pixels, indices in self.batches(order, batch_size):
                yield augment(model.normalise(pixels), flip, crop), self.labels[indices]
            return
        for indices in order.split(batch_size):
            images = [self.images[index] for index in indices.tolist()]
            x = self.cache.read(Output("map", model.given), images)
            if flip:
                mirrored = self.cache.read(Output("map", model.given, "flipped"), images)
                x = torch.where(torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < flip, mirrored, x)
            yield x, self.labels[to_device(indices, x.device)]
