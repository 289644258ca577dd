"""Near neighbours among many points, in a time that grows as N log N.

The points are halved along a random direction until each part is small, and every part is then searched exactly.
Several such trees make up for the pairs that one of them parts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _leaves(points: Tensor, rows: Tensor, leaf_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    if len(rows) <= leaf_size:
        yield rows
        return
    first, second = rows[torch.randint(len(rows), (2,), generator=generator)]
    order = (points[rows] @ (points[first] - points[second])).argsort(stable=True)
    for half in rows[order].chunk(2):
        yield from _leaves(points, half, leaf_size, generator)


def nearest(
    points: Tensor, count: int, leaf_size: int, trees: int, owners: Tensor | None = None, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """For points of unit length, the cosines and the rows (N, count) of the nearest ones that have another owner.

    Without `owners`, each point is its own. A place for which there is no neighbour has the cosine -inf.
    """
    generator = torch.Generator().manual_seed(seed)
    every_row = torch.arange(len(points))
    owners = every_row if owners is None else owners
    cosines = torch.full((len(points), count), -torch.inf)
    neighbours = torch.full((len(points), count), -1)
    for _ in range(trees if len(points) > leaf_size else 1):
        for rows in _leaves(points, every_row, leaf_size, generator):
            within = points[rows] @ points[rows].T
            within.masked_fill_(owners[rows, None] == owners[rows], -torch.inf)
            found_cosines, places = within.topk(min(count, len(rows)), dim=1)
            found = rows[places]
            is_known = (found[:, :, None] == neighbours[rows, None]).any(2)
            both = torch.cat([cosines[rows], found_cosines.masked_fill(is_known, -torch.inf)], 1)
            cosines[rows], best = both.topk(count, dim=1)
            neighbours[rows] = torch.cat([neighbours[rows], found], 1).gather(1, best)
    return cosines, neighbours
