"""What tta.py --figures keeps for the report: features of a sample of every domain, and entropy masks."""

import json
from collections.abc import Mapping
from itertools import groupby, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg import hooks
from styledg.adapt import hoper, protocol
from styledg.adapt.engine import Engine
from styledg.adapt.protocol import Outputs
from styledg.adapt.views import Views
from styledg.data.decoding.preprocessing import sides
from styledg.data.folds import Fold, fingerprint
from styledg.data.pixel_cache import CachedImage, PixelReader
from styledg.runtime import files, migrate, runs, tracing
from styledg.runtime.errors import warn
from styledg.runtime.runs import Record, Run

PER_DOMAIN = 100  # images of each domain whose features are saved
TARGET_IMAGES = 300  # for the embeddings before and after HoPer's perturbation
MASKS_PER_DOMAIN = 4
PIXEL_SIDE = 16  # images are shrunk to this side, so that their pixels can serve as features
EXAMPLE_CLASSES = 12  # this many classes get one example from each domain
PERTURBATION = {name: getattr(hoper.HoPer, name) for name in ("stage", "lam", "patch_ratio")}


def inputs(run: Run, fold: Fold) -> str:
    """A digest of what figures.npz is made from, beside the code."""
    return files.digest([run.checkpoint_digest(), fingerprint(fold.target)])


def record_of(saved: Mapping[str, np.ndarray]) -> Record:
    """The release and the code that made a figures.npz."""
    return json.loads(str(saved.get("record", "{}")))


def are_needed(run: Run, fold: Fold) -> bool:
    path = run.folder / "figures.npz"
    if not path.exists():
        return True
    saved = files.read_npz(path)
    record = record_of(saved)
    if migrate.other_release(record):
        return bool(saved["checkpoint"] != run.checkpoint_digest())
    return bool(saved["inputs"] != inputs(run, fold) or runs.edits(record))


def are_damaged(run: Run) -> bool:
    path = run.folder / "figures.npz"
    return path.exists() and not files.is_whole(path)


def figure_features(views: Views) -> dict[str, Tensor]:
    """A batch's shrunk pixels, its pooled features at each stage, its perturbed features and its entropy masks."""
    pooled = {f"stage{stage}": views.plain(stage).float().mean((2, 3)) for stage in range(4)}
    return {
        "pixels": F.adaptive_avg_pool2d(views.x.cpu(), PIXEL_SIDE).flatten(1),
        **pooled,
        "perturbed": views.perturbed_features(**PERTURBATION),
        "mask": views.mask(),
    }


def figure_sample(images: list[CachedImage], target_domain: str) -> tuple[list[CachedImage], np.ndarray]:
    """The first images of each domain, and the rank of each within its domain. `images` is sorted by domain."""
    sample = []
    ranks = []
    for domain, domain_images in groupby(images, lambda image: image.domain):
        count = TARGET_IMAGES if domain == target_domain else PER_DOMAIN
        for rank, image in enumerate(islice(domain_images, count)):
            sample.append(image)
            ranks.append(rank)
    return sample, np.array(ranks)


def class_examples(engine: Engine, images: list[CachedImage], classes: list[str]) -> Outputs:
    """One image for each pair of a domain and one of these classes."""
    examples = {(image.domain, image.label): image for image in images if image.label in classes}
    names = sorted(examples)
    read_pixels = PixelReader([examples[name] for name in names], engine.image_size)
    return {"example_names": np.array(names), "examples": read_pixels(range(len(names)))}


def figure_arrays(engine: Engine, fold: Fold) -> Outputs:
    """What the figures that need a model are drawn from: features of a sample of every domain, and entropy masks."""
    # Sorting by the digest of their content shuffles each domain's images, in the same way every time.
    shuffled = sorted(fold.sources.val + fold.target, key=lambda image: (image.domain, image.content))
    sample, ranks = figure_sample(shuffled, fold.target[0].domain)
    batches = [engine.apply([figure_features], *batch)[0] for batch in engine.stream(sample)]
    features = {}
    for name in batches[0]:
        features[name] = torch.cat([batch[name].cpu() for batch in batches])

    shown = np.flatnonzero(ranks < MASKS_PER_DOMAIN)
    masks = features.pop("mask")[shown]
    like_an_image = torch.empty(0, 0, *sides(engine.image_size))  # only its height and width are read
    features["masks"] = hooks.resize_mask(masks, like_an_image)[:, 0]

    read_pixels = PixelReader(sample, engine.image_size)
    return {
        **{name: protocol.host(values) for name, values in features.items()},
        **class_examples(engine, shuffled, fold.sources.classes[:EXAMPLE_CLASSES]),
        "domains": np.array([image.domain for image in sample]),
        "labels": np.array([image.label for image in sample]),
        "balanced": ranks < PER_DOMAIN,
        "shown": shown,
        "images": read_pixels(shown.tolist()),
    }


@tracing.recording()
def save(run: Run, fold: Fold, engine: Engine) -> None:
    if engine.trained.family.uncut:
        warn(f"no features and masks are saved for the figures: {engine.trained.family.uncut}")
        return
    arrays = figure_arrays(engine, fold)
    origin = {
        "inputs": inputs(run, fold),
        "checkpoint": run.checkpoint_digest(),
        "record": json.dumps(runs.provenance()),
    }
    files.write_npz(run.folder / "figures.npz", arrays | origin)
