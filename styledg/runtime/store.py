"""What the caches keep on disk. Each entry names the code that made it, and counts as absent once that is edited."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from styledg.runtime import files, migrate, tracing
from styledg.runtime.errors import UserError

SHARD = 128  # images that are written together; a kill loses at most so many
LEAST_BYTES = 100_000  # that a shard counts for, so that a limit on the size also limits the number of files


def write_entry(path: Path, content: Mapping[str, Any], *traces: tracing.Trace) -> None:
    """Call it inside the recording of the work."""
    files.write_json(path, {**files.header(), "code": tracing.record(*traces), **content})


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
    """One output of a network: a row for each image, by the digest of its pixels.

    The rows lie in shards. Each is a file of raw rows, and then a JSON file that lists their images and marks it whole.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, int]] = {}  # each picture's file of rows, and its row there
        self.code: dict[Path, tracing.Code] = {}  # by the file of rows
        self.refresh()

    def refresh(self) -> None:
        """Take in the shards that have come since. One that is cut short counts as absent."""
        for rows_file in sorted(set(self.folder.glob("*.rows")) - self.code.keys()):
            index = read_entry(rows_file.with_suffix(".json"))
            if index and rows_file.stat().st_size == len(index["pictures"]) * index["row_bytes"]:
                self.dtype = getattr(torch, index["dtype"])
                self.shape = index["shape"]
                self.row_bytes = index["row_bytes"]
                self.code[rows_file] = index["code"]
                self.places |= {picture: (rows_file, row) for row, picture in enumerate(index["pictures"])}

    def __contains__(self, picture: str) -> bool:
        return picture in self.places

    def read(self, pictures: Sequence[str]) -> Tensor:
        positions_by_file = defaultdict(list)
        for position, picture in enumerate(pictures):
            positions_by_file[self.places[picture][0]].append(position)
        raw = np.empty((len(pictures), self.row_bytes), np.uint8)
        for rows_file, positions in positions_by_file.items():
            tracing.include(self.code[rows_file].items())
            rows = [self.places[pictures[position]][1] for position in positions]
            # The file is mapped for this call alone, or every page that was ever read would count as memory.
            raw[positions] = np.memmap(rows_file, np.uint8, "r").reshape(-1, self.row_bytes)[rows]
        return torch.from_numpy(raw).view(self.dtype).view(len(pictures), *self.shape)

    def write(self, pictures: Sequence[str], rows: Tensor, *traces: tracing.Trace) -> None:
        """Add a shard, which `refresh` then finds. `traces` hold the code that gave the rows."""
        rows_file = self.folder / f"{uuid.uuid4().hex}.rows"
        with files.atomic(rows_file) as file:
            file.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)
        layout = {"dtype": str(rows.dtype).removeprefix("torch."), "shape": rows.shape[1:], "row_bytes": rows[0].nbytes}
        write_entry(rows_file.with_suffix(".json"), {**layout, "pictures": pictures}, *traces)


def shrink(folder: Path, most_bytes: float) -> None:
    """Delete the oldest shards of the stores in a folder, until the others fit."""
    shards = [(rows_file.stat(), rows_file) for rows_file in folder.glob("*/*.rows")]
    used = 0.0
    for status, rows_file in sorted(shards, key=lambda shard: -shard[0].st_mtime_ns):
        used += max(status.st_size, min(LEAST_BYTES, most_bytes / 1000))
        if used > most_bytes:
            rows_file.with_suffix(".json").unlink(missing_ok=True)
            rows_file.unlink(missing_ok=True)
