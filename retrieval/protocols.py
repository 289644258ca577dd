"""Which images train, which are queries and which are the gallery: for person data sets, and for class folders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import datasets
from datasets import Dataset, Sample
from loading.catalog import Known
from loading.images import images_in, subfolders
from loading.listing import excluded
from plumbing.errors import UserError, some

JUNK = -1  # an identity whose images are ignored
MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
MSMT = {part: f"list_{part}.txt" for part in MARKET}


class Shot(NamedTuple):
    path: str  # relative to the data set
    identity: int
    camera: int | None  # None: there are none, and only the picture itself is ignored


class Parts(NamedTuple):
    train: list[Sample]
    query: list[Shot]
    gallery: list[Shot]


@dataclass(frozen=True)
class Collection:
    root: Path
    domains: dict[str, Parts]
    known: Known | None = None

    def training_set(self) -> Dataset:
        return Dataset(self.root, {name: parts.train for name, parts in self.domains.items()}, None)


def _market(folder: Path, part: str) -> list[tuple[Path, int, int]]:
    if not (folder / MARKET[part]).is_dir():
        raise UserError(f"{folder} lacks {MARKET[part]}/. Market-1501's layout has {', '.join(MARKET.values())}.")
    named = [(path, re.match(r"(-1|\d{1,9})_c(\d{1,9})", path.name)) for path in images_in(folder / MARKET[part])]
    if wrong := [path.name for path, match in named if not match]:
        raise UserError(
            f"{folder / MARKET[part]} has {some(wrong)}. Name each by identity and camera, as 0002_c1s1_000451_03.jpg."
        )
    return [(path, int(match[1]), int(match[2])) for path, match in named if match]


def _msmt(folder: Path, part: str) -> list[tuple[Path, int, int]]:
    side = "train" if part == "train" else "test"
    images = folder / side if (folder / side).is_dir() else folder / f"mask_{side}_v2"
    found, listing = [], folder / MSMT[part]
    for number, line in enumerate(listing.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if match := re.fullmatch(r"((?:.*/)?\d+_\d+_(\d{1,9})_\S*)\s+(\d{1,9})", line.strip()):
            if not (images / match[1]).is_file():
                raise UserError(f"{listing}, line {number} names {images / match[1]}, which is not there. Restore it.")
            found.append((images / match[1], int(match[3]), int(match[2])))
        elif line.strip():
            example = "0000/0000_000_01_0303morning_0015_0.jpg 0"
            raise UserError(f"{listing}, line {number} is not like '{example}'. Correct it.")
    return found


def _is_person_set(folder: Path) -> bool:
    return (folder / MARKET["train"]).is_dir() or (folder / MSMT["train"]).is_file()


def _person_parts(folder: Path, root: Path, exclude: Sequence[str]) -> Parts:
    read = _market if (folder / MARKET["train"]).is_dir() else _msmt
    shots = {}
    for part in MARKET:
        listed = (Shot(path.relative_to(root).as_posix(), *numbers) for path, *numbers in read(folder, part))
        shots[part] = [shot for shot in listed if not excluded(shot.path, exclude)]
        if not shots[part]:
            raise UserError(f"the {part} part of {folder} has no images. Put them there, or check --exclude.")
    # MSMT17 numbers its training and test people separately. Market's 0000 is nobody.
    trained = {shot.identity for shot in shots["train"]} - {JUNK, 0} if read is _market else set()
    if shared := sorted(trained & {shot.identity for shot in shots["query"] + shots["gallery"]}):
        names = some(list(map(str, shared)))
        raise UserError(f"{folder} has the identities {names} in training and in test. Keep each on one side.")
    nobody = {JUNK, 0} if read is _market else {JUNK}
    train = [Sample(s.path, f"{folder.name}/{s.identity}") for s in shots["train"] if s.identity not in nobody]
    return Parts(train, [shot for shot in shots["query"] if shot.identity not in nobody], shots["gallery"])


def _by_class(dataset: Dataset) -> Collection:
    """The first half of the classes trains. In the other half each image is a query against the rest of its domain."""
    classes = datasets.class_list(sample.label for own in dataset.domains.values() for sample in own)
    if len(classes) < 4:
        raise UserError(
            f"retrieval tests on other classes than it trains on. Add some: {len(classes)} are fewer than 4."
        )
    unseen = {name: number for number, name in enumerate(classes) if 2 * number >= len(classes)}
    domains = {}
    for name, samples in dataset.domains.items():
        shots = [Shot(sample.path, unseen[sample.label], None) for sample in samples if sample.label in unseen]
        domains[name] = Parts([sample for sample in samples if sample.label not in unseen], shots, shots)
    return Collection(dataset.root, domains, dataset.known)


def read(folder: Path, known: Known | None, exclude: Sequence[str] = ()) -> Collection:
    """One person data set, a folder of them, or any data set that train.py reads."""
    if _is_person_set(folder):
        return Collection(folder, {folder.absolute().name: _person_parts(folder, folder, exclude)})
    if people := [child for child in (subfolders(folder) if folder.is_dir() else []) if _is_person_set(child)]:
        return Collection(folder, {child.name: _person_parts(child, folder, exclude) for child in people})
    return _by_class(datasets.scan(folder, known, exclude))
