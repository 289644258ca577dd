"""Finding copies and near copies: saved again, resized, or neighbouring frames of one clip.

A coarse layout finds each image's few likely twins in a k-d tree. Look-alikes share that layout too, so a pair counts
only if its fine detail agrees as well, after the best small shift.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 512  # images in memory at once
LAYOUT = 8  # cells to a side; the tree has half as many
LAYOUT_GAP = 0.4  # between twins, as a share of their layouts' contrast
CANDIDATES = 4  # for each image; a longer clip is joined link by link
COLOUR_GAP = 12.0  # of 255, in any channel's mean
SHIFT = 2  # pixels of the small copy, each way
DETAIL = 0.55  # the correlation from which two images are twins,
CELLS, IN_CELLS = 6, 0.25  # if three in four of their cells, so many to a side, reach this one too
FLAT = 0.02  # a cell's energy of detail, below which it has no say

Reader = Callable[[Sequence[int]], np.ndarray]  # gives small copies (B, S, S, 3) by their numbers


def _images(read: Reader, rows: Sequence[int]) -> Tensor:
    return torch.from_numpy(read(rows)).permute(0, 3, 1, 2).float()


def _detail(x: Tensor) -> Tensor:
    """Each pixel against its surroundings, at an even contrast, so that outlines and burnt-in text do not decide."""

    def around(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(values, [2] * 4, mode="replicate"), 5, 1)

    fine = (grey := x.mean(1, keepdim=True)) - around(grey)
    return fine / (around(fine.square()).sqrt() + 2)


def are_twins(first: Tensor, second: Tensor) -> Tensor:
    """Of pairs of images (B, 3, S, S). A shared outline alone agrees in few cells."""
    own, other, side = _detail(first)[..., SHIFT:-SHIFT, SHIFT:-SHIFT], _detail(second), first.shape[-1] - 2 * SHIFT
    shifted = [other[..., y : y + side, x : x + side] for y in range(2 * SHIFT + 1) for x in range(2 * SHIFT + 1)]
    best, which = torch.stack([F.cosine_similarity(own.flatten(1), part.flatten(1)) for part in shifted]).max(0)
    other = torch.stack([shifted[shift][pair] for pair, shift in enumerate(which)])
    shared, energy = (F.adaptive_avg_pool2d(x, CELLS).flatten(1) for x in (own * other, (own**2 + other**2) / 2))
    throughout = torch.where(energy > FLAT, shared / energy, torch.nan).nanquantile(0.25, dim=1) >= IN_CELLS
    alike = (first.mean((2, 3)) - second.mean((2, 3))).abs().amax(1) <= COLOUR_GAP
    return (first == second).flatten(1).all(1) | (alike & throughout & (best >= DETAIL))


def likely_pairs(layouts: Tensor) -> np.ndarray:
    from scipy.spatial import KDTree

    points, count = F.avg_pool2d(layouts, 2).flatten(1), len(layouts)
    nearest = KDTree(points).query(points, CANDIDATES + 1, eps=1, distance_upper_bound=COLOUR_GAP * LAYOUT)[1]
    pairs = np.sort(np.stack(np.broadcast_arrays(np.arange(count)[:, None], nearest), 2).reshape(-1, 2))
    pairs = np.unique(pairs[(pairs[:, 0] != pairs[:, 1]) & (pairs[:, 1] < count)], axis=0)
    if not len(pairs):
        return pairs
    first, second = (layouts[rows].flatten(1) for rows in pairs.T)
    return pairs[((first - second).std(1) <= LAYOUT_GAP * first.std(1) + 1).numpy()]


def families(read: Reader, count: int) -> list[int]:
    """For each image, a number that its twins share, and theirs."""
    from scipy.cluster.hierarchy import DisjointSet

    chunks = (range(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK))
    layouts = torch.cat([F.adaptive_avg_pool2d(_images(read, rows).mean(1), LAYOUT) for rows in chunks])
    found, tried, searched = DisjointSet(range(count)), set[tuple[int, int]](), 0
    while found.n_subsets != searched:  # again with one of each family, since many copies crowd out a near one
        searched, leaders = found.n_subsets, np.array(sorted(map(min, found.subsets())))
        pairs = sorted({(a, b) for a, b in leaders[likely_pairs(layouts[leaders])].tolist()} - tried)
        tried.update(pairs)
        for chunk in (pairs[start : start + CHUNK] for start in range(0, len(pairs), CHUNK)):
            for pair in compress(chunk, are_twins(*(_images(read, rows) for rows in zip(*chunk)))):
                found.merge(*pair)
    return [found[row] for row in range(count)]
