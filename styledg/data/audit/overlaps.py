"""Finding images that share a part of one picture: flips, turns, crops, recoloured copies and overlapping tiles.

Blobs with their own size and direction are matched between images (Lowe, 2004). Where several matches agree on one
way to lay an image over another, that way is refined, and the pair counts only if its fine detail then agrees.

Places are (x, y) from -1 to 1 across an image, and are written as complex numbers where they are turned and scaled.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.audit import neighbours

SIDE = 96  # of the grey copies that are searched
CHUNK = 64  # images or pairs in memory at once

# Blobs.
BLURS = tuple(1.2 * 2 ** (step / 3) for step in range(7))  # in pixels of the grey copy
BLOBS = 32  # of each image
PATCH = 7  # samples to a side of the patch that describes a blob
PATCH_RADIUS = 4.0  # in the blob's blurs

# Pairs.
ROUNDS = 3  # of the search, each of which passes over the families that are known
CANDIDATES = 4  # for each image and round
FEWEST_MATCHES = 4  # that agree on one transform
MATCH_COSINE = 0.8
REFINEMENTS = 6
LEAST_OVERLAP = 0.2  # of the image that is laid over the other
CELLS = 8  # to a side
FLAT = 0.02  # a cell whose detail has no more energy than this has no say


class Agreement(NamedTuple):
    """What the detail of two images has to reach in their overlap."""

    cells: int  # that have detail
    median: float  # of the cells' correlations
    lower_quartile: float


LIKELY = Agreement(10, 0.6, 0.4)  # two simple drawings of one kind of thing can reach this
CERTAIN = Agreement(20, 0.8, 0.65)

Reader = Callable[[Sequence[int]], np.ndarray]  # gives grey copies (B, SIDE, SIDE) by their rows
Pair = tuple[int, int]
Link = tuple[int, int, bool]  # and whether it is certain


class Blobs(NamedTuple):
    places: Tensor  # (N, BLOBS), complex
    axes: Tensor  # (N, BLOBS), complex: the blob's direction, with its size as the length
    patches: Tensor  # (N, BLOBS, PATCH * PATCH), of unit length

    def of(self, rows: Tensor) -> "Blobs":
        return Blobs(self.places[rows], self.axes[rows], self.patches[rows].float())

    def with_mirror_images(self) -> "Blobs":
        """The second half of each image's blobs are those of its mirror image."""
        mirrored = self.patches.unflatten(2, (PATCH, PATCH)).flip(2).flatten(2)
        places = torch.cat([self.places, self.places.conj()], 1)
        axes = torch.cat([self.axes, self.axes.conj()], 1)
        return Blobs(places, axes, torch.cat([self.patches, mirrored], 1))


@cache
def _gaussian(blur: float) -> Tensor:
    """The matrix that blurs along one side. Its far ends are set to 0, since tiny floats are slow."""
    distances = (torch.arange(SIDE)[:, None] - torch.arange(SIDE)).abs()
    weights = (-(distances**2) / (2 * blur**2)).softmax(1)
    return weights.where(distances < 5 * blur, 0)


def _blurred(grey: Tensor, blur: float) -> Tensor:
    return _gaussian(blur) @ grey @ _gaussian(blur).T


def _lattice(count: int, reach: float = 1.0) -> Tensor:
    steps = torch.linspace(-reach, reach, count)
    return torch.complex(*torch.meshgrid(steps, steps, indexing="xy")).flatten()


def _largest_nearby(values: Tensor) -> Tensor:
    """The maximum over each point of (B, levels, H, W) and its 26 neighbours."""
    values = F.pad(values, [1] * 6)
    for dimension in (1, 2, 3):
        before, here, after = (values.narrow(dimension, start, values.shape[dimension] - 2) for start in range(3))
        values = before.maximum(here).maximum(after)
    return values


