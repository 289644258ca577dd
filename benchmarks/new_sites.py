"""What the benchmarks of new sites share: the development sets, and each direction's model and embedded target."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import common  # noqa: F401 (puts the repository on the path)
import numpy as np
import torch
from torch import Tensor

from styledg import extract_stats, train
from styledg.adapt import modes
from styledg.data.pixel_cache import CachedImage, digest_of
from styledg.experiment import scoring, selection
from styledg.runtime import tracing
from styledg.site.embed import Model, embed, open_cache
from styledg.site.evidence import Evidence
from styledg.training import probe

ROOT = Path(os.environ.get("DATA_ROOT", "data"))
MEDICAL = ["BloodCells", "BreastUltrasound", "Colon", "Cervix"]
# By name: the folder, and what training leaves out.
DATA = {
    **{name: (name, []) for name in MEDICAL},
    "Office31": ("Office31", []),
    "PACS-3": ("PACS", ["sketch"]),
    "PACS-2": ("PACS", ["sketch", "elephant", "giraffe", "guitar", "house", "person"]),  # dogs and horses
}


@dataclass(frozen=True)
class Direction:
    """A model, and the images of the site that it has not seen."""

    target: str
    model: Model
    paths: list[Path]
    images: list[CachedImage]

    def embedded(self, cached: bool = True) -> tuple[Evidence, np.ndarray]:
        """The evidence, and each of its rows' class."""
        names = [str(number) for number in range(len(self.paths))]
        evidence = embed(self.model, self.paths, names, cached=cached)
        numbers = {name: number for number, name in enumerate(evidence.classes)}
        labels = [self.images[position].label for position in evidence.positions]
        return evidence, np.array([numbers.get(label, -1) for label in labels])


def balanced_examples(embeddings: Tensor, labels: Tensor) -> probe.Examples:
    """Examples of a single source, in which every class weighs the same."""
    counts = labels.bincount()
    weights = (counts.float().mean() / counts)[labels]
    return probe.Examples(embeddings, labels, weights, torch.zeros_like(labels))


def take_over_embeddings(model: Model, images: list[CachedImage]) -> None:
    """A target is a source of the other directions, so training has embedded it. This spares a second pass."""
    engine = model.engine
    cache = open_cache(model, model.start)
    for pixels, stored in engine.stream(images, varied=model.start == "views"):
        with tracing.recording(cache.trace):
            computed = engine.apply(list(cache.wanted.values()), pixels, stored)
        for key, rows in zip(cache.wanted, computed):
            pictures = map(digest_of, pixels.numpy())
            cache.unsaved[key] |= {
                picture: row for picture, row in zip(pictures, rows) if picture not in cache.stores[key]
            }
    cache.close()


def directions(name: str, preset: str, out: Path, mode: str = "auto") -> Iterator[Direction]:
    """Trains what is missing. Target images that have a copy in the sources are left out."""
    folder, left_out = DATA[name]
    flags = [
        "--dataset",
        str(ROOT / folder),
        "--out",
        str(out / "two" if name == "PACS-2" else out),
        "--preset",
        preset,
    ]
    if left_out:
        flags += ["--exclude", *left_out]
    for stage in (train, extract_stats):
        args = stage.get_parser().parse_args(flags)
        stage.main(args)
    experiment = selection.open_experiment(args)
    cache = selection.open_trained_data(args, experiment)
    for run in selection.trained_runs(args, experiment, cache.dataset):
        images = scoring.open_fold(run, cache).target
        paths = [cache.dataset.root / image.path for image in images]
        model = Model.open(run.folder, modes.parse(mode))
        take_over_embeddings(model, images)
        yield Direction(run.test_domain, model, paths, images)
