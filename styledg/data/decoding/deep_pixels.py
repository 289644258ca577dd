"""Pixels of more than 8 bits, from DICOM, TIFF and PNG, and which of their values are black and white.

A range is written as LOW,HIGH. LOW is shown as black, and HIGH as white.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from styledg.runtime.errors import UserError

OUTLIERS = 0.001  # This share of an image's pixels, at either end, has no say in its range.
ODD_IMAGES = 0.02  # This share of a site's images, at either end, has no say in the site's range.
NARROW = 8  # Values that span at most 1/NARROW of their full scale lie on an offset, as temperatures do.
DARK = 16  # If half of the images stay within the lowest 1/DARK of the range, the files are of two kinds.
UNIT_RANGE = "0,1"
OVERSHOOT = 2.0  # An array of floats up to this value is meant from 0 to 1, since resampling can overshoot.
CLEAR_CUT = 0.5  # In an alpha channel, at least this share of the pixels is wholly opaque or wholly transparent.


class Deep(NamedTuple):
    """An image's values before they are brought to 8 bits."""

    values: np.ndarray  # (H, W) or (H, W, 3)
    inverted: bool = False  # whether the lowest value is white
    alpha: np.ndarray | None = None  # uint8
    padding: np.ndarray | None = None  # (H, W) bool: where the file says that nothing was measured
    scale: str | None = None  # the range that an array's values imply; such an image has no say in a site's range
    profile: bytes | None = None  # the file's ICC profile

    def ends(self) -> tuple[float, float]:
        """Return the lowest and the highest value, apart from outliers."""
        measured = self.values if self.padding is None else self.values[~self.padding]
        finite = measured[np.isfinite(measured)]
        if finite.size == 0:
            return 0.0, 0.0
        outlier_share: float = 0
        if finite.size > 9:
            outlier_share = math.ceil(OUTLIERS * finite.size) / finite.size
        low, high = np.quantile(finite, [outlier_share, 1 - outlier_share], method="nearest")
        return float(low), float(high)

    def range_at(self, site_range: str | None) -> str | None:
        """An array from 0 to 1 keeps that scale, unless the site's own values lie there too."""
        if self.scale == UNIT_RANGE and site_range and not holds("-2,2", site_range):
            return self.scale
        return site_range or self.scale

    def shown(self, intensity: str | None) -> Image.Image:
        """Bring the values to 8 bits, with NaN and padding as black.

        `intensity` is a range, or "image" for this image's ends, or None to treat it as a site of one image.
        """
        if intensity == "image":
            low, high = self.ends()
        elif intensity:
            low, high = parse_range(intensity)
        else:
            low, high = parse_range(common_range([self], "") or "")
        image = to_8_bits(self.values, low, high)
        if self.inverted:
            image = ImageOps.invert(image)
        if self.padding is not None:
            image.paste((0, 0, 0), mask=Image.fromarray(self.padding))
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        image.info["icc_profile"] = self.profile
        return image


def parse_range(text: str) -> tuple[float, float]:
    low, high = text.split(",")
    return float(low), float(high)


def holds(outer: str, inner: str) -> bool:
    """Whether the range `inner` lies within the range `outer`."""
    outer_low, outer_high = parse_range(outer)
    inner_low, inner_high = parse_range(inner)
    return outer_low <= inner_low and inner_high <= outer_high


def to_8_bits(values: np.ndarray, low: float, high: float) -> Image.Image:
    """Return an RGB image in which `low` is black and `high` is white."""
    scale = 255 / (high - low) if high > low else 0
    scaled = (values.astype(np.float32) - low) * scale
    pixels = np.nan_to_num(scaled, nan=0).clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")


def refuse_if_too_large(pixel_count: int) -> None:
    if pixel_count > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise Image.DecompressionBombError


def _full_scale(high: float, has_floats: bool) -> int | None:
    """Guess the largest value that the format allows: whole bits for integers, and 1 or 255 for floats."""
    if not has_floats:
        return 2 ** int(high).bit_length() - 1
    for full_scale in (1, 255):
        if full_scale / 4 < high <= full_scale:
            return full_scale
    return None


