"""Image files: finding them, and decoding them as a viewer shows them."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from styledg import deep
from styledg.deep import Depth
from styledg.errors import first_line, some

# Those that need an extra count as images without it, so that they are reported as unreadable, with the fix.
DICOM_SUFFIXES, HEIF_SUFFIXES = {"dcm", "dicom"}, {"heic", "heif"}
SUFFIXES = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm", "avif"}
SUFFIXES |= DICOM_SUFFIXES | HEIF_SUFFIXES
NOTES = {"txt", "md", "csv", "tsv", "json", "xml", "yaml", "yml", "ini", "db", "log", "html", "xlsx", "py", "ipynb"}
PAD_COLOUR = (128, 128, 128)
LFS_POINTER = b"version https://git-lfs"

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


def describe_suffixes(paths: Iterable[Path]) -> str:
    counts = Counter(suffix_of(path.name) for path in paths)
    return some(
        [f"{n} .{suffix} files" if suffix else f"{n} files without a suffix" for suffix, n in counts.most_common()]
    )


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and entry.is_dir())


def _files_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and not entry.is_dir())


def _folders_below(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, but not in circles."""
    if folder.resolve() not in above:
        yield folder
        for child in subfolders(folder):
            yield from _folders_below(child, above | {folder.resolve()})


def images_in(folder: Path) -> list[Path]:
    """A DICOM file gives way to a picture of its name beside it, which is its export."""
    images = [path for path in _files_in(folder) if is_image(path.name)]
    exports = {path.stem for path in images if suffix_of(path.name) not in DICOM_SUFFIXES}
    return [
        path for path in images if suffix_of(path.name) not in DICOM_SUFFIXES or not {path.stem, path.name} & exports
    ]


def images_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth."""
    for below in _folders_below(folder, above):
        yield from images_in(below)


def others_below(folder: Path) -> Iterator[Path]:
    """The files that are passed over, but for notes and tables, which nobody takes for images."""
    for below in _folders_below(folder, frozenset()):
        images = set(images_in(below))
        yield from (path for path in _files_in(below) if path not in images and suffix_of(path.name) not in NOTES)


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


def _is_dicom(path: Path) -> bool:
    with suppress(OSError):  # Pillow then reports it
        return _start_of(path)[128:] == b"DICM"
    return False


def _why_unknown(path: Path) -> str:
    if _start_of(path).startswith(LFS_POINTER):
        return "a Git LFS pointer, not the image; run: git lfs pull"
    if suffix_of(path.name) in HEIF_SUFFIXES and "pillow_heif" not in extras():
        return "HEIF needs an extra; run: pip install pillow-heif"
    return "not an image that Pillow knows"


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    extras()
    try:
        with Image.open(path) as file:
            if file.width * file.height > (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow only warns up to twice that
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError:
        raise UnreadableImage(f"refused: over Pillow's limit of {Image.MAX_IMAGE_PIXELS} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"unreadable: {_why_unknown(path)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(f"unreadable: {first_line(error)}") from None


def pixel_count(path: Path) -> int:
    with suppress(UnreadableImage), open_image(path) as file:
        return file.width * file.height
    return 0


def _refuse_stack(file: Any) -> None:
    """A TIFF's smaller pages are previews. The frames of a GIF or of a phone's JPEG are no stack either."""
    if file.format == "TIFF" and file.n_frames > 1:
        sizes = [page.size for page in ImageSequence.Iterator(file)]
        file.seek(0)
        if sum(width * height >= file.width * file.height for width, height in sizes) > 1:
            raise UnreadableImage(f"refused: a stack of {len(sizes)} pages; save each page, or a projection, as a file")


def _deep_layout(file: Any) -> str | None:
    """Pillow's name for the bytes of 16-bit colour, if the file has that."""
    arguments = file.tile[0][3] if file.format in ("PNG", "TIFF") and file.tile else ""
    raw = arguments if isinstance(arguments, str) else arguments[0]
    return raw if re.fullmatch(r"RGB;16[BLN]", raw) else None


def _deep_colour(path: Path, file: Any) -> np.ndarray | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it gives the low ones."""
    if not (raw := _deep_layout(file)):
        return None
    arguments = file.tile[0][3]
    other = "RGB;16L" if raw.endswith("B") else "RGB;16B"
    with open_image(path) as again:
        swapped: Any = other if isinstance(arguments, str) else (other, *arguments[1:])
        tiles = [(tile, (*tile[:3], swapped)) for tile in file.tile]  # named tuples from Pillow 11 on
        setattr(again, "tile", [getattr(tile, "_make", tuple)(cells) for tile, cells in tiles])  # noqa: B010
        high, low = (np.asarray(ImageOps.exif_transpose(image), np.uint16) for image in (file, again))
    return high << 8 | low


def decode(path: Path, intensity: str | None = None) -> tuple[Image.Image, Depth | None]:
    """The image in RGB, and its range if it has deep pixels and nothing says how to show them."""
    if _is_dicom(path):
        if "pydicom" not in extras():
            raise UnreadableImage("unreadable: DICOM needs an extra; run: pip install pydicom")
        try:
            return deep.decode_dicom(path, intensity)
        except Exception as error:  # pydicom and its plug-ins raise many kinds
            raise UnreadableImage(f"unreadable: {first_line(error)}") from None
    with open_image(path) as file:
        _refuse_stack(file)
        if (colour := _deep_colour(path, file)) is not None:
            return deep.shown(colour, intensity)
        return as_shown(file, intensity)


def as_shown(image: Image.Image, intensity: str | None) -> tuple[Image.Image, Depth | None]:
    """`decode` for an open image, which it turns upright in place."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return deep.shown(np.asarray(image), intensity)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB"), None


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def size_of(settings: Mapping[str, Any]) -> Size:
    return (settings["image_size"], settings["width"]) if settings.get("width") else settings["image_size"]


@dataclass(frozen=True)
class Reading:
    """How a file becomes the network's square of pixels. It is saved with the model."""

    intensity: str | None = None  # for deep pixels: image, or LOW,HIGH
    resize: str = "stretch"  # or pad, or crop

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Reading":
        return Reading(**{name: settings[name] for name in ("intensity", "resize") if name in settings})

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
