"""Reading the picture in a DICOM file. This needs the optional pydicom."""

from typing import IO, Any

import numpy as np
from PIL import Image

from styledg.data.decoding.deep_pixels import Deep, refuse_if_too_large, to_8_bits

IMAGE_TAGS = 0x0028  # the group of the tags that describe the pixels


def read(source: IO[bytes], windowed: bool) -> Image.Image | Deep:
    """Return grey values in rescaled units, such as Hounsfield's, and colours as an image.

    The file's first window is applied if `windowed` is set, and always to 8-bit values.
    """
    import pydicom
    from pydicom import pixels

    file = pydicom.dcmread(source, force=True)
    _check_readable(file)
    _lift_enhanced_tags(file)
    _drop_empty_tags(file)
    stored = file.pixel_array
    full_scale = 2 ** file.get("BitsStored", 32) - 1
    if file.PhotometricInterpretation == "PALETTE COLOR":
        palette = pixels.apply_color_lut(np.arange(min(full_scale, 2**16 - 1) + 1), file)
        stored = pixels.apply_color_lut(stored, file)[..., :3]
        full_scale = 255 if palette.max() <= 255 else 2**16 - 1  # Entries of 8 bits are often stored in 16.
    if stored.ndim == 3:
        image = to_8_bits(stored, 0, full_scale)
        image.info["icc_profile"] = file.get("ICCProfile")
        return image

    values = pixels.apply_modality_lut(stored, file)
    # A MONOCHROME1 file states its one inversion in both tags.
    inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    has_8_bits = full_scale <= 255
    padding = _padding(stored, file)
    if _has_window(file) and (windowed or has_8_bits):
        return _through_window(Deep(values, inverted, padding=padding), file)
    if has_8_bits and stored.dtype.kind == "u":
        low, high = _possible_ends(file)
        rises_evenly = "ModalityLUTSequence" not in file and file.get("RescaleSlope", 1) > 0
        if rises_evenly:
            return Deep(stored, inverted, padding=padding).shown(f"0,{full_scale}")
        return Deep(values, inverted, padding=padding).shown(f"{low},{high}")
    if np.array_equal(values, values.round()):  # Rescaling gives floats, even where all of them are whole.
        values = values.astype(np.int64)
    return Deep(values, inverted, padding=padding)


def _drop_empty_tags(file: Any) -> None:
    """An empty tag says nothing, so its default holds."""
    for element in file.group_dataset(IMAGE_TAGS):
        if element.is_empty:
            del file[element.tag]
    if "RescaleSlope" in file or "RescaleIntercept" in file:
        file.RescaleSlope = file.get("RescaleSlope", 1)
        file.RescaleIntercept = file.get("RescaleIntercept", 0)


def _padding(stored: np.ndarray, file: Any) -> np.ndarray | None:
    """Where the scanner has filled the frame around what it measured."""
    if not isinstance(file.get("PixelPaddingValue"), int):
        return None
    stated = [file.PixelPaddingValue, file.get("PixelPaddingRangeLimit", file.PixelPaddingValue)]
    ends = np.array(stated).astype(stored.dtype)  # Some files state a negative value as an unsigned one.
    return (stored >= ends.min()) & (stored <= ends.max())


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


def _possible_ends(file: Any) -> tuple[float, float]:
    """The lowest and the highest rescaled value that the stored bits allow."""
    from pydicom import pixels

    count = 2 ** min(file.get("BitsStored", 16), 16)
    first = -count // 2 if file.get("PixelRepresentation") else 0
    possible = pixels.apply_modality_lut(np.arange(first, first + count), file)
    return float(possible.min()), float(possible.max())


def _through_window(image: Deep, file: Any) -> Image.Image:
    from pydicom import pixels

    if file.get("VOILUTSequence"):
        table = _look_up_table(file)
        first_value = file.VOILUTSequence[0].LUTDescriptor[1]
        if first_value >= 2**15 and _possible_ends(file)[0] < 0:  # It is signed then, which a file need not say.
            first_value -= 2**16
        entries = (image.values.round().astype(int) - first_value).clip(0, len(table) - 1)
        return image._replace(values=table[entries]).shown(f"{table.min()},{table.max()}")
    # pydicom takes the range of the window's output from these tags. Floats lack them, and a falling slope turns it.
    file.setdefault("BitsStored", 16)
    file.setdefault("PixelRepresentation", 0)
    if "RescaleSlope" in file:
        file.RescaleSlope = abs(file.RescaleSlope)
    low, high = pixels.apply_voi_lut(np.array([-(2**31), 2**31]), file).tolist()
    return image._replace(values=pixels.apply_voi_lut(image.values, file)).shown(f"{low},{high}")


def _look_up_table(file: Any) -> np.ndarray:
    """The entries of the first VOI LUT. pydicom's own look-up wraps around for values far outside the table."""
    lut = file.VOILUTSequence[0]
    if not isinstance(lut.LUTData, bytes):
        return np.atleast_1d(np.array(lut.LUTData))
    if len(lut.LUTData) == lut.LUTDescriptor[0]:
        return np.frombuffer(lut.LUTData, np.uint8)
    return np.frombuffer(lut.LUTData, "<u2" if file.file_meta.TransferSyntaxUID.is_little_endian else ">u2")


def patient_and_study(source: IO[bytes]) -> tuple[str, str]:
    import pydicom

    file = pydicom.dcmread(source, force=True, specific_tags=["PatientID", "StudyInstanceUID"])
    return str(file.get("PatientID") or "").strip(), str(file.get("StudyInstanceUID") or "").strip()
