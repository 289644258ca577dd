"""The two papers' claims, and a verdict on each from our runs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from styledg.adapt.metrics import THESIS_SCORE
from styledg.report.collect import Results, measure
from styledg.report.quotes import follows_a_paper
from styledg.report.render import Cell, Table
from styledg.report.significance import CELL, over_runs, t_interval
from styledg.report.tables import effect_cells

Claim = tuple[str, pd.Series]  # its words, and the differences by (domain, seed) that it expects above zero

PLAIN = "baseline/plain"
MIXSTYLE = "mixstyle/plain"
ENIN = "enin/plain"
INPER = "enin/hoper"
RESTYLED = "baseline/single_1"
CHANCE_AUROC = 0.5


def _by_run(results: Results, pipeline: str, *keys: str) -> pd.Series:
    """Return, by (domain, seed), the figure under these nested keys of a pipeline's summaries, or its accuracy."""
    rows = results.frame[results.frame["pipeline"] == pipeline]
    keys = keys or ("accuracy",)
    return measure(rows, *keys).set_index(CELL)["accuracy"]


def _per_source(results: Results, stage: int) -> pd.Series:
    """Return the thesis's measure: the mean of the per-source accuracies, with this stage restyled."""
    return _by_run(results, f"baseline/single_{stage}", "mean_source_accuracy")


def _thesis_claims(results: Results) -> Iterator[Claim]:
    plain = _by_run(results, PLAIN)
    mixstyle = _by_run(results, MIXSTYLE)
    restyled = _by_run(results, RESTYLED)
    yield "Restyling stage 0 helps", _by_run(results, "baseline/single_0") - plain
    yield "Restyling stage 1 helps", restyled - plain
    yield "Restyling stage 1 helps, per source", _per_source(results, 1) - plain
    yield "Restyling stage 3 collapses, per source", plain - _per_source(results, 3)
    yield "single_1 beats MixStyle", restyled - mixstyle
    yield "single_1 beats MixStyle, per source", _per_source(results, 1) - mixstyle

    def auroc(score: str) -> pd.Series:
        return _by_run(results, RESTYLED, "uncertainty", score, "auroc")

    yield "The true-class variance detects errors (AUROC)", auroc(THESIS_SCORE) - CHANCE_AUROC
    yield "The label-free variance detects errors (AUROC)", auroc("summed_variance") - CHANCE_AUROC
    yield "It beats the top probability (AUROC)", auroc("summed_variance") - auroc("one_minus_top")


def _inper_claims(results: Results) -> Iterator[Claim]:
    plain = _by_run(results, PLAIN)
    mixstyle = _by_run(results, MIXSTYLE)
    enin = _by_run(results, ENIN)
    inper = _by_run(results, INPER)
    yield "MixStyle beats the baseline", mixstyle - plain
    yield "EnIn beats the baseline", enin - plain
    yield "EnIn beats MixStyle", enin - mixstyle
    yield "HoPer adds to EnIn", inper - enin
    yield "The HomeoScore filter adds to HoPer", inper - _by_run(results, "enin/hoper_unfiltered")

    homeoscore = _by_run(results, INPER, "pseudo_label_auroc", "homeoscore")
    entropy = _by_run(results, INPER, "pseudo_label_auroc", "entropy")
    yield "HomeoScore beats entropy (AUROC)", homeoscore - entropy


def _hypotheses(results: Results) -> Iterator[Claim]:
    """Yield the three hypotheses of the thesis's section 3.1, by its own measure."""
    restyled = _per_source(results, 1)
    shallow = (_per_source(results, 0) + restyled) / 2
    yield "Hypothesis 1: shallow stages help most (0 and 1 over 2)", shallow - _per_source(results, 2)

    # A domain is as strong as its plain accuracy when it is held out.
    strength = _by_run(results, PLAIN).groupby("domain").mean().sort_values()
    weakest_first = [domain for domain in strength.index if domain in restyled.index.unique("domain")]
    yield from _ranking_hypothesis(restyled, weakest_first)
    yield from _strongest_source_hypothesis(results, weakest_first)


def _ranking_hypothesis(restyled: pd.Series, weakest_first: list[str]) -> Iterator[Claim]:
    """Judge the ranking of the domains by the two neighbours whose order is least sure."""
    gaps = {}
    for weaker, stronger in pairwise(weakest_first):
        # The weaker domain takes the stronger one's name, so that the subtraction pairs their seeds.
        gap = restyled[[stronger]] - restyled[[weaker]].rename({weaker: stronger}, level="domain")
        if gap.count():
            gaps[f"{stronger} over {weaker}"] = gap

    def sureness(pair: str) -> tuple[bool, float, float]:
        interval = t_interval(gaps[pair].dropna().to_numpy())
        not_refuted = (interval["ci_high"] or 0) >= 0
        return not_refuted, interval["ci_low"] or 0, interval["mean"]

    if gaps:
        least_sure = min(gaps, key=sureness)
        yield f"Hypothesis 2: restyled, the domains keep their ranking (least sure: {least_sure})", gaps[least_sure]


