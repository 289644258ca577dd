"""New images without labels, shuffled and decoded batch by batch."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from styledg.data.decoding import faults, images
from styledg.data.decoding.deep_pixels import Deep, parse_range
from styledg.data.decoding.images import Given
from styledg.data.decoding.preprocessing import Preprocessing, Size
from styledg.data.pixel_cache import digest_of, in_threads
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, some

NOISE_CROP = 256  # pixels to a side of the centre that is tested for noise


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


class Facts(NamedTuple):
    """What an image shows before it is resized."""

    pixel_id: str  # the same under any name, container, image size and range of deep pixels
    is_noise: bool
    span: tuple[float, float]  # of deep pixels, where 0 is black and 1 is white; NaN for other images
    tags: tuple[str, str]  # a DICOM file's patient and study, which are never stored


def _pixel_id(image: Image.Image | Deep, picture: Image.Image) -> str:
    """It starts with letters, or a spreadsheet would read some ids as numbers."""
    values = image.values.astype(np.float32) if isinstance(image, Deep) else np.asarray(picture)
    return f"px{digest_of(values)[:12]}{values.shape[1] % 256:02x}"


def _span(image: Image.Image | Deep, preprocessing: Preprocessing) -> tuple[float, float]:
    if not isinstance(image, Deep) or image.scale or not preprocessing.found_range:
        return math.nan, math.nan
    black, white = parse_range(preprocessing.found_range)
    darkest, brightest = image.ends()
    return (darkest - black) / (white - black), (brightest - black) / (white - black)


def _is_noise(picture: Image.Image) -> bool:
    left = max(0, picture.width - NOISE_CROP) // 2
    top = max(0, picture.height - NOISE_CROP) // 2
    centre = picture.crop((left, top, min(picture.width, left + NOISE_CROP), min(picture.height, top + NOISE_CROP)))
    return bool(faults.is_noise(torch.tensor(np.asarray(centre))[None]))


class Stream:
    """Unlabelled images, shuffled, decoded batch by batch."""

    def __init__(
        self,
        images: Sequence[Given],
        names: Sequence[str],
        size: Size,
        preprocessing: Preprocessing,
        seed: int,
        served: bool = False,
    ) -> None:
        """Images that are `served` get their answers one by one, so they have no say in the range of deep pixels."""
        if len(images) == 0:
            raise UserError("there are no images. Pass a list of paths, PIL images, arrays or tensors.")
        self.images = [Path(image) if isinstance(image, str | os.PathLike) else image for image in images]
        self.names = list(names)
        if not self.names:
            self.names = [_default_name(image, index) for index, image in enumerate(self.images)]
        self.size = size
        self.served = served
        self.preprocessing = preprocessing
        if preprocessing.found or not served:
            self.preprocessing = preprocessing.for_images(self.images, "this site")
        contents = [_content_key(image, name) for image, name in zip(self.images, self.names)]
        self.order = stream_order(contents, seed)
        self.problems: dict[int, str] = {}  # by index, why an image cannot be read
        self.facts: dict[int, Facts] = {}  # by index, of the images that have been read

    @property
    def readable(self) -> list[int]:
        """The indices of the readable images, in the stream's order. They are known after a whole pass."""
        return [index for index in self.order if index not in self.problems]

    def _read(self, source: Given) -> tuple[np.ndarray, Facts]:
        preprocessing = self.preprocessing
        loaded = images.load(source)
        needs_range = isinstance(loaded, Deep) and not loaded.scale
        if self.served and needs_range and not (preprocessing.intensity or preprocessing.found):
            raise images.UnreadableImage(
                "of more than 8 bits, and the site was fitted on none such; pass --intensity, or fit it again"
            )
        as_stored = images.shown(loaded, None, None if preprocessing.intensity else preprocessing.found_range)
        # --intensity overrules a DICOM's window, which `load` has applied.
        picture = preprocessing.picture(source) if preprocessing.intensity else as_stored
        facts = Facts(
            _pixel_id(loaded, as_stored),
            _is_noise(picture),
            _span(loaded, preprocessing),
            images.patient_and_study(source),
        )
        return preprocessing.square(picture, self.size), facts

    def batches(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the readable images as (B, H, W, 3) uint8, and note the others in `problems`."""
        shuffled = [self.images[index] for index in self.order]
        decoded_images = in_threads(self._read, shuffled, self.size)
        batch = []
        for index, decoded in zip(self.order, progress(decoded_images, "images", len(self.order))):
            if isinstance(decoded, str):
                self.problems[index] = decoded
            else:
                pixels, self.facts[index] = decoded
                batch.append(pixels)
            is_last = index == self.order[-1]
            if batch and (len(batch) == batch_size or is_last):
                yield torch.from_numpy(np.stack(batch))
                batch = []
        if not self.readable:
            reasons = [f"{self.names[index]} is {reason}" for index, reason in self.problems.items()]
            raise UserError(f"no image can be read: {some(reasons, 2)}. Mend them, or convert them to PNG.")
