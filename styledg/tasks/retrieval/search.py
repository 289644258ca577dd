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
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.pixel_cache import digest_of
from styledg.data.streams import Stream
from styledg.runtime.errors import UserError, some, warn
from styledg.tasks.retrieval.identities import Shot
from styledg.tasks.retrieval.ranking import Side


def features(views: Views, mode: Mode) -> Tensor:
    """Unit embeddings, (B, C). A style mode gives the mean direction of the plain and the restyled ones."""
    embeddings = views.features()[:, None]  # (B, 1, C)
    if mode.style:
        restyling = Restyling.named(mode.style, mode.settings["strength"])
        embeddings = torch.cat([embeddings, views.restyled_features(restyling)], 1)
    directions = F.normalize(embeddings.float(), dim=2)
    return F.normalize(directions.mean(1), dim=1)


def _embed_batch(engine: Engine, modes: Sequence[Mode], pixels: Tensor) -> np.ndarray:
    """One batch's unit embeddings under each mode, (modes, B, C)."""

    def under_each_mode(views: Views) -> np.ndarray:
        return np.stack([protocol.host(features(views, mode)) for mode in modes])

    return engine.apply([under_each_mode], pixels)[0]


def _picture_number(pixels: np.ndarray) -> int:
    """A number that only equal pictures share. Its 15 hexadecimal digits fit an int64."""
    return int(digest_of(pixels)[:15], 16)


def embed(
    engine: Engine,
    preprocessing: Preprocessing,
    root: Path,
    shots: Sequence[Shot],
    wanted: Sequence[Mode],
    scratch: Path,
) -> list[Side]:
    """Embed the queries or the gallery under each of the `wanted` modes, in one pass."""
    shape = (len(wanted), len(shots), engine.trained.channels)
    with TemporaryFile(dir=scratch) as file:  # The memory map stays valid after the file is closed.
        embeddings = np.memmap(file, np.float32, "w+", shape=shape)

    stream = Stream([root / shot.path for shot in shots], (), engine.image_size, preprocessing, 0)
    stream.order = list(range(len(shots)))
    picture_numbers: list[int] = []
    for pixels in stream.batches(engine.batch_size):
        batch_embeddings = _embed_batch(engine, wanted, pixels)
        protocol.check_finite(batch_embeddings, "the network")
        start = len(picture_numbers)
        embeddings[:, start : start + len(pixels)] = batch_embeddings
        picture_numbers += [_picture_number(picture) for picture in pixels.numpy()]
    if stream.problems:  # Skipping an unreadable image would change the protocol.
        index, reason = next(iter(stream.problems.items()))
        raise UserError(f"{stream.names[index]} is {reason}. Restore it, or leave it out with --exclude.")

    identities = np.array([shot.identity for shot in shots])
    # Where no camera is known, only the copies of one picture count as taken by the same camera.
    cameras = np.array([number if shot.camera is None else shot.camera for shot, number in zip(shots, picture_numbers)])
    return [Side(mode_embeddings, identities, cameras) for mode_embeddings in embeddings]


def search(engine: Engine, mode: Mode, stream: Stream) -> list[tuple[float, str]]:
    """Rank a stream's images by their cosine to its first, the query. Returns (cosine, name), the nearest first."""
    query_row = 0
    batches = stream.batches(engine.batch_size)
    embeddings = np.concatenate([_embed_batch(engine, [mode], pixels)[0] for pixels in batches])
    if query_row in stream.problems:
        raise UserError(f"{stream.names[query_row]} is {stream.problems[query_row]}. Pass an image as --query.")
    if stream.problems:
        skipped = [stream.names[row] for row in stream.problems]
        warn(f"skipped {len(skipped)} unreadable images: {some(skipped)}")

    query = embeddings[stream.readable.index(query_row)]
    cosines = (embeddings @ query).tolist()
    matches = [(cosine, stream.names[row]) for cosine, row in zip(cosines, stream.readable) if row != query_row]
    return sorted(matches, key=lambda match: (-match[0], match[1]))
