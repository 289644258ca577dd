"""The data of retrieval: which identities train, and which are searched for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from styledg import datasets
from styledg.data.listing.catalog import Known
from styledg.data.listing.finding import images_in, subfolders
from styledg.data.listing.layouts import Dataset, Sample, excluded
from styledg.runtime.errors import UserError, some

JUNK = -1  # an identity whose images are ignored
MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
MSMT = {part: f"list_{part}.txt" for part in MARKET}


class Shot(NamedTuple):
    """An image of the queries or of the gallery."""

    path: str  # relative to the data set
    identity: int
    camera: int | None  # None: the data set has no cameras, and a query ignores only its own picture


class Parts(NamedTuple):
    """The images of one domain."""

    train: list[Sample]
    query: list[Shot]
    gallery: list[Shot]


@dataclass(frozen=True)
class Collection:
    """A data set for retrieval."""

    root: Path
    domains: dict[str, Parts]
    known: Known | None = None

    def training_set(self) -> Dataset:
        return Dataset(self.root, {name: parts.train for name, parts in self.domains.items()}, None)


def _read_market(folder: Path, part: str) -> list[tuple[Path, int, int]]:
    """Return the path, identity and camera of each image in one part of Market-1501's layout."""
    images = folder / MARKET[part]
    if not images.is_dir():
        raise UserError(f"{folder} lacks {MARKET[part]}/. Market-1501's layout has {', '.join(MARKET.values())}.")
    entries = []
    misnamed = []
    for path in images_in(images):
        match = re.match(r"(?P<identity>-1|\d{1,9})_c(?P<camera>\d{1,9})", path.name)
        if match:
            entries.append((path, int(match["identity"]), int(match["camera"])))
        else:
            misnamed.append(path.name)
    if misnamed:
        raise UserError(f"{images} has {some(misnamed)}. Name each by identity and camera, as 0002_c1s1_000451_03.jpg.")
    return entries


def _read_msmt(folder: Path, part: str) -> list[tuple[Path, int, int]]:
    """Return the path, identity and camera of each image in one part of MSMT17's layout."""
    side = "train" if part == "train" else "test"
    images = folder / side
    if not images.is_dir():
        images = folder / f"mask_{side}_v2"
    listing = folder / MSMT[part]
    lines = listing.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    entries = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        match = re.fullmatch(r"(?P<path>(?:.*/)?\d+_\d+_(?P<camera>\d{1,9})_\S*)\s+(?P<identity>\d{1,9})", line.strip())
        if not match:
            example = "0000/0000_000_01_0303morning_0015_0.jpg 0"
            raise UserError(f"{listing}, line {number} is not like '{example}'. Correct it.")
        path = images / match["path"]
        if not path.is_file():
            raise UserError(f"{listing}, line {number} names {path}, which is not there. Restore it.")
        entries.append((path, int(match["identity"]), int(match["camera"])))
    return entries


def _is_market(folder: Path) -> bool:
    return (folder / MARKET["train"]).is_dir()


def _is_person_set(folder: Path) -> bool:
    return _is_market(folder) or (folder / MSMT["train"]).is_file()


def _read_shots(folder: Path, part: str, root: Path, exclude: Sequence[str]) -> list[Shot]:
    read_part = _read_market if _is_market(folder) else _read_msmt
    shots = []
    for path, identity, camera in read_part(folder, part):
        relative_path = path.relative_to(root).as_posix()
        if not excluded(relative_path, exclude):
            shots.append(Shot(relative_path, identity, camera))
    if not shots:
        raise UserError(f"the {part} part of {folder} has no images. Put them there, or check --exclude.")
    return shots


def _person_parts(folder: Path, root: Path, exclude: Sequence[str]) -> Parts:
    train = _read_shots(folder, "train", root, exclude)
    query = _read_shots(folder, "query", root, exclude)
    gallery = _read_shots(folder, "gallery", root, exclude)

    nobody = {JUNK}
    if _is_market(folder):
        nobody.add(0)  # Market's 0000 is nobody
        # Only Market can be checked for this, since MSMT17 numbers its training and test people separately.
        train_identities = {shot.identity for shot in train} - nobody
        test_identities = {shot.identity for shot in query + gallery}
        shared = sorted(train_identities & test_identities)
        if shared:
            names = some([str(identity) for identity in shared])
            raise UserError(f"{folder} has the identities {names} in training and in test. Keep each on one side.")

    samples = [Sample(shot.path, f"{folder.name}/{shot.identity}") for shot in train if shot.identity not in nobody]
    query = [shot for shot in query if shot.identity not in nobody]
    return Parts(samples, query, gallery)


def _split_by_class(dataset: Dataset) -> Collection:
    """The first half of the classes trains. In the other half each image is a query against the rest of its domain."""
    classes = datasets.class_list(sample.label for samples in dataset.domains.values() for sample in samples)
    if len(classes) < 4:
        raise UserError(
            f"retrieval tests on other classes than it trains on. Add some: {len(classes)} are fewer than 4."
        )
    test_identities = {name: index for index, name in enumerate(classes) if 2 * index >= len(classes)}
    domains = {}
    for name, samples in dataset.domains.items():
        train = []
        shots = []
        for sample in samples:
            if sample.label in test_identities:
                shots.append(Shot(sample.path, test_identities[sample.label], None))
            else:
                train.append(sample)
        domains[name] = Parts(train, query=shots, gallery=shots)
    return Collection(dataset.root, domains, dataset.known)


def read(folder: Path, known: Known | None, exclude: Sequence[str] = ()) -> Collection:
    """Read one person data set, a folder of them, or any data set that train.py reads."""
    if _is_person_set(folder):
        return Collection(folder, {folder.absolute().name: _person_parts(folder, folder, exclude)})
    children = subfolders(folder) if folder.is_dir() else []
    person_sets = [child for child in children if _is_person_set(child)]
    if person_sets:
        return Collection(folder, {child.name: _person_parts(child, folder, exclude) for child in person_sets})
    return _split_by_class(datasets.scan(folder, known, exclude))
