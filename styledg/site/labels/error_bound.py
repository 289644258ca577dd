"""Certifying that the images which go without review have at most a given share of errors."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from styledg.site.fitted import NEVER, Site
from styledg.site.labels.answers import UNKNOWN, Labels
from styledg.site.labels.corrector import Corrector
from styledg.site.labels.sample import SAMPLE_SIZE

STEPS = 20  # the most certain 5%, 10% ... of the images are candidates for going without review


class Test(NamedTuple):
    size: int  # of the sample
    teaching: int  # its first labels correct the rule, and the others test it
    risk: float


def planned_tests(max_error: float, confidence: float) -> Iterator[Test]:
    """Their sizes are fixed and their risks add up to 1 - confidence, so labels may be added until one passes."""
    fewest = math.log((1 - confidence) / 2) / math.log(1 - max_error)  # if none is wrong
    first_size = max(SAMPLE_SIZE, 10 * math.ceil(fewest / 10))
    for number in range(40):
        size = first_size * 2**number
        yield Test(size, size // 3 if number else 0, (1 - confidence) / ((number + 1) * (number + 2)))


def certify(ranks: np.ndarray, wrong: np.ndarray, images: int, max_error: float, risk: float) -> int:
    """How many of the most certain `images` need no review. `ranks` are a random sample's places among them.

    Each candidate set gets an exact test of whether it has more errors than its unlabelled part may have. They are
    tested in order up to the first that fails, which needs no correction for their number (Angelopoulos et al., 2021).
    """
    from scipy.stats import hypergeom

    sizes = np.arange(1, STEPS + 1) * images // STEPS
    inside = ranks[None] < sizes[:, None]
    labelled = inside.sum(1)
    too_many = np.floor(max_error * (sizes - labelled) + 1e-9) + 1

    def passes_with(errors: np.ndarray | int) -> np.ndarray:
        return (labelled > 0) & (hypergeom.cdf(errors, sizes, too_many, labelled) <= risk)

    # The first candidate is chosen by the counts alone, if possible with room for one error.
    first = int(np.argmax(passes_with(1) if passes_with(1).any() else passes_with(0)))
    passed_in_a_row = int(np.cumprod(passes_with((inside & wrong).sum(1))[first:]).sum())
    return int(sizes[first + passed_in_a_row - 1]) if passed_in_a_row else 0


def certified(site: Site, corrector: Corrector, labels: Labels, max_error: float, confidence: float) -> Site:
    """By the test that spares most unlabelled images their review. If none does, `site` has every image reviewed."""
    sample = labels.sample
    drawn = list(sample.rows) if sample.of_this_folder and not sample.lost else []
    best = replace(site, review_above=-1.0)
    most_spared = teaching = 0
    for test in planned_tests(max_error, confidence):
        if test.size > len(drawn):
            break
        candidate, spared = _run_test(site, corrector, labels, test, max_error)
        if spared > most_spared:
            best = candidate
            most_spared = spared
            teaching = test.teaching
    certificate = {
        "max_error": max_error,
        "confidence": confidence,
        "accepted": most_spared,
        "labels": len(drawn),
        "fitted": teaching,
        "more_labels": min(test.size, len(corrector.evidence.units.unique())) - len(drawn),
    }
    return replace(best, certificate=certificate)


def _run_test(site: Site, corrector: Corrector, labels: Labels, test: Test, max_error: float) -> tuple[Site, int]:
    """The site that this test certifies, and how many unlabelled units it spares their review."""
    evidence = corrector.evidence
    drawn = labels.sample.rows
    classes = labels.numbers(evidence.classes)
    teaches = torch.isin(evidence.units, torch.tensor(drawn[: test.teaching], dtype=torch.long))
    rule, probs = corrector.corrected({row: number for row, number in classes.items() if teaches[row]})
    answers = site.answers_from(evidence.arrays, probs)

    # A given group is as uncertain as its least certain image, and wrong if any of its images is, or has no label.
    uncertainty = answers.uncertainty.scatter_reduce(0, evidence.units, answers.uncertainty, "amax")
    truth = torch.tensor([classes.get(row, UNKNOWN) for row in range(len(evidence))])
    is_wrong = evidence.any_in_group(answers.prediction != truth)
    is_unit = evidence.units == torch.arange(len(evidence))
    candidates = is_unit & ~teaches & ~site.for_groups(answers, evidence).review
    by_certainty = uncertainty.argsort(stable=True)
    ranked = by_certainty[candidates[by_certainty]].tolist()
    rank = {row: place for place, row in enumerate(ranked)}
    tested = [row for row in drawn[test.teaching : test.size] if row in rank]
    wrong = is_wrong[tested].numpy()
    accepted = certify(np.array([rank[row] for row in tested]), wrong, len(ranked), max_error, test.risk)

    spared = len(set(ranked[:accepted]).difference(drawn, labels.answers))
    limit = NEVER
    if 0 < accepted < len(ranked):
        limit = float(uncertainty[ranked[accepted - 1 : accepted + 1]].mean())
    return replace(site, rule=rule, review_above=limit), spared
