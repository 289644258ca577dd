"""What a user needs of a site, and whether its figures show that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from styledg.runtime.errors import UserError, some
from styledg.runtime.runs import Record
from styledg.site.labels.measure import Cases

Requirement = Mapping[str, float]  # the least share for each figure; a class's name stands for its recall

OVERALL = "accuracy", "balanced_accuracy", "auc"
LARGER_SAMPLES = 1.1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24  # times the present size


class Standing(NamedTuple):
    name: str
    needed: float
    figure: Record | None  # None for a class that the sample lacks
    outcome: Literal["met", "missed", "open"]


def check(requirement: Requirement, classes: Sequence[str]) -> None:
    for name, share in requirement.items():
        if name not in (*OVERALL, *classes):
            choices = f"{', '.join(OVERALL)}, or a class for its recall: {some(list(classes), 40)}"
            raise UserError(f"--require names '{name}', which is no figure. Write NAME=SHARE with {choices}.")
        if not 0 < share < 1:
            raise UserError(f"--require needs a share between 0 and 1 for {name}, such as 0.9, and not {share}.")
    if "auc" in requirement and len(classes) != 2:
        raise UserError("the AUC is for two classes, and this model has more. Require balanced_accuracy or a class.")


def standings(cases: Cases, requirement: Requirement) -> list[Standing]:
    """One miss is enough to fail a site, so many requirements share the risk of a false one."""
    for_a_miss = replace(cases, confidence=1 - (1 - cases.confidence) / max(1, len(requirement) / 2))
    found = []
    for name, needed in requirement.items():
        figure = cases.figure(name)
        outcome: Literal["met", "missed", "open"] = "open"
        if figure and figure["low"] >= needed:
            outcome = "met"
        elif figure and figure["high"] < needed and (for_a_miss.figure(name) or figure)["high"] < needed:
            outcome = "missed"
        found.append(Standing(name, needed, figure, outcome))
    return found


def is_settled(found: Sequence[Standing]) -> bool:
    outcomes = {standing.outcome for standing in found}
    return "missed" in outcomes or "open" not in outcomes


def growth_to_settle(cases: Cases, requirement: Requirement) -> float:
    """How many times as large a sample with the same figures would have to be. It is infinite if none is in reach."""
    settling = (scale for scale in LARGER_SAMPLES if is_settled(standings(replace(cases, scale=scale), requirement)))
    return next(settling, math.inf)
