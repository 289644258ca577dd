"""What the benchmarks of new sites share: the development sets, and each direction's model and embedded target."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import common  # noqa: F401 (puts the repository on the path)
import numpy as np
import torch
from torch import Tensor

from styledg import extract_stats, train
from styledg.adapt import modes
from styledg.data.pixel_cache import CachedImage
from styledg.experiment import scoring, selection
from styledg.site.embed import Model, embed
from styledg.site.evidence import Evidence
from styledg.site.fit import Fitter
from styledg.site.labels import label_files, rounds
from styledg.site.labels.answers import CANNOT_TELL, LACKING, OTHER, UNKNOWN, Draw, Labels
from styledg.site.labels.label_files import Entry
from styledg.site.labels.sample import Sampler
from styledg.training import probe

ROOT = Path(os.environ.get("DATA_ROOT", "data"))
MEDICAL = ["BloodCells", "BreastUltrasound", "Colon", "Cervix"]
PATIENT = r"(?:glas|ebhi|cric)/\w+/([^_-]+)"
WORDS = {UNKNOWN: CANNOT_TELL, LACKING: f"{OTHER}new"}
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
        evidence = embed(self.model, self.paths, [image.path for image in self.images], cached=cached)
        numbers = {name: number for number, name in enumerate(evidence.classes)}
        labels = [self.images[position].label for position in evidence.positions]
        return evidence, np.array([numbers.get(label, -1) for label in labels])


def patients_of(evidence: Evidence) -> np.ndarray:
    """By the data sets' own accounts of their names, and not by what styledg finds. Elsewhere each image is its own."""
    found = [re.search(PATIENT, name) for name in evidence.names]
    return np.array([match[1] if match else name for match, name in zip(found, evidence.names)])


def by_patient(patients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The rows, one patient after another."""
    numbers = np.unique(patients, return_inverse=True)[1]
    return np.argsort(rng.permutation(numbers.max() + 1)[numbers], kind="stable")


def held_back(patients: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a third of the images, and those of the other patients."""
    order = by_patient(patients, rng)
    is_held = np.isin(patients, patients[order[: len(order) // 3]])
    return np.flatnonzero(is_held), np.flatnonzero(~is_held)


class Labeller:
    """Answers whatever is asked, as label.py's user would. `truth` has UNKNOWN where nobody can tell."""

    def __init__(self, evidence: Evidence, truth: np.ndarray, seed: int) -> None:
        self.sampler = Sampler(evidence, seed=seed)
        self.words = [evidence.classes[number] if number >= 0 else WORDS[number] for number in truth]
        self.asked: dict[int, Draw | str] = {}

    def answer(self, asked: dict[int, Draw | str]) -> Labels:
        self.asked |= asked
        rows_of = self.sampler.evidence.rows_of
        entries = [Entry(row, self.words[row], draw) for unit, draw in self.asked.items() for row in rows_of(unit)]
        return label_files.as_labels(entries, self.sampler)

    def at_random(self, count: int) -> Labels:
        return self.answer(self.sampler.cells(self.sampler.draw(count)))

    def in_rounds(self, fitter: Fitter, most: int) -> Iterator[Labels]:
        labels = Labels()
        while len(self.asked) < min(most, self.sampler.unit_count):
            labels = self.answer(rounds.next_round(fitter, self.sampler, labels))
            yield labels


def balanced_examples(embeddings: Tensor, labels: Tensor) -> probe.Examples:
    """Examples of a single source, in which every class weighs the same."""
    counts = labels.bincount()
    weights = (counts.float().mean() / counts)[labels]
    return probe.Examples(embeddings, labels, weights, torch.zeros_like(labels))


def share_training_cache(folder: Path) -> None:
    """A target is a source of the other directions, so training has embedded it. This spares a second pass."""
    (folder / "outputs").mkdir(parents=True, exist_ok=True)
    if not (folder / "embeddings").exists():
        (folder / "embeddings").symlink_to("outputs")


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
    share_training_cache(cache.folder)
    for run in selection.trained_runs(args, experiment, cache.dataset):
        images = scoring.open_fold(run, cache).target
        paths = [cache.dataset.root / image.path for image in images]
        model = Model.open(run.folder, modes.parse(mode))
        yield Direction(run.test_domain, model, paths, images)