def _blobs(grey: Tensor) -> Blobs:
    """The strongest extremes of the differences of Gaussians."""
    levels = torch.stack([_blurred(grey, blur) for blur in BLURS], 1)
    strength = levels.diff(dim=1).abs()
    peaks = strength.where(strength == _largest_nearby(strength), 0)
    peaks[..., :5, :] = peaks[..., -5:, :] = peaks[..., :5] = peaks[..., -5:] = 0  # their patches would lie outside
    strongest = peaks.flatten(1).topk(BLOBS, dim=1)
    level, y, x = torch.unravel_index(strongest.indices, peaks.shape[1:])
    places = torch.complex((2 * x + 1) / SIDE - 1, (2 * y + 1) / SIDE - 1)
    sizes = PATCH_RADIUS * torch.tensor(BLURS)[level] * 2 / SIDE
    lattice = _lattice(PATCH)
    window = (-lattice.abs().square()).exp()

    def patches_along(axes: Tensor) -> Tensor:
        across = torch.view_as_real(places[..., None] + axes[..., None] * lattice)
        depth = ((2 * level + 1) / len(BLURS) - 1)[..., None, None].expand(-1, -1, len(lattice), 1)
        points = torch.cat([across, depth], 3)[:, None]
        values = F.grid_sample(levels[:, None], points, padding_mode="border", align_corners=False)[:, 0, 0]
        return (values - (values @ window / window.sum())[..., None]) * window

    bright_side = (patches_along(sizes + 0j) * lattice * (lattice.abs() <= 1)).sum(2)
    axes = sizes * (bright_side + 1e-9).sgn()
    patches = F.normalize(patches_along(axes), dim=2) * (strongest.values > 0.1)[..., None]
    return Blobs(places, axes, patches.half())


def _read_grey(read: Reader, rows: Sequence[int]) -> Tensor:
    return torch.from_numpy(read(rows)).float()


def _candidates(blobs: Blobs, families: Tensor, seed: int) -> set[Pair]:
    """For each image, the few of other families in which the most of its blobs have a neighbour."""
    patches = blobs.with_mirror_images().patches.flatten(0, 1).float()
    image = torch.arange(len(families)).repeat_interleave(2 * BLOBS)
    cosines, found = neighbours.nearest(patches, 2, leaf_size=512, trees=3, owners=families[image], seed=seed)
    matched = cosines >= MATCH_COSINE
    pair_codes = (image[:, None] * len(families) + image[found])[matched]
    codes, pair_of_match = pair_codes.unique(return_inverse=True)
    votes = pair_of_match.bincount(1 / (1.02 - cosines[matched]))  # a close match says more than several loose ones
    taken = [0] * len(families)
    pairs = set()
    for code in codes[votes.argsort(descending=True, stable=True)].tolist():
        first, second = divmod(code, len(families))
        if taken[first] < CANDIDATES:
            taken[first] += 1
            pairs.add((min(first, second), max(first, second)))
    return pairs


def _transforms(first: Blobs, second: Blobs) -> tuple[Tensor, Tensor]:
    """For each pair, the map (2, 3) from the first image to the second that most matches agree on, and their count."""
    second = second.with_mirror_images()
    cosines, match = (first.patches @ second.patches.mT).max(2)
    sources = first.places
    targets = second.places.gather(1, match)
    turns = second.axes.gather(1, match) / first.axes
    is_mirrored = match >= BLOBS

    # Each match proposes a transform, along dimension 1, and the matches along dimension 2 agree with it or not.
    offsets = sources[:, None] - sources[..., None]
    misses = (targets[..., None] + turns[..., None] * offsets - targets[:, None]).abs()
    agree = misses < 0.05 + 0.3 * offsets.abs()
    agree &= (turns[:, None] / turns[..., None] - 1).abs() < 0.5
    agree &= is_mirrored[:, None] == is_mirrored[..., None]
    agree &= cosines[:, None] >= MATCH_COSINE
    counts, best = agree.sum(2).max(1)
    pair = torch.arange(len(best))
    shares = agree[pair, best] / counts.clamp_min(1)[:, None]

    source_centre = (shares * sources).sum(1)
    target_centre = (shares * targets).sum(1)
    spokes = sources - source_centre[:, None]
    turn = (shares * spokes.conj() * targets).sum(1) / (shares * spokes.abs().square()).sum(1).clamp_min(1e-6)
    columns = torch.stack([turn, 1j * turn, target_centre - turn * source_centre], 1)
    columns = torch.where(is_mirrored[pair, best, None], columns.conj(), columns)
    return torch.view_as_real(columns).mT, counts


def _detail(grey: Tensor, fine: float, coarse: float) -> Tensor:
    """Each point against its surroundings at an even contrast, so that outlines and burnt-in text do not decide."""
    band = _blurred(grey, fine) - _blurred(grey, coarse)
    return band / (_blurred(band.square(), 2 * coarse).sqrt() + 0.7)


