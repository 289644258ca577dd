"""Retrieval under the style modes: embeddings, and the search of a folder."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.adapt import protocol
from styledg.adapt.engine import Engine
from styledg.adapt.modes import Mode
from styledg.adapt.views import Restyling, Views
from styledg.data.images import Reading
from styledg.data.pixel_cache import digest_of
from styledg.data.streams import Stream
from styledg.runtime.errors import UserError, some, warn
from styledg.training.retrieval import Shot, Side


def features(views: Views, mode: Mode) -> Tensor:
    """A style mode gives the mean direction of the plain and the restyled embeddings."""
    found = views.features()[:, None]
    if mode.style:
        found = torch.cat([found, views.restyled_features(Restyling.named(mode.style, mode.settings["strength"]))], 1)
    return F.normalize(F.normalize(found.float(), dim=2).mean(1), dim=1)


def embed(
    engine: Engine, reading: Reading, root: Path, shots: Sequence[Shot], wanted: Sequence[Mode], scratch: Path
) -> list[Side]:
    """A side for each mode, from one pass."""
    shape, pictures = (len(shots), engine.trained.channels), list[int]()
    with TemporaryFile(dir=scratch) as file:  # the maps outlive it
        stores = np.memmap(file, np.float32, "w+", shape=(len(wanted), *shape))
    stream = Stream([root / shot.path for shot in shots], (), engine.image_size, reading, 0)
    stream.order = list(range(len(shots)))
    for pixels in stream.batches(engine.batch_size):
        (found,) = engine.apply(
            [lambda views: np.stack([protocol.host(features(views, mode)) for mode in wanted])], pixels
        )
        protocol.check_finite(found, "the network")
        stores[:, len(pictures) : len(pictures) + len(pixels)] = found
        pictures += [int(digest_of(own)[:15], 16) for own in pixels.numpy()]
    for index, reason in stream.problems.items():  # leaving it out would change the protocol
        raise UserError(f"{stream.names[index]} is {reason}. Restore it, or leave it out with --exclude.")
    ids = np.array([shot.identity for shot in shots])
    cameras = np.array([picture if shot.camera is None else shot.camera for shot, picture in zip(shots, pictures)])
    return [Side(store, ids, cameras) for store in stores]


def search(engine: Engine, mode: Mode, stream: Stream) -> list[tuple[float, str]]:
    """The stream's images by their cosine to its first, the nearest first."""
    batches = stream.batches(engine.batch_size)
    found = np.concatenate(
        [protocol.host(engine.apply([lambda views: features(views, mode)], own)[0]) for own in batches]
    )
    if 0 in stream.problems:
        raise UserError(f"{stream.names[0]} is {stream.problems[0]}. Pass an image as --query.")
    if stream.problems:
        warn(
            f"skipped {len(stream.problems)} unreadable images: {some([stream.names[row] for row in stream.problems])}"
        )
    cosines = (found @ found[stream.readable.index(0)]).tolist()
    return sorted(
        ((own, stream.names[row]) for own, row in zip(cosines, stream.readable) if row),
        key=lambda pair: (-pair[0], pair[1]),
    )
