"""Image files: telling them by name, and decoding them as a viewer shows them."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from torch import Tensor

from styledg.data.decoding import deep_pixels, dicom
from styledg.data.decoding.deep_pixels import Deep
from styledg.runtime.errors import first_line

DICOM_SUFFIXES = {"dcm", "dicom", "ima"}
HEIF_SUFFIXES = {"heic", "heif"}
PILLOW_SUFFIXES = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm", "avif"}
# Files that need an extra count as images without it, so that they are reported as unreadable, with the fix.
SUFFIXES = PILLOW_SUFFIXES | DICOM_SUFFIXES | HEIF_SUFFIXES

HEADER_BYTES = 132  # DICOM's mark ends here, and those of the other formats come earlier.
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
LFS_POINTER = b"version https://git-lfs"


# An image as a caller may pass it.
Given: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor
Encoded: TypeAlias = Path | bytes  # a file, or its content


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these images.


class UnreadableImage(Exception):
    """The message is the reason, without the file's name."""


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def is_image(name: str) -> bool:
    return visible(name) and suffix_of(name) in SUFFIXES


def suffix_of(name: str) -> str:
    """Return the suffix in lower case, without its dot."""
    if "." not in name:
        return ""
    return name.rpartition(".")[2].lower()


@cache
def extras() -> tuple[str, ...]:
    """Name the optional decoders that are installed, and register the one for HEIF with Pillow."""
    installed = tuple(name for name in ("pydicom", "pillow_heif") if find_spec(name))
    if "pillow_heif" in installed:
        import pillow_heif

        pillow_heif.register_heif_opener()
    return installed


def _opened(source: Encoded) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _suffix(source: Encoded) -> str:
    return suffix_of(source.name) if isinstance(source, Path) else ""


def read_header(source: Encoded) -> bytes:
    """Return the first bytes of a file, which tell its format."""
    with _opened(source) as file:
        return file.read(HEADER_BYTES)


def has_dicom_mark(header: bytes) -> bool:
    return header[128:] == b"DICM"


def _is_dicom(source: Encoded) -> bool:
    return _suffix(source) in DICOM_SUFFIXES or has_dicom_mark(read_header(source))


def _why_unknown(source: Encoded) -> str:
    if read_header(source).startswith(LFS_POINTER):
        return "a Git LFS pointer, not the image; run: git lfs pull"
    if _suffix(source) in HEIF_SUFFIXES and "pillow_heif" not in extras():
        return "HEIF needs an extra; run: pip install pillow-heif"
    return "not an image that Pillow knows"


