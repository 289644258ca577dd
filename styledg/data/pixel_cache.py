"""Images decoded and resized: once into a cache that every fold, seed and stage shares, or as a stream."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from styledg import datasets
from styledg.data import copies
from styledg.data.images import Given, Reading, Size, UnreadableImage, extras, pixel_count, sides
from styledg.data.layouts import PARTS
from styledg.datasets import Dataset
from styledg.runtime import files
from styledg.runtime.errors import UserError, progress, some, warn

DECODE_CHUNK = 64  # images in memory at once
SMALL = 64  # the side of the copies by which twins are found
DECODER = 2  # goes up when a file would give other pixels than it did
LARGE_IMAGE = 8_000_000  # pixels

Parts = Mapping[str, str] | None  # by path: train or val
Decoded = tuple[np.ndarray, np.ndarray] | str  # the pixels and a small copy for finding twins, or why there are none


class CachedImage(NamedTuple):
    path: str
    label: str
    domain: str
    content: str  # digest of the file's bytes
    store: str  # the cache file, and the image's row in it
    row: int
    picture: str  # digest of the pixels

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
    notes: list[str]  # on the split

    def fingerprint(self) -> dict[str, str]:
        return {"training images": fingerprint(self.train), "validation images": fingerprint(self.val)}

    @property
    def by_domain(self) -> dict[str, list[CachedImage]]:
        """The training images."""
        return {name: [image for image in self.train if image.domain == name] for name in self.domains}


@dataclass(frozen=True)
class Fold:
    sources: SourceData
    target: list[CachedImage]  # the images that are scored
    skipped: dict[str, str]
    left_out: list[str]  # those of which the sources have a copy, a near copy or the group

    @property
    def unseen_classes(self) -> list[str]:
        return datasets.class_list({image.label for image in self.target} - set(self.sources.classes))


def fingerprint(images: Sequence[CachedImage]) -> str:
    """Follows content, names and labels, but not the data set's place or its files' dates."""
    return f"{len(images)} files, {files.digest([image[:4] for image in images])}"


def image_bytes(size: Size) -> int:
    return 3 * math.prod(sides(size))


def cache_folder(out: Path) -> Path:
    return Path(os.environ.get("STYLEDG_CACHE") or out / ".cache").absolute()


def decode_files(images: Sequence[Given], size: Size, reading: Reading) -> Iterator[Decoded]:
    def read(given: Given) -> Decoded:
        try:
            return reading.square(image := reading.picture(given), size), Reading().square(image, SMALL)
        except UnreadableImage as reason:
            return str(reason)

    def if_small(given: Given) -> Decoded | None:
        return None if isinstance(given, Path) and pixel_count(given) > LARGE_IMAGE else read(given)

    step = max(1, min(DECODE_CHUNK, LARGE_IMAGE // math.prod(sides(size))))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for chunk in (images[start : start + step] for start in range(0, len(images), step)):
            # Large ones wait for this thread, so that memory does not grow with the threads.
            yield from (small or read(given) for given, small in zip(chunk, pool.map(if_small, chunk)))


class ImageCache:
    def __init__(self, dataset: Dataset, folder: Path, exclude: Sequence[str] = ()) -> None:
        """Each `exclude` gets stores of its own, or it would replace those that a running job reads."""
        self.dataset, self.folder, self.exclude = dataset, folder, sorted(set(exclude))
        self.ranges: dict[str, str] = {}  # by domain, as its deep pixels show them
        self._twins: dict[str, dict[str, str]] = {}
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
        self, test_domain: str, size: Size, split: str, reading: Reading, only: Sequence[str] = (), stored: Parts = None
    ) -> SourceData:
        """`stored` gives the paths' parts in a finished run, which keeps its split whatever the rules are now."""
        readable, skipped = [], {}
        for name in only or self.dataset.sources(test_domain):
            own, unreadable = self.domain(name, size, reading)
            readable += own
            skipped.update(unreadable)
        if stored is None:
            split, parts, notes = datasets.divide(self.dataset, readable, split, partial(self.twins, readable))
        else:
            unused = {path: "test" for path, part in self.dataset.parts.items() if part != "train"}
            parts, notes = dict.fromkeys((one.path for one in readable), "train") | unused | dict(stored), []
        train, val = ([image for image in readable if parts[image.path] == part] for part in ("train", "val"))
        names = list(dict.fromkeys(image.domain for image in train))
        classes = datasets.class_list(image.label for image in train + val)
        if (len(classes) < 2 and classes != [""]) or len(train) < 2 or not val:
            unit = "groups or distinct images" if split == "grouped" else "images"
            raise UserError(
                f"the source domains ({', '.join(names)}) give {len(classes)} classes, {len(train)} training and "
                f"{len(val)} validation images. Add images: at least two classes, and two {unit} in each."
            )
        return SourceData(names, classes, train, val, split, skipped, notes)

    def target(self, name: str, sources: SourceData, size: Size, reading: Reading, split: str) -> Fold:
        images, skipped = self.domain(name, size, reading)
        seen, left_out = sources.train + sources.val, []
        if not datasets.is_published(self.dataset, split):
            ties = [self.dataset.groups, self.twins(seen + images)]
            left_out = datasets.tied_to([image.path for image in seen], [image.path for image in images], ties)
        scored = {image.path for image in images}.difference(left_out)
        return Fold(sources, [image for image in images if image.path in scored], skipped, left_out)

    def twins(self, images: Sequence[CachedImage]) -> dict[str, str]:
        """By path, a name that copies and near copies share."""
        if (key := fingerprint(images)) not in self._twins:
            small = PixelReader(
                [one._replace(store=str(Path(one.store).with_suffix(".small"))) for one in images], SMALL
            )
            self._twins[key] = dict(zip((one.path for one in images), map(str, copies.families(small, len(images)))))
        return self._twins[key]

    def _load(self, name: str, size: Size, reading: Reading) -> tuple[list[CachedImage], dict[str, str]]:
        first = next((part for part in self.dataset.domains if PARTS.get(part.lower()) == "train"), name)
        if self.dataset.domains_are_parts and name != first:  # one site has one range
            self.domain(first, size, reading)
            reading = replace(reading, found=self.ranges.get(first, reading.found))
        samples = self.dataset.domains[name]
        paths = [self.dataset.root / sample.path for sample in samples]
        preparation = f"{size}px" if isinstance(size, int) else f"{size[0]}x{size[1]}px"
        origin = [str((self.dataset.manifest or self.dataset.root).resolve()), name, *self.exclude, asdict(reading)]
        folder = self.folder / f"{preparation}-{files.digest(origin)}"
        stamps = [(sample.path, path.exists() and files.stamp(path)) for sample, path in zip(samples, paths)]
        store, index = folder / f"{files.digest([stamps, extras(), DECODER])}.uint8", {}
        with files.locked(folder):
            with suppress(UserError, FileNotFoundError):  # missing or damaged
                if store.stat().st_size == len(paths) * image_bytes(size) and store.with_suffix(".small").exists():
                    index = files.read_json(store.with_suffix(".json"))
            if "entries" not in index:
                for outdated in folder.glob("[!.]*"):
                    outdated.unlink()
                needed = len(paths) * (image_bytes(size) + image_bytes(SMALL))
                files.need_room(self.folder, needed, f"the images of {name}")
                index = _fill(store, paths, size, reading.for_images(paths, name), name)
        if index["range"]:
            self.ranges[name] = index["range"]
            print(f"The deep pixels of {name} are read as with --intensity {index['range']}")
        readable, skipped = [], {}
        for row, (sample, entry) in enumerate(zip(samples, index["entries"])):
            if isinstance(entry, str):
                skipped[sample.path] = entry
            else:
                readable.append(CachedImage(*sample, name, entry[0], str(store), row, entry[1]))
        return readable, skipped


