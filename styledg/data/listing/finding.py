"""Finding the images in a folder, and telling them from masks and other files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from styledg.data.decoding.images import (
    DICOM_SUFFIXES,
    SUFFIXES,
    UnreadableImage,
    has_dicom_mark,
    open_image,
    read_header,
    suffix_of,
    visible,
)
from styledg.runtime.errors import some

NOTE_SUFFIXES = set("txt md csv tsv json jsonl xml yaml yml ini db log html xlsx py ipynb".split())
PICTURE_SUFFIXES = SUFFIXES - DICOM_SUFFIXES
MASK_WORD = r"(masks?|seg|segmentations?|labels?|gt|ground.?truth|annotations?)"
IMAGE_FOLDERS = ("images", "image", "imgs", "img")
# What file servers and desktops keep beside a user's files, in lower case.
SYSTEM_FOLDERS = {"@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "$recycle.bin"}
THUMBNAIL_FOLDER = r"[_@]*(thumbs?|thumbnails?|previews?)"
UNLABELLED_FOLDER = r"[_ ]*(no[-_ ]?labels?|(un|not[-_ ]?)(labell?ed|tagged|annotated|sorted))([-_ ]?(images|data))?_*"
PROBED = 5  # pictures of a folder that are opened to see whether it holds masks
MASK_COLOURS = 8  # A picture with no more colours than this is a mask, if it is named after an image beside it.


def describe_suffixes(paths: Iterable[Path]) -> str:
    """Count files by suffix for a message, as in "3 .psd files, 2 files without a suffix"."""
    counts = Counter(suffix_of(path.name) for path in paths)
    descriptions = []
    for suffix, count in counts.most_common():
        if suffix:
            descriptions.append(f"{count} .{suffix} files")
        else:
            descriptions.append(f"{count} files without a suffix")
    return some(descriptions)


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and entry.is_dir())


def _files_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and not entry.is_dir())


def _folders_below(
    folder: Path, passed_over: Callable[[Path], bool] | None = None, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the folder and all below it. Links are followed, but not in circles."""
    resolved = folder.resolve()
    if resolved in ancestors:
        return
    yield folder
    for child in subfolders(folder):
        if passed_over is None or not passed_over(child):
            yield from _folders_below(child, passed_over, ancestors | {resolved})


def _stem_without_mask(stem: str) -> str:
    """Turn x_mask or x_mask_2 into x."""
    return re.sub(rf"[-_. ]{MASK_WORD}([-_ ]?\d+)?$", "", stem, flags=re.IGNORECASE)


def _has_mask_word(name: str) -> bool:
    return re.search(rf"(?<![a-z]){MASK_WORD}(?![a-z])", name.lower()) is not None


def _has_few_colours(path: Path) -> bool:
    try:
        with open_image(path) as file:
            return file.mode in ("1", "L", "P", "RGB", "RGBA") and file.getcolors(MASK_COLOURS) is not None
    except UnreadableImage:
        return False


def _is_mask(path: Path, paths_by_stem: Mapping[str, Sequence[Path]], some_lack_mask_word: bool) -> bool:
    """x_mask.png beside x.png is a mask by its name alone. A weaker hint counts only for a picture of few colours."""
    bare_stem = _stem_without_mask(path.stem)
    if bare_stem != path.stem and bare_stem in paths_by_stem:
        return True
    # x_anything.png lies beside x.png.
    with_ending = re.fullmatch(r"(.+)[-_. ][a-zA-Z]+\d*", path.stem)
    extends_another_name = with_ending is not None and with_ending[1] in paths_by_stem
    # x.png lies beside a photograph x.jpg.
    has_colourful_namesake = any(not _has_few_colours(other) for other in paths_by_stem[path.stem] if other != path)
    # mask_1.png lies beside img_1.png.
    is_called_mask = some_lack_mask_word and _has_mask_word(path.stem)
    return (extends_another_name or has_colourful_namesake or is_called_mask) and _has_few_colours(path)


