"""Finding copies and near copies: saved again, resized, or neighbouring frames of one clip.

A coarse layout finds each image's few likely copies in a k-d tree. Look-alikes share that layout too, so a pair counts
only if its fine detail agrees as well, after the best small shift.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 512  # images in memory at once
LAYOUT_SIDE = 8  # cells to a side of a layout; the tree uses half as many
LAYOUT_GAP = 0.4  # how far the layouts of copies may differ, as a share of their contrast
CANDIDATES = 4  # likely copies for each image; a longer clip is joined link by link
COLOUR_GAP = 12.0  # how far copies may differ in any channel's mean, out of 255
SHIFT = 2  # how far copies may be shifted each way, in pixels of the small copy

# The detail of copies correlates by MIN_CORRELATION as a whole, and by MIN_CELL_CORRELATION in three cells out of four.
MIN_CORRELATION = 0.55
MIN_CELL_CORRELATION = 0.25
CELLS = 6  # to a side
FLAT = 0.02  # A cell whose detail has no more energy than this has no say.

Reader = Callable[[Sequence[int]], np.ndarray]  # gives small copies (B, S, S, 3) by their row numbers


def _read_images(read: Reader, rows: Sequence[int]) -> Tensor:
    return torch.from_numpy(read(rows)).permute(0, 3, 1, 2).float()


def _local_mean(x: Tensor) -> Tensor:
    """Average the 5 x 5 pixels around each pixel."""
    padded = F.pad(x, [2, 2, 2, 2], mode="replicate")
    return F.avg_pool2d(padded, 5, 1)


def _detail(x: Tensor) -> Tensor:
    """Set each pixel against its surroundings at an even contrast, so that outlines and burnt-in text do not decide."""
    grey = x.mean(1, keepdim=True)
    fine = grey - _local_mean(grey)
    contrast = _local_mean(fine.square()).sqrt()
    return fine / (contrast + 2)


def _align(centre: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
    """For each pair, return the window of `detail` that fits `centre` best, and its correlation with `centre`."""
    side = centre.shape[-1]
    windows = []
    for top in range(2 * SHIFT + 1):
        for left in range(2 * SHIFT + 1):
            windows.append(detail[..., top : top + side, left : left + side])
    correlations = torch.stack([F.cosine_similarity(centre.flatten(1), window.flatten(1)) for window in windows])
    best_correlation, best_shift = correlations.max(0)
    aligned = torch.stack([windows[shift][pair] for pair, shift in enumerate(best_shift)])
    return aligned, best_correlation


def _agree_throughout(first: Tensor, second: Tensor) -> Tensor:
    """Whether aligned details agree in most of their cells. A shared outline alone agrees in few."""
    product = F.adaptive_avg_pool2d(first * second, CELLS).flatten(1)
    energy = F.adaptive_avg_pool2d((first**2 + second**2) / 2, CELLS).flatten(1)
    cell_correlations = torch.where(energy > FLAT, product / energy, torch.nan)
    return cell_correlations.nanquantile(0.25, dim=1) >= MIN_CELL_CORRELATION


def are_copies(first: Tensor, second: Tensor) -> Tensor:
    """Tell for each pair from two batches (B, 3, S, S) whether its images are copies."""
    centre = _detail(first)[..., SHIFT:-SHIFT, SHIFT:-SHIFT]
    aligned, correlation = _align(centre, _detail(second))
    same_detail = (correlation >= MIN_CORRELATION) & _agree_throughout(centre, aligned)
    colour_gap = (first.mean((2, 3)) - second.mean((2, 3))).abs().amax(1)
    same_colour = colour_gap <= COLOUR_GAP
    identical = (first == second).flatten(1).all(1)
    return identical | (same_colour & same_detail)


def _neighbour_pairs(points: Tensor) -> np.ndarray:
    """Pair each point with its nearest few. The result is (N, 2), with each pair once and its lower row first."""
    from scipy.spatial import KDTree

    count = len(points)
    radius = COLOUR_GAP * LAYOUT_SIDE
    _, neighbours = KDTree(points).query(points, CANDIDATES + 1, eps=1, distance_upper_bound=radius)
    rows = np.repeat(np.arange(count), CANDIDATES + 1)
    pairs = np.sort(np.stack([rows, neighbours.flatten()], 1))
    # A point is its own neighbour, and the tree gives `count` for a neighbour that is not within the radius.
    is_pair = (pairs[:, 0] != pairs[:, 1]) & (pairs[:, 1] < count)
    return np.unique(pairs[is_pair], axis=0)


def likely_pairs(layouts: Tensor) -> np.ndarray:
    """Return the pairs of rows (N, 2) whose layouts are close enough for copies."""
    pairs = _neighbour_pairs(F.avg_pool2d(layouts, 2).flatten(1))
    if len(pairs) == 0:
        return pairs
    first = layouts[pairs[:, 0]].flatten(1)
    second = layouts[pairs[:, 1]].flatten(1)
    is_close = (first - second).std(1) <= LAYOUT_GAP * first.std(1) + 1
    return pairs[is_close.numpy()]


def _layouts(read: Reader, count: int) -> Tensor:
    """Return each image's brightness on a coarse grid, (count, LAYOUT_SIDE, LAYOUT_SIDE)."""
    layouts = []
    for start in range(0, count, CHUNK):
        rows = range(start, min(start + CHUNK, count))
        grey = _read_images(read, rows).mean(1)
        layouts.append(F.adaptive_avg_pool2d(grey, LAYOUT_SIDE))
    return torch.cat(layouts)


def _copies_among(read: Reader, pairs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start in range(0, len(pairs), CHUNK):
        chunk = pairs[start : start + CHUNK]
        first = _read_images(read, [row for row, _ in chunk])
        second = _read_images(read, [row for _, row in chunk])
        for pair, is_copy in zip(chunk, are_copies(first, second)):
            if is_copy:
                yield pair


def picture_numbers(read: Reader, count: int) -> list[int]:
    """Give each image a number that its copies share, and their copies too."""
    from scipy.cluster.hierarchy import DisjointSet

    layouts = _layouts(read, count)
    pictures = DisjointSet(range(count))
    compared: set[tuple[int, int]] = set()
    # Many copies crowd out a near copy, so the search is repeated with one image of each picture until none merge.
    while True:
        count_before = pictures.n_subsets
        leaders = np.array(sorted(min(copies) for copies in pictures.subsets()))
        candidates = leaders[likely_pairs(layouts[leaders])].tolist()
        new_pairs = sorted({(first, second) for first, second in candidates} - compared)
        compared.update(new_pairs)
        for first, second in _copies_among(read, new_pairs):
            pictures.merge(first, second)
        if pictures.n_subsets == count_before:
            return [pictures[row] for row in range(count)]
