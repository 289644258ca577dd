"""Unit-length features of a query set or gallery, kept on disk, and their scores."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import adapt
import banks
from adaptation.deployment import Deployment
from loading import deep_pixels
from loading.image_cache import SourceData, decode_files
from loading.images import Reading
from loading.new_images import Stream
from modes import Mode
from plumbing import files
from plumbing.errors import UserError, some, warn
from retrieval import ranking
from retrieval.protocols import Shot
from retrieval.ranking import Side
from views import Views

EXAMPLES, MATCHES = 6, 5  # queries in the picture, and gallery images for each


class Rows:
    """A float32 matrix in a temporary file. Slices are read, not mapped, so they do not stay in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        self.file, self.width, self.count = TemporaryFile(dir=folder), width, 0  # noqa: SIM115 (it lives with `self`)

    def append(self, rows: np.ndarray) -> None:
        self.file.seek(0, 2)
        self.file.write(rows.astype("<f4").tobytes())
        self.count += len(rows)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.count)
        self.file.seek(4 * start * self.width)
        return np.frombuffer(self.file.read(4 * (stop - start) * self.width), "<f4").reshape(-1, self.width)


def features(views: Views, mode: Mode) -> Tensor:
    """A style mode gives the mean direction of the plain and the restyled embeddings."""
    found = views.features()[:, None]
    if mode.style:
        found = torch.cat([found, views.restyled_features(adapt.restyling(mode.style, mode.settings["strength"]))], 1)
    return F.normalize(F.normalize(found.float(), dim=2).mean(1), dim=1)


def source_bank(engine: adapt.Engine, data: SourceData) -> banks.Bank:
    def look(views: Views) -> list[Tensor]:
        return [views.style(stage).cpu() for stage in banks.STAGES]

    own = {name: [image for image in data.train if image.domain == name] for name in data.domains}
    styles = {
        n: engine.sweep(look, images, torch.arange(len(images)), engine.batch_size, n) for n, images in own.items()
    }
    return banks.assemble({name: banks.exact_mean(found) for name, found in styles.items()})


def embed(
    engine: adapt.Engine, reading: Reading, root: Path, shots: Sequence[Shot], wanted: Sequence[Mode], scratch: Path
) -> list[Side]:
    """A side for each mode, from one pass."""
    stores, pictures = [Rows(scratch, engine.trained.channels) for _ in wanted], []
    depths: dict[str, deep_pixels.Depth] = {}
    decoded = zip(shots, decode_files([root / shot.path for shot in shots], engine.image_size, reading))
    stream = iter(tqdm(decoded, "embedding", len(shots), leave=False, disable=None))
    while batch := list(islice(stream, engine.batch_size)):
        for shot, (pixels, depth) in batch:
            if isinstance(pixels, str):  # leaving it out would change the protocol
                raise UserError(f"{root / shot.path} is {pixels}. Restore it, or leave it out with --exclude.")
            pictures.append(int(hashlib.sha256(pixels.tobytes()).hexdigest()[:15], 16))
            depths |= {shot.path: depth} if depth else {}
        stacked = torch.from_numpy(np.stack([pixels for _, (pixels, _) in batch])).to(engine.device)
        (found,) = engine.apply([lambda views: [adapt.host(features(views, mode)) for mode in wanted]], stacked)
        for store, mode, rows in zip(stores, wanted, found):
            adapt.check_finite(rows, mode.name)
            store.append(rows)
    deep_pixels.review(depths, str(root))
    ids = np.array([shot.identity for shot in shots])
    cameras = np.array([picture if shot.camera is None else shot.camera for shot, picture in zip(shots, pictures)])
    return [Side(store, ids, cameras) for store in stores]


def examples(query: Side, gallery: Side, queries: Sequence[Shot], shots: Sequence[Shot]) -> list[dict[str, Any]]:
    chosen = sorted(set(np.linspace(0, len(queries) - 1, EXAMPLES).astype(int).tolist()))
    few = np.concatenate([query.features[row : row + 1] for row in chosen])
    found = ranking.nearest(
        replace(query, features=few, ids=query.ids[chosen], cameras=query.cameras[chosen]), gallery, MATCHES
    )
    return [
        {
            "query": queries[row].path,
            "matches": [[shots[k].path, shots[k].identity == queries[row].identity] for k in own],
        }
        for row, own in zip(chosen, found)
    ]


def save(path: Path, sides: dict[str, Side]) -> None:
    """As NumPy's .npz, but chunk by chunk."""
    with files.atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, side in sides.items():
            for key, values in {"ids": side.ids, "cameras": side.cameras}.items():
                with archive.open(f"{name}_{key}.npy", "w") as entry:
                    np.save(entry, values)
            with archive.open(f"{name}_features.npy", "w", force_zip64=True) as entry:
                shape = (len(side.ids), side.features[:1].shape[1])
                np.lib.format.write_array_header_1_0(entry, {"descr": "<f4", "fortran_order": False, "shape": shape})
                for start in range(0, len(side.ids), ranking.GALLERY_CHUNK):
                    entry.write(side.features[start : start + ranking.GALLERY_CHUNK].tobytes())


def search(deployment: Deployment, query: Path, stream: Stream) -> list[tuple[float, str]]:
    """The stream's images by their cosine to the query, the nearest first."""
    engine = deployment.engine
    found: list[tuple[float, str]] = []

    def look(pixels: Tensor) -> np.ndarray:
        return adapt.host(engine.apply([lambda views: features(views, deployment.mode)], pixels)[0])

    ((pixels, depth),) = decode_files([query], engine.image_size, deployment.reading)
    if isinstance(pixels, str):
        raise UserError(f"{query} is {pixels}. Pass an image as --query.")
    deep_pixels.review({str(query): depth} if depth else {}, "--query")
    (wanted,) = look(torch.tensor(pixels[None], device=engine.device))
    for rows, batch in stream.batches(engine.batch_size, engine):
        found += zip((look(batch) @ wanted).tolist(), (stream.names[row] for row in rows))
    stream.review()
    if stream.problems:
        warn(
            f"skipped {len(stream.problems)} unreadable images: {some([stream.names[row] for row in stream.problems])}"
        )
    return sorted(found, key=lambda pair: (-pair[0], pair[1]))
