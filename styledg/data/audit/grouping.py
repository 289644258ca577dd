"""Why images belong together, and the groups that follow. A split keeps each group on one side."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from torch import Tensor

from styledg.data.audit import look_alikes
from styledg.data.listing.catalog import plain_name
from styledg.data.listing.finding import IMAGE_FOLDERS
from styledg.data.listing.layouts import NAMED_UNIT, PARTS

ALIKE = 0.9  # namesakes are related if their distance is under this share of that between strangers
MANY = 10  # folders or ids; so many are patients or slides, and no classes
SIBLINGS = 4  # images to an id on average, up to which groups are small
FAINTEST_SHARE = 0.04  # of a class, for a group that the faintest likeness makes


class Reason(Enum):
    """In the order in which links are made: how a page words it, and the largest share of a class that it may join."""

    GIVEN = "their folder or the table names their group", 1.0
    COPY = "they are copies of one picture", 1.0
    TAG = "their DICOM tags name one patient", 0.9
    FOLDER = "they lie in one folder", 1.0
    OVERLAP = "they share a part of one picture, as flips, turns, crops, recoloured copies and tiles do", 0.5
    NAME = "their file names share an id", 0.5
    LOOK = "they look far more alike than other images do", 1 / 3
    FRAME = "they look like frames of one clip", 1 / 3

    def __init__(self, words: str, largest_share: float) -> None:
        self.words = words
        self.largest_share = largest_share


class Link(NamedTuple):
    reason: Reason
    paths: Sequence[str]
    is_certain: bool = True  # enough to leave an image unscored; any link is enough to keep images together
    largest_share: float = 1.0  # of a class that it may join, if that is less than its reason allows


def by_value(reason: Reason, values: Mapping[str, str], is_certain: bool = True) -> list[Link]:
    """A link for each value that several paths have."""
    paths_by_value = defaultdict(list)
    for path, value in values.items():
        paths_by_value[value].append(path)
    return [Link(reason, paths, is_certain) for paths in paths_by_value.values() if len(paths) > 1]


def by_look(labels: Mapping[str, str], embeddings: Tensor, class_count: int) -> list[Link]:
    """Faint likenesses would chain strangers together, so the fainter one is, the smaller a group it may make."""
    paths = list(labels)
    ratios, are_clips = look_alikes.embedding_links(embeddings, class_count)
    reason = Reason.FRAME if are_clips else Reason.LOOK
    class_share = len(set(labels.values())) / class_count  # Without labels, all images count as one class.
    links = []
    for (first, second), ratio in ratios.items():
        largest_share = min(FAINTEST_SHARE + look_alikes.NEAR - ratio, reason.largest_share)
        links.append(Link(reason, [paths[first], paths[second]], False, class_share * largest_share))
    return links


def _starts(path: str) -> list[str]:
    """The file's name up to each of its separators, and then whole."""
    stem = PurePosixPath(path).stem
    return [stem[: word.end()] for word in re.finditer(r"[^\W_]+", stem)]


def _class_codes(paths: Iterable[str], class_count: int) -> set[str]:
    """Where no labels are known: the starts of names that are too few to be ids, as in EO_17.jpg or 0_17.jpg."""
    codes = set()
    for starts in zip_longest(*map(_starts, paths)):
        distinct = set(filter(None, starts))
        have_digits = 2 * sum(bool(re.search(r"\d", start)) for start in distinct) > len(distinct)
        if len(distinct) <= (min if have_digits else max)(class_count, MANY - 1):
            codes |= distinct
    return codes


def by_folder(paths: Sequence[str], looks: np.ndarray, classes: Collection[str]) -> list[Link]:
    """Links among a new site's images by their folders, at each depth. A folder that is named after a class is none.

    A few folders may as well be weeks as patients, so they count only if their names or their images bear that out.
    """
    passed_over = {plain_name(name) for name in [*classes, *IMAGE_FOLDERS, *PARTS]}
    folders = {
        path: [name for name in PurePosixPath(path).parts[:-1] if plain_name(name) not in passed_over] for path in paths
    }
    links = []
    for depth in range(1, max(map(len, folders.values()), default=0) + 1):
        starts = {path: "/".join(names[:depth]) for path, names in folders.items() if len(names) >= depth}
        distinct = set(starts.values())
        found = by_value(Reason.FOLDER, starts, is_certain=False)
        are_named = all(NAMED_UNIT.search(PurePosixPath(start).name) for start in distinct)
        if len(distinct) >= MANY or (
            len(distinct) > 1 and (are_named or _are_alike(found, dict.fromkeys(paths, ""), looks))
        ):
            links += found
    return links


def by_name(labels: Mapping[str, str], looks: np.ndarray, class_count: int = 0) -> list[Link]:
    """Links among one site's files by an id in their names, as in patient7_b.png or 0031_x_0_y_56.png.

    An id without a word such as "patient" is the shortest start of a name that not most of a class has. That could also
    be a date or a counter, so it counts only if the images' `looks`, a row for each, bear it out.
    At a new site, the `class_count` helps to tell the name of a class from an id. There, ids that make small groups
    count anyway, since a wrong link only widens an interval a little.
    """
    class_sizes = Counter(labels.values())
    named = {path: found[0].lower() for path in labels if (found := NAMED_UNIT.search(PurePosixPath(path).stem))}
    links = by_value(Reason.NAME, named, is_certain=False)
    sizes = Counter((start, label) for path, label in labels.items() for start in _starts(path))
    too_common = {start for (start, label), size in sizes.items() if size > max(1, class_sizes[label] / 2)}
    if class_count:
        too_common |= _class_codes(labels, class_count)
    ids = {}
    for path in labels:
        rare_starts = [start for start in _starts(path) if start not in too_common]
        if rare_starts:
            ids[path] = rare_starts[0]
    namesakes = by_value(Reason.NAME, ids, is_certain=False)
    if _are_alike(namesakes, labels, looks):
        return links + namesakes
    if class_count and len(ids) <= SIBLINGS * len(set(ids.values())):
        return links + [link for link in namesakes if len({PurePosixPath(path).stem for path in link.paths}) > 1]
    return links


