"""Pixels of more than 8 bits, from DICOM, TIFF and PNG, and which of their values are black and white."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from styledg.runtime.errors import UserError

OUTLIERS = 0.001  # of an image's pixels at either end, which have no say in a range
ODD_IMAGES = 0.02  # of a site's, likewise
NARROW = 8  # values that span no such part of their bits lie on an offset, as temperatures do
DARK = 16  # if half of the images reach no such part of the range, the files are of two kinds


class Deep(NamedTuple):
    values: np.ndarray  # (H, W) or (H, W, 3)
    inverted: bool = False  # the lowest value is white
    alpha: np.ndarray | None = None  # uint8

    def ends(self) -> tuple[float, float]:
        finite = self.values[np.isfinite(self.values)]
        spared = math.ceil(OUTLIERS * finite.size) / finite.size if finite.size > 9 else 0
        low, high = np.quantile(finite, [spared, 1 - spared], method="nearest") if finite.size else (0, 0)
        return float(low), float(high)

    def shown(self, intensity: str | None) -> Image.Image:
        """NaN is black."""
        ends = (
            self.ends()
            if intensity == "image"
            else map(float, (intensity or common_range([self], "") or "").split(","))
        )
        image = between(self.values, *ends)
        image = ImageOps.invert(image) if self.inverted else image
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image


def between(values: np.ndarray, low: float, high: float) -> Image.Image:
    scaled = (values.astype(np.float32) - low) * (255 / (high - low) if high > low else 0)
    return Image.fromarray(np.nan_to_num(scaled, nan=0).clip(0, 255).round().astype(np.uint8)).convert("RGB")


def common_range(images: Iterable[Deep], where: str) -> str | None:
    """LOW,HIGH for a whole site: whole bits where nothing is negative, since that keeps a dim site dim."""
    found = np.array([(*image.ends(), image.values.dtype.kind == "f") for image in images])
    if not len(found):
        return None
    lows, highs, floats = found.T
    low, high = np.quantile(lows, ODD_IMAGES, method="lower"), np.quantile(highs, 1 - ODD_IMAGES, method="higher")
    if (highs - low < (high - low) / DARK)[highs > lows].sum() >= max(1, (highs > lows).sum() / 2):
        raise UserError(
            f"the images in {where} do not share one range: half reach {np.median(highs):g}, and some {high:g}.\n"
            f"If that is so, pass --intensity {min(low, 0):g},{high:g}; if they are of two kinds, --intensity image."
        )
    fulls = (
        [full for full in (1, 255) if full / 4 < high <= full] if floats.any() else [2 ** int(high).bit_length() - 1]
    )
    low, high = (0, fulls[0]) if low >= 0 and fulls and high - low > fulls[0] / NARROW else (low, high)
    return f"{low:.10g},{high if high > low else low + 1:.10g}"


def holds(outer: str, inner: str) -> bool:
    (low, high), (own_low, own_high) = (map(float, text.split(",")) for text in (outer, inner))
    return low <= own_low and own_high <= high


def from_channels(values: np.ndarray, inverted: bool = False, alpha: bool = True) -> Deep:
    """Grey or colour, either of which may have one more channel."""
    values = values.reshape(*values.shape[:2], -1)
    colours, opacity = values[..., :3] if values.shape[2] > 2 else values[..., 0], None
    if alpha and values.shape[2] in (2, 4):
        opacity = np.asarray(between(values[..., -1], 0, max(float(values[..., -1].max()), 1)))[..., 0]
    return Deep(colours, inverted, opacity)


def from_tiff(page: Any) -> Deep:
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
        raise ValueError(f"deep {kinds(page.photometric).name} colours are not read; save it as RGB")
    if page.photometric != kinds.RGB and page.samplesperpixel > 1 + any(page.extrasamples):
        raise ValueError(f"a stack of {page.samplesperpixel} channels; save each, or an RGB picture, as a file")
    values = np.moveaxis(page.asarray(), 0, -1) if page.axes.startswith("S") else page.asarray()
    orientation = page.tags.valueof("Orientation", 1)
    values = values.swapaxes(0, 1) if orientation > 4 else values
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    return from_channels(values, page.photometric == kinds.MINISWHITE, any(page.extrasamples))


def from_dicom(path: Path, windowed: bool) -> Image.Image | Deep:
    """In rescaled units, such as Hounsfield's; if asked, and for 8 bits, through the file's first window."""
    import pydicom
    from pydicom import pixels

    file = pydicom.dcmread(path, force=True)
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"a stack of {frames} frames; save each frame as a file")
    if (file.get("Rows") or 0) * (file.get("Columns") or 0) > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise Image.DecompressionBombError
    syntax = file.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
    if not pixels.get_decoder(syntax).is_available:
        raise ValueError(f"{syntax.name[:40]} needs decoders; run: pip install 'pylibjpeg[libjpeg,openjpeg]'")
    for group in [
        *file.get("SharedFunctionalGroupsSequence", []),
        *file.get("PerFrameFunctionalGroupsSequence", [])[:1],
    ]:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):  # where Enhanced DICOM keeps them
            file.update((group.get(name) or [{}])[0])
    stored, full = file.pixel_array, 2 ** file.get("BitsStored", 32) - 1
    if file.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, file)[..., :3]
        full = np.iinfo(stored.dtype).max
    if stored.ndim == 3:
        (image := between(stored, 0, full)).info["icc_profile"] = file.get("ICCProfile")
        return image
    values, inverted = pixels.apply_modality_lut(stored, file), file.PhotometricInterpretation == "MONOCHROME1"
    window = file.get("VOILUTSequence") or (file.get("WindowWidth") and file.get("WindowCenter") is not None)
    if window and (windowed or full <= 255):
        values = values.round().astype(int) if file.get("VOILUTSequence") else values
        ends = pixels.apply_voi_lut(np.array([-(2**31), 2**31]), file).tolist()
        return Deep(pixels.apply_voi_lut(values, file), inverted).shown(f"{min(ends)},{max(ends)}")
    whole = values.astype(np.int64) if np.array_equal(values, values.round()) else values
    return (
        Deep(stored, inverted).shown(f"0,{full}") if full <= 255 and stored.dtype.kind == "u" else Deep(whole, inverted)
    )
