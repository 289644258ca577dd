"""Telling a mask or a thumbnail from an image, by its name and its pixels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from styledg.data.decoding.images import UnreadableImage, decode, open_image

MASK_WORD = r"(masks?|seg|segmentations?|labels?|gt|ground.?truth|annotations?)"
MASK_COLOURS = 8  # A picture with no more colours than this is a mask, if it is named after an image beside it.
COPY_DIFFERENCE = 0.25  # of a picture's deviation, by which its thumbnail may differ from it


def stem_without_mask(stem: str) -> str:
    """Turn x_mask or x_mask_2 into x."""
    return re.sub(rf"[-_. ]{MASK_WORD}([-_ ]?\d+)?$", "", stem, flags=re.IGNORECASE)


def has_mask_word(name: str) -> bool:
    return re.search(rf"(?<![a-z]){MASK_WORD}(?![a-z])", name.lower()) is not None


def _has_few_colours(path: Path) -> bool:
    try:
        with open_image(path) as file:
            return file.mode in ("1", "L", "P", "RGB", "RGBA") and file.getcolors(MASK_COLOURS) is not None
    except UnreadableImage:
        return False


def _is_mask(path: Path, paths_by_stem: Mapping[str, Sequence[Path]], some_lack_mask_word: bool) -> bool:
    """x_mask.png beside x.png is a mask by its name alone. A weaker hint counts only for a picture of few colours."""
    bare_stem = stem_without_mask(path.stem)
    if bare_stem != path.stem and bare_stem in paths_by_stem:
        return True
    # x_anything.png lies beside x.png.
    with_ending = re.fullmatch(r"(.+)[-_. ][a-zA-Z]+\d*", path.stem)
    extends_another_name = with_ending is not None and with_ending[1] in paths_by_stem
    # x.png lies beside a photograph x.jpg.
    has_colourful_namesake = any(not _has_few_colours(other) for other in paths_by_stem[path.stem] if other != path)
    # mask_1.png lies beside img_1.png.
    is_called_mask = some_lack_mask_word and has_mask_word(path.stem)
    return (extends_another_name or has_colourful_namesake or is_called_mask) and _has_few_colours(path)


def masks_among(paths: Sequence[Path]) -> set[Path]:
    paths_by_stem = defaultdict(list)
    for path in paths:
        paths_by_stem[path.stem].append(path)
    some_lack_mask_word = not all(has_mask_word(stem) for stem in paths_by_stem)
    return {path for path in paths if _is_mask(path, paths_by_stem, some_lack_mask_word)}


def _is_flat_picture(path: Path) -> bool:
    """Whether a few even colours fill nearly all of it, as they do in a mask that was saved as JPEG."""
    try:
        with open_image(path) as file:
            pixels = np.asarray(file.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")).astype(int)
    except UnreadableImage:
        return False
    is_even = np.abs(np.diff(pixels, axis=1)).max(2) <= 2
    _, counts = np.unique((pixels // 16).reshape(-1, 3), axis=0, return_counts=True)
    return is_even.mean() > 0.85 and np.sort(counts)[-MASK_COLOURS:].sum() > 0.98 * counts.sum()


def looks_like_a_mask(path: Path) -> bool:
    return _has_few_colours(path) or _is_flat_picture(path)


def thumbnail_stem(stem: str) -> str:
    """Turn thumb_x, x_64x64 or x.jpg into x."""
    return re.sub(r"^(thumb|tn)[-_]|[-_.](thumb\w*|\d+x\d+|jpe?g|png|tiff?)$", "", stem)


def is_thumbnail_of(path: Path, original: Path) -> bool:
    try:
        pictures = decode(path), decode(original)
    except UnreadableImage:
        return False
    small, large = (np.asarray(picture.resize((8, 8), Image.Resampling.BOX), float) for picture in pictures)
    is_no_larger = pictures[0].width <= pictures[1].width
    return is_no_larger and np.abs(small - large).mean() <= COPY_DIFFERENCE * large.std((0, 1)).mean()
