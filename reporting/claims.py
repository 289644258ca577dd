"""The papers' claims, each as a paired difference that should lie above zero."""

import pandas as pd

from metrics import THESIS_SCORE
from reporting.collect import Results, figure
from reporting.render import Cell, Number, Table
from reporting.significance import CELL, over_runs, t_interval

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


def _points(*values: float | None) -> list[Cell]:
    return [None if value is None else Number(value, spec="+.1f") for value in values]


def table(results: Results) -> Table:
    def values(pipeline: str, *keys: str) -> pd.Series:
        return figure(results.frame[results.frame["pipeline"] == pipeline], *keys).set_index(CELL)["value"]

    rows: list[list[Cell]] = []
    for claim, (first, second) in CLAIMS.items():
        differences = 100 * (values(*first) - (values(*second) if second else 0.5)).dropna()
        if len(differences):
            found = over_runs(differences)
            interval = found["ci_low"], found["ci_high"]
            by_domain = differences.groupby("domain").mean()
            across = t_interval(by_domain.to_numpy())
            rows.append([claim, found["n"], *_points(found["mean"], *interval), verdict(*interval)])
            rows[-1] += [f"{(by_domain > 0).sum()} of {len(by_domain)}", *_points(across["ci_low"], across["ci_high"])]
    notes = [
        "Points of accuracy, or of AUROC x 100; paired by domain and seed, with t intervals not adjusted for their "
        "number. Style modes run on the baseline, and 'per source' is the measure of the thesis's Table 1.",
        "The verdict speaks of these domains. Seeds of one domain tend to agree, so for other domains read the last "
        "interval, which is over the domains' means.",
    ]
    header = ["claim", "pairs", "difference", "95% from", "to", "verdict"]
    header += ["domains in favour", "over domains: from", "up to"]
    return Table(
        "claims", "The papers' claims on these runs", header, rows, notes, needs="The methods and modes of run_all.sh"
    )
