"""A store: one domain's images, decoded at one size, on disk.

It has four files: the pixels (.uint8), small copies for finding copies (.small), grey copies for finding overlaps and
marks (.grey), and an index (.json). Each has a row for every file of the domain, readable or not.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from styledg.data.audit.overlaps import SIDE as GREY
from styledg.data.decoding.images import Given, UnreadableImage, pixel_count
from styledg.data.decoding.preprocessing import Preprocessing, Size, sides
from styledg.runtime import files, tracing
from styledg.runtime.errors import progress
from styledg.runtime.store import read_entry, write_entry

Result = TypeVar("Result")

DECODE_CHUNK = 64  # images in memory at once
SMALL = 64  # the side of the small copies
LARGE_IMAGE = 8_000_000  # pixels


class CachedImage(NamedTuple):
    path: str
    label: str
    domain: str
    content: str  # the digest of the file's bytes
    store: str  # the cache file that holds the pixels
    row: int  # the image's place in that file
    picture: str  # the digest of the pixels
    full_size: tuple[int, int]  # the width and height before resizing

    @property
    def cache(self) -> Path:
        """The folder of the whole cache."""
        return Path(self.store).parent.parent


class Decoded(NamedTuple):
    rows: dict[str, np.ndarray]  # by the suffix of the store's file
    full_size: tuple[int, int]


def digest_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]


def image_bytes(size: Size) -> int:
    return 3 * math.prod(sides(size))


def row_bytes(size: Size) -> dict[str, int]:
    """By the suffix of the store's file."""
    return {".uint8": image_bytes(size), ".small": image_bytes(SMALL), ".grey": GREY**2}


def decode_files(images: Sequence[Given], size: Size, preprocessing: Preprocessing) -> Iterator[Decoded | str]:
    def decode(source: Given) -> Decoded:
        picture = preprocessing.picture(source)
        rows = {
            ".uint8": preprocessing.square(picture, size),
            ".small": Preprocessing().square(picture, SMALL),
            ".grey": Preprocessing().square(picture.convert("L"), GREY),
        }
        return Decoded(rows, picture.size)

    return in_threads(decode, images, size)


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
            for source, decoded in zip(chunk, pool.map(tracing.for_threads(decode_unless_large), chunk)):
                # Large images wait for this thread, so that memory does not grow with the threads.
                yield decode(source) if decoded is None else decoded


def read_index(store: Path, count: int, size: Size) -> dict[str, Any] | None:
    """Return a store's index, unless one of the store's files is missing or damaged, or other code has decoded it."""
    with suppress(FileNotFoundError):
        if all(store.with_suffix(suffix).stat().st_size == count * each for suffix, each in row_bytes(size).items()):
            return read_entry(store.with_suffix(".json"))
    return None


@tracing.recording()
def fill(store: Path, paths: Sequence[Path], size: Size, preprocessing: Preprocessing, name: str) -> dict[str, Any]:
    """Write a store, and return its index.

    The index has an entry for each file: the digests of its bytes and of its pixels and its full size, or else why it
    cannot be read.
    """
    preprocessing = preprocessing.for_images(paths, name)
    entries: list[list[Any] | str] = []
    decoded_images = progress(decode_files(paths, size, preprocessing), f"decoding {name}", len(paths))
    with ExitStack() as stack:
        opened = {suffix: stack.enter_context(files.atomic(store.with_suffix(suffix))) for suffix in row_bytes(size)}
        for path, decoded in zip(paths, decoded_images):
            if isinstance(decoded, str):  # An unreadable file keeps its row, filled with zeros.
                for suffix, count in row_bytes(size).items():
                    opened[suffix].write(bytes(count))
                entries.append(decoded)
            else:
                for suffix, row in decoded.rows.items():
                    opened[suffix].write(row)
                entries.append([files.file_digest(path), digest_of(decoded.rows[".uint8"]), decoded.full_size])
    write_entry(store.with_suffix(".json"), {"entries": entries, "range": preprocessing.found})
    return files.read_json(store.with_suffix(".json"))


class PixelReader:
    """Reads rows of the memory-mapped cache, so that a data set need not fit in memory."""

    def __init__(self, images: Sequence[CachedImage], size: Size, suffix: str = ".uint8") -> None:
        self.images = images
        self.suffix = suffix
        self.shape = sides(size) if suffix == ".grey" else (*sides(size), 3)

    def __call__(self, indices: Sequence[int]) -> np.ndarray:
        """Return the images at these indices as (B, H, W, 3) uint8, or the grey copies as (B, H, W)."""
        images = [self.images[index] for index in indices]
        # The stores are mapped for this call alone, or every page that was ever read would count as memory.
        mapped = {}
        for store in {image.store for image in images}:
            mapped[store] = np.memmap(Path(store).with_suffix(self.suffix), np.uint8, "r").reshape(-1, *self.shape)
        return np.stack([mapped[image.store][image.row] for image in images])


def small_copies(images: Sequence[CachedImage]) -> PixelReader:
    return PixelReader(images, SMALL, ".small")


def grey_copies(images: Sequence[CachedImage]) -> PixelReader:
    return PixelReader(images, GREY, ".grey")
