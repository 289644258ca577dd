"""Images that look related without sharing any pixels, such as frames of one clip, and the families that links make."""

from collections.abc import Hashable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import neighbours

NEIGHBOUR = 20  # whose distance is an image's measure of what is near
NEAR = 0.8  # of that distance; a wrong link only keeps two images together

Link = tuple[int, int]


def embedding_links(embeddings: Tensor, near: float = NEAR) -> dict[Link, float]:
    """Pairs of rows whose distance is under `near` times that of each to its 20th neighbour, by rising ratio."""
    count = min(NEIGHBOUR, (len(embeddings) - 1) // 4)
    if count < 2:
        return {}
    cosines, found = neighbours.nearest(F.normalize(embeddings, dim=1), count, leaf_size=2048, trees=4)
    distances = (2 - 2 * cosines).clamp_min(0).sqrt()
    reach = distances[:, -1]
    ratios = distances / torch.minimum(reach[:, None], reach[found])
    is_link = ratios < near
    pairs = torch.stack([is_link.nonzero()[:, 0], found[is_link]], 1).sort(dim=1).values
    rising, order = ratios[is_link].sort(stable=True)
    return {(a, b): ratio for (a, b), ratio in zip(pairs[order].tolist(), rising.tolist())}


def families(count: int, links: Iterable[Link], groups: Sequence[Hashable] = ()) -> list[list[int]]:
    """The rows from 0 to `count`, in sets that are linked or share a group, directly or through others."""
    leader = list(range(count))

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    first_of_group: dict[Hashable, int] = {}
    by_group = [(row, first_of_group.setdefault(group, row)) for row, group in enumerate(groups)]
    for first, second in [*links, *by_group]:
        leader[find(first)] = find(second)
    members: dict[int, list[int]] = {}
    for row in range(count):
        members.setdefault(find(row), []).append(row)
    return list(members.values())
