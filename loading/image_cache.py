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
from tqdm import tqdm

import datasets
from datasets import Dataset
from loading import deep_pixels, splits
from loading.deep_pixels import Depth
from loading.images import AS_RELEASED, Reading, Size, UnreadableImage, decode, extras, header, read_square, sides
from plumbing import files
from plumbing.errors import UserError, some, warn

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
    def read(path: Path, ordinary: bool = False) -> Decoded:
        try:
            if ordinary and reading == AS_RELEASED:
                return Decoded(read_square(path, size))
            image, depth = decode(path, reading.intensity)
            return Decoded(reading.square(image, size), depth)
        except UnreadableImage as reason:
            return Decoded(str(reason))

    def if_small(path: Path) -> Decoded | None:
        pixels, ordinary = header(path)
        return read(path, ordinary) if pixels <= LARGE_IMAGE else None

    step = max(1, min(DECODE_CHUNK, LARGE_IMAGE // math.prod(sides(size))))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), step):
            chunk = paths[start : start + step]
            # Large ones wait for this thread, so that memory does not grow with the threads.
            yield from (small or read(path) for path, small in zip(chunk, pool.map(if_small, chunk)))


def decode_all(paths: Sequence[Path], size: Size) -> Iterator[np.ndarray | str]:
    """Each image's pixels, or the reason why it has none."""
    return (decoded.pixels for decoded in decode_files(paths, size, AS_RELEASED))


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

    def domain(self, name: str, size: Size, reading: Reading = AS_RELEASED) -> tuple[list[CachedImage], dict[str, str]]:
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
        self, test_domain: str, size: Size, split: str, reading: Reading = AS_RELEASED, only: Sequence[str] = ()
    ) -> SourceData:
        readable, skipped = [], {}
        for name in only or self.dataset.sources(test_domain):
            own, unreadable = self.domain(name, size, reading)
            readable += own
            skipped.update(unreadable)
        split, parts = splits.divide(self.dataset, readable, split, self.pictures)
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
        preparation += "" if reading == AS_RELEASED else f"_{files.digest(asdict(reading))}"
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
        deep_pixels.review({sample.path: Depth(*entry.depth) for sample, entry in listed if entry.depth}, name)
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
