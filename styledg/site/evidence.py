"""What one pass through the network tells of each image of a site. Everything after that pass works on these arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import fingerprints, neighbours
from styledg.data.audit.grouping import Grouping, Signs, find_links
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.runtime import files

# By name, a row for each image. The values are tensors, or OnDisk for the embeddings of a whole site.
#   embedding (N, C)   the network's embedding of the image as it is
#   plain (N, K)       the head's probabilities for that embedding
#   <start> (N, K)     the probabilities that the rule starts from, if those are not the plain ones
#   varied (N, C)      the mean embedding behind the start "views" or "blend"
#   style_0 ... style_3 (N, 2 C)   each stage's mu and sigma, if the network has stages
#   variance (N,)      of a restyling mode's probabilities over the sources
#   knn_similarity (N,)   the mean cosine to the nearest training images
#   far (N,)           whether the image's style is far from every source's
#   empty (N,)         whether the frame is blank or noise
#   span (N, 2)        for deep pixels: the darkest and brightest value, where 0 is black and 1 white; else NaN
#   fingerprint (N, 8, 64)   as data/audit/fingerprints.py codes a picture
Arrays = Mapping[str, Any]

CHUNK = 1024  # images that are worked on at once
MOST_UNSHORTENED = 8192  # images whose whole embeddings are searched for look-alikes
SHORT_WIDTH = 128
COPY_CANDIDATES = 4  # for each image
MAIN_DIRECTIONS = 10
LEAST_DETAIL = 0.08  # of the embeddings' variance, beyond their main directions


def select(arrays: Arrays, rows: Tensor | slice) -> dict[str, Tensor]:
    return {name: values[rows] for name, values in arrays.items()}


def in_chunks(compute: Callable[[slice], Tensor], count: int) -> Tensor:
    """Into one tensor. Small results that lay between the large temporaries would keep those from being reused."""
    first = compute(slice(0, CHUNK))
    if count <= CHUNK:
        return first
    whole = first.new_empty(count, *first.shape[1:])
    whole[:CHUNK] = first
    for start in range(CHUNK, count, CHUNK):
        whole[start : start + CHUNK] = compute(slice(start, start + CHUNK))
    return whole


def _are_rich(looks: Tensor) -> bool:
    """A small network keeps little but the class. Among so few directions, strangers lie as near as frames do."""
    variances = torch.linalg.svdvals(looks[:256] - looks[:256].mean(0)).square()
    return bool(variances[MAIN_DIRECTIONS:].sum() > LEAST_DETAIL * variances.sum())


@dataclass(frozen=True, eq=False)
class Evidence:
    """A row is a readable image. The rows are shuffled, so that any start of them is a random part of the site."""

    arrays: Arrays
    classes: list[str]
    mode: str  # as a site file names it
    start: str  # the name of the probabilities that the mode gave
    names: list[str]
    pixel_ids: list[str]  # digests of the pixels, which labels are bound to
    groups: Mapping[str, str] = field(default_factory=dict)  # by name, as the user has given them
    positions: list[int] = field(default_factory=list)  # each row's place among the images as they were given
    unreadable: Mapping[str, str] = field(default_factory=dict)  # by name, why an image has no row
    preprocessing: Preprocessing = Preprocessing()
    precision: str = "fp32"  # in which the network ran
    tags: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by name, a DICOM file's patient and study

    def __len__(self) -> int:
        return len(self.names)

    def subset(self, rows: Tensor) -> "Evidence":
        """These rows as a site of their own."""
        listed = rows.tolist()
        return Evidence(
            select(self.arrays, rows),
            self.classes,
            self.mode,
            self.start,
            names=[self.names[row] for row in listed],
            pixel_ids=[self.pixel_ids[row] for row in listed],
            groups=self.groups,
            positions=list(range(len(listed))),
            preprocessing=self.preprocessing,
            precision=self.precision,
            tags=self.tags,
        )

    def group_of(self, row: int) -> str:
        return self.groups.get(self.names[row], self.names[row])

    @property
    def answered_share(self) -> float:
        return len(self) / (len(self) + len(self.unreadable))

    @cached_property
    def units(self) -> Tensor:
        """(N,): the first row of what is drawn and shown as one with each row, which is its given group."""
        first_rows: dict[tuple[bool, str], int] = {}
        keys = [(name in self.groups, self.group_of(row)) for row, name in enumerate(self.names)]
        return torch.tensor([first_rows.setdefault(key, row) for row, key in enumerate(keys)])

    def rows_of(self, unit: int) -> list[int]:
        return (self.units == unit).nonzero()[:, 0].tolist()

    @cached_property
    def group_numbers(self) -> Tensor:
        """(N,): the first row of each row's group, by every sign. Images of one group are no independent evidence."""
        names = self.names
        if len(names) == 1:
            return torch.zeros(1, dtype=torch.long)
        looks = self._looks()
        row_of = {name: row for row, name in enumerate(names)}  # From Python, one file may be passed twice.
        distinct = looks[list(row_of.values())]
        tagged = {name: self.tags[name] for name in names if name in self.tags}
        signs = Signs(
            labels=dict.fromkeys(names, ""),
            given={name: self.groups[name] for name in names if name in self.groups},
            copies=[[names[row] for row in pair] for pair in self._copies(looks)],
            tags=[{name: ids[kind] for name, ids in tagged.items() if ids[kind]} for kind in (0, 1)],
            looks=[(list(row_of), distinct.numpy())],
            embeddings=distinct if _are_rich(distinct) else None,
            classes=self.classes,
        )
        group_of = Grouping(signs.labels, find_links(signs), for_a_split=False).group_of
        first_rows: dict[str, int] = {}
        return torch.tensor([first_rows.setdefault(group_of[name], row) for row, name in enumerate(names)])

    def _looks(self) -> Tensor:
        """The embeddings at unit length. A large site's are shortened at random, which roughly keeps distances."""
        embeddings = self.arrays["embedding"]
        if len(self) <= MOST_UNSHORTENED:
            return F.normalize(embeddings[:].float(), dim=1)
        shortening = torch.randn(embeddings.shape[1], SHORT_WIDTH, generator=torch.Generator().manual_seed(0))
        return in_chunks(lambda rows: F.normalize(embeddings[rows] @ shortening, dim=1), len(self))

    def _copies(self, looks: Tensor) -> list[list[int]]:
        """Pairs of rows with the same fine detail, among those whose embeddings lie nearest."""
        _, nearest = neighbours.nearest(looks, min(COPY_CANDIDATES, len(self) - 1), leaf_size=2048, trees=2)
        pairs = torch.stack([torch.arange(len(self))[:, None].expand_as(nearest), nearest], 2).flatten(0, 1)
        codes = self.arrays["fingerprint"]
        are_copies = in_chunks(
            lambda rows: fingerprints.are_copies_in_pairs(codes[pairs[rows, 0]], codes[pairs[rows, 1], 0]), len(pairs)
        )
        return pairs[are_copies & ~self.arrays["empty"][pairs[:, 0]]].tolist()

    @property
    def unit_name(self) -> str:
        return "groups" if self.groups else "images"

    def mean_by_group(self, values: Tensor) -> Tensor:
        """Gives each row of (N, K) the mean of its group."""
        if not self.groups:
            return values
        totals = torch.zeros_like(values).index_add_(0, self.units, values)
        return totals[self.units] / self.units.bincount()[self.units, None]

    def any_in_group(self, marks: Tensor) -> Tensor:
        return torch.isin(self.units, self.units[marks])

    @cached_property
    def folder_id(self) -> str:
        """Stays the same when files are renamed, and changes when an image or a group comes or goes."""
        members: dict[int, list[str]] = {}
        for unit, pixel_id in zip(self.units.tolist(), self.pixel_ids):
            members.setdefault(unit, []).append(pixel_id)
        return files.digest(sorted(map(sorted, members.values())))[:8]