def _laid_over(grey: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """The second images as the first ones would show them, and where they reach."""
    grid = F.affine_grid(transforms, [len(grey), 1, SIDE, SIDE], align_corners=False)
    moved = F.grid_sample(grey[:, None], grid, padding_mode="border", align_corners=False)[:, 0]
    return moved, grid.abs().amax(3) < 0.97


def _refined(first: Tensor, second: Tensor, transforms: Tensor) -> Tensor:
    """Gauss-Newton steps on the affine transform (Lucas and Kanade, 1981), from coarse detail to fine."""
    places = torch.view_as_real(_lattice(SIDE, 1 - 1 / SIDE)).view(SIDE, SIDE, 2)[::2, ::2].flatten(0, 1)
    places = F.pad(places, (0, 1), value=1.0)
    for fine in (2.4, 1.2):
        wanted = _detail(first, fine, 3 * fine)
        given = _detail(second, fine, 3 * fine)
        slopes = torch.stack(torch.gradient(wanted, spacing=2 / SIDE, dim=(2, 1)), 3)[:, ::2, ::2].flatten(1, 2)
        jacobian = (slopes[..., None] * places[:, None]).flatten(2)  # (B, points, 6)
        for _ in range(REFINEMENTS // 2):
            moved, inside = _laid_over(given, transforms)
            errors = (wanted - moved)[:, ::2, ::2].flatten(1)[..., None]
            weighted = (jacobian * inside[:, ::2, ::2].flatten(1)[..., None] / (1 + errors.square())).mT
            step = torch.linalg.solve(weighted @ jacobian + torch.eye(6), weighted @ errors).view(-1, 2, 3)
            transforms = transforms + transforms[..., :2] @ step
    return transforms


def _detail_agrees(first: Tensor, second: Tensor, transforms: Tensor) -> list[Tensor]:
    """For each pair, whether it reaches LIKELY, and whether it reaches CERTAIN."""
    moved, inside = _laid_over(second, transforms)

    def by_cell(values: Tensor) -> Tensor:
        return F.avg_pool2d(values * inside, SIDE // CELLS).flatten(1)

    own = _detail(first, 0.6, 1.5)
    other = _detail(moved, 0.6, 1.5)
    energies = torch.stack([by_cell(own.square()), by_cell(other.square())])
    has_say = (by_cell(torch.ones_like(own)) > 0.5) & (energies.amin(0) > FLAT)
    correlations = (by_cell(own * other) / energies.prod(0).sqrt()).where(has_say, torch.nan)
    lower, median = correlations.nanquantile(torch.tensor([0.25, 0.5]), dim=1)
    is_large = inside.float().mean((1, 2)) >= LEAST_OVERLAP
    reached = torch.stack([has_say.sum(1), median, lower], 1)
    return [is_large & (reached >= torch.tensor(needed)).all(1) for needed in (LIKELY, CERTAIN)]


def _overlapping(read: Reader, blobs: Blobs, pairs: Tensor) -> Iterator[Link]:
    for chunk in pairs.split(16 * CHUNK):
        transforms, counts = _transforms(blobs.of(chunk[:, 0]), blobs.of(chunk[:, 1]))
        is_likely = (counts >= FEWEST_MATCHES) & (torch.linalg.det(transforms[..., :2]).abs().log().abs() < 2)
        for rows in is_likely.nonzero()[:, 0].split(CHUNK) if is_likely.any() else ():
            first, second = (_read_grey(read, column.tolist()) for column in chunk[rows].T)
            likely, certain = _detail_agrees(first, second, _refined(first, second, transforms[rows]))
            yield from zip(*chunk[rows][likely].T.tolist(), certain[likely].tolist())


def links(read: Reader, families: Sequence[int]) -> list[Link]:
    """Pairs of rows that overlap, the certain ones first. No link is sought between rows of one of `families`."""
    from scipy.cluster.hierarchy import DisjointSet

    count = len(families)
    chunks = [_blobs(_read_grey(read, rows.tolist())) for rows in torch.arange(count).split(CHUNK)]
    blobs = Blobs(*(torch.cat(parts) for parts in zip(*chunks)))
    linked = DisjointSet(families)
    found: list[Link] = []
    compared: set[Pair] = set()
    for seed in range(ROUNDS):
        pairs = _candidates(blobs, torch.tensor([linked[family] for family in families]), seed) - compared
        compared |= pairs
        new = list(_overlapping(read, blobs, torch.tensor(sorted(pairs)))) if pairs else []
        found += new
        for first, second, _ in new:
            linked.merge(families[first], families[second])
        if len(new) < count / 50:  # so few relatives have crowded out no others
            break
    return sorted(found, key=lambda link: not link[2])
