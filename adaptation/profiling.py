"""Making the profile of a run's sources."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from adapt import Engine
from adaptation import evidence
from adaptation.evidence import Evidence, Profile
from loading.image_cache import CachedImage, SourceData


def _shuffled(images: Sequence[CachedImage]) -> list[CachedImage]:
    return sorted(images, key=lambda image: image.content)


def references(data: SourceData) -> list[CachedImage]:
    images = _shuffled(data.train)
    return [images[row] for row in evidence.spread_evenly([image[1:3] for image in images], evidence.REFERENCES)]


def gather(engine: Engine, images: Sequence[CachedImage], restyled: bool) -> Evidence:
    look = partial(evidence.look, banked=engine.bank is not None, restyled=restyled)
    return evidence.joined(engine.sweep(look, images, torch.arange(len(images)), engine.batch_size, "profile"))


def make(engine: Engine, data: SourceData, embeddings: Mapping[str, Tensor]) -> Profile:
    """`embeddings` holds, by path, those of the references that an earlier pass gave; the others are empty."""

    index = {name: number for number, name in enumerate(data.classes)}

    def labels(images: Sequence[CachedImage]) -> Tensor:
        return torch.tensor([index[image.label] for image in images])

    kept, validation = references(data), _shuffled(data.val)[: evidence.VALIDATION_IMAGES]
    if missing := [image for image in kept if not len(embeddings[image.path])]:
        embeddings = {**embeddings, **dict(zip((i.path for i in missing), gather(engine, missing, False)["embedding"]))}
    return Profile(
        labels(data.train).bincount(minlength=len(data.classes)),
        torch.stack([embeddings[image.path] for image in kept]).bfloat16(),
        gather(engine, validation, evidence.restyles(engine.trained, engine.bank)),
        labels(validation),
    )
