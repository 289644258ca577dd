"""Finding the images in a folder, and telling them from masks and other files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from styledg.data.images import DICOM_SUFFIXES, SUFFIXES, UnreadableImage, _start_of, open_image, suffix_of, visible
from styledg.runtime.errors import some

NOTES = set("txt md csv tsv json jsonl xml yaml yml ini db log html xlsx py ipynb".split())
MASK_WORD = r"(masks?|seg|segmentations?|labels?|gt|ground.?truth|annotations?)"
IMAGE_FOLDERS = ("images", "image", "imgs", "img")
MASK_COLOURS = 8  # a picture with no more is a mask, if it is named after an image beside it


def describe_suffixes(paths: Iterable[Path]) -> str:
    counts = Counter(suffix_of(path.name) for path in paths)
    return some(
        [f"{n} .{suffix} files" if suffix else f"{n} files without a suffix" for suffix, n in counts.most_common()]
    )


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and entry.is_dir())


def _files_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and not entry.is_dir())


def _folders_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not in circles."""
    if folder.resolve() not in above:
        yield folder
        for child in subfolders(folder):
            yield from _folders_below(child, above | {folder.resolve()})


def _stem_without_mask(stem: str) -> str:
    return re.sub(rf"[-_. ]{MASK_WORD}([-_ ]?\d+)?$", "", stem, flags=re.IGNORECASE)


def _names_masks(name: str) -> bool:
    return re.search(rf"(?<![a-z]){MASK_WORD}(?![a-z])", name.lower()) is not None


def _few_colours(path: Path) -> bool:
    with suppress(UnreadableImage), open_image(path) as file:
        return file.mode in ("1", "L", "P", "RGB", "RGBA") and file.getcolors(MASK_COLOURS) is not None
    return False


def _masks_among(paths: Sequence[Path]) -> Iterator[Path]:
    """x_mask.png beside x.png. With as few colours also x_anything.png, x.png beside x.jpg, and mask_1 beside img_1."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.stem].append(path)
    mixed = not all(map(_names_masks, by_stem))
    for path in paths:
        if (bare := _stem_without_mask(path.stem)) != path.stem and bare in by_stem:
            yield path
            continue
        longer = (named := re.fullmatch(r"(.+)[-_. ][a-zA-Z]+\d*", path.stem)) and named[1] in by_stem
        twin = any(not _few_colours(other) for other in by_stem[path.stem] if other != path)
        yield from [path] if (longer or twin or (mixed and _names_masks(path.stem))) and _few_colours(path) else []


def holds_masks(folder: Path) -> bool:
    """A folder such as masks/, whose files are named after the images beside it, or which lies beside images/."""
    if not _names_masks(folder.name):
        return False
    if any(other.name.lower() in IMAGE_FOLDERS and _files_in(other) for other in subfolders(folder.parent)):
        return True
    stems = {path.stem for path in _files_in(folder.parent)}
    own = [_stem_without_mask(path.stem) in stems for path in _files_in(folder)]
    return 2 * sum(own) > len(own)


def images_in(folder: Path) -> list[Path]:
    """Without masks. A DICOM file gives way to a picture of its name beside it, which is its export."""
    named = {path: suffix_of(path.name) for path in _files_in(folder) if path.name != "DICOMDIR"}
    pictures = {path for path, suffix in named.items() if suffix in SUFFIXES - DICOM_SUFFIXES}
    others = (path for path, suffix in named.items() if path not in pictures and suffix not in NOTES)
    scans = {path for path in others if named[path] in DICOM_SUFFIXES or _is_dicom(path)}
    masks = set(_masks_among(found := sorted(pictures | scans)))
    exports = {path.stem for path in pictures - masks}
    return [path for path in found if path not in masks and not (path in scans and {path.stem, path.name} & exports)]


def images_below(folder: Path) -> Iterator[Path]:
    """Every image at any depth."""
    for below in _folders_below(folder):
        yield from images_in(below) if below == folder or not holds_masks(below) else ()


def others_below(folder: Path) -> Iterator[Path]:
    """The files that are passed over, but for notes and tables, which nobody takes for images."""
    images = set(images_below(folder))
    every = (path for below in _folders_below(folder) for path in _files_in(below))
    return (path for path in every if path not in images and suffix_of(path.name) not in NOTES)


def _is_dicom(path: Path) -> bool:
    with suppress(OSError):  # Pillow then reports it
        return _start_of(path)[128:] == b"DICM"
    return False