def _half_are_dark(lows: np.ndarray, highs: np.ndarray, low: float, high: float) -> bool:
    """Whether half of the images would be nearly black in the range. Images of one flat value are not counted."""
    has_contrast = highs > lows
    is_dark = highs - low < (high - low) / DARK
    return bool(is_dark[has_contrast].sum() >= max(1, has_contrast.sum() / 2))


def common_range(images: Iterable[Deep], where: str) -> str | None:
    """Return the range for a whole site. It spans whole bits where nothing is negative, so a dim site stays dim."""
    ends = []
    has_floats = False
    for image in images:
        ends.append(image.ends())
        if image.values.dtype.kind == "f":
            has_floats = True
    if not ends:
        return None
    lows, highs = np.array(ends).T
    low = float(np.quantile(lows, ODD_IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - ODD_IMAGES, method="higher"))
    if _half_are_dark(lows, highs, low, high):
        raise UserError(
            f"the images in {where} do not share one range: half reach {np.median(highs):g}, and some {high:g}.\n"
            f"If that is so, pass --intensity {min(low, 0):g},{high:g}; if they are of two kinds, --intensity image."
        )
    full_scale = _full_scale(high, has_floats)
    if low >= 0 and full_scale is not None and high - low > full_scale / NARROW:
        low = 0
        high = full_scale
    if high <= low:
        high = low + 1
    return f"{low:.10g},{high:.10g}"


def is_alpha(channel: np.ndarray, colours: np.ndarray) -> bool:
    """Whether a last channel is the opacity. Libraries tag any fourth channel so, even one that a microscope measured.

    A real alpha channel is mostly opaque or transparent, and hides nothing but one flat colour.
    """
    transparent = channel == 0
    opaque = channel == channel.max()
    if opaque.all() or (opaque | transparent).mean() < CLEAR_CUT:
        return False
    hidden = colours[transparent]
    return len(hidden) == 0 or bool((hidden == hidden[0]).all())


def implied_scale(values: np.ndarray) -> str | None:
    """The range of an array of floats or of wide integers, if its values are those of an ordinary picture."""
    if values.dtype.kind != "f" and values.dtype.itemsize <= 2:
        return None
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if low < 0 or high > 255:
        return None
    return UNIT_RANGE if values.dtype.kind == "f" and high <= OVERSHOOT else "0,255"


def from_channels(values: np.ndarray, inverted: bool = False, alpha: bool = True) -> Deep:
    """Take grey or colour values. Either may have one more channel, which is the opacity if `alpha` is set."""
    height, width = values.shape[:2]
    values = values.reshape(height, width, -1)
    channels = values.shape[2]
    colours = values[..., :3] if channels > 2 else values[..., 0]
    if not alpha or channels not in (2, 4) or not is_alpha(values[..., -1], colours):
        return Deep(colours, inverted)
    last_channel = values[..., -1]
    opaque = max(float(last_channel.max()), 1)
    opacity = np.asarray(to_8_bits(last_channel, 0, opaque))[..., 0]
    return Deep(colours, inverted, opacity)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo a file's orientation, which is numbered from 1 to 8 as in EXIF."""
    if orientation > 4:
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values


def from_tiff(page: Any) -> Deep:
    """Read a page of tifffile's."""
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
        raise ValueError(f"deep {kinds(page.photometric).name} colours are not read; save it as RGB")
    has_alpha = any(page.extrasamples)
    values = page.asarray()
    if page.axes.startswith("S"):  # The channels come first.
        values = np.moveaxis(values, 0, -1)
    values = upright(values, page.tags.valueof("Orientation", 1))
    image = from_channels(values, inverted=page.photometric == kinds.MINISWHITE, alpha=has_alpha)
    image = image._replace(profile=page.tags.valueof("InterColorProfile"))
    if "GDAL_NODATA" in page.tags:
        no_data = image.values == image.values.dtype.type(page.nodata)
        return image._replace(padding=no_data if no_data.ndim == 2 else no_data.all(2))
    return image
