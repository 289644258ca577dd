"""Two models on the same labels. The images of one group may be right or wrong together, so a group is one case."""

import math
from typing import NamedTuple

import numpy as np

from styledg.runtime.runs import Record
from styledg.site.labels.answers import UNKNOWN

FEWEST_PAIRS = 10
Z = 1.96  # of a 95% interval


class Outcome(NamedTuple):
    is_right: bool
    group: int


def _outcomes(record: Record) -> dict[tuple[str, str], Outcome]:
    """By each picture that a record of predict.py has measured, and its label."""
    measured = record.get("measured", {})
    cases = measured.get("cases")
    if not cases:
        return {}
    classes = [*measured["by_class"], "another class"]  # whose number is -1
    outcomes = {}
    for pixels, truth, predicted, group in zip(cases["pixels"], cases["truth"], cases["predicted"], cases["groups"]):
        if truth != UNKNOWN:
            outcomes[pixels, classes[truth]] = Outcome(truth == predicted, group)
    return outcomes


def paired(first: Record, second: Record) -> Record | None:
    """Compare two records on the pictures that both measured. Images belong together if either record says so."""
    from scipy.cluster.hierarchy import DisjointSet

    of_first = _outcomes(first)
    of_second = _outcomes(second)
    pairs = [(of_first[case], of_second[case]) for case in of_first if case in of_second]
    if len(pairs) < FEWEST_PAIRS:
        return None
    joined = DisjointSet(range(len(pairs)))
    for outcomes in zip(*pairs):
        first_rows: dict[int, int] = {}
        for row, outcome in enumerate(outcomes):
            joined.merge(row, first_rows.setdefault(outcome.group, row))
    groups = [joined[row] for row in range(len(pairs))]
    gains = np.array([after.is_right - before.is_right for before, after in pairs])
    gains_by_group = np.bincount(groups, gains).astype(int)
    low, high = _interval(gains_by_group, np.bincount(groups))
    return {
        "labels": len(pairs),
        "only_first_right": int((gains < 0).sum()),
        "only_second_right": int((gains > 0).sum()),
        "gain": float(gains.mean()),
        "low": low,
        "high": high,
        "p": _p_value(gains_by_group),
    }


def _p_value(gains: np.ndarray) -> float:
    """The chance of so large a total if each group's gain were as likely a loss. For lone images it is McNemar's."""
    sizes = np.abs(gains[gains != 0])
    chances = np.ones(1)  # of each sum of the gains that come out positive
    for size in sizes:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    totals = 2 * np.arange(len(chances)) - sizes.sum()
    return min(1.0, float(chances[np.abs(totals) >= abs(gains.sum())].sum()))


def _interval(gains: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's (2005), which adds half a case to each of the four cells. Here that is half a usual group."""
    usual_size = np.square(sizes).sum() / sizes.sum()
    padded = sizes.sum() + 2 * usual_size
    centre = gains.sum() / padded
    squares = np.square(gains - centre * sizes).sum() + usual_size**2 * (1 + 2 * centre**2)
    reach = Z * math.sqrt(squares) / padded
    return max(-1.0, float(centre - reach)), min(1.0, float(centre + reach))
