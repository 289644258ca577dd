"""A fold's images as a model is fed them: as pixels, or as the cached output of its last frozen stage."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import hooks
from loading.batches import Batches, augment, to_device
from loading.image_cache import CachedImage
from loading.images import Size
from loading.stage_cache import Output, StageCache
from models import Backbone
from recipes import Recipe


class Labelled:
    def __init__(self, images: list[CachedImage], classes: list[str], size: Size, device: torch.device) -> None:
        index = {name: number for number, name in enumerate(classes)}
        self.images, self.batches = images, Batches(images, size, device)
        self.labels = torch.tensor([index[image.label] for image in images], device=device)
        sources = {name: number for number, name in enumerate(dict.fromkeys(image.domain for image in images))}
        self.classes, self.domains = classes, torch.tensor([sources[image.domain] for image in images])
        self.class_weights: Tensor | None = None
        self.cache: StageCache | None = None
        self.after: int | None = None  # the stage whose output `inputs` gives; None: images

    def balance(self) -> None:
        """Give every class the same weight in the loss. The mean weight of an image stays 1."""
        counts = self.labels.bincount(minlength=len(self.classes))
        self.class_weights = len(self.labels) / (counts.count_nonzero() * counts.clamp_min(1))

    def weights(self, labels: Tensor) -> Tensor:
        return torch.ones(len(labels)) if self.class_weights is None else self.class_weights[labels].cpu()

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.class_weights is None:
            return F.cross_entropy(logits, labels)
        # PyTorch's own weighted mean divides by the batch's weights, which undoes them in a batch of one class.
        return F.cross_entropy(logits.float(), labels, self.class_weights, reduction="none").mean()

    def start_after(self, stage: int, cache: StageCache) -> None:
        self.after, self.cache = stage, cache

    def inputs(
        self, model: Backbone, order: Tensor, batch_size: int, flip: float = 0, crop: float = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(augmented inputs, labels). Both ways draw the same random numbers."""
        if self.cache is None or self.after is None:
            for pixels, indices in self.batches(order, batch_size):
                yield augment(model.normalise(pixels), flip, crop), self.labels[indices]
            return
        for indices in order.split(batch_size):
            images = [self.images[index] for index in indices.tolist()]
            x = self.cache.read(Output("map", self.after), images)
            if flip:
                mirrored = self.cache.read(Output("map", self.after, flipped=True), images)
                x = torch.where(torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < flip, mirrored, x)
            yield x, self.labels[to_device(indices, x.device)]


def cached_maps(model: Backbone, recipe: Recipe, method: hooks.Method) -> list[Output]:
    """What training can start from. Nothing, if the method or a crop changes what the frozen stages get."""
    if recipe.freeze is None or recipe.crop or recipe.running_bank or model.family.uncut:
        return []
    if isinstance(method, hooks.FeatureMethod):
        if type(method).loss is not hooks.Method.loss or min(method.sites, default=recipe.freeze) < recipe.freeze:
            return []
    elif type(method) is not hooks.Method and not isinstance(method, hooks.EmbeddingMethod):  # it may hook on anywhere
        return []
    return [Output("map", recipe.freeze, flipped) for flipped in ([False, True] if recipe.flip else [False])]
