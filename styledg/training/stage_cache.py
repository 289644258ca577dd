"""What frozen stages give for each image, computed once and kept on disk for every fold, seed, method and stage.

An output is known by the weights below it, the input's preparation, the precision and the image's pixels.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from styledg import hooks
from styledg.data.batches import inference_batch_size, to_device
from styledg.data.decoding.preprocessing import Size, sides
from styledg.data.pixel_cache import CachedImage, PixelReader
from styledg.data.views import varied
from styledg.hooks import STEM
from styledg.models import LAST_STAGE, Backbone
from styledg.runtime import devices, files, tracing
from styledg.runtime.errors import UserError, progress
from styledg.runtime.store import SHARD, Store
from styledg.training import style_statistics

MAP_SHARE = 0.5  # of the free disk space that maps may take, unless $STYLEDG_MAP_CACHE_GB says otherwise


class Output(NamedTuple):
    """Something that a stage gives for an image."""

    kind: str  # map: the stage's whole output; style: its mu and sigma; embedding
    stage: int
    view: str = ""  # of the image: flipped, or one of views.VARIATIONS


EMBEDDING = Output("embedding", LAST_STAGE)


def embedding_of(view: str) -> Output:
    return EMBEDDING._replace(view=view)


def shared_outputs(model: Backbone, last: int) -> list[Output]:
    """Return all that training, extraction and evaluation ask of stages up to `last`, so that one pass serves them."""
    outputs = [EMBEDDING] if last == LAST_STAGE else []
    if model.family.uncut:
        return outputs
    if last == LAST_STAGE:
        outputs.append(Output("map", LAST_STAGE - 1))  # fine-tuning the last stage goes on from a probe's cache
    outputs.append(Output("map", last))
    outputs += [Output("style", stage) for stage in range(last + 1)]
    return outputs


def _leaves_frozen_stages_alone(method: hooks.Method, last: int) -> bool:
    """Say whether the stages up to `last` get the same inputs with the method as without it."""
    if isinstance(method, hooks.FeatureMethod):
        has_plain_loss = type(method).loss is hooks.Method.loss
        return has_plain_loss and all(stage >= last for stage in method.sites)
    # A method of any other kind may hook on anywhere.
    return type(method) is hooks.Method or isinstance(method, hooks.EmbeddingMethod)


def starting_maps(model: Backbone, last: int | None, method: hooks.Method, flip: float) -> list[Output]:
    """Return the maps that training can start from with stages up to `last` frozen: the plain one, then the flipped."""
    if last is None or model.family.uncut or not _leaves_frozen_stages_alone(method, last):
        return []
    maps = [Output("map", last)]
    if flip:
        maps.append(Output("map", last, "flipped"))
    return maps


def stage_keys(model: Backbone, preparation: Any, precision: str) -> dict[int, str]:
    """Return for each stage a digest of the input's preparation and of all the layers and weights up to that stage."""
    digest = hashlib.sha256(repr([model.described(), preparation, precision]).encode())
    keys = {}
    for stage in range(STEM, LAST_STAGE + 1):
        digest.update(repr(model.stage_modules(stage)).encode())
        for value in model.stage_state(stage).values():
            digest.update(value.detach().cpu().flatten().view(torch.uint8).numpy().data)
        keys[stage] = digest.hexdigest()[:16]
    return keys


