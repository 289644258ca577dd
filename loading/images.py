"""Image files: finding them, and decoding them as a viewer shows them."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from plumbing.errors import first_line

# HEIC counts as an image so that it is reported as unreadable, not passed over like a text file.
SUFFIXES = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm", "avif", "heic"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def is_image(name: str) -> bool:
    return visible(name) and "." in name and name.rpartition(".")[2].lower() in SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and entry.is_dir())


def images_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if is_image(entry.name) and not entry.is_dir())


def images_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth. Links are followed, but not in circles."""
    if folder.resolve() not in above:
        yield from images_in(folder)
        for child in subfolders(folder):
            yield from images_below(child, above | {folder.resolve()})


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            if file.width * file.height > (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow only warns up to twice that
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError:
        raise UnreadableImage(f"refused: over Pillow's limit of {Image.MAX_IMAGE_PIXELS} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("unreadable: not an image that Pillow knows") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(f"unreadable: {first_line(error)}") from None


def open_rgb(path: Path) -> Image.Image:
    with open_image(path) as file:
        image = ImageOps.exif_transpose(file) or file
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
            image = image.convert("I").point(lambda value: value / 257 + 0.5)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def read_square(path: Path, size: int) -> np.ndarray:
    """(size, size, 3) uint8: the one preprocessing that training, evaluation and prediction share."""
    return np.asarray(open_rgb(path).resize((size, size), Image.Resampling.BILINEAR))