def _fill(store: Path, paths: Sequence[Path], size: Size, reading: Reading, name: str) -> dict[str, Any]:
    """The index has an entry for each file: the digests of its bytes and of its pixels, or why it cannot be read."""
    entries: list[list[str] | str] = []
    decoded = progress(decode_files(paths, size, reading), f"decoding {name}", len(paths))
    with files.atomic(store) as file, files.atomic(store.with_suffix(".small")) as small:
        for path, found in zip(paths, decoded):
            blank = isinstance(found, str)
            file.write(bytes(image_bytes(size)) if blank else found[0])
            small.write(bytes(image_bytes(SMALL)) if blank else found[1])
            entries.append(found if isinstance(found, str) else [files.file_digest(path), digest_of(found[0])])
    files.write_json(store.with_suffix(".json"), index := {"entries": entries, "range": reading.found})
    return index


def digest_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]


class PixelReader:
    """Rows of the memory-mapped cache, so that a data set need not fit in memory."""

    def __init__(self, images: Sequence[CachedImage], size: Size) -> None:
        self.images, self.size = images, size

    def __call__(self, indices: Sequence[int]) -> np.ndarray:
        images, shape = [self.images[index] for index in indices], (-1, *sides(self.size), 3)
        # Mapped for this call alone, or every page that was ever read would count as memory.
        maps = {store: np.memmap(store, np.uint8, "r").reshape(shape) for store in {image.store for image in images}}
        return np.stack([maps[image.store][image.row] for image in images])
