"""A trained model with its bank, ready for test time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from styledg import models
from styledg.adapt.banks import Bank
from styledg.adapt.profiles import Profile
from styledg.adapt.views import Batch, Stored, Views
from styledg.backbones import resnet
from styledg.data.batches import Batches, inference_batch_size
from styledg.data.pixel_cache import CachedImage
from styledg.runtime import devices
from styledg.runtime.errors import progress
from styledg.training.stage_cache import StageCache, embedding_of, shared_outputs


class Engine:
    """A checkpoint with what is known of its sources, ready to be looked through."""

    def __init__(
        self, checkpoint: models.Checkpoint, bank: Bank | None, precision: str, profile: Profile | None = None
    ) -> None:
        self.checkpoint, self.classes, self.bank, self.profile = checkpoint, checkpoint.classes, bank, profile
        self.trained, self.folded = checkpoint.model, models.for_inference(checkpoint.model)
        self.device, self.image_size = checkpoint.model.fc.weight.device, checkpoint.image_size
        self.precision = devices.precision(precision, self.device, training=False)
        if self.precision != "fp32":  # or autocast would cast the weights again for every pass
            for conv in (module for module in self.folded.modules() if isinstance(module, nn.Conv2d)):
                conv.to(devices.DTYPES[self.precision])
        elif self.device.type == "cpu" and self.folded.family.foldable:
            resnet.fuse(self.folded)
        self.batch_size = inference_batch_size(self.image_size, self.device, self.precision)

    def apply(self, looks: Sequence[Callable[[Views], Any]], pixels: Tensor, stored: Stored | None = None) -> list[Any]:
        with torch.no_grad(), devices.autocast(self.device, self.precision):
            views = Views(self.folded, self.bank, pixels.to(self.device), stored)
            return [look(views) for look in looks]

    def stream(self, images: list[CachedImage], batch_size: int | None = None, varied: bool = False) -> Iterator[Batch]:
        """Batches of cached images, with what their frozen stages gave, if asked also in the views to average."""
        ready, size, views = [], batch_size or self.batch_size, self.checkpoint.averaged_views * varied
        if (last := self.checkpoint.cached_up_to) is not None:
            cache = StageCache(self.trained, images[0], self.image_size, self.precision)
            ready = cache.fill([*shared_outputs(self.trained, last), *map(embedding_of, views)], images)
        batches = Batches(images, self.image_size, self.device)(torch.arange(len(images)), size)
        for start, (pixels, _) in zip(progress(range(0, len(images), size), "batches"), batches):
            yield pixels, {output: partial(cache.read, output, images[start : start + size]) for output in ready}
