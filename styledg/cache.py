"""Each image decoded and resized once: a uint8 file per domain and size, shared by every fold, seed and stage."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from styledg import datasets, deep, files
from styledg.datasets import Dataset
from styledg.deep import Depth
from styledg.errors import UserError, some, warn
from styledg.images import (
    Reading,
    Size,
    UnreadableImage,
    decode,
    describe_suffixes,
    extras,
    images_below,
    others_below,
    pixel_count,
    sides,
)
from styledg.layouts import UNKNOWN_FIX, excluded

DECODE_CHUNK = 64  # images in memory at once
UNEVEN = 3  # the commonest class has so many times the images of the rarest
LARGE_IMAGE = 8_000_000  # pixels


class CachedImage(NamedTuple):
    path: str
    label: str
    domain: str
    content: str  # digest of the file's bytes
    store: str  # the cache file, and the image's row in it
    row: int

    @property
    def cache(self) -> Path:
        return Path(self.store).parent.parent

    @property
    def preparation(self) -> str:
        """Names all that lies between the file's bytes and its pixels."""
        return Path(self.store).parent.name.rpartition("-")[0]


@dataclass(frozen=True)
class SourceData:
    """All that training and extraction may see of a fold."""

    domains: list[str]
    classes: list[str]
    train: list[CachedImage]
    val: list[CachedImage]
    split: str
    skipped: dict[str, str]

    @property
    def uneven(self) -> bool:
        counts = Counter(image.label for image in self.train).values()
        return max(counts) >= UNEVEN * min(counts)

    def balanced_by(self, balance: str) -> bool:
        return balance == "on" or (balance == "auto" and self.uneven)

    def fingerprint(self) -> dict[str, str]:
        return {"training images": fingerprint(self.train), "validation images": fingerprint(self.val)}


def fingerprint(images: Sequence[CachedImage]) -> str:
    """Follows content, names and labels, but not the data set's place or its files' dates."""
    return f"{len(images)} files, {files.digest([image[:4] for image in images])}"


def image_bytes(size: Size) -> int:
    return 3 * math.prod(sides(size))


def cache_folder(out: Path) -> Path:
    return Path(os.environ.get("STYLEDG_CACHE") or out / ".cache").absolute()


class Decoded(NamedTuple):
    pixels: np.ndarray | str  # or the reason why there are none
    depth: Depth | None = None


