"""Segmentation: class tables, pairs of image and label map, and DeepLabv2 (Chen et al., 2018)."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from styledg import models
from styledg.data.batches import normalise
from styledg.data.finding import images_below
from styledg.data.images import UnreadableImage, decode, open_image
from styledg.models import Backbone
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, some, warn

IGNORE = 255
CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
CITYSCAPES_IDS = 35  # 0-33, and GTA5's 34 for the licence plate
CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist ignore"


@dataclass(frozen=True)
class Classes:
    names: list[str]
    index_of: dict[int, int]  # from the id in a label file to the class, or to IGNORE

    @staticmethod
    def from_ids(by_id: dict[int, str]) -> "Classes":
        names = list(dict.fromkeys(name for _, name in sorted(by_id.items()) if name != "ignore"))
        index_of = {raw: IGNORE if name == "ignore" else names.index(name) for raw, name in by_id.items()}
        return Classes(names, {IGNORE: IGNORE} | index_of)


def read_classes(name: str) -> Classes:
    if name.lower() == "cityscapes":
        return Classes.from_ids({raw: CITYSCAPES.get(raw, "ignore") for raw in range(CITYSCAPES_IDS)})
    if name.lower() == "camvid":
        return Classes.from_ids(dict(enumerate(CAMVID.split())))
    form = "a UTF-8 text file with a line `NAME` or `ID NAME` per class"
    try:
        lines = [line.strip() for line in Path(name).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError):
        raise UserError(f"cannot read the classes in {name}. --classes takes cityscapes, camvid, or {form}.") from None
    numbered = [match for line in lines if (match := re.fullmatch(r"(\d+)[\s,;]+(.+)", line))]
    by_id = {int(match[1]): match[2] for match in numbered} or dict(enumerate(lines))
    classes = Classes.from_ids(by_id)
    if len(by_id) != len(lines) or not 2 <= len(classes.names) < IGNORE or max(by_id) > IGNORE:
        raise UserError(
            f"{name} needs 2 to 254 classes, with ids up to 255 on every line or on none, each once: {form}."
        )
    return classes


class Pair(NamedTuple):
    image: Path
    label: Path


def find_pairs(folder: Path, split: str) -> list[Pair]:
    """`split` applies to Cityscapes' layout. A copy that holds a single labelled split gives that one."""
    if (folder / "leftImg8bit").is_dir():
        present = [name for name in ("train", "val") if (folder / "leftImg8bit" / name).is_dir()]
        if present and split not in present:
            warn(f"{folder} has no {split} split, so its {present[0]} split is used")
            split = present[0]
        images, labels = folder / "leftImg8bit" / split, folder / "gtFine" / split
        endings = "_leftImg8bit", "_gtFine_labelIds"
    else:
        images, labels, endings = folder / "images", folder / "labels", ("", "")
    if not images.is_dir() or not labels.is_dir():
        raise UserError(
            f"{folder} lacks {images} or {labels}. It needs images/ and labels/, or leftImg8bit/ and gtFine/.\n"
            "For a site without labels, pass it as --images, with --masks DIR."
        )

    def by_key(root: Path, ending: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in images_below(root):
            stem = path.relative_to(root).with_suffix("").as_posix()
            if stem.endswith(ending) and found.setdefault(stem.removesuffix(ending), path) != path:
                raise UserError(f"{path} and {found[stem.removesuffix(ending)]} have one name. Remove one of them.")
        return found

    image_files, label_files = by_key(images, endings[0]), by_key(labels, endings[1])
    if not image_files:
        raise UserError(f"there are no images in {images}. Check the folder.")
    if alone := [str(path) for key, path in image_files.items() if key not in label_files]:
        raise UserError(f"no label in {labels} for: {some(alone)}. Add each label, or remove the image.")
    if unused := [str(path) for key, path in label_files.items() if key not in image_files]:
        warn(f"{len(unused)} labels have no image and are not used: {some(unused)}")
    return [Pair(path, label_files[key]) for key, path in sorted(image_files.items())]


def read_ids(path: Path) -> np.ndarray:
    """The ids as stored. In a palette file that is the index, never the colour."""
    try:
        with open_image(path) as file:
            ids = np.asarray(file)
    except UnreadableImage as reason:
        raise UserError(f"the label {path} is {reason}. Replace it.") from None
    if ids.ndim == 3 and (ids[..., 1:3] == ids[..., :1]).all():
        ids = ids[..., 0]
    if ids.ndim != 2:
        raise UserError(f"the label {path} holds colours, not ids. Save it as a grey or palette PNG of ids.")
    return ids.astype(np.int32)


def read_label(path: Path, classes: Classes, size: Sequence[int] | None = None) -> np.ndarray:
    """(H, W) uint8 of class indices, at full size or resized by nearest neighbour to (width, height)."""
    table = np.array([classes.index_of.get(raw, IGNORE) for raw in range(256)], np.uint8)
    label = table[read_ids(path)]
    if size is None:
        return label
    return np.array(Image.fromarray(label).resize((size[0], size[1]), Image.Resampling.NEAREST))


def read_image(path: Path, size: Sequence[int]) -> np.ndarray:
    try:
        return np.array(decode(path).resize((size[0], size[1]), Image.Resampling.BILINEAR))
    except UnreadableImage as reason:
        raise UserError(f"{path} is {reason}. Replace it, or remove it with its label.") from None


@dataclass(frozen=True)
class Checked:
    pairs: list[Pair]
    contents: list[str]  # digests of the images
    fingerprint: str
    classes: Classes  # as these labels number them
    present: set[int]


def check(pairs: list[Pair], classes: Classes, cache: Path) -> Checked:
    """Read every pair once, so that a bad file stops the run now and not hours in. What was found is cached."""

    def inspect(pair: Pair) -> list:
        read_image(pair.image, [1, 1])
        return [*map(files.file_digest, pair), np.unique(read_ids(pair.label)).tolist()]

    state = files.digest([(str(path.absolute()), files.stamp(path)) for pair in pairs for path in pair])
    if not (index := cache / f"pairs-{state}.json").exists():
        with ThreadPoolExecutor(8) as pool:
            found = list(progress(pool.map(inspect, pairs), "checking pairs", len(pairs)))
        files.write_json(index, {"pairs": found})
    found = files.read_json(index)["pairs"]
    for pair, (_, _, ids) in zip(pairs, found):
        if unknown := [str(raw) for raw in ids if raw not in classes.index_of]:
            raise UserError(
                f"{pair.label} holds the unknown ids {some(unknown)}. Check --classes, or correct the label."
            )
    used = {raw for _, _, ids in found for raw in ids}
    where = pairs[0].label.parent
    if used <= {0, IGNORE} and classes.index_of == {0: 0, 1: 1, IGNORE: IGNORE}:  # black and white
        classes = Classes(classes.names, {0: 0, IGNORE: 1})
    if classes == read_classes("cityscapes") and {0, IGNORE} <= used <= {*range(len(classes.names)), IGNORE}:
        raise UserError(
            f"the labels in {where} look like train ids (0-18 and 255), but --classes cityscapes reads raw ids. "
            "Use the labelIds files, or pass a file of the 19 names."
        )
    if all(classes.index_of[raw] == IGNORE for raw in used):
        raise UserError(f"every pixel in {where} is of an ignored id. Check --classes.")
    contents, present = [image for image, _, _ in found], {classes.index_of[raw] for raw in used}
    return Checked(pairs, contents, f"{len(pairs)} pairs, {files.digest(found)}", classes, present)


DILATIONS = {8: {2: 2, 3: 4}, 16: {3: 2}, 32: {}}  # output stride: {stage: dilation in place of its stride}


class ASPP(nn.Module):
    """The sum of one 3 x 3 classifier per dilation rate."""

    def __init__(self, channels: int, classes: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(channels, classes, 3, padding=rate, dilation=rate) for rate in rates)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0.0)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x).float() for branch in self.branches)
        return sum(others, first)


