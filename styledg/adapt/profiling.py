"""Making a run's profile from its source images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from styledg.adapt import profiles, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.profiles import calibrating_temperature
from styledg.adapt.site_evidence import Look, richest_start
from styledg.data.audit import fingerprints
from styledg.data.folds import SourceData
from styledg.data.pixel_cache import CachedImage, PixelReader

Embeddings = dict[str, Any]  # by an image's path: its embedding, or None until a pass has given it


def evidence_of(engine: Engine, images: list[CachedImage], start: str) -> dict[str, Tensor]:
    look = Look(start)
    protocol.drive(engine, {"the network": look}, engine.stream(images))
    return {name: values[:] for name, values in look.arrays.items()}


def fingerprints_of(engine: Engine, images: list[CachedImage]) -> Tensor:
    read = PixelReader(images, engine.image_size)
    batches = torch.arange(len(images)).split(64)
    return torch.cat([fingerprints.upright(torch.from_numpy(read(rows.tolist()))) for rows in batches])


def make_profile(
    engine: Engine,
    data: SourceData,
    references: list[CachedImage],
    embeddings: Embeddings,
    validated: int,
    unseen: bool,
) -> profiles.Profile:
    """It keeps up to `validated` validation images. `unseen` says that the model has not learnt from those."""

    def labels(images: Sequence[CachedImage]) -> Tensor:
        return torch.tensor([data.classes.index(image.label) for image in images])

    missing = [image for image in references if embeddings[image.path] is None]
    if missing:
        computed = evidence_of(engine, missing, "plain")["embedding"]
        embeddings = embeddings | {image.path: embedding for image, embedding in zip(missing, computed)}
    validation = sorted(data.val, key=lambda image: image.content)[:validated]
    evidence = evidence_of(engine, validation, richest_start(engine))
    return profiles.Profile(
        class_counts=labels(data.train).bincount(minlength=len(data.classes)),
        references=torch.stack([embeddings[image.path] for image in references]).bfloat16(),
        validation=evidence,
        labels=labels(validation),
        inverse_temperature=calibrating_temperature(evidence["plain"], labels(validation)) if unseen else 1.0,
        unseen=unseen,
        reference_names=[image.path for image in references],
        reference_labels=labels(references),
        fingerprints=fingerprints_of(engine, data.train + data.val),
    )