class StageCache:
    """The outputs of `model` as its weights are now, for images that were prepared as `like` was."""

    def __init__(self, model: Backbone, like: CachedImage, size: Size, precision: str) -> None:
        self.model = model
        self.size = size
        self.precision = precision
        self.device = next(model.parameters()).device
        self.folder = like.cache / "stages"
        self.keys = stage_keys(model, like.preparation, precision)
        self._stores: dict[Output, Store] = {}
        self._deriving: dict[str, tracing.Trace] = defaultdict(set)  # by kind, the code that only that kind needs

    def store(self, output: Output) -> Store:
        if output not in self._stores:
            name = f"{output.kind}{output.stage}"
            if output.view:
                name += f"-{output.view}"
            self._stores[output] = Store(self.folder / f"{name}-{self.keys[output.stage]}")
        return self._stores[output]

    def lacks(self, output: Output, image: CachedImage) -> bool:
        return image.picture not in self.store(output)

    def holds(self, output: Output, images: Sequence[CachedImage]) -> bool:
        return not any(self.lacks(output, image) for image in images)

    def on_host(self, output: Output, images: Sequence[CachedImage]) -> Tensor:
        return self.store(output).read([image.picture for image in images])

    def read(self, output: Output, images: Sequence[CachedImage]) -> Tensor:
        """Return the images' cached output, on the model's device."""
        x = to_device(self.on_host(output, images), self.device)
        if output.kind == "map":
            return self.model.family.laid_out(x)
        return x

    def fill(self, outputs: Sequence[Output], images: Sequence[CachedImage]) -> list[Output]:
        """Compute what is missing, and return the outputs that can now be read. Maps need room to spare."""
        if all(self.holds(output, images) for output in outputs):
            return list(outputs)
        network_lock = files.locked(self.folder / f"lock-{self.keys[STEM]}")  # other networks need not wait
        with network_lock, tracing.recording(), torch.no_grad(), devices.autocast(self.device, self.precision):
            for store in self._stores.values():  # another process may have been here meanwhile
                store.refresh()
                files.remove_partial(store.folder)
            was_training = self.model.training
            self.model.eval()
            try:
                distinct = list({image.picture: image for image in images}.values())
                outputs = self._outputs_with_room(outputs, distinct)
                for view in {output.view for output in outputs}:
                    self._fill_view([output for output in outputs if output.view == view], distinct)
            finally:
                self.model.train(was_training)
        return list(outputs)

    def _outputs_with_room(self, outputs: Sequence[Output], images: Sequence[CachedImage]) -> list[Output]:
        """Drop the maps if they would take too much disk space, and say what is about to be computed."""
        missing = {output: sum(self.lacks(output, image) for image in images) for output in outputs}
        if not any(missing.values()):
            return list(outputs)

        # A pass of one blank image shows how large each output's rows are.
        blank = torch.zeros((1, *sides(self.size), 3), dtype=torch.uint8, device=self.device)
        blank_rows = self._compute(outputs, self.model.normalise(blank), STEM)
        needed_bytes = {output: missing[output] * row.nbytes for output, row in blank_rows.items()}
        map_bytes = sum(size for output, size in needed_bytes.items() if output.kind == "map")
        files.need_room(self.folder, sum(needed_bytes.values()) - map_bytes, "the outputs of the frozen stages")

        allowed_bytes = self._room_for_maps()
        if map_bytes > allowed_bytes:
            wanted = files.size_text(map_bytes)
            print(f"  Not caching {wanted} of feature maps, as {files.size_text(allowed_bytes)} are allowed.")
            print("  Results are the same, but frozen stages may run again. $STYLEDG_CACHE moves the cache.")
            outputs = [output for output in outputs if output.kind != "map"]
        total_bytes = sum(needed_bytes[output] for output in outputs)
        if total_bytes:
            count = max(missing[output] for output in outputs)
            print(f"  Running the frozen stages for {count} images: {files.size_text(total_bytes)} into {self.folder}")
        return list(outputs)

    def _room_for_maps(self) -> float:
        """Return the bytes that further maps may take."""
        free = files.free_bytes(self.folder)
        limit = os.environ.get("STYLEDG_MAP_CACHE_GB")
        if limit is None:
            return MAP_SHARE * free
        if not re.fullmatch(r"\d+\.?\d*", limit):
            raise UserError(f"$STYLEDG_MAP_CACHE_GB is '{limit}'. Set it to a number of gigabytes, such as 0 or 20.")
        used = sum(path.stat().st_size for path in self.folder.glob("map*/*.rows"))
        return max(0, min(float(limit) * 1e9 - used, free - files.SPARE_BYTES))

    def _fill_view(self, outputs: list[Output], images: Sequence[CachedImage]) -> None:
        """Compute the missing outputs of one view. Images that lack the same outputs share their passes."""
        groups = defaultdict(list)
        for image in images:
            missing = tuple(output for output in outputs if self.lacks(output, image))
            if missing:
                groups[missing].append(image)
        total = sum(len(group) for group in groups.values())
        with progress(None, "frozen stages", total) as bar:
            for missing, group in groups.items():
                for start in range(0, len(group), SHARD):
                    self._write_shard(missing, group[start : start + SHARD], bar)
        for output in outputs:
            self.store(output).refresh()

    @tracing.recording()
    def _write_shard(self, outputs: Sequence[Output], images: Sequence[CachedImage], bar: Any) -> None:
        """Write one shard for each of the outputs, which share a view."""
        cached_map = self._highest_cached_map(outputs, images)
        batch_size = inference_batch_size(self.size, self.device, self.precision)
        rows = defaultdict(list)
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            for output, batch_rows in self._compute_batch(outputs, batch, cached_map).items():
                rows[output].append(batch_rows.cpu())
            bar.update(len(batch))
        pictures = [image.picture for image in images]
        for output in outputs:
            self.store(output).write(pictures, torch.cat(rows.pop(output)), self._deriving[output.kind])

    def _highest_cached_map(self, outputs: Sequence[Output], images: Sequence[CachedImage]) -> Output | None:
        """Return the latest map that is cached for all the images, and from which all the outputs follow."""
        lowest_stage = min(output.stage for output in outputs)
        for stage in reversed(range(STEM, lowest_stage + 1)):
            candidate = Output("map", stage, outputs[0].view)
            if self.holds(candidate, images):
                return candidate
        return None

    def _compute_batch(
        self, outputs: Sequence[Output], batch: Sequence[CachedImage], cached_map: Output | None
    ) -> dict[Output, Tensor]:
        """Compute the outputs from the cached map if there is one, and else from the pixels."""
        # A lone image runs twice over, because PyTorch has another convolution for one image, whose last bits differ.
        padded = batch if len(batch) > 1 else [batch[0], batch[0]]
        if cached_map:
            computed = self._compute(outputs, self.read(cached_map, padded), cached_map.stage + 1)
        else:
            computed = self._compute(outputs, self._inputs(padded, outputs[0].view), STEM)
        return {output: rows[: len(batch)] for output, rows in computed.items()}

    def _inputs(self, images: Sequence[CachedImage], view: str) -> Tensor:
        read_pixels = PixelReader(images, self.size)
        pixels = to_device(torch.from_numpy(read_pixels(range(len(images)))), self.device)
        if view:
            pixels = pixels.flip(2) if view == "flipped" else varied(pixels, view)
        return self.model.normalise(pixels)

    def _compute(self, outputs: Sequence[Output], x: Tensor, first: int) -> dict[Output, Tensor]:
        """Run the stages from `first` on. `x` is the output of the stage before, so outputs of that one can be had."""
        last = max(output.stage for output in outputs)
        computed = {}
        for stage in range(first - 1, last + 1):
            if stage >= first:
                x = self.model.stages(x, stage, stage)
            for output in outputs:
                if output.stage == stage:
                    computed[output] = tracing.run_in(self._deriving[output.kind], self._derive, output.kind, x)
        return computed

    def _derive(self, kind: str, x: Tensor) -> Tensor:
        """Turn what a stage gives into an output of this kind."""
        if kind == "map":
            return x
        if kind == "style":
            return style_statistics.style_vector(self.model.to_map(x))
        return self.model.embed(x)
