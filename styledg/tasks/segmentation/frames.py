"""The data of segmentation: class tables, and pairs of image and label map."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from styledg.data.batches import normalise
from styledg.data.decoding.deep_pixels import upright
from styledg.data.decoding.images import PILLOW_SUFFIXES, UnreadableImage, open_image, orientation_of, suffix_of
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.listing.finding import images_below
from styledg.runtime import files, store, tracing
from styledg.runtime.errors import UserError, progress, some, warn

IGNORE = 255  # the label of a pixel that is neither learnt nor scored
CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
CITYSCAPES_IDS = 35  # 0-33, and GTA5's 34 for the licence plate
CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist ignore"
EXAMPLES = 4  # target images whose predictions are kept for the picture


@dataclass(frozen=True)
class Classes:
    names: list[str]
    index_of: dict[int, int]  # from the id in a label file to the class, or to IGNORE

    @staticmethod
    def from_ids(by_id: dict[int, str]) -> "Classes":
        """Number the classes in the order of their ids. Ids may share a name, and the name `ignore` is no class."""
        names = []
        for _, name in sorted(by_id.items()):
            if name != "ignore" and name not in names:
                names.append(name)
        index_of = {IGNORE: IGNORE}
        for raw_id, name in by_id.items():
            index_of[raw_id] = IGNORE if name == "ignore" else names.index(name)
        return Classes(names, index_of)


def read_classes(name: str) -> Classes:
    """Return the classes of `cityscapes`, of `camvid`, or of a text file."""
    if name.lower() == "cityscapes":
        return Classes.from_ids({raw_id: CITYSCAPES.get(raw_id, "ignore") for raw_id in range(CITYSCAPES_IDS)})
    if name.lower() == "camvid":
        return Classes.from_ids(dict(enumerate(CAMVID.split())))
    return _read_class_file(name)


def _read_class_file(path: str) -> Classes:
    form = "a UTF-8 text file with a line `NAME` or `ID NAME` per class"
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise UserError(f"cannot read the classes in {path}. --classes takes cityscapes, camvid, or {form}.") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    by_id = {}
    for line in lines:
        numbered = re.fullmatch(r"(?P<id>\d+)[\s,;]+(?P<name>.+)", line)
        if numbered:
            by_id[int(numbered["id"])] = numbered["name"]
    if not by_id:
        by_id = dict(enumerate(lines))
    classes = Classes.from_ids(by_id)
    one_id_per_line = len(by_id) == len(lines)
    if not one_id_per_line or not 2 <= len(classes.names) < IGNORE or max(by_id) > IGNORE:
        raise UserError(
            f"{path} needs 2 to 254 classes, with ids up to 255 on every line or on none, each once: {form}."
        )
    return classes


class Pair(NamedTuple):
    image: Path
    label: Path
    preprocessing: Preprocessing = Preprocessing()  # with the range of its folder's deep pixels


def _cityscapes_split(folder: Path, split: str) -> str:
    """Return the split to read. A copy of Cityscapes that holds a single labelled split gives that one."""
    present = [name for name in ("train", "val") if (folder / "leftImg8bit" / name).is_dir()]
    if present and split not in present:
        warn(f"{folder} has no {split} split, so its {present[0]} split is used")
        return present[0]
    return split


def _files_by_name(root: Path, ending: str) -> dict[str, Path]:
    """Index the images whose stem has this ending by their path below `root`, without the ending and the suffix."""
    paths: dict[str, Path] = {}
    for path in images_below(root):
        stem = path.relative_to(root).with_suffix("").as_posix()
        if not stem.endswith(ending):
            continue
        name = stem.removesuffix(ending)
        if name in paths and paths[name] != path:
            raise UserError(f"{path} and {paths[name]} have one name. Remove one of them.")
        paths[name] = path
    return paths


def find_pairs(folder: Path, split: str) -> list[Pair]:
    """Match each image with its label map. `split` applies only to Cityscapes' layout."""
    if (folder / "leftImg8bit").is_dir():
        split = _cityscapes_split(folder, split)
        images = folder / "leftImg8bit" / split
        labels = folder / "gtFine" / split
        image_ending = "_leftImg8bit"
        label_ending = "_gtFine_labelIds"
    else:
        images = folder / "images"
        labels = folder / "labels"
        image_ending = ""
        label_ending = ""
    if not images.is_dir() or not labels.is_dir():
        raise UserError(
            f"{folder} lacks {images} or {labels}. It needs images/ and labels/, or leftImg8bit/ and gtFine/.\n"
            "For a site without labels, pass it as --images, with --masks DIR."
        )

    image_files = _files_by_name(images, image_ending)
    label_files = _files_by_name(labels, label_ending)
    if not image_files:
        raise UserError(f"there are no images in {images}. Check the folder.")
    unlabelled = [str(path) for name, path in image_files.items() if name not in label_files]
    if unlabelled:
        raise UserError(f"no label in {labels} for: {some(unlabelled)}. Add each label, or remove the image.")
    unused = [str(path) for name, path in label_files.items() if name not in image_files]
    if unused:
        warn(f"{len(unused)} labels have no image and are not used: {some(unused)}")
    preprocessing = Preprocessing().for_images(list(image_files.values()), str(images))
    return [Pair(image_files[name], label_files[name], preprocessing) for name in sorted(image_files)]