def decode_files(paths: Sequence[Path], size: Size, reading: Reading) -> Iterator[Decoded]:
    def read(path: Path) -> Decoded:
        try:
            image, depth = decode(path, reading.intensity)
            return Decoded(reading.square(image, size), depth)
        except UnreadableImage as reason:
            return Decoded(str(reason))

    def if_small(path: Path) -> Decoded | None:
        return read(path) if pixel_count(path) <= LARGE_IMAGE else None

    step = max(1, min(DECODE_CHUNK, LARGE_IMAGE // math.prod(sides(size))))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), step):
            chunk = paths[start : start + step]
            # Large ones wait for this thread, so that memory does not grow with the threads.
            yield from (small or read(path) for path, small in zip(chunk, pool.map(if_small, chunk)))


class Entry(NamedTuple):
    """What the cache's index holds of a file."""

    content: str | None  # digests of its bytes and of its pixels
    picture: str | None
    problem: str | None
    depth: Depth | None


class ImageCache:
    def __init__(self, dataset: Dataset, folder: Path, exclude: Sequence[str] = ()) -> None:
        """Each `exclude` gets stores of its own, or it would replace those that a running job reads."""
        self.dataset, self.folder, self.exclude = dataset, folder, sorted(set(exclude))
        self.pictures: dict[str, str] = {}  # by path; copies share one, also in other lossless formats
        self._loaded: dict[tuple[str, Size, Reading], tuple[list[CachedImage], dict[str, str]]] = {}

    def domain(self, name: str, size: Size, reading: Reading) -> tuple[list[CachedImage], dict[str, str]]:
        """The readable images of a domain, and why each of the others was skipped."""
        if (name, size, reading) not in self._loaded:
            readable, skipped = self._loaded[name, size, reading] = self._load(name, size, reading)
            reasons = [f"{path} ({reason})" for path, reason in skipped.items()]
            if skipped:
                warn(f"skipped {len(skipped)} of the images in {name}: {some(reasons, 20)}")
            lost = {sample.label for sample in self.dataset.domains[name]} - {image.label for image in readable}
            if lost:
                what = f"the class {min(lost)} in {name}" if readable else name
                first = next(s.path for s in self.dataset.domains[name] if s.label == min(lost))
                raise UserError(
                    f"no image of {what} can be read, such as {first} ({skipped[first]}).\n"
                    "Mend or replace those files, or leave them out with --exclude."
                )
        return self._loaded[name, size, reading]

    def sources(
        self, test_domain: str, size: Size, split: str, reading: Reading, only: Sequence[str] = ()
    ) -> SourceData:
        readable, skipped = [], {}
        for name in only or self.dataset.sources(test_domain):
            own, unreadable = self.domain(name, size, reading)
            readable += own
            skipped.update(unreadable)
        split, parts = datasets.divide(self.dataset, readable, split, self.pictures)
        train, val = ([image for image in readable if parts[image.path] == part] for part in ("train", "val"))
        names = list(dict.fromkeys(image.domain for image in train))
        classes = datasets.class_list(image.label for image in train + val)
        if len(classes) < 2 or len(train) < 2 or not val:
            unit = "groups or distinct images" if split == "grouped" else "images"
            raise UserError(
                f"the source domains ({', '.join(names)}) give {len(classes)} classes, {len(train)} training and "
                f"{len(val)} validation images. Add images: at least two classes, and two {unit} in each."
            )
        return SourceData(names, classes, train, val, split, skipped)

    def _load(self, name: str, size: Size, reading: Reading) -> tuple[list[CachedImage], dict[str, str]]:
        samples = self.dataset.domains[name]
        paths = [self.dataset.root / sample.path for sample in samples]
        preparation = f"{size}px" if isinstance(size, int) else f"{size[0]}x{size[1]}px"
        preparation += "" if reading == Reading() else f"_{files.digest(asdict(reading))}"
        origin = (self.dataset.manifest or self.dataset.root).resolve()
        folder = self.folder / f"{preparation}-{files.digest([str(origin), name, *self.exclude])}"
        stamps = [(sample.path, path.exists() and files.stamp(path)) for sample, path in zip(samples, paths)]
        store = folder / f"{files.digest([stamps, extras()])}.uint8"
        with files.locked(folder):
            if not (entries := _read_index(store, len(paths) * image_bytes(size))):
                for outdated in folder.glob("[!.]*"):
                    outdated.unlink()
                files.need_room(self.folder, len(paths) * image_bytes(size), f"the images of {name} at {size} px")
                entries = _fill(store, paths, size, reading, name)
        listed = list(zip(samples, entries))
        deep.review({sample.path: Depth(*entry.depth) for sample, entry in listed if entry.depth}, name)
        self.pictures |= {sample.path: entry.picture for sample, entry in listed if entry.picture}
        readable = [
            CachedImage(sample.path, sample.label, name, entry.content, str(store), row)
            for row, (sample, entry) in enumerate(listed)
            if entry.content
        ]
        return readable, {sample.path: entry.problem for sample, entry in listed if entry.problem}


def _read_index(store: Path, size: int) -> list[Entry] | None:
    """Nothing if the store or its index is missing or damaged."""
    with suppress(UserError, FileNotFoundError, KeyError, TypeError):
        if store.stat().st_size == size:
            return [Entry(*entry) for entry in files.read_json(store.with_suffix(".json"))["entries"]]
    return None


def _fill(store: Path, paths: Sequence[Path], size: Size, reading: Reading, name: str) -> list[Entry]:
    entries = []
    decoded = tqdm(decode_files(paths, size, reading), f"decoding {name}", len(paths), leave=False, disable=None)
    with files.atomic(store) as file:
        for path, (pixels, depth) in zip(paths, decoded):
            if isinstance(pixels, str):
                entries.append(Entry(None, None, pixels, None))
                file.write(bytes(image_bytes(size)))
            else:
                picture = hashlib.sha256(pixels.tobytes()).hexdigest()[:16]
                entries.append(Entry(files.file_digest(path), picture, None, depth))
                file.write(pixels.tobytes())
    files.write_json(store.with_suffix(".json"), {"entries": entries})
    return entries


class PixelReader:
    """Rows of the memory-mapped cache, so that a data set need not fit in memory."""

    def __init__(self, images: Sequence[CachedImage], size: Size) -> None:
        self.images, self.size = images, size

    def __call__(self, indices: Sequence[int]) -> np.ndarray:
        images, shape = [self.images[index] for index in indices], (-1, *sides(self.size), 3)
        # Mapped for this call alone, or every page that was ever read would count as memory.
        maps = {store: np.memmap(store, np.uint8, "r").reshape(shape) for store in {image.store for image in images}}
        return np.stack([maps[image.store][image.row] for image in images])


def stream_order(contents: Sequence[str], seed: int) -> list[int]:
    """A shuffle by the files' digests and the seed: folder names are labels, so they get no say in the order."""
    return sorted(range(len(contents)), key=lambda index: files.digest([seed, contents[index]]))


class Stream:
    """The images of a folder, shuffled, decoded batch by batch."""

    def __init__(self, folder: Path, size: Size, seed: int, reading: Reading, exclude: Sequence[str] = ()) -> None:
        self.folder, self.size, self.reading = folder, size, reading
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Point --images at the folder that holds the images.")
        listed = (
            [path.relative_to(folder).as_posix() for path in find(folder)] for find in (images_below, others_below)
        )
        self.names, self.passed_over = (sorted(name for name in own if not excluded(name, exclude)) for own in listed)
        others = describe_suffixes(map(Path, self.passed_over))
        if not self.names:
            fix = f"It has {others}. {UNKNOWN_FIX}" if others else "Point --images at a folder of images."
            raise UserError(f"there are no images in {folder} or below it. {fix}")
        if others:
            warn(f"passed over {others}, such as {self.passed_over[0]}")
        self.order = stream_order([self._content(name) for name in self.names], seed)
        self.problems: dict[int, str] = {}
        self.depths: dict[str, deep.Depth] = {}

    def _content(self, name: str) -> str:
        try:
            return files.file_digest(self.folder / name)
        except OSError:  # decoding reports it
            return ""

    @property
    def readable(self) -> list[int]:
        """In the stream's order. Known after a whole pass."""
        return [index for index in self.order if index not in self.problems]

    def batches(self, batch_size: int, device: torch.device) -> Iterator[tuple[list[int], Tensor]]:

        rows, pixels = [], []
        decoded = decode_files([self.folder / self.names[index] for index in self.order], self.size, self.reading)
        for index, (image, depth) in zip(self.order, decoded):
            if isinstance(image, str):
                self.problems[index] = image
            else:
                rows.append(index)
                pixels.append(image)
            if depth:
                self.depths[self.names[index]] = depth
            if rows and (len(rows) == batch_size or index == self.order[-1]):
                yield rows, torch.from_numpy(np.stack(pixels)).to(device)
                rows, pixels = [], []

    def review(self) -> None:
        """After a whole pass: stop if nothing could be read, or if deep pixels were read wrongly."""
        if not self.readable:
            reasons = some([f"{self.names[index]} ({reason})" for index, reason in self.problems.items()], 2)
            raise UserError(f"no image in {self.folder} can be read: {reasons}. Mend them, or convert them to PNG.")
        deep.review(self.depths, str(self.folder))