def _are_alike(links: Sequence[Link], labels: Mapping[str, str], looks: np.ndarray) -> bool:
    """Whether linked images are nearer to each other than to a random image of the other's class."""
    rng = np.random.default_rng(0)
    row_of = {path: row for row, path in enumerate(labels)}
    rows_by_label = defaultdict(list)
    for path, label in labels.items():
        rows_by_label[label].append(row_of[path])
    triples = []
    for link in links:
        shuffled = rng.permutation(link.paths).tolist()
        for path, namesake in zip(shuffled, shuffled[1:]):
            strangers = rows_by_label[labels[namesake]]
            triples.append((row_of[path], row_of[namesake], strangers[rng.integers(len(strangers))]))
    if len(triples) < 2:
        return False
    own, namesakes, others = looks[np.array(triples).T]
    gains = ALIKE * np.linalg.norm(own - others, axis=1) - np.linalg.norm(own - namesakes, axis=1)
    return bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)


@dataclass(frozen=True)
class Signs:
    """What is known of some images that could link them, by their paths."""

    labels: Mapping[str, str]  # empty texts at a new site
    given: Mapping[str, str] = field(default_factory=dict)  # the group that a table or a data set's folder names
    copies: Sequence[Sequence[str]] = ()
    tags: Sequence[Mapping[str, str]] = ()  # the ids of patients, and of studies
    overlaps: Sequence[Link] = ()
    looks: Sequence[tuple[Sequence[str], np.ndarray]] = ()  # for each site, its paths and a rough look of each
    embeddings: Tensor | None = None  # in the order of `labels`
    classes: Sequence[str] = ()  # only for a new site, whose folders and names nobody has told apart from classes


def find_links(signs: Signs) -> list[Link]:
    """Which images belong together. Splitting, sampling, measuring and the check for drift all go by this."""
    found = by_value(Reason.GIVEN, signs.given)
    found += [Link(Reason.COPY, paths) for paths in signs.copies]
    for ids in signs.tags:
        found += by_value(Reason.TAG, ids)
    found += signs.overlaps
    for paths, looks in signs.looks:
        if signs.classes and not signs.given:
            found += by_folder(paths, looks, signs.classes)
        found += by_name({path: signs.labels[path] for path in paths}, looks, len(signs.classes))
    if signs.embeddings is not None:
        found += by_look(signs.labels, signs.embeddings, len(signs.classes or set(signs.labels.values())))
    return found


@dataclass(frozen=True)
class Grouping:
    """The groups that links make among labelled paths."""

    labels: Mapping[str, str]
    links: Sequence[Link] = ()
    for_a_split: bool = True  # which needs some of each class on both sides

    def with_links(self, more: Iterable[Link]) -> "Grouping":
        return Grouping(self.labels, [*self.links, *more])

    @cached_property
    def _joined(self) -> tuple[dict[str, str], list[Link]]:
        """A link is passed over if its group would swallow a class, which could then not be validated."""
        from scipy.cluster.hierarchy import DisjointSet

        class_sizes = Counter(self.labels.values())
        groups = DisjointSet(self.labels)
        members = {path: Counter([label]) for path, label in self.labels.items()}  # by a group's root, for each class
        used = []
        for link in self.links:
            roots = list(dict.fromkeys(groups[path] for path in link.paths))
            if len(roots) == 1:
                continue
            together: Counter[str] = Counter()
            for root in roots:
                together.update(members[root])
            grown = [label for label in together if together[label] > max(members[root][label] for root in roots)]
            largest_share = min(link.largest_share, link.reason.largest_share)
            is_limited = self.for_a_split or link.reason in (Reason.LOOK, Reason.FRAME)
            if is_limited and any(together[label] > largest_share * class_sizes[label] for label in grown):
                continue
            for root in roots:
                groups.merge(roots[0], root)
            members[groups[roots[0]]] = together
            used.append(link)
        return {path: groups[path] for path in self.labels}, used

    @property
    def group_of(self) -> dict[str, str]:
        """For each path, one of its group's."""
        return self._joined[0]

    def joined_by_reason(self) -> dict[Reason, list[list[str]]]:
        """For each reason, the groups that its links make on their own, the largest first."""
        joined = {}
        for reason in dict.fromkeys(link.reason for link in self._joined[1]):
            members = defaultdict(list)
            for path, group in Grouping(self.labels, self._joined[1]).only(reason).group_of.items():
                members[group].append(path)
            joined[reason] = sorted((paths for paths in members.values() if len(paths) > 1), key=len, reverse=True)
        return joined

    def only(self, *reasons: Reason) -> "Grouping":
        return Grouping(self.labels, [link for link in self.links if link.reason in reasons])

    def certain(self) -> "Grouping":
        return Grouping(self.labels, [link for link in self.links if link.is_certain])

    def with_a_relative_among(self, paths: Iterable[str], others: Iterable[str]) -> list[str]:
        """The `paths` that share pixels, a clip or a group with one of `others`, also by a link passed over."""
        other_paths = set(others)
        other_groups = {self.group_of[path] for path in other_paths}
        linked: set[str] = set()
        for link in self.links:
            is_strong = link.reason is Reason.FRAME or (link.reason is Reason.OVERLAP and link.is_certain)
            if is_strong and other_paths.intersection(link.paths):
                linked.update(link.paths)
        return [path for path in paths if path in linked or self.group_of[path] in other_groups]
