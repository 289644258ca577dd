"""The two papers' tables, with their published figures beside ours, and a verdict on each of their claims."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from styledg.adapt import modes
from styledg.adapt.metrics import THESIS_SCORE
from styledg.report.collect import Results, measure
from styledg.report.render import Number, Table
from styledg.report.significance import CELL, THESIS_THREE, over_runs, t_interval
from styledg.report.tables import SPREAD_NOTE, accuracies, by_domain, grouped, measured, numbers

INPER_ROWS = {
    "baseline/plain": "Baseline",
    "mixup/plain": "Mixup",
    "padain/plain": "pAdaIN",
    "mixstyle/plain": "MixStyle",
    "dsu/plain": "DSU",
    "enin/plain": "EnIn alone",
    "enin/hoper_unfiltered": "InPer without HomeoScore",
    "enin/hoper": "InPer (EnIn + HoPer)",
}
QUOTED_ROWS = {
    f"{k.lower().replace('-', '_')}/plain": k for k in ("RSC", "L2A-OT", "CIRL", "SelfReg", "SagNet", "I2-ADR")
}
# What has to hold for a run to follow a paper: by table, the preset and the backbone; and for all of them.
PAPER_RECIPES = {"inper_1": ("inper18", "resnet18"), "inper_2": ("inper50", "resnet50")}
PAPERS_SHARE = {"weights": "IMAGENET1K_V1", "image_size": 224, "epochs": 50, "freeze": None}


@cache
def _published() -> dict[tuple[str, ...], Number]:
    _, *rows = csv.reader(Path(__file__).with_name("published.csv").read_text().splitlines())
    digits = {value: f".{len(value.partition('.')[2])}f" for *_, value, _ in rows}
    return {tuple(key): Number(float(value), float(sd) if sd else None, digits[value]) for *key, value, sd in rows}


def with_quotes(table: Table, results: Results | None, source: str, rows: Sequence[str], **columns: str) -> Table:
    """Put the published value after each column, if the paper has it. `columns` name those that it calls otherwise."""
    if results is None or results.known is None or results.chosen_sources:
        return table
    found: list[Any] = []
    for name, *cells in zip(table.header, *table.rows):
        quotes = [_published().get((source, results.known.name, row, columns.get(name, name))) for row in rows]
        found += [[name, *cells], *[[f"{name} (quoted)", *quotes]] * any(quotes)]
    header, *body = map(list, zip(*found))
    if header == table.header:
        return table
    return replace(table, header=header, rows=body, notes=[*table.notes, _quote_note(results, source)])


def _quote_note(results: Results, source: str) -> str:
    preset, backbone = PAPER_RECIPES.get(source, ("thesis", "resnet50"))
    theirs, differences = {"backbone": backbone} | PAPERS_SHARE, []
    for run, record in results.trained.items():
        ours = record["settings"]
        if ours["weights"] == f"timm/{ours['backbone']}.tv_in1k":  # the same weights under another name
            ours = ours | {"weights": theirs["weights"]}
        differences += [
            f"{name} {ours[name]} (paper: {value})" for name, value in theirs.items() if ours[name] != value
        ]
        differences += [f"preset {run.experiment.preset}, not {preset}"] * (run.experiment.preset != preset)
        differences += ["tuned optimiser settings"] * bool(record["tuning"])
        differences += [f"{name} changed" for name in record["changed"] if name not in theirs]
    if preset == "thesis" and results.style_method not in ("baseline", "mixstyle"):
        differences.append(f"training with {results.style_method}")
    paper = "Ahlers (2025)" if preset == "thesis" else "Tang et al. (2024)"
    note = f"Quoted columns are from {paper} and were not measured here."
    if source in ("thesis_1", "thesis_2"):
        note += " Its ± for a style mode's accuracy is over sources and seeds together."
    if differences:
        note += f" The recipe differs, so the two are not comparable: {', '.join(dict.fromkeys(differences))}."
    return note


def thesis_rows(results: Results) -> pd.DataFrame:
    """What the thesis prints: the mean of the per-source accuracies, and the plain models."""
    frame, method = results.frame, results.style_method
    restyled = measure(frame[(frame["method"] == method) & frame["mode"].isin(modes.ELEVEN)], "mean_source_accuracy")
    plain = frame[frame["pipeline"].isin([f"{method}/plain", "mixstyle/plain"])]
    return pd.concat([restyled, plain.assign(mode=plain["pipeline"])])


def thesis(results: Results) -> Iterator[Table]:
    """Its Tables 1, 2 and 11 to 14."""
    rows, model = thesis_rows(results), f"Style modes on the {results.style_method} model"
    notes = [f"{model}; each cell is the mean of the per-source accuracies."]
    if constant := list(rows.loc[rows["constant"], "mode"].unique()):
        notes.append(f"Constant: {', '.join(constant)}. {modes.CONSTANT_NOTE}")
    table = accuracies("thesis_1", "Thesis Table 1: style modes by held-out domain", rows, "mode", *notes)
    yield with_quotes(table, results, "thesis_1", list(rows["mode"].unique()))

    scored = measure(rows[rows["mode"].isin(THESIS_THREE)], "uncertainty", THESIS_SCORE, "auad")
    columns = [measured("accuracy", "mean_source_accuracy")]
    columns += [measured(name, "uncertainty", THESIS_SCORE, name.lower()) for name in ("AUAD", "gain", "AUROC")]
    notes = [
        f"{model}. The thesis's score: the variance across sources of the true class's probability, against the plain "
        "prediction's errors. It needs the labels, so it cannot be deployed. AUAD is at most 95."
    ]
    title, scored = "Thesis Table 2: true-class variance", scored.sort_values("domain", kind="stable")
    table = grouped("thesis_2", title, scored, ["domain", "mode"], columns, notes=notes)
    yield with_quotes(table, results, "thesis_2", [f"{a}/{b}" for a, b, *_ in table.rows], AUAD="auad", AUROC="auroc")

    for number, (domain, own) in enumerate(rows[rows["mode"].isin(modes.ELEVEN)].groupby("domain"), 1):
        columns = [measured(name, "source_accuracy", name) for name in own["summary"].iloc[0]["source_accuracy"]]
        name, title = f"thesis_11-14_fold{number}", f"Thesis Tables 11-14: {domain}, restyled toward each source"
        table = grouped(name, title, own, ["mode"], columns, notes=[SPREAD_NOTE, f"{model}."], ranked=True)
        yield with_quotes(table, results, "thesis_11", [f"{domain}/{row[0]}" for row in table.rows])


def inper(results: Results) -> Table:
    """Its Table 1, or Table 2 for a ResNet-50."""
    frame, ran = results.frame, set(results.frame["pipeline"])
    source = "inper_2" if next(iter(results.trained.values()))["settings"]["backbone"] == "resnet50" else "inper_1"
    known = results.known.name if results.known and not results.chosen_sources else None
    plain = results.main.loc[results.main["mode"] == "plain", "pipeline"]
    labels = {name: name.removesuffix("/plain") for name in [*INPER_ROWS, *plain]} | QUOTED_ROWS | INPER_ROWS
    present = [name for name in labels if name in ran | {key[2] for key in _published() if key[:2] == (source, known)}]
    headings, cells = zip(*by_domain(results.domains))
    rows = [[labels[name], *(cell(frame[frame["pipeline"] == name]) for cell in cells)] for name in present]
    absent = [label for name, label in INPER_ROWS.items() if name not in ran]
    notes = [SPREAD_NOTE, *[f"Not run: {', '.join(absent)}."] * bool(absent)]
    table = Table("inper_1", "InPer Table 1: training methods and HoPer", ["method", *headings], rows, notes, True)
    return with_quotes(table, results, source, present, mean="mean" if results.every_fold else "")


def statistics(analysis: Mapping[str, Any], results: Results | None, as_thesis: bool = True) -> Iterator[Table]:
    """`as_thesis` gives the titles the thesis's table numbers."""

    def titled(numbers: str, words: str) -> str:
        return f"Thesis {numbers}: {words}" if as_thesis else words[0].upper() + words[1:]

    models, reference, pairs = analysis["mixed_model"], analysis["reference"], analysis["paired_by_domain"]
    # The thesis's coefficients are over every fold, and a trained fold may lack the style modes.
    whole = results if results and results.every_fold and {p["domain"] for p in pairs} == set(results.domains) else None
    header = ["mode", "coefficient", "s.e.", "z", "p", "95% from", "to", "Holm p", "exact p", "Holm exact p"]
    for name, number, title in (
        ("among_modes", 5, titled("Tables 5 and 19", "mixed model among the style modes, against average")),
        ("vs_reference", 6, titled("Tables 6 and 20", f"mixed model against {reference}")),
    ):
        if fit := models["fits"].get(name):
            keys = "coef se z p ci_low ci_high p_holm p_exact p_exact_holm"
            rows = [[mode, *numbers(effect, keys)] for mode, effect in models[name].items()]
            notes = ["Fractions. p is Wald's, as in the thesis; with few runs trust the exact p.", *fit["notes"]]
            if "log_likelihood" in fit:
                notes.append("n {n}, intercept {intercept:.4f}, log-likelihood {log_likelihood:.2f}.".format_map(fit))
            table = Table(f"thesis_{number}_{number + 14}", title, header, rows, notes)
            comparable = whole if name == "among_modes" or reference == "mixstyle/plain" else None
            yield with_quotes(table, comparable, f"thesis_{number}", list(models[name]), coefficient="coef")
    rows = [[own["domain"], own["mode"], own["n"], *numbers(own, "mean sd se ci_low ci_high p_holm")] for own in pairs]
    header = ["domain", "mode", "seeds", "difference", "sd", "s.e.", "95% from", "to", "Holm p"]
    notes = ["Fractions. An interval needs two seeds whose differences are not equal."]
    table = Table("thesis_21", titled("Table 21", f"paired differences from {reference}"), header, rows, notes)
    comparable = results if reference == "mixstyle/plain" else None
    yield with_quotes(table, comparable, "thesis_21", [f"{a}/{b}" for a, b, *_ in rows], difference="mean")