def _orientation(pair: Pair, mask: Image.Image) -> int:
    """The turn that makes a label map fit its image as that is shown. Only a photograph's tag is in doubt."""
    if orientation_of(mask) != 1 or suffix_of(pair.image.name) not in PILLOW_SUFFIXES:
        return orientation_of(mask)
    with open_image(pair.image) as image:
        turn = orientation_of(image) if image.format != "PNG" or "exif" in image.info else 1  # That would decode it.
    if turn == 1:
        return 1
    shown = pair.preprocessing.picture(pair.image)
    if turn <= 4 or shown.width == shown.height:  # The sides cannot tell.
        raise UnreadableImage(
            f"untagged, while {pair.image} is turned by its EXIF tag. If it was drawn on the image as viewers show "
            "that, save the image upright; if on the stored pixels, remove the image's tag"
        )
    return 1 if (mask.width > mask.height) == (shown.width > shown.height) else turn


def read_ids(pair: Pair) -> np.ndarray:
    """Return the ids as they are stored. In a palette file that is the index, never the colour."""
    try:
        with open_image(pair.label) as file:
            turn = _orientation(pair, file)
            is_turned_already = file.format == "TIFF" and orientation_of(file) != 1
            ids = upright(np.asarray(file), 1 if is_turned_already else turn)
    except UnreadableImage as reason:
        raise UserError(f"the label {pair.label} is {reason}. Mend or replace it.") from None
    if ids.ndim == 3 and (ids[..., 1:3] == ids[..., :1]).all():  # grey, saved with several channels
        ids = ids[..., 0]
    if ids.ndim != 2:
        raise UserError(f"the label {pair.label} holds colours, not ids. Save it as a grey or palette PNG of ids.")
    return ids.astype(np.int32)


def read_label(pair: Pair, classes: Classes, size: Sequence[int] | None = None) -> np.ndarray:
    """Return (H, W) uint8 class indices, at full size or resized by nearest neighbour to (width, height)."""
    table = np.array([classes.index_of.get(raw_id, IGNORE) for raw_id in range(256)], np.uint8)
    label = table[read_ids(pair)]
    if size is None:
        return label
    return np.array(Image.fromarray(label).resize((size[0], size[1]), Image.Resampling.NEAREST))


def read_image(pair: Pair, size: Sequence[int]) -> np.ndarray:
    """Return the pixels, resized to (width, height)."""
    try:
        return np.array(pair.preprocessing.picture(pair.image).resize((size[0], size[1]), Image.Resampling.BILINEAR))
    except UnreadableImage as reason:
        raise UserError(f"{pair.image} is {reason}. Replace it, or remove it with its label.") from None


