"""What the caches keep on disk. Each entry names the code that made it, and counts as absent once that is edited."""

import math
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from styledg.runtime import files, migrate, tracing
from styledg.runtime.errors import UserError, first_line, warn

SHARD = 128  # images that are written together; a kill loses at most so many
LEAST_BYTES = 100_000  # that a shard counts for, so that a limit on the size also limits the number of files


def write_entry(path: Path, content: Mapping[str, Any]) -> None:
    """Call it inside the recording of the work."""
    files.write_json(path, {**files.header(), "code": tracing.record(), **content})


def read_entry(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged, or if other code has made it."""
    with suppress(UserError, KeyError, FileNotFoundError):
        entry = files.read_json(path)
        if not migrate.other_release(entry) and not tracing.edits(entry["code"]):
            return entry
    return None


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """A value that JSON can hold."""
    entry = read_entry(path)
    if entry is None:
        with tracing.recording():
            write_entry(path, {"value": compute()})
        entry = files.read_json(path)
    tracing.include(entry["code"].items())
    return entry["value"]


class Store:
    """One output of a network: a row of float32 for each image, by the digest of its pixels.

    The rows lie in shards. Each is a file of raw rows, and then a JSON file that lists their images and marks it whole.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, int]] = {}  # each picture's file of rows, and its row there
        self.indexes: dict[Path, dict[str, Any]] = {}  # by the file of rows
        self.unsaved: dict[str, Tensor] = {}
        self.trace: tracing.Trace = set()  # of the code that has given the new rows
        for rows_file in sorted(folder.glob("*.rows")):
            index = read_entry(rows_file.with_suffix(".json"))
            if index and rows_file.stat().st_size == 4 * math.prod(index["shape"]):  # and so is not cut short
                self.places |= {picture: (rows_file, row) for row, picture in enumerate(index.pop("pictures"))}
                self.indexes[rows_file] = index

    def read(self, pictures: Sequence[str]) -> dict[str, Tensor]:
        """The rows that were saved before the store was opened."""
        found = {}
        for picture in self.places.keys() & pictures:
            rows_file, row = self.places[picture]
            _, *shape = self.indexes[rows_file]["shape"]
            values = np.fromfile(rows_file, np.float32, math.prod(shape), offset=4 * math.prod(shape) * row)
            found[picture] = torch.from_numpy(values).view(shape)
        for rows_file in {self.places[picture][0] for picture in found}:
            tracing.include(self.indexes[rows_file]["code"].items())
        return found

    def add(self, rows: Mapping[str, Tensor], trace: tracing.Trace) -> None:
        self.unsaved |= rows
        self.trace |= trace
        if len(self.unsaved) >= SHARD:
            self.save()

    def save(self) -> None:
        pictures = list(self.unsaved)
        rows = torch.stack([self.unsaved.pop(picture) for picture in pictures])
        rows_file = self.folder / f"{uuid.uuid4().hex}.rows"
        with files.atomic(rows_file) as file:
            file.write(rows.numpy().data)
        with tracing.recording(set(self.trace)):
            write_entry(rows_file.with_suffix(".json"), {"shape": rows.shape, "pictures": pictures})


class OutputCache:
    """A network's outputs for one pass over some images. Use it in a `with`, whose end saves the last rows.

    `origins` has a digest for each thing that outputs can depend on, and `around` is the code within which all of them
    are computed. If the folder cannot be used, the cache says so once, and the network runs as without it.
    """

    def __init__(self, folder: Path, origins: Mapping[Hashable, str], around: tracing.Trace, most_bytes: float) -> None:
        self.folder = folder
        self.origins = origins
        self.around = around
        self.most_bytes = most_bytes
        self.stores: dict[str, Store] = {}
        self.is_usable = True

    def __enter__(self) -> "OutputCache":
        return self

    def __exit__(self, *error: object) -> None:
        if any(error):
            return
        with self._or_give_up():
            for store in self.stores.values():
                if store.unsaved and self.is_usable:
                    store.save()
            if any(store.trace for store in self.stores.values()):
                self._delete_the_oldest()

    def rows(
        self, name: str, origin: Hashable, pictures: Sequence[str], compute: Callable[[list[int]], Tensor]
    ) -> Tensor:
        """An output for each picture. `compute` gets the places of those that are missing."""
        found: dict[str, Tensor] = {}
        if self.is_usable:
            with self._or_give_up():
                if name not in self.stores:
                    self.stores[name] = Store(self.folder / files.digest([name, self.origins[origin]]))
                found = self.stores[name].read(pictures)
        missing = [place for place, picture in enumerate(pictures) if picture not in found]
        if missing:
            with tracing.recording() as trace:
                computed = dict(zip([pictures[place] for place in missing], compute(missing).float().cpu()))
            tracing.include(trace)
            found |= computed
            if self.is_usable:
                with self._or_give_up():
                    self.stores[name].add(computed, trace | self.around)
        return torch.stack([found[picture] for picture in pictures])

    def _delete_the_oldest(self) -> None:
        shards = [(rows_file.stat(), rows_file) for rows_file in self.folder.glob("*/*.rows")]
        used = 0.0
        for status, rows_file in sorted(shards, key=lambda shard: -shard[0].st_mtime_ns):
            used += max(status.st_size, min(LEAST_BYTES, self.most_bytes / 1000))
            if used > self.most_bytes:
                rows_file.with_suffix(".json").unlink(missing_ok=True)
                rows_file.unlink(missing_ok=True)

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.is_usable = False
            warn(
                f"embeddings are not cached, since {self.folder} cannot be used ({first_line(error)}). "
                "The answers are the same. Point $STYLEDG_CACHE at another folder to cache them."
            )
