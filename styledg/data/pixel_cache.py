"""Images decoded and resized: once into a cache that every fold, seed and stage shares, or as a stream.

A store holds one domain at one size in three files: the pixels (.uint8), small copies for finding twins (.small),
and an index (.json). Each has a row for every file of the domain, readable or not.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from styledg import datasets
from styledg.data import copies
from styledg.data.images import Given, Reading, Size, UnreadableImage, extras, pixel_count, sides
from styledg.data.layouts import PARTS, Dataset
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, some, warn

Result = TypeVar("Result")

DECODE_CHUNK = 64  # images in memory at once
SMALL = 64  # the side of the copies by which twins are found
DECODER = 3  # This goes up when a file would give other pixels than it did.
LARGE_IMAGE = 8_000_000  # pixels

Parts = Mapping[str, str] | None  # by path: train or val


class Decoded(NamedTuple):
    pixels: np.ndarray
    small_copy: np.ndarray  # for finding twins


class CachedImage(NamedTuple):
    path: str
    label: str
    domain: str
    content: str  # the digest of the file's bytes
    store: str  # the cache file that holds the pixels
    row: int  # the image's place in that file
    picture: str  # the digest of the pixels

    @property
    def cache(self) -> Path:
        """The folder of the whole cache."""
        return Path(self.store).parent.parent

    @property
    def preparation(self) -> str:
        """The size that the image was brought to, as its store's folder names it, such as 224px."""
        return Path(self.store).parent.name.rpartition("-")[0]


LoadedDomain = tuple[list[CachedImage], dict[str, str]]  # the readable images, and by path why the others are not


@dataclass(frozen=True)
class SourceData:
    """All that training and extraction may see of a fold."""

    domains: list[str]
    classes: list[str]
    train: list[CachedImage]
    val: list[CachedImage]
    split: str
    skipped: dict[str, str]  # by path, why an image cannot be read
    notes: list[str]  # on the split

    def fingerprint(self) -> dict[str, str]:
        return {"training images": fingerprint(self.train), "validation images": fingerprint(self.val)}

    @property
    def by_domain(self) -> dict[str, list[CachedImage]]:
        """The training images of each domain."""
        return {name: [image for image in self.train if image.domain == name] for name in self.domains}


@dataclass(frozen=True)
class Fold:
    """The sources, and the held-out domain that goes with them."""

    sources: SourceData
    target: list[CachedImage]  # the images that are scored
    skipped: dict[str, str]  # by path, why a target image cannot be read
    left_out: list[str]  # the target's paths of which the sources have a copy, a near copy or the group

    @property
    def unseen_classes(self) -> list[str]:
        target_classes = {image.label for image in self.target}
        return datasets.class_list(target_classes - set(self.sources.classes))


def fingerprint(images: Sequence[CachedImage]) -> str:
    """Identify images by content, names and labels, but not by the data set's place or its files' dates."""
    identities = [(image.path, image.label, image.domain, image.content) for image in images]
    return f"{len(images)} files, {files.digest(identities)}"


def digest_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]


def image_bytes(size: Size) -> int:
    return 3 * math.prod(sides(size))


def cache_folder(out: Path) -> Path:
    return Path(os.environ.get("STYLEDG_CACHE") or out / ".cache").absolute()


def decode_files(images: Sequence[Given], size: Size, reading: Reading) -> Iterator[Decoded | str]:
    def pixels_and_small_copy(source: Given) -> Decoded:
        picture = reading.picture(source)
        return Decoded(reading.square(picture, size), Reading().square(picture, SMALL))

    return in_threads(pixels_and_small_copy, images, size)


