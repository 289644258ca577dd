"""Pixels of more than 8 bits: which values are black and white, and when that cannot be told."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from styledg.errors import UserError, some, warn

SIXTEEN_BITS = 65535
TWELVE_BITS = 4095  # up to here, an image read as 16 bits is almost black
FOURTEEN_BITS = 16383  # and up to here, dark


class Depth(NamedTuple):
    kind: str  # integer, float, or DICOM without a window
    low: float
    high: float

    @property
    def fits(self) -> bool:
        """Whether the reading without --intensity, which is 16 bits for integers and 0-255 for floats, can be right."""
        if self.kind == "float":
            return self.low >= 0 and 2 < self.high <= 255
        return self.kind == "integer" and self.low >= 0 and TWELVE_BITS < self.high <= SIXTEEN_BITS


def between(values: np.ndarray, low: float, high: float) -> Image.Image:
    scaled = (values.astype(np.float32) - low) * (255 / (high - low) if high > low else 0)
    return Image.fromarray(np.nan_to_num(scaled, nan=0).clip(0, 255).round().astype(np.uint8)).convert("RGB")


def shown(values: np.ndarray, intensity: str | None, kind: str | None = None) -> tuple[Image.Image, Depth | None]:
    """The picture, and its range if no `intensity` settles it. NaN is black."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if intensity is not None:
        return between(values, *((low, high) if intensity == "image" else map(float, intensity.split(",")))), None
    depth = Depth(kind or ("float" if values.dtype.kind == "f" else "integer"), low, high)
    if depth.kind == "float":
        return Image.fromarray(values).convert("RGB"), depth
    eight_bits = values >> 8 if values.ndim == 3 else values / 257 + 0.5  # colour as Pillow cuts it
    return Image.fromarray(eight_bits.clip(0, 255).astype(np.uint8)).convert("RGB"), depth


def review(depths: Mapping[str, Depth], where: str) -> None:
    """Stop if a set of images would reach the network black, white or blank. A few dark frames only get a warning."""
    fix = "--intensity image (each image's own range), or --intensity LOW,HIGH (the values that are black and white)"
    for kind in sorted({depth.kind for depth in depths.values()}):
        own = {path: depth for path, depth in depths.items() if depth.kind == kind and (depth.low or depth.high)}
        if not own:
            continue
        whole = Depth(kind, min(depth.low for depth in own.values()), max(depth.high for depth in own.values()))
        unfit = [path for path, depth in own.items() if not depth.fits]
        found = f"{len(own)} images in {where} have {kind} pixels from {whole.low:g} to {whole.high:g}"
        if not whole.fits or 2 * len(unfit) > len(own):
            raise UserError(f"{found} ({some(unfit, 2)}), which does not say what is black and white.\nPass {fix}.")
        assumed = 255 if kind == "float" else SIXTEEN_BITS
        if unfit or kind == "float" or whole.high <= FOURTEEN_BITS:
            dark = f", so {len(unfit)} are almost black ({some(unfit, 2)})" if unfit else ""
            warn(f"{found}, and are read as 0 to {assumed}{dark}; for another reading pass {fix}")


def _first(value: Any) -> float:
    """A file may offer several windows."""
    return float(np.ravel(value)[0])


def decode_dicom(path: Path, intensity: str | None) -> tuple[Image.Image, Depth | None]:
    """`intensity` is in rescaled units, such as Hounsfield's, and beats the file's window."""
    import pydicom
    from pydicom import pixels

    file = pydicom.dcmread(path)
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"a stack of {frames} frames; save each frame as a file")
    if file.get("Rows", 0) * file.get("Columns", 0) > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError(f"over Pillow's limit of {Image.MAX_IMAGE_PIXELS} pixels; shrink it")
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)[..., :3]
        return between(values, 0, np.iinfo(values.dtype).max), None
    if values.ndim == 3:
        return between(values, 0, 2**file.BitsStored - 1), None
    image, depth = _grey(file, values, pixels.apply_modality_lut(values, file), intensity)
    return ImageOps.invert(image) if file.PhotometricInterpretation == "MONOCHROME1" else image, depth


def _grey(file: Any, stored: np.ndarray, values: np.ndarray, intensity: str | None) -> tuple[Image.Image, Depth | None]:
    from pydicom import pixels

    if intensity is None or stored.dtype == np.uint8:
        if file.get("WindowWidth") and file.get("WindowCenter") is not None:  # PS3.3, C.11.2.1.2
            centre, width = _first(file.WindowCenter), _first(file.WindowWidth)
            if (function := file.get("VOILUTFunction")) == "SIGMOID":
                return between(np.tanh(2 * (values - centre) / width), -1, 1), None
            top = centre + width / 2 - (function != "LINEAR_EXACT")
            return between(values, centre - width / 2, top), None
        if file.get("VOILUTSequence"):
            bits = file.VOILUTSequence[0].LUTDescriptor[2]
            return between(pixels.apply_voi(values.round().astype(int), file), 0, 2**bits - 1), None
        if stored.dtype == np.uint8:
            return between(stored, 0, 2**file.BitsStored - 1), None
    return shown(values, intensity, "windowless DICOM")
