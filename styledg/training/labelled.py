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
from styledg.runtime import devices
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
        """Of all the images, as they are."""
        order = torch.arange(len(self.images))
        if self.cache is None or model.given is None:
            return torch.cat([model(model.normalise(pixels)) for pixels, _ in self.batches(order, VALIDATION_BATCH)])
        batches = [[self.images[row] for row in rows.tolist()] for rows in order.split(VALIDATION_BATCH)]
        return torch.cat([model(self.cache.read(Output("map", model.given), images)) for images in batches])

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
        for (pixels, indices), rows in zip(self.batches(order, batch_size), order.split(batch_size)):
            plain = model.normalise(pixels)
            x = augment(plain.clone(), flip, crop)
            if model.given is not None:
                x = self._after_frozen_stages(model, x, plain, [self.images[row] for row in rows.tolist()])
            yield x, self.labels[indices]

    @torch.no_grad()
    def _after_frozen_stages(self, model: Classifier, x: Tensor, plain: Tensor, images: list[CachedImage]) -> Tensor:
        """The cache has the maps of plain and of flipped images. Any other that `augment` makes runs the stages."""
        assert self.cache and model.given is not None
        is_plain = (x == plain).flatten(1).all(1)
        is_flipped = (x == plain.flip(3)).flatten(1).all(1)
        maps = self.cache.read(Output("map", model.given), images)
        if is_plain.all():
            return maps
        flipped = Output("map", model.given, "flipped")
        if (is_plain | is_flipped).all() and self.cache.holds(flipped, images):
            one_per_image = (len(x),) + (1,) * (maps.ndim - 1)  # (B, 1, ..., 1)
            return torch.where(is_plain.view(one_per_image), maps, self.cache.read(flipped, images))
        with devices.autocast(x.device, self.cache.precision):
            return model.stages(x, last=model.given)

    def is_augmented(self, model: Classifier, flip: float, crop: float) -> bool:
        """An edit of `augment` may change images even without flips and crops."""
        pixels, _ = next(self.batches(torch.arange(len(self.images)), VALIDATION_BATCH))
        plain = model.normalise(pixels)
        return bool(flip or crop) or not torch.equal(augment(plain.clone(), flip, crop), plain)


def target_accuracy(trained: Classifier, fold: Fold, size: Size) -> float:
    """Score the held-out domain from its pixels and in float32, as tta.py does on a CPU."""
    model = for_inference(trained)
    model.given = None
    classes = fold.sources.classes + fold.unseen_classes
    target = Labelled(fold.target, classes, size, model.fc.weight.device, balanced=False)
    correct = target.logits(model).argmax(1) == target.labels
    return int(correct.sum()) / len(fold.target)