def in_threads(read: Callable[[Given], Result], images: Sequence[Given], size: Size) -> Iterator[Result | str]:
    """Yield in order what `read` gives for each image, or the reason why it cannot be read."""

    def decode(source: Given) -> Result | str:
        try:
            return read(source)
        except UnreadableImage as reason:
            return str(reason)

    def decode_unless_large(source: Given) -> Result | str | None:
        if isinstance(source, Path) and pixel_count(source) > LARGE_IMAGE:
            return None
        return decode(source)

    chunk_size = max(1, min(DECODE_CHUNK, LARGE_IMAGE // math.prod(sides(size))))
    threads = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(images), chunk_size):
            chunk = images[start : start + chunk_size]
            for source, decoded in zip(chunk, pool.map(decode_unless_large, chunk)):
                # Large images wait for this thread, so that memory does not grow with the threads.
                yield decode(source) if decoded is None else decoded


class ImageCache:
    """A data set's decoded images, by domain and by fold."""

    def __init__(self, dataset: Dataset, folder: Path, exclude: Sequence[str] = ()) -> None:
        """Each `exclude` gets stores of its own, or it would replace those that a running job reads."""
        self.dataset = dataset
        self.folder = folder
        self.exclude = sorted(set(exclude))
        self.ranges: dict[str, str] = {}  # by domain, the range that its deep pixels show
        self._twins: dict[str, dict[str, str]] = {}  # by the images' fingerprint
        self._loaded: dict[tuple[str, Size, Reading], LoadedDomain] = {}

    def domain(self, name: str, size: Size, reading: Reading) -> LoadedDomain:
        """Return the readable images of a domain, and why each of the others was skipped."""
        key = (name, size, reading)
        if key not in self._loaded:
            readable, skipped = self._load(name, size, reading)
            self._report_skipped(name, readable, skipped)
            self._loaded[key] = (readable, skipped)
        return self._loaded[key]

    def sources(
        self, test_domain: str, size: Size, split: str, reading: Reading, only: Sequence[str] = (), stored: Parts = None
    ) -> SourceData:
        """Load and split the domains other than `test_domain`, or those in `only`.

        `stored` gives the paths' parts in a finished run, which keeps its split whatever the rules are now.
        """
        images = []
        skipped = {}
        for name in only or self.dataset.sources(test_domain):
            readable, unreadable = self.domain(name, size, reading)
            images += readable
            skipped.update(unreadable)
        if stored is None:
            split, parts, notes = datasets.divide(self.dataset, images, split, partial(self.twins, images))
        else:
            parts = self._restore_parts(images, stored)
            notes = []
        train = [image for image in images if parts[image.path] == "train"]
        val = [image for image in images if parts[image.path] == "val"]
        domains = list(dict.fromkeys(image.domain for image in train))
        classes = datasets.class_list(image.label for image in train + val)
        data = SourceData(domains, classes, train, val, split, skipped, notes)
        _check_enough_to_train(data)
        return data

    def target(self, name: str, sources: SourceData, size: Size, reading: Reading, split: str) -> Fold:
        """Load the held-out domain. Outside the papers' protocol, images that are tied to a source's are left out."""
        images, skipped = self.domain(name, size, reading)
        left_out = []
        if not datasets.is_published(self.dataset, split):
            source_images = sources.train + sources.val
            ties = [self.dataset.groups, self.twins(source_images + images)]
            source_paths = [image.path for image in source_images]
            target_paths = [image.path for image in images]
            left_out = datasets.tied_to(source_paths, target_paths, ties)
        unscored = set(left_out)
        scored = [image for image in images if image.path not in unscored]
        return Fold(sources, scored, skipped, left_out)

    def twins(self, images: Sequence[CachedImage]) -> dict[str, str]:
        """Give each path a name that its copies and near copies share."""
        key = fingerprint(images)
        if key not in self._twins:
            small_copies = [image._replace(store=str(_small_store(Path(image.store)))) for image in images]
            families = copies.families(PixelReader(small_copies, SMALL), len(images))
            self._twins[key] = {image.path: str(family) for image, family in zip(images, families)}
        return self._twins[key]

    def _restore_parts(self, images: Sequence[CachedImage], stored: Mapping[str, str]) -> dict[str, str]:
        """A path that the run did not store is for training, unless the user's own split holds it back."""
        parts = {image.path: "train" for image in images}
        for path, part in self.dataset.parts.items():
            if part != "train":
                parts[path] = "test"
        parts.update(stored)
        return parts

    def _report_skipped(self, name: str, readable: Sequence[CachedImage], skipped: Mapping[str, str]) -> None:
        """Warn of unreadable images, and stop if a class has no others."""
        if skipped:
            reasons = [f"{path} ({reason})" for path, reason in skipped.items()]
            warn(f"skipped {len(skipped)} of the images in {name}: {some(reasons, 20)}")
        samples = self.dataset.domains[name]
        lost_classes = {sample.label for sample in samples} - {image.label for image in readable}
        if lost_classes:
            label = min(lost_classes)
            what = f"the class {label} in {name}" if readable else name
            example = next(sample.path for sample in samples if sample.label == label)
            raise UserError(
                f"no image of {what} can be read, such as {example} ({skipped[example]}).\n"
                "Mend or replace those files, or leave them out with --exclude."
            )

    def _load(self, name: str, size: Size, reading: Reading) -> LoadedDomain:
        reading = self._with_training_range(name, size, reading)
        samples = self.dataset.domains[name]
        paths = [self.dataset.root / sample.path for sample in samples]
        store = self._store_path(name, paths, size, reading)
        with files.locked(store.parent):
            index = _read_index(store, len(paths), size)
            if "entries" not in index:
                for outdated in store.parent.glob("[!.]*"):  # all but the lock
                    outdated.unlink()
                needed_bytes = len(paths) * (image_bytes(size) + image_bytes(SMALL))
                files.need_room(self.folder, needed_bytes, f"the images of {name}")
                index = _fill(store, paths, size, reading.for_images(paths, name), name)
        if index["range"]:
            self.ranges[name] = index["range"]
            print(f"The deep pixels of {name} are read as with --intensity {index['range']}")
        readable = []
        skipped = {}
        for row, (sample, entry) in enumerate(zip(samples, index["entries"])):
            if isinstance(entry, str):
                skipped[sample.path] = entry
            else:
                content, picture = entry
                readable.append(CachedImage(sample.path, sample.label, name, content, str(store), row, picture))
        return readable, skipped

    def _with_training_range(self, name: str, size: Size, reading: Reading) -> Reading:
        """One site has one range, so its val and test parts are read with that of its train part."""
        training_parts = [part for part in self.dataset.domains if PARTS.get(part.lower()) == "train"]
        if not self.dataset.domains_are_parts or not training_parts or name == training_parts[0]:
            return reading
        self.domain(training_parts[0], size, reading)  # Loading it finds its range.
        return replace(reading, found=self.ranges.get(training_parts[0], reading.found))

    def _store_path(self, name: str, paths: Sequence[Path], size: Size, reading: Reading) -> Path:
        """The folder's name follows what is read and how. The file's name follows the files' state and the decoders."""
        preparation = f"{size}px" if isinstance(size, int) else f"{size[0]}x{size[1]}px"
        origin = (self.dataset.manifest or self.dataset.root).resolve()
        folder_digest = files.digest([str(origin), name, *self.exclude, asdict(reading)])
        stamps = []
        for sample, path in zip(self.dataset.domains[name], paths):
            stamp = files.stamp(path) if path.exists() else False
            stamps.append((sample.path, stamp))
        file_digest = files.digest([stamps, extras(), DECODER])
        return self.folder / f"{preparation}-{folder_digest}" / f"{file_digest}.uint8"


def _check_enough_to_train(data: SourceData) -> None:
    is_unlabelled = data.classes == [""]
    has_enough_classes = len(data.classes) >= 2 or is_unlabelled
    if has_enough_classes and len(data.train) >= 2 and data.val:
        return
    unit = "groups or distinct images" if data.split == "grouped" else "images"
    raise UserError(
        f"the source domains ({', '.join(data.domains)}) give {len(data.classes)} classes, {len(data.train)} training "
        f"and {len(data.val)} validation images. Add images: at least two classes, and two {unit} in each."
    )


def _small_store(store: Path) -> Path:
    return store.with_suffix(".small")


def _read_index(store: Path, count: int, size: Size) -> dict[str, Any]:
    """Return a store's index. It is empty if any of the store's files is missing or damaged."""
    with suppress(UserError, FileNotFoundError):
        if store.stat().st_size == count * image_bytes(size) and _small_store(store).exists():
            return files.read_json(store.with_suffix(".json"))
    return {}


def _fill(store: Path, paths: Sequence[Path], size: Size, reading: Reading, name: str) -> dict[str, Any]:
    """Write a store, and return its index.

    The index has an entry for each file: the digests of its bytes and of its pixels, or why it cannot be read.
    """
    entries: list[list[str] | str] = []
    decoded_images = progress(decode_files(paths, size, reading), f"decoding {name}", len(paths))
    with files.atomic(store) as pixel_file, files.atomic(_small_store(store)) as small_file:
        for path, decoded in zip(paths, decoded_images):
            if isinstance(decoded, str):  # An unreadable file keeps its row, filled with zeros.
                pixel_file.write(bytes(image_bytes(size)))
                small_file.write(bytes(image_bytes(SMALL)))
                entries.append(decoded)
            else:
                pixel_file.write(decoded.pixels)
                small_file.write(decoded.small_copy)
                entries.append([files.file_digest(path), digest_of(decoded.pixels)])
    index = {"entries": entries, "range": reading.found}
    files.write_json(store.with_suffix(".json"), index)
    return index


class PixelReader:
    """Reads rows of the memory-mapped cache, so that a data set need not fit in memory."""

    def __init__(self, images: Sequence[CachedImage], size: Size) -> None:
        self.images = images
        self.size = size

    def __call__(self, indices: Sequence[int]) -> np.ndarray:
        """Return the images at these indices as (B, H, W, 3) uint8."""
        images = [self.images[index] for index in indices]
        height, width = sides(self.size)
        stores = {image.store for image in images}
        # The stores are mapped for this call alone, or every page that was ever read would count as memory.
        mapped = {store: np.memmap(store, np.uint8, "r").reshape(-1, height, width, 3) for store in stores}
        return np.stack([mapped[image.store][image.row] for image in images])
