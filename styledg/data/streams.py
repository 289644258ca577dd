"""New images without labels, shuffled and decoded batch by batch."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg.data.images import Given, Reading, Size
from styledg.data.pixel_cache import decode_files
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, some


def stream_order(contents: Sequence[str], seed: int) -> list[int]:
    """A shuffle by the files' digests and the seed: folder names are labels, so they get no say in the order."""
    return sorted(range(len(contents)), key=lambda index: files.digest([seed, contents[index]]))


class Stream:
    """Unlabelled images, shuffled, decoded batch by batch."""

    def __init__(self, images: Sequence[Given], names: Sequence[str], size: Size, reading: Reading, seed: int) -> None:
        if not len(images):
            raise UserError("there are no images. Pass a list of paths, PIL images, arrays or tensors.")
        self.images = [Path(one) if isinstance(one, str | os.PathLike) else one for one in images]
        self.names = [*names] or [str(x) if isinstance(x, Path) else f"image {k}" for k, x in enumerate(self.images)]
        self.size, self.reading = size, reading.for_images(self.images, "this site")
        contents = [
            files.file_digest(one) if isinstance(one, Path) and os.access(one, os.R_OK) else name
            for one, name in zip(self.images, self.names)
        ]
        self.order = stream_order(contents, seed)
        self.problems: dict[int, str] = {}

    @property
    def readable(self) -> list[int]:
        """In the stream's order. Known after a whole pass."""
        return [index for index in self.order if index not in self.problems]

    def batches(self, batch_size: int) -> Iterator[Tensor]:
        pixels, decoded = [], decode_files([self.images[index] for index in self.order], self.size, self.reading)
        for index, found in zip(self.order, progress(decoded, "images", len(self.order))):
            if isinstance(found, str):
                self.problems[index] = found
            else:
                pixels.append(found[0])
            if pixels and (len(pixels) == batch_size or index == self.order[-1]):
                yield torch.from_numpy(np.stack(pixels))
                pixels = []
        if not self.readable:
            reasons = some([f"{self.names[index]} is {reason}" for index, reason in self.problems.items()], 2)
            raise UserError(f"no image can be read: {reasons}. Mend them, or convert them to PNG.")