class DeepLab(Backbone):
    def __init__(self, name: str, classes: int, output_stride: int, rates: Sequence[int]) -> None:
        super().__init__(name)
        for stage, dilation in DILATIONS[output_stride].items():
            self.family.dilate(self, stage, dilation)
        self.fc = ASPP(self.channels, classes, rates)

    def forward(self, x: Tensor) -> Tensor:
        """Logits at the output stride, (B, K, h, w)."""
        return self.fc(self.stages(x))


EXAMPLES = 4  # target images whose predictions are kept for the picture


@dataclass
class Frames(Dataset):
    pairs: Sequence[Pair]
    classes: Classes
    size: Sequence[int]
    label_size: Sequence[int] | None

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, label = self.pairs[index]
        return read_image(image, self.size), read_label(label, self.classes, self.label_size)

    def batches(self, indices: Sequence[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        gpu = device.type == "cuda"
        workers = min(8, os.cpu_count() or 1) if gpu else 0
        # Its own generator, or starting the loader would draw from the one that training uses.
        loader = DataLoader(
            self, batch_sampler=indices, num_workers=workers, pin_memory=gpu, generator=torch.Generator()
        )
        for pixels, labels in loader:
            yield normalise(pixels.to(device, non_blocking=gpu)), labels.to(device, non_blocking=gpu)


def enlarge(logits: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(logits, like.shape[-2:], mode="bilinear", align_corners=True)


def pixel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over labelled pixels; zero, not NaN, for a batch without any."""
    total = F.cross_entropy(enlarge(logits, labels).contiguous(), labels.long(), ignore_index=IGNORE, reduction="sum")
    return total / (labels != IGNORE).sum().clamp_min(1)


def in_parts(x: Tensor, labels: Tensor, count: int) -> list[tuple[Tensor, Tensor, Tensor | float]]:
    """Each with its share of the labelled pixels, so that their losses add up to the whole batch's."""
    if count == 1:
        return [(x, labels, 1.0)]
    labelled = (labels != IGNORE).sum().clamp_min(1)
    return [(own, truth, (truth != IGNORE).sum() / labelled) for own, truth in zip(x.chunk(count), labels.chunk(count))]


def load(folder: Path, device: torch.device) -> DeepLab:
    saved = files.read_pth(folder / "model.pth", ["model", "classes", "config"], "Pass --overwrite to train it again.")
    config = saved["config"]
    model = DeepLab(config["backbone"], len(saved["classes"]), config["output_stride"], config["aspp_rates"])
    model.load_state_dict(saved["model"])
    return models.place(models.for_inference(model), device)
