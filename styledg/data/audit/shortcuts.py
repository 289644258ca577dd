"""Whether something other than an image's subject gives its class away: its site, margin, size or mean colour.

A measure gives a class away as far as one threshold on it tells that class from the others. That is the statistic of
Kolmogorov and Smirnov, here called its strength: 0 is chance, and 1 is a rule without errors.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from styledg.data.pixel_cache import CachedImage, grey_copies, small_copies

MOST_IMAGES = 1000  # of each site
RISK = 0.001  # of a false finding, for each site and kind of measure
LEAST_STRENGTH = 0.5
STRONG = 0.7  # for size and colour, which often have some bearing on the class

CELLS = 16  # to a side
MARGIN = 4  # cells deep

# Subjects and scenes reach into the margin too. So it counts as marked only by something small and sharp,
SMALL_MARK = 16  # cells
SHARP = 4.0  # grey levels of fine detail that it adds to its best cell
SMALL_MARKS_LEAD = 0.1  # in strength, over the centre
# or by something that all but never fails, such as a frame.
SURE = 0.95
SURE_MARKS_LEAD = 0.3
FAINTER = 0.3  # than the best cell, in strength; down to this a cell is a part of the mark

SITE_ASSOCIATION = 0.35  # Cramér's V between site and class
LONE_CLASS_WEIGHT = 0.1  # of the images of a site that has one class only


class Shortcut(NamedTuple):
    kind: str  # margin, size or colour
    site: str
    label: str
    accuracy: float  # balanced, of telling that class from the others
    trim: tuple[int, ...] = (0, 0, 0, 0)  # the cells to cut off left, top, right and bottom, to be rid of it


def site_gives_class_away(images: Sequence[CachedImage]) -> bool:
    if len({image.domain for image in images}) < 2:
        return False
    from scipy.stats import contingency

    table = contingency.crosstab([image.domain for image in images], [image.label for image in images]).count
    if min(table.shape) < 2 or contingency.chi2_contingency(table).pvalue > RISK:
        return False
    even_classes = np.rint(1e6 * table / table.sum(0)).astype(int)
    return bool(contingency.association(even_classes) >= SITE_ASSOCIATION)


def weights_within_sites(images: Sequence[CachedImage]) -> Tensor:
    """Each image's weight if every site had as much of each of its classes. The mean of a class's weights is 1."""
    cells = Counter((image.domain, image.label) for image in images)
    site_sizes = Counter(image.domain for image in images)
    class_sizes = Counter(image.label for image in images)
    class_counts = Counter(site for site, _ in cells)
    cell_totals = {}
    class_totals: dict[str, float] = defaultdict(float)
    for site, label in cells:
        share = 1 / class_counts[site] if class_counts[site] > 1 else LONE_CLASS_WEIGHT
        cell_totals[site, label] = share * site_sizes[site]
        class_totals[label] += cell_totals[site, label]
    weights = {cell: cell_totals[cell] / class_totals[cell[1]] * class_sizes[cell[1]] / cells[cell] for cell in cells}
    return torch.tensor([weights[image.domain, image.label] for image in images])


def classes_of_one_site(images: Sequence[CachedImage]) -> dict[str, str]:
    """By class, the site that all of its images come from, if there are several sites."""
    sites_by_class = defaultdict(set)
    for image in images:
        sites_by_class[image.label].add(image.domain)
    if len({image.domain for image in images}) < 2:
        return {}
    return {label: min(sites) for label, sites in sites_by_class.items() if len(sites) == 1}


def find(images: Sequence[CachedImage], group_of: Mapping[str, str]) -> list[Shortcut]:
    """The strongest shortcut of each kind at each site. Relatives would count twice, so a group gives one image."""
    by_site: dict[str, dict[tuple[str, str], CachedImage]] = defaultdict(dict)
    for image in sorted(images, key=lambda image: image.content):
        by_site[image.domain].setdefault((group_of.get(image.path, image.path), image.label), image)
    found: list[Shortcut] = []
    for site, by_group in sorted(by_site.items()):
        found += _at_site(site, list(by_group.values())[:MOST_IMAGES])
    return found


class _Classes:
    """One site's labels, against which measures are tested."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.names = sorted(set(labels))
        self.members = torch.tensor([[label == name for label in labels] for name in self.names])

    def strengths(self, measures: Tensor) -> Tensor:
        """(classes, M) for measures (N, M)."""
        values, order = measures.T.sort(dim=1)
        can_cut = values.diff(dim=1) > 0
        rows = []
        for members in self.members:
            steps = torch.where(members, 1 / members.sum(), -1 / (~members).sum())
            rows.append((steps[order].cumsum(1)[:, :-1].abs() * can_cut).amax(1))
        return torch.stack(rows)

    def by_chance(self, measure_count: int) -> Tensor:
        """For each class, the strength that chance gives to none of so many measures, but for RISK."""
        sizes = self.members.sum(1)
        effective_sizes = 1 / (1 / sizes + 1 / (self.members.shape[1] - sizes))
        return (math.log(2 * measure_count * len(self.names) / RISK) / (2 * effective_sizes)).sqrt()


