"""Image files: finding them, and decoding them as a viewer shows them."""

import io
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from styledg.data import deep_pixels
from styledg.data.deep_pixels import Deep
from styledg.runtime import migrate
from styledg.runtime.errors import first_line

# Those that need an extra count as images without it, so that they are reported as unreadable, with the fix.
DICOM_SUFFIXES, HEIF_SUFFIXES = {"dcm", "dicom", "ima"}, {"heic", "heif"}
SUFFIXES = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm", "avif"}
SUFFIXES |= DICOM_SUFFIXES | HEIF_SUFFIXES
PAD_COLOUR = (128, 128, 128)
LFS_POINTER = b"version https://git-lfs"

Given: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Size = int | tuple[int, int]  # of the network's input: a square's side, or height and width


def _is_intensity(text: str | None) -> bool:
    ends = re.fullmatch(r"(-?\d+\.?\d*(?:e[-+]?\d+)?),(-?\d+\.?\d*(?:e[-+]?\d+)?)", text or "")
    return text in (None, "image") or bool(ends and float(ends[1]) < float(ends[2]))


Intensity = Annotated[str | None, _is_intensity, "image, or LOW,HIGH with LOW below HIGH, such as 0,4095"]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def is_image(name: str) -> bool:
    return visible(name) and suffix_of(name) in SUFFIXES


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


@cache
def extras() -> tuple[str, ...]:
    """The optional decoders that are installed."""
    present = tuple(name for name in ("pydicom", "pillow_heif") if find_spec(name))
    if "pillow_heif" in present:
        import pillow_heif

        pillow_heif.register_heif_opener()
    return present


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def _why_unknown(path: Path) -> str:
    if _start_of(path).startswith(LFS_POINTER):
        return "a Git LFS pointer, not the image; run: git lfs pull"
    if suffix_of(path.name) in HEIF_SUFFIXES and "pillow_heif" not in extras():
        return "HEIF needs an extra; run: pip install pillow-heif"
    return "not an image that Pillow knows"


