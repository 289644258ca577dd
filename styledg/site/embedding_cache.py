"""What the network gave for an image, kept on disk, so that a second call on a site runs no network.

A row is known by the image's pixels and by all that defines the network. SQLite keeps the file whole through a kill.
"""

import hashlib
import os
import re
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from styledg.adapt.engine import Engine
from styledg.adapt.views import Stored, Views
from styledg.data import batches
from styledg.data import views as image_views
from styledg.data.pixel_cache import digest_of
from styledg.hooks import STEM
from styledg.runtime import code_versions, files
from styledg.runtime.errors import UserError, first_line, warn

DEFAULT_GIGABYTES = 2.0  # about 150,000 images of `probe`, with their views
SIZE_VARIABLE = "STYLEDG_EMBEDDING_CACHE_GB"
FREED_SHARE = 0.1  # of the rows, the least recently used, go when the cache is full
WAIT_SECONDS = 30  # for another process that writes

Wanted = Mapping[Hashable, Callable[[Views], Tensor]]  # by the key under which Views knows it, how to compute a value


def folder_for(run: Path) -> Path:
    """Beside the runs' other caches, or for a run folder that was copied elsewhere in the user's own."""
    if chosen := os.environ.get("STYLEDG_CACHE"):
        return Path(chosen)
    above = run.absolute().parents
    if len(above) > 4 and (above[4] / ".cache").is_dir():  # <out>/<data set>/<preset>/<method>/<fold>/seed<k>
        return above[4] / ".cache"
    return users_folder()


def users_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "styledg"


def allowed_bytes() -> float:
    text = os.environ.get(SIZE_VARIABLE, str(DEFAULT_GIGABYTES))
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise UserError(f"${SIZE_VARIABLE} is '{text}'. Set it to a number of gigabytes, such as 0 or 20.")
    return float(text) * 1e9


def network_digest(engine: Engine) -> str:
    """Of everything between the pixels and the embedding. The head has no say, so the folds of a probe share rows."""
    model = engine.trained
    family = code_versions.version(type(model.family))
    described = [
        model.described(),
        family,
        engine.precision,
        engine.device.type,
        files.file_digest(Path(batches.__file__)),
        files.file_digest(Path(image_views.__file__)),
    ]
    running = hashlib.sha256(repr(described).encode())
    for stage in range(STEM, 4):
        for value in model.stage_state(stage).values():
            running.update(value.detach().cpu().contiguous().numpy().data)
    return running.hexdigest()


class EmbeddingCache:
    """For one pass over a site. If the file cannot be used, it says so once, and the network runs as without it."""

    def __init__(self, folder: Path, engine: Engine, wanted: Wanted, bank_dependent: Sequence[Hashable]) -> None:
        self.path = folder / "embeddings.sqlite"
        self.engine = engine
        self.wanted = wanted
        self.limit = allowed_bytes()
        self.usable = self.limit > 0
        network = network_digest(engine)
        self.prefixes = {key: files.digest([network, repr(key)]) for key in wanted}
        for key in bank_dependent:
            assert engine.bank is not None
            styles = digest_of(torch.cat([*engine.bank.mean, *engine.bank.std], 1).cpu().numpy())
            self.prefixes[key] = files.digest([network, repr(key), styles])

    def stored(self, pixels: Tensor) -> Stored:
        """What is known of a batch. Where nothing is, the pass itself computes it, and `remember` keeps it."""
        pictures = [digest_of(image) for image in pixels.numpy()]
        self.unknown_pictures = []
        rows = {key: self._read(key, pictures) for key in self.wanted}
        if not any(rows.values()):
            self.unknown_pictures = pictures
            return {}
        missing = {key: [at for at, picture in enumerate(pictures) if picture not in rows[key]] for key in rows}
        for places in {tuple(places) for places in missing.values() if places}:
            keys = [key for key in self.wanted if tuple(missing[key]) == places]
            computed = self.engine.apply([self.wanted[key] for key in keys], pixels[list(places)])
            named = [pictures[at] for at in places]
            self._write(dict(zip(keys, computed)), named)
            for key, values in zip(keys, computed):
                rows[key] |= dict(zip(named, values.float().cpu()))
        return {key: partial(self._stack, [rows[key][picture] for picture in pictures]) for key in self.wanted}

    def remember(self, views: Views) -> None:
        if self.usable and self.unknown_pictures:
            self._write({key: compute(views) for key, compute in self.wanted.items()}, self.unknown_pictures)

    def _stack(self, rows: list[Tensor]) -> Tensor:
        return torch.stack(rows).to(self.engine.device)

    def _read(self, key: Hashable, pictures: list[str]) -> dict[str, Tensor]:
        rows = {}
        with self._transaction() as database:
            if database is None:
                return {}
            for picture in pictures:
                name = self.prefixes[key] + picture
                found = database.execute("SELECT parts, content, used FROM rows WHERE name = ?", [name]).fetchone()
                if found:
                    parts, content, used = found
                    values = torch.from_numpy(np.frombuffer(content, np.float32).copy())
                    rows[picture] = values.view(parts, -1) if parts else values
                    if used < _today():
                        database.execute("UPDATE rows SET used = ? WHERE name = ?", [_today(), name])
        return rows

    def _write(self, values_by_key: Mapping[Hashable, Tensor], pictures: Sequence[str]) -> None:
        records = []
        for key, values in values_by_key.items():
            for picture, row in zip(pictures, values.float().cpu()):
                parts = len(row) if row.ndim == 2 else 0
                records.append((self.prefixes[key] + picture, parts, row.numpy().tobytes(), _today()))
        with self._transaction() as database:
            if database:
                database.executemany("REPLACE INTO rows VALUES (?, ?, ?, ?)", records)
                self._make_room(database)

    def _make_room(self, database: sqlite3.Connection) -> None:
        def pragma(name: str) -> int:
            return database.execute(f"PRAGMA {name}").fetchone()[0]

        while (pragma("page_count") - pragma("freelist_count")) * pragma("page_size") > self.limit:
            count = database.execute("SELECT count(*) FROM rows").fetchone()[0]
            if not count:
                return
            oldest = "SELECT rowid FROM rows ORDER BY used, rowid LIMIT ?"
            database.execute(f"DELETE FROM rows WHERE rowid IN ({oldest})", [int(FREED_SHARE * count) + 1])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection | None]:
        database = self._open() if self.usable else None
        if database is None:
            yield None
            return
        try:
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            self._give_up(error)

    def _open(self) -> sqlite3.Connection | None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self.path, timeout=WAIT_SECONDS)
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("CREATE TABLE IF NOT EXISTS rows (name TEXT PRIMARY KEY, parts, content, used)")
            database.execute("CREATE INDEX IF NOT EXISTS by_use ON rows (used)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
            return None
        return database

    def _give_up(self, error: Exception) -> None:
        self.usable = False
        warn(
            f"embeddings are not cached, since {self.path} cannot be used ({first_line(error)}). "
            "The answers are the same. Delete that file if it is damaged, or point $STYLEDG_CACHE at another folder."
        )


def _today() -> int:
    """Whole days, so that reading a row seldom has to write."""
    return int(time.time() // 86_400)
