"""Each image decoded and resized once: a uint8 file per domain and size, shared by every fold, seed and stage."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import datasets
from datasets import Dataset, Sample
from loading.images import UnreadableImage, read_square
from plumbing import files
from plumbing.errors import UserError, some, warn

DECODE_CHUNK = 64  # images in memory at once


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

    def fingerprint(self) -> dict[str, str]:
        return {"training images": fingerprint(self.train), "validation images": fingerprint(self.val)}


def fingerprint(images: Sequence[CachedImage]) -> str:
    """Follows content, names and labels, but not the data set's place or its files' dates."""
    return f"{len(images)} files, {files.digest([image[:4] for image in images])}"


def cache_folder(out: Path) -> Path:
    return Path(os.environ.get("STYLEDG_CACHE") or out / ".cache").absolute()


def decode_all(paths: Sequence[Path], size: int) -> Iterator[np.ndarray | str]:
    """Each image's pixels, or the reason why it has none."""

    def decode(path: Path) -> np.ndarray | str:
        try:
            return read_square(path, size)
        except UnreadableImage as reason:
            return str(reason)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), DECODE_CHUNK):
            yield from pool.map(decode, paths[start : start + DECODE_CHUNK])


class ImageCache:
    def __init__(self, dataset: Dataset, folder: Path) -> None:
        self.dataset, self.folder = dataset, folder
        self._loaded: dict[tuple[str, int], tuple[list[CachedImage], dict[str, str]]] = {}

    def domain(self, name: str, size: int) -> tuple[list[CachedImage], dict[str, str]]:
        """The readable images of a domain, and why each of the others was skipped."""
        if (name, size) not in self._loaded:
            images, skipped = self._loaded[name, size] = self._load(name, size)
            if skipped:
                listing = some([f"{path} ({reason})" for path, reason in skipped.items()], 20)
                warn(f"skipped {len(skipped)} of the images in {name}: {listing}")
            if not images:
                raise UserError(f"no image of {name} can be read. Replace its files or remove the folder.")
        return self._loaded[name, size]

    def sources(self, test_domain: str, size: int, split: str) -> SourceData:
        names = self.dataset.sources(test_domain)
        lists = [datasets.official_validation(self.dataset, name) if split == "official" else None for name in names]
        official = all(chosen is not None for chosen in lists)
        train, val, skipped = [], [], {}
        for name, listed in zip(names, lists):
            images, unreadable = self.domain(name, size)
            samples = (Sample(image.path, image.label) for image in images)
            chosen = listed if official and listed is not None else datasets.stratified_validation(samples)
            train += [image for image in images if image.path not in chosen]
            val += [image for image in images if image.path in chosen]
            skipped.update(unreadable)
        classes = datasets.class_list(image.label for image in train + val)
        if len(classes) < 2 or len(train) < 2 or not val:
            raise UserError(
                f"the source domains ({', '.join(names)}) give {len(classes)} classes, {len(train)} training and "
                f"{len(val)} validation images. Add images: at least two classes, and two images in each."
            )
        return SourceData(names, classes, train, val, "official" if official else "stratified", skipped)

    def _load(self, name: str, size: int) -> tuple[list[CachedImage], dict[str, str]]:
        samples = self.dataset.domains[name]
        paths = [self.dataset.root / sample.path for sample in samples]
        folder = self.folder / f"{size}px-{files.digest([str(self.dataset.root.resolve()), name])}"
        state = files.digest([(s.path, path.exists() and files.stamp(path)) for s, path in zip(samples, paths)])
        store, index_file = folder / f"{state}.uint8", folder / f"{state}.json"
        with files.locked(folder):
            if not (index_file.exists() and store.exists() and store.stat().st_size == len(paths) * size * size * 3):
                for outdated in folder.glob("[!.]*"):
                    outdated.unlink()
                files.need_room(self.folder, len(paths) * size * size * 3, f"the images of {name} at {size} px")
                problems = _fill(store, paths, size, name)
                contents = [None if problem else files.file_digest(path) for path, problem in zip(paths, problems)]
                files.write_json(index_file, {"contents": contents, "problems": problems})
            index = files.read_json(index_file)
        images = [
            CachedImage(sample.path, sample.label, name, content, str(store), row)
            for row, (sample, content) in enumerate(zip(samples, index["contents"]))
            if content
        ]
        return images, {sample.path: problem for sample, problem in zip(samples, index["problems"]) if problem}


def _fill(store: Path, paths: Sequence[Path], size: int, name: str) -> list[str | None]:
    problems = []
    with files.atomic(store) as file:
        for pixels in tqdm(decode_all(paths, size), f"decoding {name}", len(paths), leave=False, disable=None):
            problems.append(pixels if isinstance(pixels, str) else None)
            file.write(bytes(size * size * 3) if isinstance(pixels, str) else pixels.tobytes())
    return problems


class PixelReader:
    """Rows of the memory-mapped cache, so that a data set need not fit in memory."""

    def __init__(self, images: Sequence[CachedImage], size: int) -> None:
        self.images, self.size = images, size

    def __call__(self, indices: Sequence[int]) -> np.ndarray:
        images, shape = [self.images[index] for index in indices], (-1, self.size, self.size, 3)
        # Mapped for this call alone, or every page that was ever read would count as memory.
        maps = {store: np.memmap(store, np.uint8, "r").reshape(shape) for store in {image.store for image in images}}
        return np.stack([maps[image.store][image.row] for image in images])
