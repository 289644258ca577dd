"""A trained model with its bank, ready for test time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from styledg import models
from styledg.adapt.banks import Bank, assemble, exact_mean
from styledg.adapt.profiles import Profile
from styledg.adapt.views import Batch, Stored, Views
from styledg.data.batches import Batches, inference_batch_size
from styledg.data.pixel_cache import CachedImage
from styledg.runtime import devices
from styledg.runtime.errors import progress
from styledg.training.stage_cache import Output, StageCache, embedding_of, shared_outputs


class Engine:
    """A checkpoint with what is known of its sources. It turns batches of pixels into `Views`."""

    def __init__(
        self, checkpoint: models.Checkpoint, bank: Bank | None, precision: str, profile: Profile | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self.classes = checkpoint.classes
        self.image_size = checkpoint.image_size
        self.bank = bank
        self.profile = profile
        self.trained = checkpoint.model
        self.folded = models.for_inference(checkpoint.model)  # This quicker copy is the one that runs.
        self.device = checkpoint.model.fc.weight.device
        self.precision = devices.precision(precision, self.device, checkpoint.cpu_may_round)
        if self.precision != "fp32":  # The weights are cast once, or autocast would cast them again for every pass.
            for module in self.folded.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(devices.DTYPES[self.precision])
        self.batch_size = inference_batch_size(self.image_size, self.device, self.precision)

    def apply(self, looks: Sequence[Callable[[Views], Any]], pixels: Tensor, stored: Stored | None = None) -> list[Any]:
        """Call each function in `looks` on the same views of one batch, and return their results."""
        with torch.no_grad(), devices.autocast(self.device, self.precision):
            views = Views(self.folded, self.bank, pixels.to(self.device), stored)
            return [look(views) for look in looks]

    def stream(self, images: list[CachedImage], batch_size: int | None = None, varied: bool = False) -> Iterator[Batch]:
        """Yield batches of cached images, with what the frozen stages gave for them.

        With `varied`, that includes the embeddings of the views that the checkpoint averages.
        """
        batch_size = batch_size or self.batch_size
        readers = self._cache_readers(images, varied)
        batches = Batches(images, self.image_size, self.device)(torch.arange(len(images)), batch_size)
        starts = progress(range(0, len(images), batch_size), "batches")
        for start, (pixels, _) in zip(starts, batches):
            batch_images = images[start : start + batch_size]
            stored = {output: partial(read, batch_images) for output, read in readers.items()}
            yield pixels, stored

    def exact_bank(self, sources: Mapping[str, list[CachedImage]], validation: list[CachedImage]) -> Bank:
        """Of all four stages, for a job that needs a bank which its run folder does not hold."""

        def styles(images: list[CachedImage]) -> Iterator[list[Tensor]]:
            for batch in self.stream(images) if images else ():
                yield self.apply([lambda views: [views.style(stage).cpu() for stage in range(4)]], *batch)[0]

        return assemble({name: exact_mean(styles(images)) for name, images in sources.items()}, styles(validation))

    def _cache_readers(self, images: list[CachedImage], varied: bool) -> dict[Output, Callable[..., Tensor]]:
        """Fill the cache of the frozen stages. For each output that it holds, return a function that reads it."""
        last_frozen = self.checkpoint.cached_up_to
        if last_frozen is None:
            return {}
        cache = StageCache(self.trained, images[0], self.image_size, self.precision)
        outputs = list(shared_outputs(self.trained, last_frozen))
        if varied:
            outputs += [embedding_of(view) for view in self.checkpoint.averaged_views]
        cached_outputs = cache.fill(outputs, images)
        return {output: partial(cache.read, output) for output in cached_outputs}
