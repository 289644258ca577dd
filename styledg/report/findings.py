"""The sentences that open a report: what won, by how much, and with which reservations."""

from collections.abc import Sequence

import pandas as pd

from styledg.report.significance import CELL, Effect
from styledg.runtime.runs import Record

USELESS_WIDTH = 0.5  # of an interval for a difference in accuracy


def finding(table: pd.DataFrame, effects: Sequence[Effect], reference: str, warning: str | None = None) -> Record:
    """Name the winner among the modes that ran wherever the reference did, so that all are judged on the same runs.

    The second sentence of its `text` is the weightiest reservation. The others are its `details`.
    """
    reference_cells = table.loc[table["mode"] == reference, CELL]

    def accuracy(mode: str) -> str:
        """Each domain weighs the same, as in the tables, however many seeds it has."""
        rows = table[table["mode"] == mode].merge(reference_cells)
        domain_means = rows.groupby("domain")["accuracy"].mean()
        return f"{domain_means.mean():.1%}"

    rivals = [effect for effect in effects if effect["n"] == len(reference_cells)]
    reservations = [warning] if warning else []
    if not rivals:
        reservations.append("Nothing else ran on all its domains and seeds, so nothing won.")
        text = f"{reference} reached {accuracy(reference)}. {reservations[0]}"
        return {"winner": None, "text": text, "details": reservations[1:]}

    best = max(rivals, key=lambda effect: effect["mean"])
    gap = _describe_gap(best, reference)
    if best["mean"] > 0:
        winner = best["mode"]
        outcome = "won" if best["significant"] else "led, perhaps by chance,"
        text = f"{winner} {outcome} with {accuracy(winner)}: {gap}."
    else:
        winner = reference
        text = f"Nothing beat {reference} at {accuracy(reference)}; closest was {best['mode']}, {gap}."
    reservations += _reservations(best, rivals, reference)
    if reservations:
        text += f" {reservations[0]}"
    return {"winner": winner, "best_rival": best, "text": text, "details": reservations[1:]}


def _reservations(best: Effect, rivals: Sequence[Effect], reference: str) -> list[str]:
    """List what speaks against taking the best rival at its face value, the weightiest first."""
    sentences = []
    if not best["significant"]:
        sentences.append("These runs cannot tell that difference from chance.")
    if best["mean"] > 0 and len(rivals) > 1:
        sentences.append(f"As the best of {len(rivals)} by target accuracy, the winner is an oracle's choice.")
    auto = reference.replace("/plain", "/auto")
    for effect in rivals:
        if effect["mode"] == auto and effect is not best:
            sentences.append(f"Choosing from unlabelled images, {auto} gave {_describe_gap(effect, reference)}.")
    return sentences


def _describe_gap(effect: Effect, reference: str) -> str:
    gap = f"{100 * effect['mean']:+.1f} points against {reference}"
    if effect["p"] is None:
        return f"{gap} (no interval from these runs)"
    if effect["ci_high"] - effect["ci_low"] > USELESS_WIDTH:
        return f"{gap} (these runs are too few to say how large the difference really is)"
    return f"{gap} (95% interval {100 * effect['ci_low']:+.1f} to {100 * effect['ci_high']:+.1f})"
