"""Labelled images as a model is fed and scored on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import shortcuts
from styledg.data.batches import Batches, augment, epoch_order
from styledg.data.decoding.preprocessing import Size
from styledg.data.folds import Fold
from styledg.data.pixel_cache import CachedImage
from styledg.models import Classifier, for_inference
from styledg.training import class_scores
from styledg.training.learning import finite

VALIDATION_BATCH = 64


class Labelled:
    """Some of a fold's images, with their labels, sources and weights."""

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
        """Of all the images, as they are."""
        batches = self.batches(torch.arange(len(self.images)), VALIDATION_BATCH)
        return torch.cat([model(model.normalise(pixels)) for pixels, _ in batches])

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
        """Yield batches of augmented inputs and their labels."""
        for pixels, indices in self.batches(order, batch_size):
            yield augment(model.normalise(pixels), flip, crop), self.labels[indices]

    def is_augmented(self, model: Classifier, flip: float, crop: float) -> bool:
        """An edit of `augment` may change images even without flips and crops."""
        pixels, _ = next(self.batches(torch.arange(len(self.images)), VALIDATION_BATCH))
        plain = model.normalise(pixels)
        return bool(flip or crop) or not torch.equal(augment(plain.clone(), flip, crop), plain)


def target_accuracy(trained: Classifier, fold: Fold, size: Size) -> float:
    """Score the held-out domain from its pixels and in float32, as tta.py does on a CPU."""
    model = for_inference(trained)
    classes = fold.sources.classes + fold.unseen_classes
    target = Labelled(fold.target, classes, size, model.fc.weight.device, balanced=False)
    correct = target.logits(model).argmax(1) == target.labels
    return int(correct.sum()) / len(fold.target)
