"""Why images belong together, and the groups that follow. A split keeps each group on one side."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from torch import Tensor

from styledg.data.audit import look_alikes

ALIKE = 0.9  # namesakes are related if their distance is under this share of that between strangers
FAINTEST_SHARE = 0.04  # of a class, for a group that the faintest likeness makes
NAMED_UNIT = re.compile(r"(?<![a-z])(?:patient|pat|subject|case|study|slide|video|vid|clip)[-_ ]?\d+", re.IGNORECASE)


class Reason(Enum):
    """In the order in which ties are made: how a page words it, and the largest share of a class that it may join."""

    GIVEN = "their folder or the table names their group", 1.0
    COPY = "they are copies of one picture", 1.0
    TAG = "their DICOM tags name one patient", 0.9
    OVERLAP = "they share a part of one picture, as flips, turns, crops, recoloured copies and tiles do", 0.5
    NAME = "their file names share an id", 0.5
    LOOK = "they look far more alike than other images do, as frames of one clip do", 1 / 3

    def __init__(self, words: str, largest_share: float) -> None:
        self.words = words
        self.largest_share = largest_share


class Link(NamedTuple):
    reason: Reason
    paths: Sequence[str]
    is_certain: bool = True  # enough to leave an image unscored; any tie is enough to keep images together
    largest_share: float = 1.0  # of a class that it may join, if that is less than its reason allows


def by_value(reason: Reason, values: Mapping[str, str], is_certain: bool = True) -> list[Link]:
    """A tie for each value that several paths have."""
    paths_by_value = defaultdict(list)
    for path, value in values.items():
        paths_by_value[value].append(path)
    return [Link(reason, paths, is_certain) for paths in paths_by_value.values() if len(paths) > 1]


def by_look(paths: Sequence[str], embeddings: Tensor) -> list[Link]:
    """Faint likenesses would chain strangers together, so the fainter one is, the smaller a group it may make."""
    return [
        Link(Reason.LOOK, [paths[first], paths[second]], False, FAINTEST_SHARE + look_alikes.NEAR - ratio)
        for (first, second), ratio in look_alikes.embedding_links(embeddings).items()
    ]


def _starts(path: str) -> list[str]:
    """The file's name up to each of its separators, and then whole."""
    stem = PurePosixPath(path).stem
    return [stem[: word.end()] for word in re.finditer(r"[^\W_]+", stem)]


def by_name(labels: Mapping[str, str], looks: np.ndarray) -> list[Link]:
    """Ties among one site's files by an id in their names, as in patient7_b.png or 0031_x_0_y_56.png.

    An id without a word such as "patient" is the shortest start of a name that not most of a class has. That could also
    be a date or a counter, so it counts only if the images' `looks`, a row for each, bear it out.
    """
    class_sizes = Counter(labels.values())
    named = {path: found[0].lower() for path in labels if (found := NAMED_UNIT.search(PurePosixPath(path).stem))}
    ties = by_value(Reason.NAME, named, is_certain=False)
    sizes = Counter((start, label) for path, label in labels.items() for start in _starts(path))
    too_common = {start for (start, label), size in sizes.items() if size > max(1, class_sizes[label] / 2)}
    ids = {}
    for path in labels:
        rare_starts = [start for start in _starts(path) if start not in too_common]
        if rare_starts:
            ids[path] = rare_starts[0]
    namesakes = by_value(Reason.NAME, ids, is_certain=False)
    return ties + namesakes if _are_alike(namesakes, labels, looks) else ties


def _are_alike(ties: Sequence[Link], labels: Mapping[str, str], looks: np.ndarray) -> bool:
    """Whether tied images are nearer to each other than to a random image of the other's class."""
    rng = np.random.default_rng(0)
    row_of = {path: row for row, path in enumerate(labels)}
    rows_by_label = defaultdict(list)
    for path, label in labels.items():
        rows_by_label[label].append(row_of[path])
    triples = []
    for tie in ties:
        shuffled = rng.permutation(tie.paths).tolist()
        for path, namesake in zip(shuffled, shuffled[1:]):
            strangers = rows_by_label[labels[namesake]]
            triples.append((row_of[path], row_of[namesake], strangers[rng.integers(len(strangers))]))
    if len(triples) < 2:
        return False
    own, namesakes, others = looks[np.array(triples).T]
    gains = ALIKE * np.linalg.norm(own - others, axis=1) - np.linalg.norm(own - namesakes, axis=1)
    return bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)


@dataclass(frozen=True)
class Grouping:
    """The groups that ties make among labelled paths."""

    labels: Mapping[str, str]
    ties: Sequence[Link] = ()

    def with_ties(self, more: Iterable[Link]) -> "Grouping":
        return Grouping(self.labels, [*self.ties, *more])

    @cached_property
    def _joined(self) -> tuple[dict[str, str], list[Link]]:
        """A tie is passed over if its group would swallow a class, which could then not be validated."""
        from scipy.cluster.hierarchy import DisjointSet

        class_sizes = Counter(self.labels.values())
        groups = DisjointSet(self.labels)
        members = {path: Counter([label]) for path, label in self.labels.items()}  # by a group's root, for each class
        used = []
        for tie in self.ties:
            roots = list(dict.fromkeys(groups[path] for path in tie.paths))
            if len(roots) == 1:
                continue
            together: Counter[str] = Counter()
            for root in roots:
                together.update(members[root])
            grown = [label for label in together if together[label] > max(members[root][label] for root in roots)]
            largest_share = min(tie.largest_share, tie.reason.largest_share)
            if any(together[label] > largest_share * class_sizes[label] for label in grown):
                continue
            for root in roots:
                groups.merge(roots[0], root)
            members[groups[roots[0]]] = together
            used.append(tie)
        return {path: groups[path] for path in self.labels}, used

    @property
    def group_of(self) -> dict[str, str]:
        """For each path, one of its group's."""
        return self._joined[0]

    def joined_by_reason(self) -> dict[Reason, list[list[str]]]:
        """For each reason, the groups that its ties make on their own, the largest first."""
        joined = {}
        for reason in dict.fromkeys(tie.reason for tie in self._joined[1]):
            members = defaultdict(list)
            for path, group in Grouping(self.labels, self._joined[1]).only(reason).group_of.items():
                members[group].append(path)
            joined[reason] = sorted((paths for paths in members.values() if len(paths) > 1), key=len, reverse=True)
        return joined

    def only(self, *reasons: Reason) -> "Grouping":
        return Grouping(self.labels, [tie for tie in self.ties if tie.reason in reasons])

    def certain(self) -> "Grouping":
        return Grouping(self.labels, [tie for tie in self.ties if tie.is_certain])

    def with_a_relative_among(self, paths: Iterable[str], others: Iterable[str]) -> list[str]:
        """Those of `paths` that share pixels or a group with one of `others`, also by a tie that was passed over."""
        other_paths = set(others)
        other_groups = {self.group_of[path] for path in other_paths}
        tied: set[str] = set()
        for tie in self.ties:
            if tie.reason is Reason.OVERLAP and tie.is_certain and other_paths.intersection(tie.paths):
                tied.update(tie.paths)
        return [path for path in paths if path in tied or self.group_of[path] in other_groups]
