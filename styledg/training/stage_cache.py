"""What frozen stages give for each image, computed once and kept on disk for every fold, seed, method and stage.

An output is known by the weights below it, the input's preparation, the precision and the image's pixels. Each has a
folder of shards: a file of raw rows, then a JSON file that lists their images and marks the shard whole.
"""

import hashlib
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from styledg import hooks
from styledg.data.batches import inference_batch_size, to_device, varied
from styledg.data.images import Size, sides
from styledg.data.pixel_cache import CachedImage, PixelReader
from styledg.hooks import STEM
from styledg.models import LAST_STAGE, Backbone
from styledg.runtime import devices, files
from styledg.runtime.errors import UserError, progress
from styledg.training import style_statistics

SHARD = 256  # images; a kill loses at most so many
MAP_SHARE = 0.5  # of the free disk space that maps may take, unless $STYLEDG_MAP_CACHE_GB says otherwise


class Output(NamedTuple):
    kind: str  # map: the stage's whole output; style: its mu and sigma; embedding
    stage: int
    view: str = ""  # of the image, as batches.varied takes it


EMBEDDING = Output("embedding", LAST_STAGE)


def embedding_of(view: str) -> Output:
    return EMBEDDING._replace(view=view)


def shared_outputs(model: Backbone, last: int) -> list[Output]:
    """All that training, extraction and evaluation ask of stages up to `last`, so that one pass serves them all."""
    outputs = [EMBEDDING] if last == LAST_STAGE else []
    if not model.family.uncut:
        mapped = sorted({last, min(last, LAST_STAGE - 1)})  # fine-tuning the last stage goes on from a probe's cache
        outputs += [Output("map", stage) for stage in mapped] + [Output("style", stage) for stage in range(last + 1)]
    return outputs


def starting_maps(model: Backbone, last: int | None, method: hooks.Method, flip: float) -> list[Output]:
    """What training can start from, with stages up to `last` frozen. Nothing, if the method changes what they get."""
    if last is None or model.family.uncut:
        return []
    if isinstance(method, hooks.FeatureMethod):
        if type(method).loss is not hooks.Method.loss or min(method.sites, default=last) < last:
            return []
    elif type(method) is not hooks.Method and not isinstance(method, hooks.EmbeddingMethod):  # it may hook on anywhere
        return []
    return [Output("map", last, view) for view in (["", "flipped"] if flip else [""])]