def _at_site(site: str, images: Sequence[CachedImage]) -> Iterator[Shortcut]:
    classes = _Classes([image.label for image in images])
    if len(classes.names) < 2:
        return
    rows = range(len(images))
    yield from _in_margin(site, classes, torch.from_numpy(grey_copies(images)(rows)).float())

    width, height = torch.tensor([image.full_size for image in images]).T
    colours = torch.from_numpy(small_copies(images)(rows)).float().mean((1, 2))
    measures = {
        "size": torch.stack([width, height, width / height], 1),
        "colour": torch.cat([colours, colours - colours.mean(1, keepdim=True)], 1),
    }
    for kind, values in measures.items():
        strengths = classes.strengths(values).amax(1)
        strengths *= strengths >= classes.by_chance(values.shape[1]).clamp_min(STRONG)
        if strengths.any():
            yield Shortcut(kind, site, classes.names[strengths.argmax()], float(1 + strengths.max()) / 2)


def _cells_within(left: int, top: int, right: int, bottom: int) -> Tensor:
    within = torch.zeros(CELLS, CELLS, dtype=torch.bool)
    within[top : CELLS - bottom, left : CELLS - right] = True
    return within.flatten()


def _in_margin(site: str, classes: _Classes, grey: Tensor) -> Iterator[Shortcut]:
    grey = grey[:, None]
    fine = (grey - F.avg_pool2d(F.pad(grey, [1] * 4, mode="replicate"), 3, 1)).abs()
    cells = torch.cat([F.adaptive_avg_pool2d(grey, CELLS), F.adaptive_avg_pool2d(fine, CELLS)], 1).flatten(2)
    by_cell = classes.strengths(cells.flatten(1)).unflatten(1, (2, -1)).amax(1)  # (classes, cells)

    def strength_in(region: Tensor) -> Tensor:
        """Of its best cell, or of its brightest and sharpest place, for a mark that moves about."""
        anywhere = classes.strengths(cells[..., region].amax(2))
        return torch.cat([by_cell[:, region], anywhere], 1).amax(1)

    centre = _cells_within(*[MARGIN] * 4)
    at_centre = strength_in(centre)
    usual = at_centre.maximum(classes.by_chance(cells[0].numel()))
    strengths = strength_in(~centre)
    best_strengths, best_cells = (by_cell * ~centre).max(1)
    areas = (by_cell > at_centre.maximum(best_strengths - FAINTER)[:, None]).sum(1)
    details = zip(cells[:, 1, best_cells].T, classes.members)
    added_detail = torch.stack([detail[members].mean() - detail[~members].mean() for detail, members in details])
    is_small_mark = best_strengths >= usual.maximum(at_centre + SMALL_MARKS_LEAD).clamp_min(LEAST_STRENGTH)
    is_small_mark &= (areas <= SMALL_MARK) & (added_detail >= SHARP)
    is_marked = is_small_mark | (strengths >= usual.maximum(at_centre + SURE_MARKS_LEAD).clamp_min(SURE))
    if not is_marked.any():
        return

    def leaves_no_mark(trim: tuple[int, ...]) -> bool:
        rest = _cells_within(*trim) & ~centre
        if (by_cell[:, rest] > usual[:, None])[is_marked].any():  # the quick part of the test
            return False
        return not rest.any() or not (strength_in(rest) > usual)[is_marked].any()

    trims = sorted(product(range(MARGIN + 1), repeat=4), key=lambda trim: -int(_cells_within(*trim).sum()))
    strengths *= is_marked
    label = classes.names[(strengths + 1e-3 * is_small_mark).argmax()]  # Of two classes, name the one that has it.
    yield Shortcut("margin", site, label, float(1 + strengths.max()) / 2, next(filter(leaves_no_mark, trims)))


def trim_against(found: Sequence[Shortcut]) -> str | None:
    """The setting `trim` that cuts off every mark, with half a cell to spare."""
    depths = [max((shortcut.trim[side] for shortcut in found), default=0) for side in range(4)]
    if not any(depths):
        return None
    return ",".join(f"{(depth + 0.5) / CELLS:.2f}" if depth else "0" for depth in depths)