# A claim is that the first figure is above the second. Each is a pipeline, then the keys of a value in its summaries.
PLAIN, MIXSTYLE, ENIN, INPER, RESTYLED = (
    "baseline/plain",
    "mixstyle/plain",
    "enin/plain",
    "enin/hoper",
    "baseline/single_1",
)
VARIANCE, CHANCE = f"{RESTYLED} uncertainty summed_variance auroc", ""
CLAIMS = {
    "Restyling stage 0 helps": ("baseline/single_0", PLAIN),
    "Restyling stage 1 helps": (RESTYLED, PLAIN),
    "Restyling stage 1 helps, per source": (f"{RESTYLED} mean_source_accuracy", PLAIN),
    "Restyling stage 3 collapses, per source": (PLAIN, "baseline/single_3 mean_source_accuracy"),
    "single_1 beats MixStyle": (RESTYLED, MIXSTYLE),
    "single_1 beats MixStyle, per source": (f"{RESTYLED} mean_source_accuracy", MIXSTYLE),
    "The true-class variance detects errors (AUROC)": (f"{RESTYLED} uncertainty {THESIS_SCORE} auroc", CHANCE),
    "The label-free variance detects errors (AUROC)": (VARIANCE, CHANCE),
    "It beats the top probability (AUROC)": (VARIANCE, f"{RESTYLED} uncertainty one_minus_top auroc"),
    "MixStyle beats the baseline": (MIXSTYLE, PLAIN),
    "EnIn beats the baseline": (ENIN, PLAIN),
    "EnIn beats MixStyle": (ENIN, MIXSTYLE),
    "HoPer adds to EnIn": (INPER, ENIN),
    "The HomeoScore filter adds to HoPer": (INPER, "enin/hoper_unfiltered"),
    "HomeoScore beats entropy (AUROC)": (
        f"{INPER} pseudo_label_auroc homeoscore",
        f"{INPER} pseudo_label_auroc entropy",
    ),
}


