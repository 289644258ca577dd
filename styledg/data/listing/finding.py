"""Finding the images in a folder, and the reason for each file that is passed over."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from styledg.data.decoding.images import (
    DICOM_SUFFIXES,
    SUFFIXES,
    has_dicom_mark,
    read_header,
    suffix_of,
    visible,
)
from styledg.data.listing import derived
from styledg.runtime.errors import some

NOTE_SUFFIXES = set("txt md csv tsv json jsonl xml yaml yml ini db log html xlsx py ipynb".split())
PICTURE_SUFFIXES = SUFFIXES - DICOM_SUFFIXES
IMAGE_FOLDERS = ("images", "image", "imgs", "img")
# What file servers and desktops keep beside a user's files, in lower case.
SYSTEM_FOLDERS = {"@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "$recycle.bin"}
THUMBNAIL_FOLDER = r"[_@]*(thumbs?|thumbnails?|previews?)"
UNLABELLED_FOLDER = r"[_ ]*(no[-_ ]?labels?|(un|not[-_ ]?)(labell?ed|tagged|annotated|sorted))([-_ ]?(images|data))?_*"
UNKNOWN_KIND = "of no known kind of image"
PROBED = 5  # pictures of a folder that are opened to see whether it holds masks or thumbnails


def describe_suffixes(paths: Iterable[Path]) -> str:
    """Count files by suffix for a message, as in "3 .psd files, 2 files without a suffix"."""
    counts = Counter(suffix_of(path.name) for path in paths)
    descriptions = []
    for suffix, count in counts.most_common():
        noun = "file" if count == 1 else "files"
        descriptions.append(f"{count} .{suffix} {noun}" if suffix else f"{count} {noun} without a suffix")
    return some(descriptions)


def _leads_up(entry: Path) -> bool:
    """Whether it is a link to a folder that it lies in, by whichever links one has come here."""
    return entry.is_symlink() and any(
        above.resolve().is_relative_to(entry.resolve()) for above in entry.absolute().parents
    )


def _folders_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and entry.is_dir())


def subfolders(folder: Path) -> list[Path]:
    return [child for child in _folders_in(folder) if not _leads_up(child)]


def _files_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if visible(entry.name) and not entry.is_dir())


def _folders_below(folder: Path, passed_over: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yield the folder and all below it."""
    yield folder
    for child in subfolders(folder):
        if passed_over is None or not passed_over(child):
            yield from _folders_below(child, passed_over)


def _files_below(folder: Path) -> Iterator[Path]:
    return (path for inner in _folders_below(folder) for path in _files_in(inner))


def _probed(folder: Path) -> list[Path]:
    return list(islice((path for path in _files_below(folder) if suffix_of(path.name) in PICTURE_SUFFIXES), PROBED))


def _namesakes(folder: Path) -> dict[str, list[Path]]:
    """By stem, the files that lie below the folder's parent, but not below the folder."""
    by_stem = defaultdict(list)
    for path in _files_below(folder.parent):
        if not path.is_relative_to(folder):
            by_stem[path.stem].append(path)
    return by_stem


def signs_of_masks(folder: Path) -> tuple[bool, bool]:
    """For a folder named like masks/: whether it goes with other images, and whether its pictures look like masks.

    The name alone says little, since with_mask/ may be a class, and GT2001837/ a patient.
    """
    probed = _probed(folder) if derived.has_mask_word(re.sub("(?<=[a-z])(?=[A-Z])", "_", folder.name)) else []
    if not probed:
        return False, False
    look_so = all(map(derived.looks_like_a_mask, probed))
    by_stem = _namesakes(folder) if look_so else {path.stem: [path] for path in _files_in(folder.parent)}
    # Classes of drawings may all look like masks, and be numbered alike.
    namesakes = [by_stem.get(derived.stem_without_mask(path.stem), []) for path in probed]
    are_named_after = 2 * sum(not all(map(derived.looks_like_a_mask, paths)) for paths in namesakes) > len(probed)
    lie_beside = any(other.name.lower() in IMAGE_FOLDERS and _files_in(other) for other in subfolders(folder.parent))
    return are_named_after or lie_beside, look_so


def _holds_thumbnails(folder: Path) -> bool:
    """A folder such as thumbs/ holds them if its pictures show what their namesakes elsewhere do."""
    if folder.name.lower() in SYSTEM_FOLDERS:
        return True
    if not re.fullmatch(THUMBNAIL_FOLDER, folder.name, re.IGNORECASE):
        return False
    by_stem = _namesakes(folder)
    probed = _probed(folder)
    copies = 0
    for path in probed:
        originals = by_stem[path.stem] or by_stem[derived.thumbnail_stem(path.stem)]
        copies += any(derived.is_thumbnail_of(path, original) for original in originals)
    return 2 * copies > len(probed)


def holds_derived_pictures(folder: Path) -> bool:
    """Whether it holds masks or thumbnails, which are neither learnt from nor classified."""
    return _holds_thumbnails(folder) or all(signs_of_masks(folder))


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


def _is_image_file(path: Path) -> bool:
    return suffix_of(path.name) in PICTURE_SUFFIXES or _is_dicom(path)


def images_in(folder: Path) -> list[Path]:
    """List a folder's images without masks."""
    candidates = list(filter(_is_image_file, _files_in(folder)))
    masks = derived.masks_among(candidates)
    return [path for path in candidates if path not in masks]


def images_below(folder: Path) -> Iterator[Path]:
    """Yield every image at any depth."""
    for below in _folders_below(folder, passed_over=holds_derived_pictures):
        yield from images_in(below)


def has_images(folder: Path) -> bool:
    """Whether there is an image at any depth."""
    return next(images_below(folder), None) is not None


def folders_in_doubt(folder: Path) -> Iterator[Path]:
    """Those below it that have one sign of masks, and lack the other."""
    for below in _folders_below(folder, passed_over=holds_derived_pictures):
        if below != folder and any(signs_of_masks(below)):
            yield below


def passed_over_below(folder: Path, inherited: str | None = None) -> dict[Path, str]:
    """Why each file or link gives no image. Notes and tables are left out, which nobody takes for images."""
    images = set() if inherited else set(images_in(folder))
    reasons = {}
    for path in _files_in(folder):
        if path not in images and suffix_of(path.name) not in NOTE_SUFFIXES:
            reasons[path] = inherited or ("the mask of an image" if _is_image_file(path) else UNKNOWN_KIND)
    for child in _folders_in(folder):
        if _leads_up(child):
            reasons[child] = "a link to a folder above it"
        elif not inherited and holds_derived_pictures(child):
            reasons |= passed_over_below(
                child, f"in a folder of {'thumbnails' if _holds_thumbnails(child) else 'masks'}"
            )
        else:
            reasons |= passed_over_below(child, inherited)
    return reasons


def describe_passed_over(reasons: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each reason."""
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        yield f"passed over {describe_suffixes(map(Path, names))}, each {reason}: {some(names, 2)}"
