"""Instance retrieval: who trains and who is searched for, features kept on disk, and ranking them in chunks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from styledg import datasets
from styledg.data.catalog import Known
from styledg.data.finding import images_in, subfolders
from styledg.data.layouts import excluded
from styledg.datasets import Dataset, Sample
from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record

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


RANKS = (1, 5, 10)
SIMILARITIES = 100_000_000  # held at once
GALLERY_CHUNK = 16_384


@dataclass(frozen=True)
class Side:
    features: np.ndarray  # (N, C) of unit length, mapped from disk
    ids: np.ndarray
    cameras: np.ndarray


def similarities(query: Side, gallery: Side) -> Iterator[np.ndarray]:
    """Each query's cosines to the gallery, with -inf for junk, and for its own identity in its own camera."""
    count = len(gallery.ids)
    step = max(1, min(len(query.ids), SIMILARITIES // count))
    block, junk = np.empty((step, count), np.float32), gallery.ids == JUNK
    for first in range(0, len(query.ids), step):
        features = query.features[first : first + step]
        for start in range(0, count, GALLERY_CHUNK):
            chunk = slice(start, start + GALLERY_CHUNK)
            block[: len(features), chunk] = features @ gallery.features[chunk].T
        for number, row in enumerate(block[: len(features)], first):
            row[junk | (gallery.ids == query.ids[number]) & (gallery.cameras == query.cameras[number])] = -np.inf
            yield row


def match_ranks(similar: np.ndarray, matching: np.ndarray) -> np.ndarray:
    """The places of the matches, from 1. In a tie the other images come first, so that no order of files can help."""
    own = np.sort(similar[matching & (similar > -np.inf)])
    if not len(own):
        return own
    rivals = similar[~matching & (similar >= own[0])]
    beaten = np.bincount(np.searchsorted(own, rivals, "right"), minlength=len(own) + 1)  # by the matches each beats
    return np.cumsum(beaten[:0:-1]) + np.arange(1, len(own) + 1)


def score(query: Side, gallery: Side) -> Record:
    """A query that has no match is not counted."""
    precisions, firsts = [], []
    for identity, similar in zip(query.ids, similarities(query, gallery)):
        if len(ranks := match_ranks(similar, gallery.ids == identity)):
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
            firsts.append(ranks[0])
    if not firsts:
        raise UserError("no query has a match from another camera or picture in the gallery. Check the names.")
    ranks_met = {f"rank{rank}": float(np.mean(np.array(firsts) <= rank)) for rank in RANKS}
    return {"mAP": float(np.mean(precisions)), **ranks_met, "n": len(firsts), "unmatched": len(query.ids) - len(firsts)}


def nearest(query: Side, gallery: Side, count: int) -> list[list[int]]:
    found = []
    for similar in similarities(query, gallery):
        best = np.argsort(-similar, kind="stable")[:count]
        found.append(best[similar[best] > -np.inf].tolist())
    return found


EXAMPLES, MATCHES = 6, 5  # queries in the picture, and gallery images for each


def examples(query: Side, gallery: Side, queries: Sequence[Shot], shots: Sequence[Shot]) -> list[dict[str, Any]]:
    chosen = sorted(set(np.linspace(0, len(queries) - 1, EXAMPLES).astype(int).tolist()))
    found = nearest(Side(query.features[chosen], query.ids[chosen], query.cameras[chosen]), gallery, MATCHES)
    return [
        {
            "query": queries[row].path,
            "matches": [[shots[k].path, shots[k].identity == queries[row].identity] for k in own],
        }
        for row, own in zip(chosen, found)
    ]
