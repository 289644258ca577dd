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
    """Shuffle by the files' digests and the seed. Folder names are labels, so they get no say in the order."""
    return sorted(range(len(contents)), key=lambda index: files.digest([seed, contents[index]]))


def _default_name(image: Given, index: int) -> str:
    return str(image) if isinstance(image, Path) else f"image {index}"


def _content_key(image: Given, name: str) -> str:
    """Return a file's digest. For an image in memory, or a file that cannot be opened, the name stands in."""
    if isinstance(image, Path) and os.access(image, os.R_OK):
        return files.file_digest(image)
    return name


class Stream:
    """Unlabelled images, shuffled, decoded batch by batch."""

    def __init__(self, images: Sequence[Given], names: Sequence[str], size: Size, reading: Reading, seed: int) -> None:
        if len(images) == 0:
            raise UserError("there are no images. Pass a list of paths, PIL images, arrays or tensors.")
        self.images = [Path(image) if isinstance(image, str | os.PathLike) else image for image in images]
        self.names = list(names)
        if not self.names:
            self.names = [_default_name(image, index) for index, image in enumerate(self.images)]
        self.size = size
        self.reading = reading.for_images(self.images, "this site")
        contents = [_content_key(image, name) for image, name in zip(self.images, self.names)]
        self.order = stream_order(contents, seed)
        self.problems: dict[int, str] = {}  # by index, why an image cannot be read

    @property
    def readable(self) -> list[int]:
        """The indices of the readable images, in the stream's order. They are known after a whole pass."""
        return [index for index in self.order if index not in self.problems]

    def batches(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the readable images as (B, H, W, 3) uint8, and note the others in `problems`."""
        shuffled = [self.images[index] for index in self.order]
        decoded_images = decode_files(shuffled, self.size, self.reading)
        batch = []
        for index, decoded in zip(self.order, progress(decoded_images, "images", len(self.order))):
            if isinstance(decoded, str):
                self.problems[index] = decoded
            else:
                batch.append(decoded.pixels)
            is_last = index == self.order[-1]
            if batch and (len(batch) == batch_size or is_last):
                yield torch.from_numpy(np.stack(batch))
                batch = []
        if not self.readable:
            reasons = [f"{self.names[index]} is {reason}" for index, reason in self.problems.items()]
            raise UserError(f"no image can be read: {some(reasons, 2)}. Mend them, or convert them to PNG.")