class Shelf:
    """One output's rows, by the digest of the pixels."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """A shard that is damaged or cut short counts as absent, and its images are computed again."""
        for index in sorted(self.folder.glob("*.json")):
            rows = index.with_suffix(".rows")
            with suppress(UserError, KeyError, FileNotFoundError):
                shard = files.read_json(index)
                if rows.stat().st_size == len(shard["contents"]) * shard["row_bytes"]:
                    self.dtype, self.shape = getattr(torch, shard["dtype"]), shard["shape"]
                    self.row_bytes = shard["row_bytes"]
                    self.places.update((content, (rows, row)) for row, content in enumerate(shard["contents"]))

    def holds(self, images: Iterable[CachedImage]) -> bool:
        return all(image.picture in self.places for image in images)

    def read(self, images: Sequence[CachedImage]) -> Tensor:
        found = np.empty((len(images), self.row_bytes), np.uint8)
        by_shard = defaultdict(list)
        for position, image in enumerate(images):
            shard, row = self.places[image.picture]
            by_shard[shard].append((position, row))
        for shard, pairs in by_shard.items():
            positions, rows = map(list, zip(*pairs))
            # Mapped for this call alone, or every page that was ever read would count as memory.
            found[positions] = np.memmap(shard, np.uint8, "r").reshape(-1, self.row_bytes)[rows]
        return torch.from_numpy(found).view(self.dtype).view(len(images), *self.shape)


class StageCache:
    """The outputs of `model` as its weights are now, for images that were prepared as `like` was."""

    def __init__(self, model: Backbone, like: CachedImage, size: Size, precision: str) -> None:
        self.model, self.size, self.precision = model, size, precision
        self.device = next(model.parameters()).device
        self.folder = like.cache / "stages"
        inputs = model.name, *model.arguments, like.preparation, precision, model.family.mean, model.family.std
        running, self.keys = hashlib.sha256(repr(inputs).encode()), {}
        for stage in range(STEM, LAST_STAGE + 1):
            for value in model.stage_state(stage).values():
                running.update(value.detach().cpu().contiguous().numpy().data)
            self.keys[stage] = running.hexdigest()[:16]
        self._shelves: dict[Output, Shelf] = {}

    def shelf(self, output: Output) -> Shelf:
        if output not in self._shelves:
            name = f"{output.kind}{output.stage}{output.view and '-' + output.view}-{self.keys[output.stage]}"
            self._shelves[output] = Shelf(self.folder / name)
        return self._shelves[output]

    def read(self, output: Output, images: Sequence[CachedImage]) -> Tensor:
        x = to_device(self.shelf(output).read(images), self.device)
        return self.model.family.laid_out(x) if output.kind == "map" else x

    def fill(self, outputs: Sequence[Output], images: Sequence[CachedImage]) -> list[Output]:
        """Compute what is missing, and return the outputs that can now be read. Maps need room to spare."""
        if all(self.shelf(output).holds(images) for output in outputs):
            return list(outputs)
        own_lock = files.locked(self.folder / f"lock-{self.keys[STEM]}")  # other networks need not wait
        with own_lock, torch.no_grad(), devices.autocast(self.device, self.precision):
            for shelf in self._shelves.values():  # another process may have been here meanwhile
                shelf.refresh()
                files.remove_partial(shelf.folder)
            training = self.model.training
            self.model.eval()
            try:
                distinct = list({image.picture: image for image in images}.values())
                outputs = self._with_room(outputs, distinct)
                for view in {output.view for output in outputs}:
                    self._fill([output for output in outputs if output.view == view], distinct)
            finally:
                self.model.train(training)
        return list(outputs)

    def _with_room(self, outputs: Sequence[Output], images: Sequence[CachedImage]) -> list[Output]:
        counts = {output: sum(image.picture not in self.shelf(output).places for image in images) for output in outputs}
        if not any(counts.values()):
            return list(outputs)
        blank = self.model.normalise(torch.zeros((1, *sides(self.size), 3), dtype=torch.uint8, device=self.device))
        needed = {output: counts[output] * row.nbytes for output, row in self._compute(outputs, blank, STEM).items()}
        maps = sum(size for output, size in needed.items() if output.kind == "map")
        files.need_room(self.folder, sum(needed.values()) - maps, "the outputs of the frozen stages")
        if maps > (allowed := self._room_for_maps()):
            print(f"  Not caching {files.size_text(maps)} of feature maps, as {files.size_text(allowed)} are allowed.")
            print("  Results are the same, but frozen stages may run again. $STYLEDG_CACHE moves the cache.")
            outputs = [output for output in outputs if output.kind != "map"]
        if total := sum(needed[output] for output in outputs):
            count = max(counts[output] for output in outputs)
            print(f"  Running the frozen stages for {count} images: {files.size_text(total)} into {self.folder}")
        return list(outputs)

    def _room_for_maps(self) -> float:
        free = files.free_bytes(self.folder)
        if (limit := os.environ.get("STYLEDG_MAP_CACHE_GB")) is None:
            return MAP_SHARE * free
        if not re.fullmatch(r"\d+\.?\d*", limit):
            raise UserError(f"$STYLEDG_MAP_CACHE_GB is '{limit}'. Set it to a number of gigabytes, such as 0 or 20.")
        used = sum(path.stat().st_size for path in self.folder.glob("map*/*.rows"))
        return max(0, min(float(limit) * 1e9 - used, free - files.SPARE_BYTES))

    def _fill(self, outputs: list[Output], images: Sequence[CachedImage]) -> None:
        lacking = defaultdict(list)
        for image in images:
            if missing := tuple(output for output in outputs if image.picture not in self.shelf(output).places):
                lacking[missing].append(image)
        with progress(None, "frozen stages", sum(map(len, lacking.values()))) as bar:
            for missing, own in lacking.items():
                for start in range(0, len(own), SHARD):
                    self._write_shard(missing, own[start : start + SHARD], bar)
        for output in outputs:
            self.shelf(output).refresh()

    def _write_shard(self, outputs: Sequence[Output], images: Sequence[CachedImage], bar: Any) -> None:
        name, view = uuid.uuid4().hex, outputs[0].view
        earlier = (Output("map", stage, view) for stage in range(min(o.stage for o in outputs), STEM - 1, -1))
        start = next((output for output in earlier if self.shelf(output).holds(images)), None)
        step = inference_batch_size(self.size, self.device, self.precision)
        with ExitStack() as stack:
            opened = {o: stack.enter_context(files.atomic(self.shelf(o).folder / f"{name}.rows")) for o in outputs}
            for first in range(0, len(images), step):
                batch = images[first : first + step]
                # PyTorch has another convolution for one image, whose last bits differ.
                padded = batch if len(batch) > 1 else [*batch, *batch]
                x = self.read(start, padded) if start else self._inputs(padded, view)
                rows = self._compute(outputs, x, start.stage + 1 if start else STEM)
                for output, values in rows.items():
                    opened[output].write(values[: len(batch)].cpu().contiguous().view(torch.uint8).numpy().data)
                bar.update(len(batch))
        for output, values in rows.items():
            layout = {"dtype": str(values.dtype).removeprefix("torch."), "shape": values.shape[1:]}
            shard = {**layout, "row_bytes": values[0].nbytes, "contents": [image.picture for image in images]}
            files.write_json(self.shelf(output).folder / f"{name}.json", shard)

    def _inputs(self, images: Sequence[CachedImage], view: str) -> Tensor:
        pixels = to_device(torch.from_numpy(PixelReader(images, self.size)(range(len(images)))), self.device)
        return self.model.normalise(varied(pixels, view))

    def _compute(self, outputs: Sequence[Output], x: Tensor, first: int) -> dict[Output, Tensor]:
        """`x` is what stage `first` takes."""
        model, found = self.model, {}
        for stage in range(first - 1, max(output.stage for output in outputs) + 1):
            x = model.stages(x, stage, stage) if stage >= first else x
            for output in (output for output in outputs if output.stage == stage):
                if output.kind == "style":
                    found[output] = style_statistics.style_vector(model.to_map(x))
                else:
                    found[output] = x if output.kind == "map" else model.embed(x)
        return found
