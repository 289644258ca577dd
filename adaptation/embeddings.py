"""What the figures that need a model are drawn from: features of a sample of every domain, and entropy masks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

import adapt
import hooks
import modes
from loading.image_cache import CachedImage, PixelReader
from loading.images import Size, sides
from models import pool
from views import Views

PER_DOMAIN = 100
TARGET_IMAGES = 300  # for the embeddings before and after HoPer's perturbation
MASKS_PER_DOMAIN = 4
PIXEL_SIDE = 16


def _look(views: Views) -> dict[str, torch.Tensor]:
    return {
        "pixels": F.adaptive_avg_pool2d(views.x.cpu(), PIXEL_SIDE).flatten(1),
        **{f"stage{stage}": pool(views.plain(stage)) for stage in range(4)},
        "perturbed": views.perturbed_features(**modes.PERTURBATION),  # type: ignore[arg-type]
        "mask": views.mask(),
    }


def collect(
    engine: adapt.Engine, validation: Sequence[CachedImage], target: Sequence[CachedImage], size: Size
) -> dict[str, np.ndarray]:
    by_domain = defaultdict(list)
    for image in sorted([*validation, *target], key=lambda image: image.content):
        by_domain[image.domain].append(image)
    sample: list[CachedImage] = []
    ranks: list[int] = []
    for domain, images in sorted(by_domain.items()):
        chosen = images[: TARGET_IMAGES if domain == target[0].domain else PER_DOMAIN]
        sample += chosen
        ranks += range(len(chosen))
    read, rank = PixelReader(sample, size), np.array(ranks)
    looks = [
        engine.apply([_look], torch.from_numpy(read(indices.tolist())).to(engine.device))[0]
        for indices in torch.arange(len(sample)).split(engine.batch_size)
    ]
    arrays = {name: torch.cat([look[name] for look in looks]) for name in looks[0]}
    shown = np.flatnonzero(rank < MASKS_PER_DOMAIN)
    masks = hooks.resize_mask(arrays.pop("mask")[shown], torch.empty(0, 0, *sides(size)))[:, 0]
    return {name: adapt.host(values) for name, values in arrays.items()} | {
        "domains": np.array([image.domain for image in sample]),
        "labels": np.array([image.label for image in sample]),
        "balanced": rank < PER_DOMAIN,
        "shown": shown,
        "images": read(shown.tolist()),
        "masks": adapt.host(masks),
    }
