"""What the network gave for an image, kept on disk, so that a second call on a site runs no network.

A row is known by the image's pixels and by all that defines the network. The head has no say, so the folds of a probe
share their rows.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from styledg.adapt.engine import Engine
from styledg.adapt.views import Stored, Views
from styledg.data.pixel_cache import digest_of
from styledg.models import LAST_STAGE
from styledg.runtime import files, store, tracing
from styledg.runtime.errors import UserError, first_line, warn
from styledg.runtime.store import SHARD, Store
from styledg.training.stage_cache import stage_keys

DEFAULT_GIGABYTES = 2.0  # about 100,000 images of `probe`, with their views and styles
SIZE_VARIABLE = "STYLEDG_EMBEDDING_CACHE_GB"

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


class EmbeddingCache:
    """For one pass over a site. If the folder cannot be used, it says so once, and the network runs as without it."""

    def __init__(self, folder: Path, engine: Engine, wanted: Wanted, bank_dependent: Sequence[Hashable]) -> None:
        self.folder = folder / "embeddings"
        self.engine = engine
        self.wanted = wanted
        self.limit = allowed_bytes()
        self.trace: tracing.Trace = set()
        self.unsaved: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)  # the new rows, by key and picture
        self.stores: dict[Hashable, Store] = {}
        network = stage_keys(engine.folded, engine.device.type, engine.precision)[LAST_STAGE]
        with self._or_give_up():
            for key in wanted if self.limit else ():
                styles = [*engine.bank.mean, *engine.bank.std] if engine.bank and key in bank_dependent else []
                name = files.digest([network, repr(key), [digest_of(style.cpu().numpy()) for style in styles]])
                self.stores[key] = Store(self.folder / name)

    def stored(self, pixels: Tensor) -> Stored:
        """All that is wanted of a batch. The network runs for the images of which something is missing."""
        pictures = [digest_of(image) for image in pixels.numpy()]
        rows: dict[Hashable, dict[str, Tensor]] = {key: {} for key in self.wanted}
        with self._or_give_up():
            for key, kept in self.stores.items():
                known = [picture for picture in pictures if picture in kept]
                rows[key] = dict(zip(known, kept.read(known))) if known else {}
        missing = {key: tuple(at for at, picture in enumerate(pictures) if picture not in rows[key]) for key in rows}
        for places in filter(None, set(missing.values())):
            keys = [key for key in self.wanted if missing[key] == places]
            computed = tracing.run_in(
                self.trace, self.engine.apply, [self.wanted[key] for key in keys], pixels[list(places)]
            )
            for key, values in zip(keys, computed):
                new_rows = dict(zip([pictures[at] for at in places], values.float().cpu()))
                rows[key] |= new_rows
                self.unsaved[key] |= new_rows
        if any(len(new_rows) >= SHARD for new_rows in self.unsaved.values()):
            self._save()
        return {key: partial(self._stack, [rows[key][picture] for picture in pictures]) for key in self.wanted}

    def close(self) -> None:
        """Save the last rows, and make room."""
        self._save()
        if self.stores and self.trace:
            with self._or_give_up():
                store.shrink(self.folder, self.limit)

    def _stack(self, rows: list[Tensor]) -> Tensor:
        return torch.stack(rows).to(self.engine.device)

    def _save(self) -> None:
        with self._or_give_up():
            for key in filter(self.unsaved.get, self.stores):
                self.stores[key].write(
                    list(self.unsaved[key]), torch.stack(list(self.unsaved[key].values())), self.trace
                )
        self.unsaved.clear()

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.stores = {}
            warn(
                f"embeddings are not cached, since {self.folder} cannot be used ({first_line(error)}). "
                "The answers are the same. Point $STYLEDG_CACHE at another folder to cache them."
            )
