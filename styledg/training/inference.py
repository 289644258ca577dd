"""A network as it runs outside the training loop. The probe and the test-time modes both build on this."""

import copy
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from styledg import models
from styledg.data.batches import Batches, inference_batch_size
from styledg.data.pixel_cache import CachedImage, digest_of
from styledg.data.views import varied
from styledg.models import LAST_STAGE, Classifier
from styledg.runtime import devices, tracing
from styledg.runtime.errors import progress
from styledg.runtime.store import OutputCache
from styledg.training.style_statistics import style_vector

Batch = tuple[Tensor, OutputCache | None]  # pixels, and the cache that may hold their outputs


class ForwardPass:
    """One batch's maps and features. Each is computed when it is first asked for, and then kept for all who ask."""

    def __init__(self, model: Classifier, pixels: Tensor, cache: OutputCache | None = None) -> None:
        """`pixels` are (B, H, W, 3) from 0 to 255."""
        self.model = model
        self.pixels = pixels
        self._cache = cache
        self._computed = tracing.Memo(always_records=bool(cache))

    @property
    def x(self) -> Tensor:
        """The network's input."""
        return self._computed.once("input", lambda: self.model.normalise(self.pixels))

    def output(self, stage: int) -> Tensor:
        """What a stage gives, in the shape of its family."""

        def run_stage() -> Tensor:
            if stage == 0:
                return self.model.stages(self.x, last=0)
            return self.model.stages(self.output(stage - 1), stage, stage)

        return self._computed.once(("output", stage), run_stage)

    def plain(self, stage: int) -> Tensor:
        """The map of a stage, (B, C, H, W)."""
        return self.model.to_map(self.output(stage))

    def style(self, stage: int) -> Tensor:
        """The mu and sigma of a stage's map, (B, 2, C)."""
        return self._cached(f"style {stage}", stage, lambda batch: style_vector(batch.plain(stage)))

    def features(self) -> Tensor:
        """The plain embeddings, (B, C)."""
        return self._cached("embedding", LAST_STAGE, lambda batch: self.model.embed(batch.output(LAST_STAGE)))

    def varied_features(self, view: str) -> Tensor:
        """The embeddings of the images in another view, such as grey or blurred."""
        return self._cached(
            view, LAST_STAGE, lambda batch: ForwardPass(self.model, varied(batch.pixels, view)).features()
        )

    def probs(self, features: Tensor | None = None) -> Tensor:
        """The head's probabilities for `features`, by default for the plain embeddings."""
        if features is None:
            features = self.features()
        return self.model.head(features).softmax(-1)

    def _cached(self, name: str, origin: Hashable, compute: Callable[[Any], Tensor]) -> Tensor:
        """`compute` gets a pass of the images for which the cache lacks this output."""

        def read_or_compute() -> Tensor:
            if not self._cache:
                return compute(self)
            rows = self._cache.rows(name, origin, self._pictures, lambda places: compute(self._part(places)))
            return rows.to(self.pixels.device)

        return self._computed.once(name, read_or_compute)

    @cached_property
    def _pictures(self) -> list[str]:
        return [digest_of(picture) for picture in self.pixels.cpu().numpy()]

    def _part(self, places: list[int]) -> Any:
        if len(places) == 1:  # PyTorch has another convolution for a lone image, whose last bits differ.
            places = 2 * places
        elif len(places) == len(self.pixels):
            return self

        def make() -> ForwardPass:
            part = copy.copy(self)
            ForwardPass.__init__(part, self.model, self.pixels[places])
            return part

        return self._computed.once(("part", *places), make)


class Inference:
    """A checkpoint in the arithmetic that it predicts in."""

    def __init__(self, checkpoint: models.Checkpoint, precision: str) -> None:
        self.checkpoint = checkpoint
        self.classes = checkpoint.classes
        self.image_size = checkpoint.image_size
        self.trained = checkpoint.model
        self.folded = models.for_inference(checkpoint.model)  # This quicker copy is the one that runs.
        self.device = checkpoint.model.fc.weight.device
        self.precision = devices.precision(precision, self.device, checkpoint.cpu_may_round)
        if self.precision != "fp32":  # The weights are cast once, or autocast would cast them again for every pass.
            for module in self.folded.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(devices.DTYPES[self.precision])
        self.batch_size = inference_batch_size(self.image_size, self.device, self.precision)

    def forward_pass(self, pixels: Tensor, cache: OutputCache | None) -> ForwardPass:
        return ForwardPass(self.folded, pixels, cache)

    def apply(
        self, looks: Sequence[Callable[[Any], Any]], pixels: Tensor, cache: OutputCache | None = None
    ) -> list[Any]:
        """Call each function in `looks` on the same pass of one batch, and return their results."""
        with torch.no_grad(), devices.autocast(self.device, self.precision):
            batch = self.forward_pass(pixels.to(self.device), cache)
            return [look(batch) for look in looks]

    def stream(self, images: Sequence[CachedImage], batch_size: int | None = None) -> Iterator[Batch]:
        """A data set's images. A probe's folds and stages share the pretrained network, so its outputs are cached."""
        batch_size = batch_size or self.batch_size
        batches = Batches(images, self.image_size, self.device)(torch.arange(len(images)), batch_size)
        folder = images[0].cache / "outputs"
        with self.open_cache(folder) if self.checkpoint.is_probe else nullcontext() as cache:
            for pixels, _ in progress(batches, "batches", math.ceil(len(images) / batch_size)):
                yield pixels, cache

    def open_cache(self, folder: Path, most_bytes: float = math.inf) -> OutputCache:
        with tracing.recording() as around:
            self.apply([], torch.zeros(0))  # It sets the arithmetic of every output, so its code counts for each.
        return OutputCache(folder, self.origins(), around, most_bytes)

    def origins(self) -> dict[Hashable, str]:
        """For each stage, a digest of all that defines the network up to there. The head has no say."""
        return dict(self._stage_digests)

    @cached_property
    def _stage_digests(self) -> dict[Hashable, str]:
        digest = hashlib.sha256(repr([self.folded.described(), self.device.type, self.precision]).encode())
        digests: dict[Hashable, str] = {}
        for stage in models.STAGES:
            modules = self.folded.stage_modules(stage)
            if stage == LAST_STAGE:  # What pools the embedding is in no stage, and may have no weights.
                modules = [module for name, module in self.folded.named_children() if name not in ("dropout", "fc")]
            digest.update(repr(modules).encode())
            for value in self.folded.stage_state(stage).values():
                digest.update(value.cpu().flatten().view(torch.uint8).numpy().data)
            digests[stage] = digest.hexdigest()
        return digests