@contextmanager
def _errors_as_unreadable(source: Encoded) -> Iterator[None]:
    """Turn whatever a decoder raises into an UnreadableImage that gives the reason."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(f"refused: over Pillow's limit of {Image.MAX_IMAGE_PIXELS} pixels; shrink it") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"unreadable: {_why_unknown(source)}") from None
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # Four libraries and their plug-ins raise many kinds.
        raise UnreadableImage(f"unreadable: {first_line(error)}") from None


@contextmanager
def open_image(source: Encoded) -> Iterator[Image.Image]:
    """Open a file with Pillow. Any failure, also while it is open, becomes an UnreadableImage."""
    extras()  # This registers the HEIF decoder.
    # Given a name, Pillow would map an uncompressed TIFF into memory, and scramble it if it has to be turned.
    with _errors_as_unreadable(source), _opened(source) as content, Image.open(content) as file:
        deep_pixels.refuse_if_too_large(file.width * file.height)  # Pillow only warns, up to twice its limit.
        yield file


def pixel_count(path: Path) -> int:
    """Return the number of pixels without decoding them, or 0 if Pillow cannot open the file."""
    try:
        with open_image(path) as file:
            return file.width * file.height
    except UnreadableImage:
        return 0


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_png_with_channels(file: Image.Image, header: bytes) -> bool:
    """Whether it is a 16-bit PNG that is not plain grey. Pillow would cut it to 8 bits."""
    if file.format != "PNG":
        return False
    bit_depth = header[24]
    colour_type = header[25]
    return bit_depth == 16 and colour_type != 0


def _refuse_other_pictures(file: Any) -> None:
    """Refuse a TIFF whose first page, as Pillow would show it, is not all of its picture."""
    import tifffile

    first = file.pages[0]
    pages = sum(page.size >= first.size for page in file.pages) * first.imagedepth  # Smaller pages are previews.
    if file.is_imagej or file.is_shaped:  # They may describe only the first of their frames.
        pages = max(pages, file.series[0].size // first.size)
    if pages > 1:
        raise UnreadableImage(f"refused: a stack of {pages} pages; save each page, or a projection, as a file")
    if any(page.size > first.size for page in first.pages or ()):
        raise UnreadableImage("refused: its main image lies in a SubIFD behind a thumbnail; save it as a plain TIFF")
    is_grey = first.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
    if is_grey and first.samplesperpixel > (2 if any(first.extrasamples) else 1):
        channels = first.samplesperpixel
        raise UnreadableImage(f"refused: a stack of {channels} channels; save each, or an RGB picture, as a file")


def _deep_tiff(source: Encoded) -> Deep | None:
    """Read a TIFF of signed values or of more than 8 bits, and return None for any other."""
    import tifffile

    with _opened(source) as content, tifffile.TiffFile(content) as file:
        first: Any = file.pages[0]
        _refuse_other_pictures(file)
        deep_pixels.refuse_if_too_large(first.imagewidth * first.imagelength)
        if np.max(first.bitspersample) > 8 or first.sampleformat == tifffile.SAMPLEFORMAT.INT:
            return deep_pixels.from_tiff(first)
        return None


def orientation_of(file: Image.Image) -> int:
    """From 1, which is upright, to 8."""
    return file.getexif().get(ExifTags.Base.Orientation) or 1


def _from_array(array: np.ndarray | Tensor) -> Image.Image | Deep:
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).numpy()  # NumPy has no bfloat16.
    values = array
    channels_come_first = values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] > 4
    if channels_come_first:
        values = np.moveaxis(values, 0, 2)
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or values.size == 0 or channels > 4:
        raise UnreadableImage(f"of shape {tuple(array.shape)}; pass (H, W), (H, W, C) or (C, H, W)")
    if values.dtype.kind == "f" and channels == 3 and values.min() < 0:
        raise UnreadableImage("normalised already; pass its values from 0 to 1, or from 0 to 255")
    if values.dtype == bool:
        values = values.astype(np.uint8) * 255
    image = deep_pixels.from_channels(values)
    if image.values.dtype == np.uint8:
        return image.shown("0,255")
    return image._replace(scale=deep_pixels.implied_scale(image.values))


def _from_pillow(image: Image.Image) -> Image.Image | Deep:
    upright: Any = ImageOps.exif_transpose(image)
    if _has_deep_mode(image):
        return Deep(np.asarray(upright))
    return upright


def _from_file(source: Encoded, windowed: bool, only_deep: bool) -> Image.Image | Deep:
    header = read_header(source)
    if _is_dicom(source):
        if "pydicom" not in extras():
            raise UnreadableImage("unreadable: DICOM needs an extra; run: pip install pydicom 'pylibjpeg[libjpeg]'")
        with _opened(source) as content:
            return dicom.read(content, windowed)
    if header.startswith(TIFF_MARKS):
        deep = _deep_tiff(source)
        if deep is not None:
            return deep
    with open_image(source) as file:
        if _is_deep_png_with_channels(file, header):
            import imagecodecs

            with _opened(source) as content:
                values = deep_pixels.upright(imagecodecs.png_decode(content.read()), orientation_of(file))
            return deep_pixels.from_channels(values)._replace(profile=file.info.get("icc_profile"))
        if only_deep and not _has_deep_mode(file):
            return Image.new("L", (1, 1))
        image = _from_pillow(file)
        if file.format == "TIFF" and isinstance(image, Image.Image) and image.mode in ("RGBA", "LA"):
            channels = np.asarray(image)
            if not deep_pixels.is_alpha(channels[..., -1], channels[..., :-1]):
                return image.convert(image.mode[:-1])
        return image


def load(source: Given, windowed: bool = True, only_deep: bool = False) -> Image.Image | Deep:
    """Return the image upright. With `only_deep`, an ordinary file is not decoded, and gives a blank."""
    if isinstance(source, np.ndarray | Tensor):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    if not isinstance(source, str | os.PathLike | bytes | bytearray):
        raise UnreadableImage(f"a {type(source).__name__}; pass a path, bytes, a PIL image, an array or a tensor")
    encoded = bytes(source) if isinstance(source, bytes | bytearray) else Path(source)
    with _errors_as_unreadable(encoded):
        return _from_file(encoded, windowed, only_deep)


def patient_and_study(source: Given) -> tuple[str, str]:
    """The ids in the tags of a DICOM file that has been read before. They are empty for any other image."""
    if not isinstance(source, Path | bytes) or not _is_dicom(source):
        return "", ""
    with _opened(source) as content:
        return dicom.patient_and_study(content)


def decode(source: Given, intensity: str | None = None, found_range: str | None = None) -> Image.Image:
    """Return the image in sRGB, over white. `intensity` overrules a DICOM's window, and `found_range` does not."""
    return shown(load(source, windowed=intensity is None), intensity, found_range)


def shown(image: Image.Image | Deep, intensity: str | None, found_range: str | None) -> Image.Image:
    """Bring what `load` gave to 8 bits of sRGB."""
    if isinstance(image, Deep):
        image = image.shown(intensity or image.range_at(found_range))
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if profile:
        image = _apply_profile(image, profile)
    return image.convert("RGB")


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert to sRGB. Like a viewer, pass over a profile that is broken, or that is for other channels."""
    with suppress(ImageCms.PyCMSError):
        tagged = image if image.mode in ("L", "CMYK") else image.convert("RGB")
        return ImageCms.applyTransform(tagged, _transform_to_srgb(profile, tagged.mode)) or image
    return image


@lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> Any:
    # The optimised transform is coarse in dark greys.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