@contextmanager
def reasons(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(f"refused: over Pillow's limit of {Image.MAX_IMAGE_PIXELS} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"unreadable: {_why_unknown(path)}") from None
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # four libraries and their plug-ins raise many kinds
        raise UnreadableImage(f"unreadable: {first_line(error)}") from None


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    extras()
    with reasons(path), Image.open(path) as file:
        if file.width * file.height > (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow only warns up to twice that
            raise Image.DecompressionBombError
        yield file


def pixel_count(path: Path) -> int:
    with suppress(UnreadableImage), open_image(path) as file:
        return file.width * file.height
    return 0


def _deep_tiff(path: Path) -> Deep | None:
    """Smaller pages are previews."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        first: Any = file.pages[0]
        if (pages := sum(page.size >= first.size for page in file.pages)) > 1:
            raise UnreadableImage(f"refused: a stack of {pages} pages; save each page, or a projection, as a file")
        if first.imagewidth * first.imagelength > (Image.MAX_IMAGE_PIXELS or math.inf):
            raise Image.DecompressionBombError
        return deep_pixels.from_tiff(first) if np.max(first.bitspersample) > 8 else None


def _from_array(array: np.ndarray | Tensor) -> Image.Image | Deep:
    values = array.detach().cpu().numpy() if isinstance(array, Tensor) else array
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] > 4:
        values = np.moveaxis(values, 0, 2)
    if values.ndim not in (2, 3) or not values.size or values.shape[2:] > (4,):
        raise UnreadableImage(f"of shape {tuple(array.shape)}; pass (H, W), (H, W, C) or (C, H, W)")
    if values.dtype.kind == "f" and values.shape[2:] == (3,) and values.min() < 0:
        raise UnreadableImage("normalised already; pass its values from 0 to 1, or from 0 to 255")
    found = deep_pixels.from_channels(values.astype(np.uint8) * 255 if values.dtype == bool else values)
    return found.shown("0,255") if found.values.dtype == np.uint8 else found


def load(given: Given, windowed: bool = True, only_deep: bool = False) -> Image.Image | Deep:
    """Upright. With `only_deep`, an ordinary file is not decoded, and gives a blank."""
    if isinstance(given, np.ndarray | Tensor):
        return _from_array(given)
    if isinstance(given, Image.Image):
        upright: Any = ImageOps.exif_transpose(given)
        return Deep(np.asarray(upright)) if given.mode.startswith(("I", "F")) else upright
    with reasons(path := Path(given)):
        if (start := _start_of(path))[128:] == b"DICM" or suffix_of(path.name) in DICOM_SUFFIXES:
            if "pydicom" not in extras():
                raise UnreadableImage("unreadable: DICOM needs an extra; run: pip install pydicom 'pylibjpeg[libjpeg]'")
            return deep_pixels.from_dicom(path, windowed)
        if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") and (found := _deep_tiff(path)):
            return found
        with open_image(path) as file:
            if file.format == "PNG" and start[24] == 16 and start[25]:  # Pillow cuts all but grey to 8 bits
                import imagecodecs

                return deep_pixels.from_channels(imagecodecs.png_decode(path.read_bytes()))
            return Image.new("L", (1, 1)) if only_deep and not file.mode.startswith(("I", "F")) else load(file)


def decode(given: Given, intensity: str | None = None, found: str | None = None) -> Image.Image:
    """In sRGB, over white."""
    image = own.shown(intensity or found) if isinstance(own := load(given, intensity is None), Deep) else own
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    with suppress(ImageCms.PyCMSError):  # viewers pass over a profile that is broken, or for other channels
        tagged = image if image.mode in ("L", "CMYK") else image.convert("RGB")
        image = (profile and ImageCms.applyTransform(tagged, _to_srgb(profile, tagged.mode))) or image
    return image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    exact = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE  # its short cut is coarse in dark greys
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=exact)


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def size_of(settings: Mapping[str, Any]) -> Size:
    return (settings["image_size"], settings["width"]) if settings.get("width") else settings["image_size"]


@dataclass(frozen=True)
class Reading:
    """How a file becomes the network's square of pixels. It is saved with the model."""

    intensity: str | None = None  # for deep pixels: image, or LOW,HIGH
    resize: str = "stretch"  # or pad, or crop
    found: str | None = None  # LOW,HIGH as the data show it, for deep pixels that nothing else settles

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Reading":
        return Reading(
            settings.get("intensity"), settings.get("resize", "stretch"), migrate.found_range(dict(settings))
        )

    def for_images(self, images: Sequence[Given], where: str) -> "Reading":
        """With the range of their deep pixels, if that is still open."""

        def deep_ones() -> Iterator[Deep]:
            for image in images:
                with suppress(UnreadableImage):
                    yield from [own] if isinstance(own := load(image, only_deep=True), Deep) else []

        if self.intensity or self.found not in (None, migrate.WHOLE_RANGE):
            return self
        found = deep_pixels.common_range(deep_ones(), where)
        whole = self.found and found and deep_pixels.holds("0,65535", found) and not deep_pixels.holds("0,4095", found)
        return replace(self, found="0,65535" if whole else found)

    def picture(self, given: Given) -> Image.Image:
        return decode(given, self.intensity, None if self.found == migrate.WHOLE_RANGE else self.found)

    def square(self, image: Image.Image, size: Size) -> np.ndarray:
        """(height, width, 3) uint8: the one preprocessing that training, evaluation and prediction share."""
        smooth, frame = Image.Resampling.BILINEAR, sides(size)[::-1]
        if self.resize == "crop":
            return np.asarray(ImageOps.fit(image, frame, smooth))
        if self.resize == "pad":
            scale = min(room / side for room, side in zip(frame, image.size))
            width, height = (max(1, round(side * scale)) for side in image.size)
            canvas = Image.new("RGB", frame, PAD_COLOUR)
            canvas.paste(image.resize((width, height), smooth), ((frame[0] - width) // 2, (frame[1] - height) // 2))
            return np.asarray(canvas)
        return np.asarray(image.resize(frame, smooth))