@dataclass(frozen=True)
class Checked:
    """Pairs that have all been read once."""

    pairs: list[Pair]
    contents: list[str]  # digests of the images
    fingerprint: str
    classes: Classes  # as these labels number them
    present: set[int]  # the class indices that occur, which may include IGNORE
    code: tracing.Code  # of the recording in which they were found and read


def _inspect(pair: Pair) -> list:
    """Return the image's digest, the label's digest, and the ids in the label."""
    read_image(pair, [1, 1])  # raises if the image is unreadable
    image_digest = files.file_digest(pair.image)
    label_digest = files.file_digest(pair.label)
    return [image_digest, label_digest, np.unique(read_ids(pair)).tolist()]


def _inspect_all(pairs: list[Pair], cache: Path) -> list[list]:
    """Inspect every pair, or take the results from the cache if no file has changed."""
    stamps = [(str(path.absolute()), files.stamp(path)) for pair in pairs for path in (pair.image, pair.label)]

    def inspect() -> list[list]:
        with ThreadPoolExecutor(8) as pool:
            return list(progress(pool.map(tracing.for_threads(_inspect), pairs), "checking pairs", len(pairs)))

    return store.cached(cache / f"pairs-{files.digest(stamps)}.json", inspect)


def _classes_as_numbered(classes: Classes, used_ids: set[int], folder: Path) -> Classes:
    """Return the classes as the labels in `folder` number them, or refuse labels that cannot mean these classes."""
    is_black_and_white = used_ids <= {0, IGNORE}
    has_two_plain_classes = classes.index_of == {0: 0, 1: 1, IGNORE: IGNORE}
    if is_black_and_white and has_two_plain_classes:
        classes = Classes(classes.names, {0: 0, IGNORE: 1})  # white is the second class

    train_ids = {*range(len(classes.names)), IGNORE}
    if classes == read_classes("cityscapes") and {0, IGNORE} <= used_ids <= train_ids:
        raise UserError(
            f"the labels in {folder} look like train ids (0-18 and 255), but --classes cityscapes reads raw ids. "
            "Use the labelIds files, or pass a file of the 19 names."
        )
    if all(classes.index_of[raw_id] == IGNORE for raw_id in used_ids):
        raise UserError(f"every pixel in {folder} is of an ignored id. Check --classes.")
    return classes


def check(pairs: list[Pair], classes: Classes, cache: Path) -> Checked:
    """Read every pair once, so that a bad file stops the run now and not hours in. What was found is cached."""
    inspected = _inspect_all(pairs, cache)
    image_digests = []
    used_ids: set[int] = set()
    for pair, (image_digest, _, ids) in zip(pairs, inspected):
        unknown = [str(raw_id) for raw_id in ids if raw_id not in classes.index_of]
        if unknown:
            raise UserError(
                f"{pair.label} holds the unknown ids {some(unknown)}. Check --classes, or correct the label."
            )
        image_digests.append(image_digest)
        used_ids.update(ids)
    classes = _classes_as_numbered(classes, used_ids, pairs[0].label.parent)
    present = {classes.index_of[raw_id] for raw_id in used_ids}
    fingerprint = f"{len(pairs)} pairs, {files.digest(inspected)}"
    return Checked(pairs, image_digests, fingerprint, classes, present, tracing.record())


@dataclass
class Frames(Dataset):
    """Pairs as arrays. Sizes are (width, height), and a `label_size` of None keeps each label's own."""

    pairs: Sequence[Pair]
    classes: Classes
    size: Sequence[int]
    label_size: Sequence[int] | None

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pair = self.pairs[index]
        return read_image(pair, self.size), read_label(pair, self.classes, self.label_size)

    def batches(self, indices: Sequence[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the normalised images and the labels for each list of indices."""
        gpu = device.type == "cuda"
        workers = min(8, os.cpu_count() or 1) if gpu else 0
        # The loader has its own generator, or starting it would draw from the one that training uses.
        loader = DataLoader(
            self, batch_sampler=indices, num_workers=workers, pin_memory=gpu, generator=torch.Generator()
        )
        for pixels, labels in loader:
            yield normalise(pixels.to(device, non_blocking=gpu)), labels.to(device, non_blocking=gpu)
