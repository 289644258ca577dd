"""Reading the picture in a DICOM file. This needs the optional pydicom."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from styledg.data.deep_pixels import Deep, refuse_if_too_large, to_8_bits


def read(path: Path, windowed: bool) -> Image.Image | Deep:
    """Return grey values in rescaled units, such as Hounsfield's, and colours as an image.

    The file's first window is applied if `windowed` is set, and always to 8-bit values.
    """
    import pydicom
    from pydicom import pixels

    file = pydicom.dcmread(path, force=True)
    _check_readable(file)
    _lift_enhanced_tags(file)
    stored = file.pixel_array
    full_scale = 2 ** file.get("BitsStored", 32) - 1
    if file.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, file)[..., :3]
        full_scale = np.iinfo(stored.dtype).max
    if stored.ndim == 3:
        image = to_8_bits(stored, 0, full_scale)
        image.info["icc_profile"] = file.get("ICCProfile")
        return image

    values = pixels.apply_modality_lut(stored, file)
    inverted = file.PhotometricInterpretation == "MONOCHROME1"
    has_8_bits = full_scale <= 255
    if _has_window(file) and (windowed or has_8_bits):
        return _through_window(values, file, inverted)
    if has_8_bits and stored.dtype.kind == "u":
        return Deep(stored, inverted).shown(f"0,{full_scale}")
    if np.array_equal(values, values.round()):  # Rescaling gives floats, even where all of them are whole.
        values = values.astype(np.int64)
    return Deep(values, inverted)


def _check_readable(file: Any) -> None:
    """Refuse stacks, huge images, and compressions that have no decoder here."""
    import pydicom
    from pydicom import pixels

    frames = int(file.get("NumberOfFrames") or 1)
    if frames > 1:
        raise ValueError(f"a stack of {frames} frames; save each frame as a file")
    rows = file.get("Rows") or 0
    columns = file.get("Columns") or 0
    refuse_if_too_large(rows * columns)
    # A file that names no transfer syntax is given DICOM's default.
    syntax = file.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
    if not pixels.get_decoder(syntax).is_available:
        raise ValueError(f"{syntax.name[:40]} needs decoders; run: pip install 'pylibjpeg[libjpeg,openjpeg]'")


def _lift_enhanced_tags(file: Any) -> None:
    """Copy the rescaling and the window from where Enhanced DICOM keeps them to the top level."""
    shared_groups = file.get("SharedFunctionalGroupsSequence", [])
    first_frame_groups = file.get("PerFrameFunctionalGroupsSequence", [])[:1]
    for group in [*shared_groups, *first_frame_groups]:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            sequence = group.get(name)
            if sequence:
                file.update(sequence[0])


def _has_window(file: Any) -> bool:
    if file.get("VOILUTSequence"):
        return True
    return bool(file.get("WindowWidth")) and file.get("WindowCenter") is not None


def _through_window(values: np.ndarray, file: Any, inverted: bool) -> Image.Image:
    from pydicom import pixels

    if file.get("VOILUTSequence"):  # A look-up table takes whole numbers.
        values = values.round().astype(int)
    # What the window makes of two extreme values gives the range of its output.
    ends = pixels.apply_voi_lut(np.array([-(2**31), 2**31]), file).tolist()
    windowed = Deep(pixels.apply_voi_lut(values, file), inverted)
    return windowed.shown(f"{min(ends)},{max(ends)}")
