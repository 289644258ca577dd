"""What one pass through the network tells of each image of a site. Everything after that pass works on these arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from styledg.data.decoding.preprocessing import Preprocessing
from styledg.runtime import files

# By name, a row for each image. The values are tensors, or OnDisk for the embeddings of a whole site.
#   embedding (N, C)   the network's embedding of the image as it is
#   plain (N, K)       the head's probabilities for that embedding
#   <start> (N, K)     the probabilities that the rule starts from, if those are not the plain ones
#   varied (N, C)      the mean embedding behind the start "views" or "blend"
#   variance (N,)      of a restyling mode's probabilities over the sources
#   likeness (N,)      the mean cosine to the nearest training images
#   far (N,)           whether the image's style is far from every source's
#   empty (N,)         whether the frame is blank or noise
#   span (N, 2)        for deep pixels: the darkest and brightest value, where 0 is black and 1 white; else NaN
#   fingerprint (N, 8, 64)   as data/fingerprints.py codes a picture
Arrays = Mapping[str, Any]

CHUNK = 1024  # images that are worked on at once


def select(arrays: Arrays, rows: Tensor | slice) -> dict[str, Tensor]:
    return {name: values[rows] for name, values in arrays.items()}


def in_chunks(compute: Callable[[slice], Tensor], count: int) -> Tensor:
    return torch.cat([compute(slice(start, start + CHUNK)) for start in range(0, count, CHUNK)])


@dataclass(frozen=True, eq=False)
class Evidence:
    """A row is a readable image. The rows are shuffled, so that any start of them is a random part of the site."""

    arrays: Arrays
    classes: list[str]
    mode: str  # as a site file names it
    start: str  # the name of the probabilities that the mode gave
    names: list[str]
    pixel_ids: list[str]  # digests of the pixels, which labels are bound to
    groups: Mapping[str, str] = field(default_factory=dict)  # by name; an image without one is a group of its own
    positions: list[int] = field(default_factory=list)  # each row's place among the images as they were given
    unreadable: Mapping[str, str] = field(default_factory=dict)  # by name, why an image has no row
    reading: Preprocessing = Preprocessing()
    precision: str = "fp32"  # in which the network ran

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
            reading=self.reading,
            precision=self.precision,
        )

    def group_of(self, row: int) -> str:
        return self.groups.get(self.names[row], self.names[row])

    @cached_property
    def units(self) -> Tensor:
        """(N,): each row's unit, which is sampled and judged as one. A unit is known by the first row of its group."""
        first_rows: dict[str, int] = {}
        return torch.tensor([first_rows.setdefault(self.group_of(row), row) for row in range(len(self))])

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
