"""The papers' claims, each as a paired difference that should lie above zero."""

import pandas as pd

from collect import Results, measure
from metrics import THESIS_SCORE
from render import Cell, Number, Table
from significance import CELL, t_interval

Measure = tuple[str, ...]  # a pipeline, then the keys of a value in its summaries


def final(pipeline: str) -> Measure:
    return pipeline, "accuracy"


def per_source(mode: str) -> Measure:
    return f"baseline/{mode}", "mean_source_accuracy"


def error_auroc(score: str) -> Measure:
    return "baseline/single_1", "uncertainty", score, "auroc"


PLAIN, MIXSTYLE, ENIN, INPER = map(final, ("baseline/plain", "mixstyle/plain", "enin/plain", "enin/hoper"))
CHANCE = None  # an AUROC of one half
CLAIMS: dict[str, tuple[Measure, Measure | None]] = {
    "Restyling stage 0 helps": (final("baseline/single_0"), PLAIN),
    "Restyling stage 1 helps": (final("baseline/single_1"), PLAIN),
    "Restyling stage 1 helps, per source": (per_source("single_1"), PLAIN),
    "Restyling stage 3 collapses, per source": (PLAIN, per_source("single_3")),
    "single_1 beats MixStyle": (final("baseline/single_1"), MIXSTYLE),
    "single_1 beats MixStyle, per source": (per_source("single_1"), MIXSTYLE),
    "The true-class variance detects errors (AUROC)": (error_auroc(THESIS_SCORE), CHANCE),
    "The label-free variance detects errors (AUROC)": (error_auroc("summed_variance"), CHANCE),
    "It beats the top probability (AUROC)": (error_auroc("summed_variance"), error_auroc("one_minus_top")),
    "MixStyle beats the baseline": (MIXSTYLE, PLAIN),
    "EnIn beats the baseline": (ENIN, PLAIN),
    "EnIn beats MixStyle": (ENIN, MIXSTYLE),
    "HoPer adds to EnIn": (INPER, ENIN),
    "The HomeoScore filter adds to HoPer": (INPER, final("enin/hoper_unfiltered")),
    "HomeoScore beats entropy (AUROC)": (
        ("enin/hoper", "pseudo_label_auroc", "homeoscore"),
        ("enin/hoper", "pseudo_label_auroc", "entropy"),
    ),
}


def verdict(low: float | None, high: float | None) -> str:
    if low is None or high is None or low <= 0 <= high:
        return "cannot tell at this scale"
    return "held" if low > 0 else "did not hold"


def table(results: Results) -> Table:
    def values(pipeline: str, *keys: str) -> pd.Series:
        return measure(results.frame[results.frame["pipeline"] == pipeline], *keys).set_index(CELL)["accuracy"]

    rows: list[list[Cell]] = []
    for claim, (first, second) in CLAIMS.items():
        differences = 100 * (values(*first) - (values(*second) if second else 0.5)).dropna()
        if len(differences):
            found = t_interval(differences.to_numpy())
            numbers = [
                None if found[k] is None else Number(found[k], spec="+.1f") for k in ("mean", "ci_low", "ci_high")
            ]
            rows.append([claim, found["n"], *numbers, verdict(found["ci_low"], found["ci_high"])])
    notes = [
        "Points of accuracy, or of AUROC x 100; paired by domain and seed, with t intervals not adjusted for their "
        "number. Style modes run on the baseline, and 'per source' is the measure of the thesis's Table 1."
    ]
    header = ["claim", "pairs", "difference", "95% from", "to", "verdict"]
    return Table("claims", "The papers' claims on these runs", header, rows, notes)