def _strongest_source_hypothesis(results: Results, weakest_first: list[str]) -> Iterator[Claim]:
    sources: set[str] = set()
    for summary in results.frame["summary"]:
        sources.update(summary.get("source_accuracy", ()))
    # A source that was never held out has no strength.
    if len(weakest_first) < 2 or not sources <= set(weakest_first):
        return
    by_source = pd.DataFrame({name: _by_run(results, RESTYLED, "source_accuracy", name) for name in weakest_first})
    weaker_half = by_source.loc[weakest_first[: len(weakest_first) // 2]]
    toward_strongest = weaker_half[weakest_first[-1]]
    toward_others = weaker_half[weakest_first[:-1]].mean(axis=1)
    yield "Hypothesis 3: the strongest source helps the weaker targets", toward_strongest - _by_run(results, PLAIN)
    yield "Hypothesis 3: it helps them more than the other sources do", toward_strongest - toward_others


class Scale(NamedTuple):
    """What some runs can judge."""

    words: str
    is_a_papers: bool
    is_near_chance: bool

    @staticmethod
    def of(results: Results) -> "Scale":
        settings = results.first_record["settings"]
        preset = next(iter(results.trained)).experiment.preset
        words = (
            f"Preset {preset}: {settings['backbone']} at {settings['image_size']} px, {settings['epochs']} epochs, "
            f"seeds {', '.join(map(str, sorted(set(results.frame['seed']))))}."
        )
        validated = pd.Series([record["val_accuracy"] for record in results.trained.values()], dtype=float)
        halfway = (1 + 1 / len(results.first_record["classes"])) / 2  # from chance to perfect
        return Scale(words, follows_a_paper(results), bool(validated.mean() < halfway))


def verdict(low: float | None, high: float | None, seeds: int, scale: Scale) -> str:
    """Judge a claim by the interval of a difference that it expects above zero."""
    if scale.is_near_chance:
        return "cannot tell: the models have learnt too little"
    if seeds < 2:
        return "cannot tell from one seed"
    if low is None or high is None or low <= 0 <= high:
        return "cannot tell at this scale"
    return ("held" if low > 0 else "did not hold") + ("" if scale.is_a_papers else " with this recipe")


def _claim_row(claim: str, differences: pd.Series, scale: Scale) -> list[Cell]:
    effect = over_runs(differences)
    domain_means = differences.groupby("domain").mean()
    in_favour = f"{(domain_means > 0).sum()} of {len(domain_means)}" if len(domain_means) > 1 else None
    across_domains = t_interval(domain_means.to_numpy())
    return [
        claim,
        effect["n"],
        *effect_cells(effect, ["mean", "ci_low", "ci_high"], scale=100, spec="+.1f"),
        verdict(effect["ci_low"], effect["ci_high"], differences.groupby("domain").size().min(), scale),
        in_favour,
        *effect_cells(across_domains, ["ci_low", "ci_high"], scale=100, spec="+.1f"),
    ]


def claims(results: Results, scale: Scale) -> Table:
    """Make a table with a row for each claim that these runs can test."""
    rows = []
    for claim, differences in [*_hypotheses(results), *_thesis_claims(results), *_inper_claims(results)]:
        if differences.count():
            rows.append(_claim_row(claim, differences.dropna(), scale))
    notes = [
        scale.words if scale.is_a_papers else f"{scale.words} That is not a paper's recipe, so it cannot refute one.",
        "Points of accuracy, or of AUROC x 100; paired by domain and seed, with t intervals not adjusted for their "
        "number. Style modes run on the baseline. 'Per source' is the measure of the thesis's Table 1, and of its "
        "hypotheses, for which a domain is as strong as its plain accuracy when held out, and single_1 restyles; "
        "the third needs every domain held out, and looks at the weaker half.",
        "The verdict speaks of these domains. Seeds of one domain tend to agree, so for other domains read the last "
        "interval, which is over the domains' means.",
    ]
    header = [
        "claim",
        "pairs",
        "difference",
        "95% from",
        "to",
        "verdict",
        "domains in favour",
        "over domains: from",
        "up to",
    ]
    return Table("claims", "The papers' claims on these runs", header, rows, notes)