def _by_run(results: Results, figure: str, *more: str) -> pd.Series:
    pipeline, *keys = *figure.split(), *more
    rows = results.frame[results.frame["pipeline"] == pipeline]
    return measure(rows, *keys or ["accuracy"]).set_index(CELL)["accuracy"]


def hypotheses(results: Results) -> Iterator[tuple[str, pd.Series]]:
    """The three of the thesis's section 3.1 by its own measure, each as differences that it expects above zero."""
    stage = [_by_run(results, f"baseline/single_{k} mean_source_accuracy") for k in range(3)]
    yield "Hypothesis 1: shallow stages help most (0 and 1 over 2)", (stage[0] + stage[1]) / 2 - stage[2]
    strength = _by_run(results, PLAIN).groupby("domain").mean().sort_values()
    ranked = [name for name in strength.index if name in stage[1].index.unique("domain")]
    gaps = {f"{b} over {a}": stage[1][[b]] - stage[1][[a]].rename({a: b}, level="domain") for a, b in pairwise(ranked)}
    if gaps := {pair: gap for pair, gap in gaps.items() if gap.count()}:
        found = {pair: t_interval(gap.dropna().to_numpy()) for pair, gap in gaps.items()}
        pair = min(found, key=lambda k: ((found[k]["ci_high"] or 0) >= 0, found[k]["ci_low"] or 0, found[k]["mean"]))
        yield f"Hypothesis 2: restyled, the domains keep their ranking (least sure: {pair})", gaps[pair]
    sources = {name for own in results.frame["summary"] for name in own.get("source_accuracy", ())}
    if len(ranked) > 1 and sources <= set(ranked):  # a source that was never held out has no strength
        toward = pd.DataFrame({name: _by_run(results, RESTYLED, "source_accuracy", name) for name in ranked})
        weak = toward.loc[ranked[: len(ranked) // 2]]
        strongest, others = weak[ranked[-1]], weak[ranked[:-1]].mean(axis=1)
        yield "Hypothesis 3: the strongest source helps the weaker targets", strongest - _by_run(results, PLAIN)
        yield "Hypothesis 3: it helps them more than the other sources do", strongest - others


def verdict(low: float | None, high: float | None) -> str:
    if low is None or high is None or low <= 0 <= high:
        return "cannot tell at this scale"
    return "held" if low > 0 else "did not hold"


def claims(results: Results) -> Table:
    rows, stated = [], {k: _by_run(results, a) - (_by_run(results, b) if b else 0.5) for k, (a, b) in CLAIMS.items()}
    for claim, paired in [*hypotheses(results), *stated.items()]:
        if len(differences := paired.dropna()):
            found, means = over_runs(differences), differences.groupby("domain").mean()
            favour = f"{(means > 0).sum()} of {len(means)}" if len(means) > 1 else None
            said = verdict(found["ci_low"], found["ci_high"]), favour
            across = numbers(t_interval(means.to_numpy()), "ci_low ci_high", 100, "+.1f")
            rows.append([claim, found["n"], *numbers(found, "mean ci_low ci_high", 100, "+.1f"), *said, *across])
    notes = [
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
    needs = "The methods and modes of run_all.sh"
    return Table("claims", "The papers' claims on these runs", header, rows, notes, needs=needs)
