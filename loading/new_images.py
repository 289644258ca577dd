"""A folder of unlabelled images as a stream."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loading import deep_pixels
from loading.folders import UNKNOWN_FIX
from loading.image_cache import decode_files
from loading.images import AS_RELEASED, Reading, Size, describe_suffixes, images_below, others_below
from loading.listing import excluded
from plumbing import files
from plumbing.errors import UserError, some, warn

if TYPE_CHECKING:
    from torch import Tensor


def stream_order(contents: Sequence[str], seed: int) -> list[int]:
    """A shuffle by the files' digests and the seed: folder names are labels, so they get no say in the order."""
    return sorted(range(len(contents)), key=lambda index: files.digest([seed, contents[index]]))


class Stream:
    """The images of a folder, shuffled, decoded batch by batch."""

    def __init__(
        self, folder: Path, size: Size, seed: int, reading: Reading = AS_RELEASED, exclude: Sequence[str] = ()
    ) -> None:
        self.folder, self.size, self.reading = folder, size, reading
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Point --images at the folder that holds the images.")
        listed = (
            [path.relative_to(folder).as_posix() for path in find(folder)] for find in (images_below, others_below)
        )
        self.names, self.passed_over = (sorted(name for name in own if not excluded(name, exclude)) for own in listed)
        others = describe_suffixes(map(Path, self.passed_over))
        if not self.names:
            fix = f"It has {others}. {UNKNOWN_FIX}" if others else "Point --images at a folder of images."
            raise UserError(f"there are no images in {folder} or below it. {fix}")
        if others:
            warn(f"passed over {others}, such as {self.passed_over[0]}")
        self.order = stream_order([self._content(name) for name in self.names], seed)
        self.problems: dict[int, str] = {}
        self.depths: dict[str, deep_pixels.Depth] = {}

    def _content(self, name: str) -> str:
        try:
            return files.file_digest(self.folder / name)
        except OSError:  # decoding reports it
            return ""

    @property
    def readable(self) -> list[int]:
        """In the stream's order. Known after a whole pass."""
        return [index for index in self.order if index not in self.problems]

    def batches(self, batch_size: int, engine: Any) -> Iterator[tuple[list[int], "Tensor"]]:
        import torch

        rows, pixels = [], []
        decoded = decode_files([self.folder / self.names[index] for index in self.order], self.size, self.reading)
        for index, (image, depth) in zip(self.order, decoded):
            if isinstance(image, str):
                self.problems[index] = image
            else:
                rows.append(index)
                pixels.append(image)
            if depth:
                self.depths[self.names[index]] = depth
            if rows and (len(rows) == batch_size or index == self.order[-1]):
                yield rows, torch.from_numpy(np.stack(pixels)).to(engine.device)
                rows, pixels = [], []

    def review(self) -> None:
        """After a whole pass: stop if nothing could be read, or if deep pixels were read wrongly."""
        if not self.readable:
            reasons = some([f"{self.names[index]} ({reason})" for index, reason in self.problems.items()], 2)
            raise UserError(f"no image in {self.folder} can be read: {reasons}. Mend them, or convert them to PNG.")
        deep_pixels.review(self.depths, str(self.folder))
