"""Labelled images as a model is fed and scored on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import shortcuts
from styledg.data.batches import Batches, augment, epoch_order, to_device
from styledg.data.decoding.preprocessing import Size
from styledg.data.pixel_cache import CachedImage
from styledg.models import Classifier
from styledg.training import class_scores
from styledg.training.learning import finite
from styledg.training.stage_cache import Output, StageCache

VALIDATION_BATCH = 64


class Labelled:
    """A fold's images as a model is fed them: as pixels, or as the cached output of its last frozen stage."""

    def __init__(
        self,
        images: list[CachedImage],
        classes: list[str],
        size: Size,
        device: torch.device,
        balanced: bool,
        within_sites: bool = False,
    ) -> None:
        self.images = images
        self.classes = classes
        self.batches = Batches(images, size, device)
        self.cache: StageCache | None = None  # for a model that is `given` a stage's output

        class_index = {name: index for index, name in enumerate(classes)}
        self.labels = torch.tensor([class_index[image.label] for image in images], device=device)

        self.domain_names = list(dict.fromkeys(image.domain for image in images))
        domain_index = {name: index for index, name in enumerate(self.domain_names)}
        self.domains = torch.tensor([domain_index[image.domain] for image in images])

        self.class_weights: Tensor | None = None
        if balanced:
            # Every class weighs the same, and the mean weight of an image stays 1.
            counts = self.labels.bincount(minlength=len(classes))
            self.class_weights = len(images) / (counts.count_nonzero() * counts.clamp_min(1))

        # Each image's weight beside its class's, so that no site speaks for a class.
        self.within_sites = within_sites
        self.site_weights = shortcuts.weights_within_sites(images) if within_sites else torch.ones(len(images))

    def epoch_order(self, kind: str) -> Tensor:
        """A method's loss knows only the classes' weights, so those within sites act by how often an image is drawn."""
        if not self.within_sites:
            return epoch_order(kind, self.labels, self.domains)
        drawn = torch.multinomial(self.site_weights, len(self.images), replacement=True)
        return drawn[epoch_order(kind, self.labels.cpu()[drawn], self.domains[drawn])]

    def weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each label in the loss, on the CPU."""
        if self.class_weights is None:
            return torch.ones(len(labels))
        return self.class_weights[labels].cpu()

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.class_weights is None:
            return F.cross_entropy(logits, labels)
        # PyTorch's own weighted mean divides by the batch's weights, which undoes them in a batch of one class.
        return F.cross_entropy(logits.float(), labels, self.class_weights, reduction="none").mean()

    @torch.no_grad()
    def logits(self, model: Classifier) -> Tensor:
        batches = self.inputs(model, torch.arange(len(self.images)), VALIDATION_BATCH)
        return torch.cat([model(x) for x, _ in batches])

    def scores(self, logits: Tensor) -> dict[str, Any]:
        """Score the logits of all the images, under the names that train.json gives to validation."""
        logits = logits.detach()
        host_logits = logits.float().cpu().numpy()
        labels = self.labels.cpu().numpy()
        predicted = host_logits.argmax(1)
        correct = predicted == labels
        domains = self.domains.numpy()
        weights = self.site_weights.double().numpy()
        by_domain = {}
        for index, name in enumerate(self.domain_names):
            by_domain[name] = float(np.average(correct[domains == index], weights=weights[domains == index]))
        by_class = class_scores.by_class(predicted, labels, self.classes, weights)
        return {
            "val_loss": finite(F.cross_entropy(logits, self.labels)),
            "val_accuracy": float(np.average(correct, weights=weights)),
            "val_accuracy_by_domain": by_domain,
            "val_balanced_accuracy": float(np.mean(list(class_scores.recalls(by_class).values()))),
            "val_by_class": by_class,
        }

    def inputs(
        self, model: Classifier, order: Tensor, batch_size: int, flip: float = 0, crop: float = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of augmented inputs and their labels. Pixels and cached maps draw the same random numbers."""
        if self.cache is None or model.given is None:
            for pixels, indices in self.batches(order, batch_size):
                yield augment(model.normalise(pixels), flip, crop), self.labels[indices]
            return
        for indices in order.split(batch_size):
            images = [self.images[index] for index in indices.tolist()]
            x = self.cache.read(Output("map", model.given), images)
            if flip:
                flipped = self.cache.read(Output("map", model.given, "flipped"), images)
                one_per_image = (len(x),) + (1,) * (x.ndim - 1)  # (B, 1, ..., 1)
                is_flipped = torch.rand(one_per_image, device=x.device) < flip
                x = torch.where(is_flipped, flipped, x)
            yield x, self.labels[to_device(indices, x.device)]
