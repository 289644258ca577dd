"""How a decoded image becomes the network's input: its range, its trim and its size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageOps

from styledg.data.decoding import deep_pixels
from styledg.data.decoding.deep_pixels import Deep
from styledg.data.decoding.images import Given, UnreadableImage, decode, load
from styledg.runtime import migrate

Size = int | tuple[int, int]  # of the network's input: a square's side, or height and width
PAD_COLOUR = (128, 128, 128)
RANGE_OF_12_BITS = "0,4095"
RANGE_OF_16_BITS = "0,65535"


def _is_intensity(text: str | None) -> bool:
    if text is None or text == "image":
        return True
    number = r"(-?\d+\.?\d*(?:e[-+]?\d+)?)"
    ends = re.fullmatch(f"{number},{number}", text or "")
    return ends is not None and float(ends[1]) < float(ends[2])


Intensity = Annotated[str | None, _is_intensity, "image, or LOW,HIGH with LOW below HIGH, such as 0,4095"]


def _is_trim(text: str | None) -> bool:
    share = r"(0|0?\.[0-3]\d*|0?\.40*)"
    return text in (None, "ask", "auto") or re.fullmatch(",".join([share] * 4), text or "") is not None


Trim = Annotated[
    str | None, _is_trim, "ask, auto, none, or the shares LEFT,TOP,RIGHT,BOTTOM up to 0.4, such as 0,0.2,0,0"
]


def sides(size: Size) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else size


def size_of(settings: Mapping[str, Any]) -> Size:
    if settings.get("width"):
        return settings["image_size"], settings["width"]
    return settings["image_size"]


def _deep_images(sources: Sequence[Given]) -> Iterator[Deep]:
    for source in sources:
        try:
            image = load(source, only_deep=True)
        except UnreadableImage:
            continue
        if isinstance(image, Deep) and image.scale is None:
            yield image


def _needs_16_bits(value_range: str) -> bool:
    return deep_pixels.holds(RANGE_OF_16_BITS, value_range) and not deep_pixels.holds(RANGE_OF_12_BITS, value_range)


def _trimmed(image: Image.Image, trim: str) -> Image.Image:
    left, top, right, bottom = (int(float(share) * side) for share, side in zip(trim.split(","), image.size * 2))
    return image.crop((left, top, image.width - right, image.height - bottom))


def _padded(image: Image.Image, width: int, height: int, resampling: int) -> Image.Image:
    """Scale the image to fit the frame, and centre it on grey."""
    scale = min(width / image.width, height / image.height)
    scaled_width = max(1, round(image.width * scale))
    scaled_height = max(1, round(image.height * scale))
    scaled = image.resize((scaled_width, scaled_height), resampling)
    left = (width - scaled_width) // 2
    top = (height - scaled_height) // 2
    canvas = Image.new("RGB", (width, height), PAD_COLOUR)
    canvas.paste(scaled, (left, top))
    return canvas


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes the network's square of pixels. It is saved with the model."""

    intensity: str | None = None  # for deep pixels: image, or LOW,HIGH
    resize: str = "stretch"  # or pad, or crop
    found: str | None = None  # LOW,HIGH as the data show it, for deep pixels that nothing else settles
    trim: str | None = None  # LEFT,TOP,RIGHT,BOTTOM: the shares of the image that are cut off before resizing
    crop_share: float | None = None  # timm's crop_pct: resize beyond the size, and keep this share of the centre
    interpolation: str = "bilinear"

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Preprocessing":
        return Preprocessing(
            intensity=settings.get("intensity"),
            resize=settings.get("resize", "stretch"),
            found=migrate.found_range(dict(settings)),
            trim=settings.get("trim"),
            crop_share=settings.get("crop_share"),
            interpolation=settings.get("interpolation", "bilinear"),
        )

    @property
    def found_range(self) -> str | None:
        return None if self.found == migrate.WHOLE_RANGE else self.found

    def for_images(self, images: Sequence[Given], where: str) -> "Preprocessing":
        """Return a copy with the range of the images' deep pixels, if that is still open."""
        if self.intensity or self.found not in (None, migrate.WHOLE_RANGE):
            return self
        value_range = deep_pixels.common_range(_deep_images(images), where)
        if self.found == migrate.WHOLE_RANGE and value_range and _needs_16_bits(value_range):
            value_range = RANGE_OF_16_BITS
        return replace(self, found=value_range)

    def picture(self, source: Given) -> Image.Image:
        """Decode an image at its full size."""
        return decode(source, self.intensity, self.found_range)

    def square(self, image: Image.Image, size: Size) -> np.ndarray:
        """Resize to (height, width, 3) uint8. Training, evaluation and prediction share this one preprocessing."""
        height, width = sides(size)
        if self.trim:
            image = _trimmed(image, self.trim)
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_share:
            resized = self._centre_of_larger(image, width, height, resampling)
        elif self.resize == "crop":
            resized = ImageOps.fit(image, (width, height), resampling)
        elif self.resize == "pad":
            resized = _padded(image, width, height, resampling)
        else:
            resized = image.resize((width, height), resampling)
        return np.asarray(resized)

    def _centre_of_larger(self, image: Image.Image, width: int, height: int, resampling: int) -> Image.Image:
        """With the roundings of timm's and torchvision's transforms, so that a model gets the pixels that it knows."""
        assert self.crop_share
        larger = int(width / self.crop_share), int(height / self.crop_share)
        if self.resize == "pad":
            resized = _padded(image, *larger, resampling)
        elif self.resize == "stretch":
            resized = image.resize(larger, resampling)
        elif image.width * larger[1] <= image.height * larger[0]:
            resized = image.resize((larger[0], larger[0] * image.height // image.width), resampling)
        else:
            resized = image.resize((larger[1] * image.width // image.height, larger[1]), resampling)
        left = round((resized.width - width) / 2)
        top = round((resized.height - height) / 2)
        return resized.crop((left, top, left + width, top + height))
