"""A DICOM file as a viewer shows it, through pydicom."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from loading import deep_pixels
from loading.deep_pixels import Depth


def _first(value: Any) -> float:
    """A file may offer several windows."""
    return float(np.ravel(value)[0])


def decode(path: Path, intensity: str | None) -> tuple[Image.Image, Depth | None]:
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
        return deep_pixels.between(values, 0, np.iinfo(values.dtype).max), None
    if values.ndim == 3:
        return deep_pixels.between(values, 0, 2**file.BitsStored - 1), None
    image, depth = _grey(file, values, pixels.apply_modality_lut(values, file), intensity)
    return ImageOps.invert(image) if file.PhotometricInterpretation == "MONOCHROME1" else image, depth


def _grey(file: Any, stored: np.ndarray, values: np.ndarray, intensity: str | None) -> tuple[Image.Image, Depth | None]:
    from pydicom import pixels

    if intensity is None or stored.dtype == np.uint8:
        if file.get("WindowWidth") and file.get("WindowCenter") is not None:  # PS3.3, C.11.2.1.2
            centre, width = _first(file.WindowCenter), _first(file.WindowWidth)
            if (function := file.get("VOILUTFunction")) == "SIGMOID":
                return deep_pixels.between(np.tanh(2 * (values - centre) / width), -1, 1), None
            top = centre + width / 2 - (function != "LINEAR_EXACT")
            return deep_pixels.between(values, centre - width / 2, top), None
        if file.get("VOILUTSequence"):
            bits = file.VOILUTSequence[0].LUTDescriptor[2]
            return deep_pixels.between(pixels.apply_voi(values.round().astype(int), file), 0, 2**bits - 1), None
        if stored.dtype == np.uint8:
            return deep_pixels.between(stored, 0, 2**file.BitsStored - 1), None
    return deep_pixels.shown(values, intensity, "windowless DICOM")
