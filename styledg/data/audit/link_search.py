"""Looking for links among a data set's decoded images: in their pixels, their DICOM tags and their names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from styledg.data.audit import copies, grouping, overlaps
from styledg.data.audit.grouping import Link, Reason, Signs
from styledg.data.decoding.images import patient_and_study, suffix_of
from styledg.data.listing.finding import PICTURE_SUFFIXES
from styledg.data.listing.layouts import Dataset
from styledg.data.pixel_cache import CachedImage, grey_copies, small_copies
from styledg.runtime import files, store

LOOK_SIDE = 4  # cells to a side of the colours by which namesakes are compared
SMALLEST_SIDE = 32  # pixels; smaller images have too little detail to prove an overlap


def among_sources(dataset: Dataset, images: Sequence[CachedImage]) -> list[Link]:
    """Overlaps and names are sought within each domain, so that all folds share the work."""
    by_domain = defaultdict(list)
    for image in images:
        by_domain["" if dataset.domains_are_parts else image.domain].append(image)
    signs = replace(
        _groups_and_copies(dataset, images),
        tags=_tags(dataset.root, images, same_site=True),
        overlaps=[link for members in by_domain.values() for link in _overlaps(members, between_domains=False)],
        looks=[([image.path for image in members], _looks(members)) for members in by_domain.values()],
    )
    return grouping.find_links(signs)


def across_domains(dataset: Dataset, images: Sequence[CachedImage]) -> list[Link]:
    """The certain links, by which an image of one domain repeats an image or a patient of another."""
    signs = replace(
        _groups_and_copies(dataset, images),
        tags=_tags(dataset.root, images, dataset.domains_are_parts),
        overlaps=_overlaps(images, between_domains=True),
    )
    return [link for link in grouping.find_links(signs) if link.is_certain]


def groups_and_copies(dataset: Dataset, images: Sequence[CachedImage]) -> list[Link]:
    return grouping.find_links(_groups_and_copies(dataset, images))


def _groups_and_copies(dataset: Dataset, images: Sequence[CachedImage]) -> Signs:
    given = {image.path: dataset.groups[image.path] for image in images if image.path in dataset.groups}
    paths_by_picture = defaultdict(list)
    for image, picture in zip(images, copies.picture_numbers(small_copies(images), len(images))):
        paths_by_picture[picture].append(image.path)
    repeated = [paths for paths in paths_by_picture.values() if len(paths) > 1]
    return Signs({image.path: image.label for image in images}, given, repeated)


def _tags(root: Path, images: Sequence[CachedImage], same_site: bool) -> list[dict[str, str]]:
    """Two sites may number their patients alike, so between sites only a study's id counts. No tag is ever stored."""
    patients = {}
    studies = {}
    for image in images:
        if suffix_of(image.path) not in PICTURE_SUFFIXES:
            patient, study = patient_and_study(root / image.path)
            if patient and same_site:
                patients[image.path] = patient
            if study:
                studies[image.path] = study
    return [patients, studies]


def _overlaps(images: Sequence[CachedImage], between_domains: bool) -> list[Link]:
    """The order is that of the files' digests, so no label has a say, and every fold finds the result cached."""
    large = (image for image in images if min(image.full_size) >= SMALLEST_SIDE)
    images = sorted(large, key=lambda image: (image.content, image.path))
    if len(images) < 2:
        return []
    domains = sorted({image.domain for image in images})
    families = [domains.index(image.domain) if between_domains else row for row, image in enumerate(images)]
    stamps = {name: files.stamp(Path(name).with_suffix(".grey")) for name in {image.store for image in images}}
    key = files.digest([stamps, [(image.store, image.row) for image in images], families])
    path = images[0].cache / "overlaps" / f"{key}.json"
    pairs = store.cached(path, lambda: overlaps.links(grey_copies(images), families))
    return [Link(Reason.OVERLAP, [images[first].path, images[second].path], sure) for first, second, sure in pairs]


def _looks(images: Sequence[CachedImage]) -> np.ndarray:
    read = small_copies(images)
    chunks = []
    for start in range(0, len(images), copies.CHUNK):
        small = read(range(start, min(start + copies.CHUNK, len(images))))
        cell = small.shape[1] // LOOK_SIDE
        chunks.append(small.reshape(-1, LOOK_SIDE, cell, LOOK_SIDE, cell, 3).mean((2, 4), dtype=np.float32))
    return np.concatenate(chunks).reshape(len(images), -1)