def _masks_among(paths: Sequence[Path]) -> set[Path]:
    paths_by_stem = defaultdict(list)
    for path in paths:
        paths_by_stem[path.stem].append(path)
    some_lack_mask_word = not all(_has_mask_word(stem) for stem in paths_by_stem)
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


def _holds_masks(folder: Path) -> bool:
    """A folder named like masks/ holds them if it lies beside their images, or if its pictures look like masks.

    The name alone is not enough, since with_mask/ may be a class.
    """
    if not _has_mask_word(re.sub("(?<=[a-z])(?=[A-Z])", "_", folder.name)):
        return False
    for sibling in subfolders(folder.parent):
        if sibling.name.lower() in IMAGE_FOLDERS and _files_in(sibling):
            return True
    stems_beside = {path.stem for path in _files_in(folder.parent)}
    paths = _files_in(folder)
    if 2 * sum(_stem_without_mask(path.stem) in stems_beside for path in paths) > len(paths):
        return True
    below = (path for inner in _folders_below(folder) for path in _files_in(inner))
    probed = list(islice((path for path in below if suffix_of(path.name) in PICTURE_SUFFIXES), PROBED))
    return bool(probed) and all(_is_flat_picture(path) for path in probed)


def _holds_thumbnails(folder: Path) -> bool:
    """A folder such as thumbs/ holds them if most of its files are named after other files below its parent."""
    if folder.name.lower() in SYSTEM_FOLDERS:
        return True
    if not re.fullmatch(THUMBNAIL_FOLDER, folder.name, re.IGNORECASE):
        return False
    inside = []
    outside = set()
    for below in _folders_below(folder.parent):
        stems = [path.stem for path in _files_in(below)]
        if below.is_relative_to(folder):
            inside += stems
        else:
            outside.update(stems)
    bare_stems = [re.sub(r"^(thumb|tn)[-_]|[-_.](thumb\w*|\d+x\d+|jpe?g|png|tiff?)$", "", stem) for stem in inside]
    return 2 * sum(stem in outside or bare in outside for stem, bare in zip(inside, bare_stems)) > len(inside)


def holds_derived_pictures(folder: Path) -> bool:
    """Whether it holds masks or thumbnails, which are neither learnt from nor classified."""
    return _holds_thumbnails(folder) or _holds_masks(folder)


def holds_unlabelled_images(folder: Path) -> bool:
    return re.fullmatch(UNLABELLED_FOLDER, folder.name, re.IGNORECASE) is not None


def _is_dicom(path: Path) -> bool:
    """Scanners write DICOM under any name, so a file with an unknown suffix is opened to see."""
    suffix = suffix_of(path.name)
    if suffix in DICOM_SUFFIXES:
        return True
    if suffix in NOTE_SUFFIXES or path.name == "DICOMDIR":
        return False
    try:
        return has_dicom_mark(read_header(path))
    except OSError:
        return False


def images_in(folder: Path) -> list[Path]:
    """List a folder's images without masks. A DICOM file gives way to a picture of its name, which is its export."""
    pictures = set()
    dicom_files = set()
    for path in _files_in(folder):
        if suffix_of(path.name) in PICTURE_SUFFIXES:
            pictures.add(path)
        elif _is_dicom(path):
            dicom_files.add(path)
    candidates = sorted(pictures | dicom_files)
    masks = _masks_among(candidates)
    picture_stems = {path.stem for path in pictures - masks}
    exported = {path for path in dicom_files if path.stem in picture_stems or path.name in picture_stems}
    return [path for path in candidates if path not in masks and path not in exported]


def images_below(folder: Path) -> Iterator[Path]:
    """Yield every image at any depth."""
    for below in _folders_below(folder, passed_over=holds_derived_pictures):
        yield from images_in(below)


def has_images(folder: Path) -> bool:
    """Whether there is an image at any depth."""
    return next(images_below(folder), None) is not None


def others_below(folder: Path) -> Iterator[Path]:
    """Yield the files that are passed over, except for notes and tables, which nobody takes for images."""
    images = set(images_below(folder))
    for below in _folders_below(folder):
        for path in _files_in(below):
            if path not in images and suffix_of(path.name) not in NOTE_SUFFIXES:
                yield path
