"""Images that show the same thing without being copies: tiles of one slide, or frames of one clip."""

from collections.abc import Hashable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOUR = 20  # whose distance is an image's measure of what is near
NEAR = 0.7  # of that distance, for both images of a link

Link = tuple[int, int]


def embedding_links(embeddings: Tensor) -> list[Link]:
    """Pairs of rows that are far nearer to each other than either is to most of its neighbours."""
    directions = F.normalize(embeddings, dim=1)
    count = min(NEIGHBOUR, (len(directions) - 1) // 4)
    if count < 2:
        return []
    distances = torch.cdist(directions, directions).fill_diagonal_(torch.inf)
    reach = NEAR * distances.kthvalue(count, dim=1).values
    return [(a, b) for a, b in (distances < torch.minimum(reach[:, None], reach)).triu().nonzero().tolist()]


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
